//! Links `footprint-image` for targets without an operating system, and judges the result.

mod api;
mod image;
mod size;

use anyhow::{Result, bail, ensure};

use self::image::{Build, Contents, SMALLEST};

/// Whether the compiler can remove a check depends on the pointer's width and on what it inlines.
const NO_PANIC_BUILDS: [Build; 2] =
    [SMALLEST, Build { target: "x86_64-unknown-none", opt_level: "3" }];

fn check_no_panic() -> Result<()> {
    let api = api::list()?;
    for build in NO_PANIC_BUILDS {
        build.link(Contents::WholeApi(&api))?;
        println!("{build}: none of {} public functions can panic", api.functions);

        let Err(error) = build.link(Contents::PlantedPanic) else {
            bail!("{build}: the image with a planted panic was linked");
        };
        ensure!(error.is::<image::CanPanic>(), error);
        println!("{build}: a planted panic fails the link");
    }
    Ok(())
}

fn main() -> Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../.."))?;
    match std::env::args().nth(1).as_deref() {
        Some("no-panic") => check_no_panic(),
        Some("size") => size::report(),
        _ => bail!("usage: footprint no-panic|size"),
    }
}
