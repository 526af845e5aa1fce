//! Copies the sources of two drivers with each bug of their tables behind a switch, so that one build
//! has them all.

use std::cmp::Reverse;
use std::path::Path;
use std::{env, fs};

/// One file, with the modules that it declares in it. Their files are in `folder`.
fn inlined(file: &Path, folder: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with("//!"));
    let inline = |line: &str| {
        let declared = line.strip_suffix(';').and_then(|it| it.split_once("mod "));
        let Some((_, name)) = declared.filter(|it| !it.0.contains('/')) else {
            return format!("{line}\n");
        };
        let files = [folder.join(format!("{name}.rs")), folder.join(name).join("mod.rs")];
        let file = files.iter().find(|file| file.exists()).unwrap();
        format!("{} {{\n{}}}\n", line.trim_end_matches(';'), inlined(file, &folder.join(name)))
    };
    lines.map(inline).collect()
}

fn plant(driver: &str, folder: &str) {
    println!("cargo::rerun-if-changed={folder}\ncargo::rerun-if-changed={driver}.txt");
    let (folder, table) = (Path::new(folder), fs::read_to_string(format!("{driver}.txt")).unwrap());
    let module = driver.replace('-', "_");
    let source = inlined(&folder.join("lib.rs"), folder)
        .replace("#![no_std]", "")
        .replace("not(test),\n    warn(", "any(),\n    warn(");
    let mut source = source.replace("crate::", &format!("crate::{module}::"));
    let (mut bugs, mut insertions) = (Vec::new(), Vec::new());
    for entry in table.split("\n\n").skip(1) {
        let [name, case, place, wrong] = entry.lines().map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("an entry has four lines: {entry}");
        };
        let [before, right, after] = place.split(['«', '»']).collect::<Vec<_>>()[..] else {
            panic!("{name}: the expression is not marked");
        };
        let text = [before, right, after].concat();
        let [(start, _)] = source.match_indices(&text).collect::<Vec<_>>()[..] else {
            panic!("{name}: {driver} does not have `{text}` exactly once");
        };
        let start = start + before.len();
        let switch = format!("(if crate::is_planted({name:?}) {{ {wrong} }} else {{ ");
        insertions.push((start, Reverse(right.len()), switch));
        insertions.push((start + right.len(), Reverse(usize::MAX), " })".into()));
        bugs.push((name, case));
    }
    insertions.sort();
    insertions.iter().rev().for_each(|(at, _, text)| source.insert_str(*at, text));
    source += &format!("pub const BUGS: &[(&str, &str)] = &{bugs:?};\n");
    let file = Path::new(&env::var("OUT_DIR").unwrap()).join(format!("{module}.rs"));
    fs::write(file, format!("pub mod {module} {{\n{source}}}")).unwrap();
}

fn main() {
    plant("minimal-driver", "../../embed/minimal-driver/src");
    plant("hca-soft", "../../hca-soft/src");
}
