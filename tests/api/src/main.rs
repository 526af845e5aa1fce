//! Prints a crate's public API from rustdoc's JSON, one promise to a line.

use std::collections::HashSet;
use std::io::Write;

use anyhow::{Context, Result, ensure};

/// Traits that the compiler gives or withholds, and on which no user should rely.
const UNPROMISED: [&str; 5] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "UnsafeUnpin", "UnwindSafe"];

/// The crates whose names a signature may have. Any other would tie us to its version for good.
const OWN_AND_STANDARD: [&str; 6] = ["mad_core", "hca_mthca", "hca_sim", "core", "alloc", "std"];

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && character != '_' && character != ':'
}

fn names_another_crate(line: &str) -> bool {
    let mut roots = line.split(is_separator).filter_map(|path| Some(path.split_once("::")?.0));
    roots.any(|root| root.starts_with(char::is_lowercase) && !OWN_AND_STANDARD.contains(&root))
}

/// Only an item's own name keeps its modules. The other paths pass through private ones.
fn without_modules(line: &str) -> String {
    let mut has_own_name = !line.starts_with("impl");
    let shorten = |mut word| {
        let in_module = |path: &&str| path.starts_with(char::is_lowercase) && path.contains("::");
        if in_module(&word) && !std::mem::take(&mut has_own_name) {
            while let Some((_, rest)) =
                Some(word).filter(in_module).and_then(|w| w.split_once("::"))
            {
                word = rest;
            }
        }
        word
    };
    line.split_inclusive(is_separator).map(shorten).collect()
}

/// Joins `impl A for T` and `impl B for T` into `impl A + B for T`.
fn joined(earlier: &str, later: &str) -> Option<String> {
    let ((first, implementer), (second, other)) =
        (earlier.split_once(" for ")?, later.split_once(" for ")?);
    let ((opening, _), (other_opening, name)) = (first.split_once(' ')?, second.split_once(' ')?);
    let is_alike =
        implementer == other && opening == other_opening && !opening.contains([':', ',']);
    is_alike.then(|| format!("{first} + {name} for {implementer}"))
}

fn main() -> Result<()> {
    let json = std::env::args().nth(1).context("usage: api-listing RUSTDOC-JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;

    let (mut lines, mut trait_impls) = (Vec::<String>::new(), HashSet::new());
    for item in api.items() {
        let line = item.to_string();
        ensure!(!names_another_crate(&line), "this item exposes a dependency: {line}");
        let is_impl = line.starts_with("impl");
        if is_impl && line.contains(" for ") {
            trait_impls.insert(item.id());
        }
        let is_implied = item.parent_id().is_some_and(|parent| trait_impls.contains(&parent))
            && !line.starts_with("pub type");
        let is_unpromised = UNPROMISED.iter().any(|name| line.contains(&format!("::{name} for ")));
        let is_bare_block = line.starts_with("impl ") && !line.contains(" for ");
        if is_implied || is_unpromised || is_bare_block {
            continue;
        }
        let line = without_modules(&line);
        match lines.last_mut().and_then(|last| joined(last, &line).map(|both| (last, both))) {
            Some((last, both)) => *last = both,
            None => lines.push(line),
        }
    }
    Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?)
}
