//! Builds the stand-in `libibumad.so.3`, which the program carries inside itself.

use std::env;
use std::path::PathBuf;

const SOURCES: [&str; 6] = ["buffer.c", "device.c", "names.c", "port.c", "request.c", "ring.c"];

fn main() {
    println!("cargo::rerun-if-changed=umad");
    let library =
        PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("libibumad.so.3");
    let mut compiler =
        cc::Build::new().opt_level(2).pic(true).warnings(true).get_compiler().to_command();
    compiler
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-shared"])
        .arg("-Wl,-soname,libibumad.so.3,--version-script=umad/libibumad.map,-z,defs")
        .args(SOURCES.map(|source| format!("umad/{source}")))
        .arg("-o")
        .arg(library);
    let output = compiler.output().expect("building the libibumad stand-in needs a C compiler");
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        println!("cargo::warning={line}");
    }
    assert!(output.status.success(), "the libibumad stand-in did not compile");
}
