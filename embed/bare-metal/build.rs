//! Hands the linker the board's layout.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/src/board/link.ld");
    println!("cargo::rustc-link-arg=-T{script}");
    println!("cargo::rerun-if-changed={script}");
}
