//! Finds every public function of the no_std crates in rustdoc's JSON, so that none is left out.
//!
//! Most go into a file that the image includes. A generic one needs types chosen for it, so the
//! image's own source must name it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::image::target_dir;

const CRATES: [&str; 2] = ["mad_core", "hca_mthca"];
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
    rustdoc.args(["--profile", "image", "--target-dir"]).arg(target_dir()?);
    rustdoc.env("RUSTC_BOOTSTRAP", CRATES.join(","));
    rustdoc.env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    ensure!(rustdoc.status()?.success(), "rustdoc did not list the API");

    let mut found = Functions::default();
    for name in CRATES {
        let json = fs::read(target_dir()?.join(format!("doc/{name}.json")))?;
        found.add_crate(name, &serde_json::from_slice(&json)?);
    }
    ensure!(
        found.plain.contains("<mad_core::wire::Mad>::tid") && found.generic.contains("Port::poll"),
        "rustdoc's JSON has changed its format"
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
    fn add_crate(&mut self, name: &str, json: &Value) {
        let mut docs = Docs { index: &json["index"], paths: BTreeMap::new() };
        docs.name_items(&json["root"], name);
        for (id, path) in &docs.paths {
            let inner = &docs.index[id]["inner"];
            let short = path.rsplit("::").next().unwrap_or(path);
            if inner["function"].is_object() {
                self.add(is_generic(&inner["function"]), path.clone(), short.into());
            }
            for block in list_of(&inner["struct"]["impls"]).chain(list_of(&inner["enum"]["impls"]))
            {
                self.add_impl(&docs, &docs.item(block)["inner"]["impl"], path, short);
            }
        }
    }

    fn add_impl(&mut self, docs: &Docs<'_>, block: &Value, path: &str, short: &str) {
        // A view of a MAD is generic only in how it holds the MAD.
        let is_view = path.contains("::wire::") && is_generic(block);
        let needs_types = is_generic(block) && !is_view;
        let owner = match &block["trait"] {
            Value::Null if is_view => format!("{path}::<&mut mad_core::wire::Mad>"),
            Value::Null => format!("<{path}{}>", docs.arguments(&block["for"]["resolved_path"])),
            _ if is_generic(block) => return,
            name => match docs.type_path(&block["for"]).zip(docs.trait_path(name)) {
                Some((path, name)) => format!("<{path} as {name}>"),
                None => return,
            },
        };
        for item in list_of(&block["items"]).map(|id| docs.item(id)) {
            let function = &item["inner"]["function"];
            if let Some(name) = item["name"].as_str().filter(|_| function.is_object()) {
                let is_generic = needs_types || is_generic(function);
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
    index: &'a Value,
    /// How a user names each item, by its id.
    paths: BTreeMap<String, String>,
}

impl<'a> Docs<'a> {
    fn item(&self, id: &Value) -> &'a Value {
        &self.index[id.to_string()]
    }

    fn name_items(&mut self, id: &Value, path: &str) {
        self.paths.insert(id.to_string(), path.into());
        for member in list_of(&self.item(id)["inner"]["module"]["items"]) {
            let item = self.item(member);
            let item = item["inner"].get("use").unwrap_or(item);
            if let Some(name) = item["name"].as_str() {
                self.name_items(&item["id"], &format!("{path}::{name}"));
            }
        }
    }

    fn type_path(&self, of: &Value) -> Option<String> {
        if let Some(reference) = of.get("borrowed_ref") {
            return Some(format!("&{}", self.type_path(&reference["type"])?));
        }
        if let Some(element) = of.get("slice") {
            return Some(format!("[{}]", self.type_path(element)?));
        }
        let own = self.paths.get(&of["resolved_path"]["id"].to_string());
        own.map(String::as_str).or(of["primitive"].as_str()).map(String::from)
    }

    fn trait_path(&self, name: &Value) -> Option<String> {
        let (_, path) = TRAITS.iter().find(|(short, _)| name["path"] == *short)?;
        Some(format!("{path}{}", self.arguments(name)))
    }

    /// The type that follows a path in angle brackets, if one does.
    fn arguments(&self, path: &Value) -> String {
        let given =
            list_of(&path["args"]["angle_bracketed"]["args"]).find_map(|one| one.get("type"));
        let name = |given| self.type_path(given).unwrap_or("_".into());
        given.map(|given| format!("<{}>", name(given))).unwrap_or_default()
    }
}

fn list_of(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn is_generic(item: &Value) -> bool {
    list_of(&item["generics"]["params"]).any(|param| param["kind"]["lifetime"].is_null())
}
