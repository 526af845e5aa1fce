//! A machine's `/sys/class/infiniband*` and `/dev/infiniband`, as plain files that any program can read.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::driver::PortCounter;
use mad_core::wire::{Guid, NodeType};

use super::machine::{Adapter, Machine};

const MAJOR: u32 = 231;

/// Linux's names, and the widths of the PMA's fields from which it reads them.
const COUNTERS: [(&str, PortCounter, u32); 21] = [
    ("symbol_error", PortCounter::SymbolErrors, 16),
    ("link_error_recovery", PortCounter::LinkErrorRecoveries, 8),
    ("link_downed", PortCounter::LinkDowned, 8),
    ("port_rcv_errors", PortCounter::ReceiveErrors, 16),
    ("port_rcv_remote_physical_errors", PortCounter::ReceiveRemotePhysicalErrors, 16),
    ("port_rcv_switch_relay_errors", PortCounter::ReceiveSwitchRelayErrors, 16),
    ("port_xmit_discards", PortCounter::TransmitDiscards, 16),
    ("port_xmit_constraint_errors", PortCounter::TransmitConstraintErrors, 8),
    ("port_rcv_constraint_errors", PortCounter::ReceiveConstraintErrors, 8),
    ("local_link_integrity_errors", PortCounter::LocalLinkIntegrityErrors, 4),
    ("excessive_buffer_overrun_errors", PortCounter::ExcessiveBufferOverruns, 4),
    ("VL15_dropped", PortCounter::Vl15Dropped, 16),
    ("port_xmit_wait", PortCounter::TransmitWait, 32),
    ("port_xmit_data", PortCounter::TransmitData, 64),
    ("port_rcv_data", PortCounter::ReceiveData, 64),
    ("port_xmit_packets", PortCounter::TransmitPackets, 64),
    ("port_rcv_packets", PortCounter::ReceivePackets, 64),
    ("unicast_xmit_packets", PortCounter::UnicastTransmitPackets, 64),
    ("unicast_rcv_packets", PortCounter::UnicastReceivePackets, 64),
    ("multicast_xmit_packets", PortCounter::MulticastTransmitPackets, 64),
    ("multicast_rcv_packets", PortCounter::MulticastReceivePackets, 64),
];

/// Bytes in groups of two, as a GUID or a GID is shown.
fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn guid(guid: Guid) -> String {
    grouped(&guid.get().to_be_bytes())
}

fn named(code: u8, names: &[&str]) -> String {
    format!("{code}: {}", names.get(usize::from(code)).unwrap_or(&"<unknown>"))
}

pub(super) struct Sysfs {
    root: PathBuf,
    /// What each file holds.
    written: BTreeMap<String, Vec<u8>>,
    changes: u64,
}

impl Sysfs {
    pub(super) fn new(root: PathBuf) -> Self {
        Self { root, written: BTreeMap::new(), changes: 0 }
    }

    /// The folder that has `sys` and `dev`.
    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// How many files have been written.
    pub(super) fn changes(&self) -> u64 {
        self.changes
    }

    /// Writes what has changed.
    pub(super) fn update(&mut self, fabric: &mut Fabric, machine: &Machine) -> io::Result<()> {
        self.put("infiniband_mad", "abi_version", 5)?;
        for (number, (adapter, port)) in machine.ports().enumerate() {
            for (kind, first_minor) in [("umad", 0), ("issm", 64)] {
                let name = format!("{kind}{number}");
                self.device("infiniband_mad", &name, adapter, first_minor + number)?;
                self.put(&format!("infiniband_mad/{name}"), "port", port.number())?;
            }
            self.port(fabric, adapter, port)?;
        }
        self.put("infiniband_verbs", "abi_version", 6)?;
        for (number, adapter) in machine.0.iter().enumerate().filter(|it| it.1.has_verbs) {
            let (name, device) =
                (format!("uverbs{number}"), &format!("infiniband/{}/device", adapter.name));
            self.device("infiniband_verbs", &name, adapter, 192 + number)?;
            self.put(&format!("infiniband_verbs/{name}"), "abi_version", 2)?;
            // libibverbs chooses its provider by this.
            self.put(device, "modalias", "rdma_device:Nrxe")?;
            self.put(device, "net/ib0/dev_port", 0)?;
            self.make_device_file("rdma_cm")?;
            self.put("misc/rdma_cm", "abi_version", 4)?;
        }
        machine.0.iter().try_for_each(|adapter| self.adapter(fabric, adapter))
    }

    fn device(
        &mut self,
        class: &str,
        name: &str,
        adapter: &Adapter,
        minor: usize,
    ) -> io::Result<()> {
        let folder = format!("{class}/{name}");
        self.make_device_file(name)?;
        self.put(&folder, "ibdev", &adapter.name)?;
        self.put(&folder, "dev", format!("{MAJOR}:{minor}"))
    }

    /// It is never opened, but must be a character device to a program that looks.
    fn make_device_file(&mut self, name: &str) -> io::Result<()> {
        if !self.written.contains_key(name) {
            let devices = self.root.join("dev/infiniband");
            fs::create_dir_all(&devices)?;
            symlink("/dev/null", devices.join(name))?;
            self.written.insert(name.into(), Vec::new());
        }
        Ok(())
    }

    fn adapter(&mut self, fabric: &Fabric, adapter: &Adapter) -> io::Result<()> {
        let (node, at) =
            (&fabric.topology().nodes()[adapter.node], &format!("infiniband/{}", adapter.name));
        let kind = match node.kind() {
            NodeType::SWITCH => "switch",
            NodeType::CHANNEL_ADAPTER => "CA",
            _ => "router",
        };
        self.put(at, "node_type", format!("{}: {kind}", node.kind().get()))?;
        self.put(at, "node_guid", guid(node.guid()))?;
        self.put(at, "sys_image_guid", guid(node.system_guid()))?;
        self.put(at, "fw_ver", env!("CARGO_PKG_VERSION"))?;
        self.put(at, "hw_rev", 0)?;
        self.put(at, "board_id", "hca-sim")?;
        self.put(at, "hca_type", format!("hca-sim {}", node.device_id()))?;
        self.put_bytes(at, "node_desc", node.description().text().into())
    }

    fn port(&mut self, fabric: &mut Fabric, adapter: &Adapter, port: PortId) -> io::Result<()> {
        let (info, rate) = (fabric.port_info(port), fabric.link_rate(port));
        let at = &format!("infiniband/{}/ports/{}", adapter.name, port.number());
        let states = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
        let physical_states = [
            "<unknown>",
            "Sleep",
            "Polling",
            "Disabled",
            "PortConfigurationTraining",
            "LinkUp",
            "LinkErrorRecovery",
            "Phy Test",
        ];
        let gigabits = rate.nominal_gigabits();
        let half = if gigabits == 2 { ".5" } else { "" };
        let lanes = rate.width().lanes();
        self.put(at, "rate", format!("{gigabits}{half} Gb/sec ({lanes}X {})", rate.speed()))?;
        self.put(at, "state", named(info.state().get(), &states))?;
        self.put(at, "phys_state", named(info.physical_state().get(), &physical_states))?;
        self.put(at, "lid", format!("{:#x}", info.lid().get()))?;
        self.put(at, "lid_mask_count", info.lmc())?;
        self.put(at, "sm_lid", format!("{:#x}", info.sm_lid().get()))?;
        self.put(at, "sm_sl", info.sm_service_level())?;
        self.put(at, "cap_mask", format!("{:#010x}", info.capabilities().bits()))?;
        self.put(at, "link_layer", "InfiniBand")?;
        for index in 0..info.guid_capacity() {
            let gid = fabric.gid(port, index).unwrap_or_default();
            self.put(at, format!("gids/{index}"), grouped(&gid.octets()))?;
        }
        for (index, pkey) in (0..).map_while(|index| fabric.pkey(port, index)).enumerate() {
            self.put(at, format!("pkeys/{index}"), format!("{:#06x}", pkey.get()))?;
        }
        COUNTERS.iter().try_for_each(|&(name, counter, bits)| {
            let value = fabric.counter(port, counter).min(u64::MAX >> (64 - bits));
            self.put(at, format!("counters/{name}"), value)
        })
    }

    fn put(&mut self, folder: &str, name: impl Display, value: impl Display) -> io::Result<()> {
        self.put_bytes(folder, name, value.to_string().into())
    }

    fn put_bytes(&mut self, folder: &str, name: impl Display, mut line: Vec<u8>) -> io::Result<()> {
        let name = format!("{folder}/{name}");
        line.push(b'\n');
        let old = self.written.get(&name);
        if old == Some(&line) {
            return Ok(());
        }
        let path = self.root.join("sys/class").join(&name);
        if old.is_none() {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, &line)?;
        } else {
            // A reader must see the old value or the new.
            fs::write(self.root.join("next"), &line)?;
            fs::rename(self.root.join("next"), path)?;
        }
        self.written.insert(name, line);
        self.changes += 1;
        Ok(())
    }
}
