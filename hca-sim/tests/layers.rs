//! Imports between modules run one way.

use std::collections::BTreeSet;
use std::path::Path;

/// Without the tests, which may use any layer.
fn source_of(path: &Path) -> String {
    match path.read_dir() {
        _ if path.file_stem().unwrap() == "tests" => String::new(),
        Ok(entries) => entries.map(|entry| source_of(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap(),
    }
}

/// Checks the modules in a folder, which name each other after `prefix`.
fn assert_layered(folder: &str, prefix: &str) {
    let paths = Path::new(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let named = paths
        .map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), source_of(&path)));
    let mut modules: Vec<_> = named.collect();
    // Take away those that import none of the rest, until only circles are left.
    loop {
        let rest: BTreeSet<_> = modules.iter().map(|(name, _)| name.clone()).collect();
        modules.retain(|(own, source)| {
            let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
            let mut imports = code.flat_map(|line| line.split(prefix).skip(1)).flat_map(|path| {
                path.split([':', ';']).next().unwrap().split(['{', '}', ',', ' '])
            });
            imports.any(|name| name != own && rest.contains(name))
        });
        if modules.len() == rest.len() {
            return assert!(rest.is_empty(), "in {folder}, a circle of imports is among {rest:?}");
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    assert_layered("src", "crate::");
    assert_layered("src/device", "crate::device::");
    assert_layered("src/device/tavor_model", "super::");
}
