//! Finds every public function of the no_std crates in rustdoc's JSON, so that none is left out.
//!
//! Most go into a file that the image includes. A generic one needs types chosen for it, so the
//! image's own source must name it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustdoc_types::{
    Crate, GenericArg, GenericArgs, GenericParamDefKind, Generics, Id, Impl, ItemEnum, Path, Type,
};

use crate::image::target_dir;

const CRATES: [&str; 3] = ["mad_core", "hca_mthca", "hca_soft"];
const OTHER_FORMAT: &str = "rustdoc's JSON has another format; update rustdoc-types";
const IMAGE_SOURCE: &str = "tests/footprint/image/src";

/// The traits whose implementations are linked too. The rest are derived. So is most of `Debug`,
/// for which `core` keeps an assertion.
const TRAITS: [(&str, &str); 6] = [
    ("Add", "core::ops::Add"),
    ("AddAssign", "core::ops::AddAssign"),
    ("Attribute", "mad_core::wire::Attribute"),
    ("Default", "Default"),
    ("Display", "core::fmt::Display"),
    ("From", "From"),
];

pub(crate) struct Api {
    /// A block of Rust that reaches each function that is not generic.
    pub file: PathBuf,
    pub functions: usize,
}

pub(crate) fn list() -> Result<Api> {
    let mut rustdoc = Command::new(env!("CARGO"));
    rustdoc.args(["doc", "--locked", "--quiet", "--no-deps", "-p", "mad-core", "-p", "hca-mthca"]);
    rustdoc.args(["-p", "hca-soft", "--features", "hca-soft/ethernet"]);
    rustdoc.args(["--profile", "image", "--target-dir"]).arg(target_dir()?);
    rustdoc.env("RUSTC_BOOTSTRAP", CRATES.join(","));
    rustdoc.env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    ensure!(rustdoc.status()?.success(), "rustdoc did not list the API");

    let mut found = Functions::default();
    for name in CRATES {
        let json = fs::read(target_dir()?.join(format!("doc/{name}.json")))?;
        found.add_crate(name, &serde_json::from_slice(&json).context(OTHER_FORMAT)?);
    }
    ensure!(
        found.plain.contains("<mad_core::wire::Mad>::tid") && found.generic.contains("Port::poll"),
        OTHER_FORMAT
    );
    require_named(&found.generic)?;

    let file = target_dir()?.join("whole-api.rs");
    let lines: String = found.plain.iter().map(|path| format!("    reach![{path}];\n")).collect();
    let block = format!("{{\n{lines}}}\n");
    // Writing the same again would make cargo link again.
    if fs::read_to_string(&file).ok().as_ref() != Some(&block) {
        fs::write(&file, block)?;
    }
    Ok(Api { file, functions: found.plain.len() + found.generic.len() })
}

fn require_named(generic: &BTreeSet<String>) -> Result<()> {
    let mut source = String::new();
    for entry in fs::read_dir(IMAGE_SOURCE).context(IMAGE_SOURCE)? {
        source += &fs::read_to_string(entry?.path())?;
    }
    let words = source.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    let named: BTreeSet<_> = words.map(|word| word.trim_end_matches(':')).collect();
    let missing: Vec<_> = generic.iter().filter(|name| !named.contains(name.as_str())).collect();
    ensure!(missing.is_empty(), "add these generic functions to {IMAGE_SOURCE}: {missing:?}");
    Ok(())
}

#[derive(Default)]
struct Functions {
    /// Whole paths.
    plain: BTreeSet<String>,
    /// As `Type::function`.
    generic: BTreeSet<String>,
}

impl Functions {
    fn add_crate(&mut self, name: &str, json: &Crate) {
        let mut docs = Docs { json, paths: BTreeMap::new() };
        docs.name_items(json.root, name);
        for (id, path) in &docs.paths {
            let short = path.rsplit("::").next().unwrap_or(path);
            let impls = match docs.item(id) {
                Some(ItemEnum::Struct(item)) => &item.impls,
                Some(ItemEnum::Enum(item)) => &item.impls,
                Some(ItemEnum::Function(function)) => {
                    self.add(is_generic(&function.generics), path.clone(), short.into());
                    continue;
                }
                _ => continue,
            };
            for id in impls {
                if let Some(ItemEnum::Impl(block)) = docs.item(id) {
                    self.add_impl(&docs, block, path, short);
                }
            }
        }
    }

    fn add_impl(&mut self, docs: &Docs<'_>, block: &Impl, path: &str, short: &str) {
        // A view of a MAD is generic only in how it holds the MAD.
        let is_view = path.contains("::wire::") && is_generic(&block.generics);
        let needs_types = is_generic(&block.generics) && !is_view;
        let owner = match (&block.trait_, &block.for_) {
            (None, _) if is_view => format!("{path}::<&mut mad_core::wire::Mad>"),
            (None, Type::ResolvedPath(own)) => format!("<{path}{}>", docs.arguments(own)),
            (Some(name), own) if !is_generic(&block.generics) => {
                let Some((path, name)) = docs.type_path(own).zip(docs.trait_path(name)) else {
                    return;
                };
                format!("<{path} as {name}>")
            }
            _ => return,
        };
        for item in block.items.iter().filter_map(|id| docs.json.index.get(id)) {
            if let (Some(name), ItemEnum::Function(function)) = (&item.name, &item.inner) {
                let is_generic = needs_types || is_generic(&function.generics);
                self.add(is_generic, format!("{owner}::{name}"), format!("{short}::{name}"));
            }
        }
    }

    fn add(&mut self, is_generic: bool, path: String, short: String) {
        match is_generic {
            true => self.generic.insert(short),
            false => self.plain.insert(path),
        };
    }
}

struct Docs<'a> {
    json: &'a Crate,
    /// How a user names each item.
    paths: BTreeMap<Id, String>,
}

impl<'a> Docs<'a> {
    fn item(&self, id: &Id) -> Option<&'a ItemEnum> {
        self.json.index.get(id).map(|item| &item.inner)
    }

    fn name_items(&mut self, id: Id, path: &str) {
        self.paths.insert(id, path.into());
        let Some(ItemEnum::Module(module)) = self.item(&id) else { return };
        for item in module.items.iter().filter_map(|id| self.json.index.get(id)) {
            let named = match &item.inner {
                ItemEnum::Use(import) => import.id.zip(Some(&import.name)),
                _ => Some(item.id).zip(item.name.as_ref()),
            };
            if let Some((id, name)) = named {
                self.name_items(id, &format!("{path}::{name}"));
            }
        }
    }

    fn type_path(&self, of: &Type) -> Option<String> {
        match of {
            Type::BorrowedRef { type_, is_mutable, .. } => Some(format!(
                "&{}{}",
                if *is_mutable { "mut " } else { "" },
                self.type_path(type_)?
            )),
            Type::Slice(element) => Some(format!("[{}]", self.type_path(element)?)),
            Type::ResolvedPath(path) => self.paths.get(&path.id).cloned(),
            Type::Primitive(name) => Some(name.clone()),
            _ => None,
        }
    }

    fn trait_path(&self, name: &Path) -> Option<String> {
        let (_, path) = TRAITS.iter().find(|(short, _)| name.path == *short)?;
        Some(format!("{path}{}", self.arguments(name)))
    }

    /// The type that follows a path in angle brackets, if one does.
    fn arguments(&self, path: &Path) -> String {
        let Some(GenericArgs::AngleBracketed { args, .. }) = path.args.as_deref() else {
            return String::new();
        };
        let name = |argument: &_| match argument {
            GenericArg::Type(given) => Some(self.type_path(given).unwrap_or("_".into())),
            _ => None,
        };
        args.iter().find_map(name).map(|name| format!("<{name}>")).unwrap_or_default()
    }
}

fn is_generic(generics: &Generics) -> bool {
    generics.params.iter().any(|param| !matches!(param.kind, GenericParamDefKind::Lifetime { .. }))
}
