//! Why a port cannot be used.

use std::io;
use std::path::PathBuf;

/// Why a port cannot be opened, or has stopped working.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UmadError {
    /// Linux has no `ib_umad`.
    #[error("Linux's ib_umad module is not loaded; run `modprobe ib_umad`")]
    NoModule,
    /// It has no port.
    #[error("this machine has no InfiniBand port; load the card's driver, such as mlx5_ib")]
    NoPorts,
    /// It has none of this name.
    #[error("there is no port {name:?}; there are {known}")]
    #[non_exhaustive]
    NoSuchPort {
        /// What was asked for.
        name: String,
        /// The names that there are, with commas.
        known: String,
    },
    /// The file may not be opened.
    #[error(
        "no permission to open {}; run as root, or give your group the file with a udev rule",
        .0.display()
    )]
    Permission(PathBuf),
    /// Another program holds the port's `issm` file.
    #[error("another subnet manager runs on this port; stop it, or use another port")]
    HasManager,
    /// The card has been removed, or its driver unloaded. Every open send has ended.
    #[error("the card has gone, or its driver was unloaded; open the port again when it is back")]
    Gone,
    /// The port's own MAD layer refused.
    #[error(transparent)]
    Port(#[from] mad_core::Error),
    /// Anything else that the kernel says of a file.
    #[error("{}: {error}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        error: io::Error,
    },
}

impl UmadError {
    pub(crate) fn at(path: impl Into<PathBuf>, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Self::Permission(path.into()),
            _ => Self::Io { path: path.into(), error },
        }
    }
}
