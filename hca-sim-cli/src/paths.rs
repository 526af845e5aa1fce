//! Where the socket and the preloaded library are kept.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::fs::StatVfsMountFlags;
use tempfile::{NamedTempFile, TempDir};

use crate::ipc::SOCKET_VARIABLE;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libhca-sim.so"));
pub(crate) const LIBRARY_NAME: &str = "libhca-sim.so";
const PRIVATE: u32 = 0o700;
const ADVICE: &str = "set TMPDIR to another directory";

#[derive(Args)]
pub(crate) struct Socket {
    /// The server's socket [default: $TMPDIR/hca-sim-UID/socket]
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, global = true)]
    socket: Option<PathBuf>,
}

impl Socket {
    /// Absolute, as a client may change its directory.
    pub(crate) fn path(&self) -> Result<PathBuf> {
        match &self.socket {
            Some(path) => Ok(path::absolute(path)?),
            None => Ok(user_directory()?.join("socket")),
        }
    }
}

fn temporary_root() -> Result<PathBuf> {
    let root = std::env::temp_dir();
    Ok(if root.as_os_str().is_empty() { "/tmp".into() } else { path::absolute(root)? })
}

fn ensure_private(directory: &Path) -> Result<()> {
    let shown = directory.display();
    match DirBuilder::new().mode(PRIVATE).create(directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => created.with_context(|| format!("cannot create {shown}; {ADVICE}"))?,
    }
    let found = fs::symlink_metadata(directory)?;
    ensure!(
        found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.mode() & 0o077 == 0,
        "{shown} is not a directory that only you can use; remove it, or {ADVICE}"
    );
    Ok(())
}

/// The directory that outlasts any one server.
pub(crate) fn user_directory() -> Result<PathBuf> {
    let directory =
        temporary_root()?.join(format!("hca-sim-{}", rustix::process::geteuid().as_raw()));
    ensure_private(&directory)?;
    Ok(directory)
}

/// A directory that goes when it is dropped.
pub(crate) fn scratch_directory() -> Result<TempDir> {
    let root = temporary_root()?;
    tempfile::Builder::new()
        .prefix("hca-sim.")
        .permissions(Permissions::from_mode(PRIVATE))
        .tempdir_in(&root)
        .with_context(|| format!("cannot create a directory in {}; {ADVICE}", root.display()))
}

/// Puts the library below a private directory, and gives the directory that has it.
pub(crate) fn install_library(parent: &Path) -> Result<PathBuf> {
    let shown = parent.display();
    // The loader would pass over the library, and the program would see the real devices.
    ensure!(
        !shown.to_string().contains([':', ';', '$']),
        "{shown} cannot be part of LD_PRELOAD; {ADVICE}"
    );
    ensure!(
        !rustix::fs::statvfs(parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "no library can be loaded from {shown}, which is mounted noexec; {ADVICE}"
    );

    // Two versions of this program must not replace each other's.
    let mut hasher = DefaultHasher::new();
    LIBRARY.hash(&mut hasher);
    let directory = parent.join(format!("lib-{:016x}", hasher.finish()));
    ensure_private(&directory)?;
    let library = directory.join(LIBRARY_NAME);
    if !fs::read(&library).is_ok_and(|present| present == LIBRARY) {
        let write = || -> Result<()> {
            let mut file = NamedTempFile::new_in(&directory)?;
            file.write_all(LIBRARY)?;
            file.persist(&library)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}; {ADVICE}", library.display()))?;
    }
    Ok(directory)
}
