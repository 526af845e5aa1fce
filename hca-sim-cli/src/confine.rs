//! Keeps a command from the machine's real InfiniBand devices.
//!
//! A static, set-user-ID or Go program escapes a preloaded library, and so does a child with a
//! cleared environment. A copy of a cluster has the real one's LIDs, so a rehearsal would then act
//! on production.

use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc;
use std::{fs, io, thread};

use anyhow::{Context, Result};
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};

/// Spelt so that the preloaded library of an outer `run` does not move it.
const DEVICES: &str = "/dev/./infiniband";

/// Applies to this thread, and to all that it starts or becomes.
pub(crate) fn shut_out_real_devices() -> Result<()> {
    match fs::canonicalize(DEVICES) {
        Ok(devices) => forbid(&devices).context(
            "this machine has /dev/infiniband, and the command cannot be shut out of it; that takes \
             Linux 5.19 with Landlock, or else use a container without those devices",
        ),
        Err(_) => Ok(()),
    }
}

/// Starts a command that is shut out of them. This thread is not, and can still make files anywhere.
pub(crate) fn spawn(mut command: Command) -> Result<io::Result<Child>> {
    if !Path::new(DEVICES).exists() {
        return Ok(command.spawn());
    }
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let _ = sender.send(shut_out_real_devices().map(|()| command.spawn()));
        // A command may ask for a signal at the end of the thread that started it.
        loop {
            thread::park();
        }
    })?;
    outcome.recv()?
}

/// Landlock can only allow, so everything beside each step of the path is allowed.
fn forbid(path: &Path) -> Result<()> {
    // Unless it is named, moving a file to another folder is always refused.
    let (of_file, moving) = (AccessFs::ReadFile | AccessFs::WriteFile, AccessFs::Refer);
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let mut ruleset = ruleset.handle_access(of_file | moving)?.create()?;
    for (step, parent) in path.ancestors().zip(path.ancestors().skip(1)) {
        for entry in fs::read_dir(parent)? {
            let entry = entry?;
            // A link may lead anywhere, and an entry may have gone since it was listed.
            let kind =
                entry.file_type().ok().filter(|kind| !kind.is_symlink() && entry.path() != step);
            if let (Some(kind), Ok(place)) = (kind, PathFd::new(entry.path())) {
                let access = if kind.is_dir() { of_file | moving } else { of_file };
                ruleset = ruleset.add_rule(PathBeneath::new(place, access))?;
            }
        }
    }
    Ok(ruleset.restrict_self().map(drop)?)
}
