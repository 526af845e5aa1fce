//! Builds the library that `run` and `exec` preload, which the program carries inside itself.

use std::env;
use std::path::PathBuf;

const SOURCES: &[&str] =
    &["commands.c", "files.c", "network.c", "paths.c", "provider.c", "server.c", "umad.c"];

fn main() {
    println!("cargo::rerun-if-changed=preload");
    let library =
        PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("libhca-sim.so");
    let mut compiler =
        cc::Build::new().opt_level(2).pic(true).warnings(true).get_compiler().to_command();
    compiler
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-shared", "-Wl,-z,defs"])
        // The checked functions that fortified headers define would clash with the hooks.
        .args(["-U_FORTIFY_SOURCE", "-fvisibility=hidden"])
        .args(SOURCES.iter().map(|source| format!("preload/{source}")))
        .args(["-ldl", "-o"])
        .arg(library);
    let output = compiler.output().expect("building the preloaded library needs a C compiler");
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        println!("cargo::warning={line}");
    }
    assert!(output.status.success(), "the preloaded library did not compile");
}
