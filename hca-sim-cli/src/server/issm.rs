//! Stands in for `/dev/infiniband/issmN`: a port has IsSM while its file is held open.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::wire::Capabilities;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::output::warning;

pub(super) struct IsSmFiles {
    inotify: OwnedFd,
    directory: PathBuf,
    /// By watch descriptor.
    ports: BTreeMap<i32, PortId>,
    has_builtin_manager: bool,
}

impl IsSmFiles {
    pub(super) fn new(directory: &Path, has_builtin_manager: bool) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self {
            inotify,
            directory: directory.into(),
            ports: BTreeMap::new(),
            has_builtin_manager,
        })
    }

    pub(super) fn path(&mut self, port: PortId) -> io::Result<PathBuf> {
        let path = self.directory.join(format!("issm-{}-{}", port.node(), port.number()));
        if !path.exists() {
            File::create(&path)?;
        }
        let watch = inotify::add_watch(&self.inotify, &path, WatchFlags::OPEN | WatchFlags::CLOSE)?;
        self.ports.insert(watch, port);
        Ok(path)
    }

    /// Applies the opens and closes so far. A process that dies closes its files too.
    pub(super) fn update(&self, fabric: &mut Fabric) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let Some(&port) = self.ports.get(&event.wd()) else { continue };
            if fabric.card(port).is_some() {
                continue;
            }
            let is_open = event.events().contains(ReadFlags::OPEN);
            if is_open && self.has_builtin_manager {
                warning!(
                    "a subnet manager has started beside the built-in one, which \
                     does not yield; serve the fabric with --sm none",
                );
            }
            let (set, clear) = match is_open {
                true => (Capabilities::IS_SM, Capabilities::NONE),
                false => (Capabilities::NONE, Capabilities::IS_SM),
            };
            if let Err(error) = fabric.modify_capabilities(port, set, clear) {
                warning!("cannot change IsSM: {error}");
            }
        }
    }
}

impl AsFd for IsSmFiles {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
