//! `include`, and the limits on what is read.

use std::{fs, io};

use hca_sim::topology::TopologyError;

use crate::*;

/// Writes the files into a new directory, and loads the first.
fn load(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Topology, TopologyError> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.as_ref()).unwrap();
    }
    Topology::load(directory.path().join(files[0].0.as_ref()))
}

#[test]
fn a_file_is_looked_for_beside_its_includer_then_in_the_working_directory() {
    let shadowed = "tests/topology/fixtures/lab.net";
    let top = ("top", "include \"racks/one\"\n");
    let rack = ("racks/one", &*format!("include {shadowed}\n"));
    assert_eq!(load(&[top, rack]).unwrap(), read(LAB));
    let beside = load(&[top, rack, (&format!("racks/{shadowed}"), "Hca 1 \"near\"\n")]);
    assert_eq!(beside.unwrap().find("near"), Ok(0));
}

#[test]
fn one_file_may_be_included_in_two_modules() {
    let top = "module=\"a\"\ninclude \"part\"\nmodule=\"b\"\ninclude \"part\"\n";
    assert_eq!(load(&[("top", top), ("part", "Hca 1 \"h\"\n")]).unwrap().find("b#h"), Ok(1));
}

#[test]
fn an_error_names_the_included_file() {
    let error = load(&[("top", "include \"part\"\n"), ("part", "\nHca \"h\"\n")]).unwrap_err();
    assert!(error.file().unwrap().ends_with("part"));
    assert_eq!(error.line(), Some(2));
}

#[test]
fn cycles_missing_files_and_devices_are_refused() {
    let error = load(&[("a", "include \"b\"\n"), ("b", "include \"./a\"\n")]).unwrap_err();
    assert_holds(&error, "cycle");
    assert_refused("\ninclude \"nowhere\"\n", 2, "no such file");
    assert_refused("include \"/dev/zero\"\n", 1, "not a regular file");
}

#[test]
fn includes_are_limited_in_depth_and_number() {
    let chain = |depth: usize, fan: usize| {
        let includes = |next| format!("include \"{next}\"\n").repeat(fan);
        let mut files: Vec<_> = (0..depth).map(|n| (n.to_string(), includes(n + 1))).collect();
        files[0].1 += "Hca 1 \"a\"\n";
        files.push((depth.to_string(), String::new()));
        load(&files)
    };
    assert_eq!(chain(16, 1).unwrap().nodes().len(), 1);
    assert_holds(&chain(17, 1).unwrap_err(), "deeper than the limit of 16");
    assert_holds(&chain(10, 10).unwrap_err(), "limit of 4096 includes");
}

#[test]
fn endless_and_huge_inputs_are_refused() {
    assert_holds(&Topology::load("/dev/zero").unwrap_err(), "not a text file");
    assert_holds(&Topology::read(io::repeat(b'#'), "-").unwrap_err(), "limit of 256 MiB");

    // Sparse, and too large only together with the line that includes it.
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(256 << 20).unwrap();
    assert_refused(format!("include \"{}\"\n", file.path().display()), 1, "limit of 256 MiB");
}

#[test]
fn nodes_ports_and_warnings_are_limited() {
    let nodes = |count: usize, ports: u8| -> String {
        (0..count).map(|n| format!("Switch {ports} \"{n}\"\n")).collect()
    };
    assert_refused(nodes(65_537, 1), 65_537, "limit of 65536 nodes");
    assert_refused(nodes(9000, 254), 8257, "limit of 2097152 ports");
    let noisy = read(nodes(1, 1) + &"chatter\n".repeat(1500));
    assert_eq!(noisy.warnings()[1000].to_string(), "500 more warnings are not shown");
}
