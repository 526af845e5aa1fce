//! `hca-soft` as a node's device.

use std::fmt;

use hca_soft::{Hca, InfiniBand, Phy, Phys, Tables};
use mad_core::Instant;
use mad_core::driver::{Driver, Management};

use crate::device::Device;
use crate::device::chip::Chip;
use crate::device::phy::SimPhy;

type Storage = Tables<64, 2048, 256, 4, 64, 64>;

/// The chip's ports, through one [`SimPhy`] that is turned to each.
struct Ports(SimPhy);

impl Phys for Ports {
    fn port(&mut self, number: u8) -> Option<&mut dyn Phy> {
        self.0.chip().has_port(number).then(|| self.0.on_port(number) as _)
    }
}

/// The software HCA of `hca-soft` on a host's first two ports, for
/// [`Fabric::plug`](crate::Fabric::plug). It has 64 QPs, 2,048 work requests, 256 regions and 64 MiB
/// for those that it allocates.
///
/// ```
/// use hca_sim::{Fabric, SoftHca, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
/// let host = fabric.find("host2")?;
/// fabric.plug(host, SoftHca::new)?;
/// fabric.bring_up()?;
/// assert!(fabric.verbs(host).limits().has_path_migration());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SoftHca {
    hca: Hca<InfiniBand<Ports>, Box<Storage>, Vec<u8>>,
    now: Instant,
}

impl SoftHca {
    /// The HCA on this chip, with the GUIDs and the name that the topology gives the node.
    pub fn new(mut chip: Chip) -> Self {
        let (name, seed) = (chip.node_description(), chip.port_mut(1).random() as u32);
        let ports: Vec<_> =
            chip.end_ports().take(2).map(|port| (port, chip.node_info(port))).collect();
        let mut link = InfiniBand::new(Ports(SimPhy::new(chip)), ports[0].1.node_guid());
        link.set_description(name);
        for (number, node) in ports {
            link.set_port_guid(number, node.port_guid());
        }
        Self {
            hca: Hca::new(link, Box::new(Storage::EMPTY), vec![0; 64 << 20], seed),
            now: Instant::ZERO,
        }
    }
}

impl fmt::Debug for SoftHca {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SoftHca").field(self.chip()).finish()
    }
}

impl Device for SoftHca {
    fn chip(&self) -> &Chip {
        self.hca.link().phy().0.chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.hca.link_mut().phy_mut().0.chip_mut()
    }

    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(&mut self.hca)
    }

    fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    fn run(&mut self) -> bool {
        self.hca.poll(self.now) != 0
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.hca.next_deadline()
    }
}
