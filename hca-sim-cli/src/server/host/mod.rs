//! Linux's InfiniBand files, for programs that have the library of `preload/`.

mod abi;
mod issm;
mod machine;
mod shared;
mod socket;
mod sysfs;
mod ucma;
mod umad;
mod uverbs;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use rustix::io::Errno;
use slotmap::SlotMap;

use self::issm::IsSmFiles;
use self::machine::{Adapter, Machine};
use self::socket::{DeviceSocket, Input};
use self::sysfs::Sysfs;
use self::ucma::CmFiles;
use self::umad::UmadFiles;
use self::uverbs::VerbsFiles;
use super::clock::Clock;
use super::poller::{FileId, Poller, Source};
use crate::output::{report, warning};

/// How far sysfs may lag for a program that reads it without the library (policy).
const SYSFS_LAG: Duration = Duration::from_millis(500);
/// The most calls of one file that are served in a row (policy).
const CALL_BUDGET: usize = 16;

/// Why a request fails. The library prints the message, so it is empty where the number says enough.
pub(super) struct Refusal(pub(super) Errno, pub(super) String);

#[derive(Clone, Copy)]
enum Device {
    Umad(PortId),
    IsSm(PortId),
    Verbs(usize),
    /// Of the machine of this node.
    Cm(usize),
}

impl Device {
    fn node(self) -> usize {
        match self {
            Self::Umad(port) | Self::IsSm(port) => port.node(),
            Self::Verbs(node) | Self::Cm(node) => node,
        }
    }
}

struct File {
    device: Device,
    socket: Rc<DeviceSocket>,
    /// A process's id.
    opener: i32,
}

struct Host {
    machine: Machine,
    sysfs: Sysfs,
}

/// An adapter of some host.
struct Watched {
    /// The fabric's count of its devices, which changes when it loses one.
    generation: u32,
    hosts: BTreeSet<usize>,
}

/// Refuses a node that does not run our MAD layer.
pub(super) fn require_stack(fabric: &Fabric, node: usize) -> Result<(), Refusal> {
    let (port, name) = (PortId::new(node, 1), fabric.topology().nodes()[node].description());
    if fabric.has_stack(port) {
        return Ok(());
    }
    let what = match fabric.card(port) {
        _ if !fabric.is_powered(port) => "off",
        Some(_) => "a guest's card",
        None => "on a wire",
    };
    Err(Refusal(Errno::NODEV, format!("\"{name}\" is {what}; run the program on another node")))
}

pub(super) struct Hosts {
    directory: PathBuf,
    /// By the node that was asked for.
    hosts: BTreeMap<usize, Host>,
    watched: BTreeMap<usize, Watched>,
    /// The nodes on which something may have happened since the last delivery.
    active: Vec<usize>,
    /// The nodes whose sysfs may be out of date, and when it is next written.
    changed: BTreeSet<usize>,
    sysfs_due: Option<Instant>,
    files: SlotMap<FileId, File>,
    umad: UmadFiles,
    issm: IsSmFiles,
    verbs: VerbsFiles,
    cm: CmFiles,
}

impl Hosts {
    pub(super) fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            hosts: BTreeMap::new(),
            watched: BTreeMap::new(),
            active: Vec::new(),
            changed: BTreeSet::new(),
            sysfs_due: None,
            files: SlotMap::with_key(),
            umad: UmadFiles::default(),
            issm: IsSmFiles::default(),
            verbs: VerbsFiles::default(),
            cm: CmFiles::default(),
        }
    }

    fn host(&mut self, fabric: &Fabric, node: usize) -> &mut Host {
        self.hosts.entry(node).or_insert_with(|| {
            let machine = Machine::of(fabric, node);
            for adapter in &machine.0 {
                let generation = fabric.generation(adapter.node);
                let new = Watched { generation, hosts: BTreeSet::new() };
                self.watched.entry(adapter.node).or_insert(new).hosts.insert(node);
            }
            Host { machine, sysfs: Sysfs::new(self.directory.join(format!("host{node}"))) }
        })
    }

    /// Brings the files of a node's machine up to date, and gives the folder that has its `sys`.
    pub(super) fn root(&mut self, fabric: &mut Fabric, node: usize) -> Result<&Path> {
        let Host { machine, sysfs } = self.host(fabric, node);
        let written = sysfs.update(fabric, machine);
        written.with_context(|| format!("cannot write in {}", sysfs.root().display()))?;
        Ok(sysfs.root())
    }

    pub(super) fn has_files_on(&self, node: usize) -> bool {
        self.files.values().any(|file| file.device.node() == node)
    }

    /// The opener, the node and the kind of each.
    pub(super) fn open_files(&self) -> impl Iterator<Item = (i32, usize, &'static str)> {
        self.files.values().map(|file| {
            let kind = match file.device {
                Device::Umad(_) => "umad",
                Device::IsSm(_) => "issm",
                Device::Verbs(_) => "uverbs",
                Device::Cm(_) => "rdma_cm",
            };
            (file.opener, file.device.node(), kind)
        })
    }

    /// The process, the node and the address of each.
    pub(super) fn listeners(&self) -> impl Iterator<Item = (i32, usize, SocketAddr)> {
        let listeners = self.cm.listeners();
        listeners.map(|(file, node, address)| (self.files[file].opener, node, address))
    }

    pub(super) fn disconnect(&mut self, fabric: &mut Fabric, process: i32) -> Result<()> {
        let own = self.files.iter().filter(|(_, file)| file.opener == process);
        let own: Vec<_> = own.map(|(id, _)| id).collect();
        ensure!(
            !own.is_empty(),
            "process {process} has no device open; `clients` lists those that have"
        );
        own.into_iter().for_each(|id| self.close(fabric, id, None));
        Ok(())
    }

    /// Opens a file of `/dev/infiniband`, and gives the program's descriptor.
    pub(super) fn open(
        &mut self,
        (fabric, poller): (&mut Fabric, &Poller),
        (node, name): (usize, &str),
        may_wait: bool,
        opener: i32,
    ) -> Result<OwnedFd, Refusal> {
        let machine = &self.host(fabric, node).machine;
        let number = |kind| name.strip_prefix(kind)?.parse::<usize>().ok();
        let port = |kind| number(kind).and_then(|n| Some((n, machine.ports().nth(n)?.1)));
        let with_verbs =
            |index| machine.0.get(index).filter(|adapter: &&Adapter| adapter.has_verbs);
        let verbs = |n| Some((Device::Verbs(with_verbs(n)?.node), 'v', 192 + n));
        let cm_ports = machine.cm_ports();
        let (device, kind, minor) = number("uverbs")
            .and_then(verbs)
            .or_else(|| {
                with_verbs(0).filter(|_| name == "rdma_cm").map(|_| (Device::Cm(node), 'c', 255))
            })
            .or_else(|| port("umad").map(|(n, port)| (Device::Umad(port), 'm', n)))
            .or_else(|| port("issm").map(|(n, port)| (Device::IsSm(port), 's', 64 + n)))
            .ok_or(Refusal(Errno::NOENT, String::new()))?;
        require_stack(fabric, device.node())?;
        if matches!(device, Device::IsSm(port) if !may_wait && self.issm.is_open(port)) {
            return Err(Refusal(Errno::AGAIN, String::new()));
        }

        let no_room =
            |error| Refusal(Errno::NFILE, format!("the server cannot open another port: {error}"));
        let (socket, descriptor) = DeviceSocket::new(kind, minor).map_err(no_room)?;
        let socket = Rc::new(socket);
        let file = |id| {
            poller.watch(&socket, Source::File(id)).map_err(|_| Errno::NOMEM)?;
            match device {
                Device::Umad(port) => self.umad.open(port, id, socket.clone())?,
                Device::IsSm(port) => self.issm.open(fabric, port, id, socket.clone()),
                Device::Verbs(node) => self.verbs.open(fabric, node, id)?,
                Device::Cm(_) => self.cm.open(id, socket.clone(), cm_ports),
            }
            Ok(File { device, socket, opener })
        };
        self.files.try_insert_with_key(file).map_err(no_room)?;
        self.active.push(device.node());
        Ok(descriptor)
    }

    /// Serves the calls that wait on a file, and says whether it has closed.
    pub(super) fn serve(&mut self, fabric: &mut Fabric, id: FileId, clock: &mut Clock) -> bool {
        for _ in 0..CALL_BUDGET {
            let Some(file) = self.files.get(id) else { break };
            let (device, input) = (file.device, file.socket.receive());
            if matches!(input, Ok(Input::None)) {
                break;
            }
            // What the program sent before goes first, since a call or a close may cancel sends.
            self.advance(fabric, clock);
            let taken = self.umad.take_sends_of(fabric, id);
            if matches!(taken, Ok(true)) {
                self.advance(fabric, clock);
            }
            // A command finds the completions of all earlier work, and a busy poster starves nobody.
            if matches!(device, Device::Verbs(_)) {
                self.deliver(fabric);
            }
            self.active.push(device.node());
            let input = taken.and(input);
            let mut call = match input {
                Ok(Input::Call(call)) => call,
                ended => {
                    self.close(fabric, id, ended.err());
                    return true;
                }
            };
            let outcome = match device {
                Device::Umad(_) => self.umad.call(fabric, id, &mut call),
                Device::IsSm(_) => Err(Errno::INVAL),
                Device::Verbs(node) => self.verbs.call(fabric, node, id, &mut call),
                Device::Cm(_) => self.cm.call(fabric, id, &call),
            };
            call.answer(outcome);
        }
        false
    }

    fn close(&mut self, fabric: &mut Fabric, id: FileId, fault: Option<anyhow::Error>) {
        let Some(file) = self.files.remove(id) else { return };
        if let Some(error) = fault {
            report(format_args!("hca-sim: dropped process {}: {error}", file.opener));
        }
        match file.device {
            Device::Umad(_) => self.umad.close(fabric, id),
            Device::IsSm(port) => self.issm.close(fabric, port, id),
            Device::Verbs(node) => self.verbs.close(fabric, node, id),
            Device::Cm(_) => self.cm.close(fabric, id),
        }
    }

    /// Anything may have changed, with no packet sent.
    pub(super) fn note_control(&mut self, fabric: &mut Fabric) {
        self.active.extend(self.watched.keys());
        self.find_active(fabric);
    }

    /// Also closes the files of a node that has lost its device, as Linux does.
    fn find_active(&mut self, fabric: &mut Fabric) {
        for node in fabric.take_active_nodes() {
            let Some(watched) = self.watched.get_mut(&node) else { continue };
            self.active.push(node);
            if std::mem::replace(&mut watched.generation, fabric.generation(node))
                != watched.generation
            {
                self.umad.forget(node);
                self.issm.forget(node);
                self.verbs.forget(node);
                self.cm.forget(node);
                let lost = self.files.iter().filter(|(_, file)| file.device.node() == node);
                for id in lost.map(|(id, _)| id).collect::<Vec<_>>() {
                    self.close(fabric, id, None);
                }
            }
        }
    }

    /// Brings the fabric up to the present. No packet finds a receive missing that a program had posted.
    pub(super) fn advance(&mut self, fabric: &mut Fabric, clock: &mut Clock) {
        self.find_active(fabric);
        self.verbs.take_receives(fabric, &mut self.active);
        clock.advance(fabric);
        self.verbs.flush_memory();
        self.find_active(fabric);
    }

    pub(super) fn has_input(&self) -> bool {
        self.umad.has_input()
    }

    /// Gives the fabric what programs have put in their rings, and says whether there was anything.
    pub(super) fn take_input(&mut self, fabric: &mut Fabric) -> bool {
        let mut faults = Vec::new();
        let had_input = self.umad.take_sends(fabric, &mut self.active, &mut faults);
        faults.into_iter().for_each(|(id, error)| self.close(fabric, id, Some(error)));
        had_input
    }

    /// Tells programs what has happened on the fabric.
    pub(super) fn deliver(&mut self, fabric: &mut Fabric) {
        self.active.sort_unstable();
        self.active.dedup();
        let mut faults = Vec::new();
        for node in self.active.drain(..) {
            self.umad.deliver(fabric, node, &mut faults);
            if fabric.has_stack(PortId::new(node, 1)) {
                self.verbs.deliver(fabric, node);
                self.cm.deliver(fabric, node);
            }
            self.changed.insert(node);
        }
        faults.into_iter().for_each(|(id, error)| self.close(fabric, id, Some(error)));
    }

    /// Prepares to sleep, and says for how long that may be.
    pub(super) fn rest(&mut self, fabric: &mut Fabric) -> Option<Duration> {
        let now = Instant::now();
        if self.sysfs_due.take_if(|due| *due <= now).is_some() {
            let watched =
                std::mem::take(&mut self.changed).into_iter().map(|node| &self.watched[&node]);
            for node in watched.flat_map(|it| &it.hosts).copied().collect::<BTreeSet<_>>() {
                let before = self.hosts[&node].sysfs.changes();
                if let Err(error) = self.root(fabric, node) {
                    warning!("{error:#}");
                }
                // The counters of `ctl traffic` go on rising with no packet.
                if self.hosts[&node].sysfs.changes() != before {
                    self.changed.insert(node);
                }
            }
        }
        if !self.changed.is_empty() {
            self.sysfs_due.get_or_insert(now + SYSFS_LAG);
        }
        let is_idle = self.umad.arm() && self.active.is_empty();
        let waits = [self.sysfs_due.map(|due| due - now), self.verbs.rest()];
        if is_idle { waits.into_iter().flatten().min() } else { Some(Duration::ZERO) }
    }
}
