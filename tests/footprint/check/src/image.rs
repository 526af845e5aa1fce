//! Builds the image.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use crate::api::Api;

#[derive(Clone, Copy)]
pub(crate) struct Build {
    pub target: &'static str,
    pub opt_level: &'static str,
}

/// How firmware for a Cortex-M is built.
pub(crate) const SMALLEST: Build = Build { target: "thumbv7em-none-eabihf", opt_level: "z" };

#[derive(Clone, Copy)]
pub(crate) enum Contents<'a> {
    Dispatcher,
    MadNode,
    Roce,
    RoceStack,
    CmOnly,
    PlainCm,
    WithRmpp,
    WithConnections,
    Everything,
    WholeApi(&'a Api),
    PlantedPanic,
}

/// The link failed for want of the symbol that the panic handler calls.
#[derive(Debug)]
pub(crate) struct CanPanic;

impl fmt::Display for CanPanic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a panic is reachable; the linker's message below has the chain of calls")
    }
}

/// Apart from the workspace's, so that other flags do not make cargo rebuild that.
pub(crate) fn target_dir() -> Result<PathBuf> {
    let workspace = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    Ok(std::path::absolute(workspace)?.join("footprint"))
}

impl Build {
    /// Gives the bytes of the ELF file.
    pub(crate) fn link(self, contents: Contents<'_>) -> Result<Vec<u8>> {
        let mut cargo = Command::new("scripts/cross-cargo");
        cargo.args([self.target, "rustc", "--locked", "--quiet", "-p", "footprint-image"]);
        cargo.args(["--profile", "image", "--target-dir"]).arg(target_dir()?);
        cargo.env("CARGO_PROFILE_IMAGE_OPT_LEVEL", self.opt_level);
        match contents {
            Contents::Dispatcher => &mut cargo,
            Contents::MadNode => cargo.arg("--features=mad-node"),
            Contents::PlainCm => cargo.arg("--features=plain-cm"),
            Contents::Roce => cargo.arg("--features=roce"),
            Contents::RoceStack => cargo.arg("--features=roce-stack"),
            Contents::CmOnly => cargo.arg("--features=cm-only"),
            Contents::WithRmpp => cargo.arg("--features=rmpp"),
            Contents::WithConnections => cargo.arg("--features=connections"),
            Contents::Everything => cargo.arg("--features=everything"),
            Contents::WholeApi(api) => {
                cargo.arg("--features=whole-api").env("WHOLE_API", &api.file)
            }
            Contents::PlantedPanic => cargo.arg("--features=planted-panic"),
        };
        // The flag only adds a section that is not loaded. Stable rustc takes it for this one crate.
        cargo.env("RUSTC_BOOTSTRAP", "footprint_image").args(["--", "-Zemit-stack-sizes"]);
        cargo.arg("-Clink-arg=--why-live=*rust_begin_unwind*");

        let output = cargo.output().context("cannot run scripts/cross-cargo")?;
        let messages = String::from_utf8_lossy(&output.stderr);
        if messages.contains("undefined symbol: a_panic_is_reachable") {
            return Err(anyhow!("{self}: {messages}").context(CanPanic));
        }
        ensure!(output.status.success(), "{self}: the image did not build\n{messages}");
        Ok(std::fs::read(target_dir()?.join(self.target).join("image/footprint-image"))?)
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, opt-level {}", self.target, self.opt_level)
    }
}
