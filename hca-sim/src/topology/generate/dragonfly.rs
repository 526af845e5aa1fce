//! Dragonflies.

use super::{DEFAULT_RATE, Generator, ensure};
use crate::topology::error::Result;
use crate::topology::{LinkRate, PortId, Topology};

/// Groups in which every switch is linked to every other, and cables between every two groups.
/// Switches are `group1-switch1` and so on, and hosts `host1` and so on.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dragonfly {
    groups: u16,
    switches: u8,
    hosts: u8,
    global_links: u8,
    rate: LinkRate,
}

impl Dragonfly {
    /// So many groups of so many switches, each with so many hosts.
    pub const fn new(groups: u16, switches: u8, hosts: u8) -> Self {
        Self { groups, switches, hosts, global_links: 1, rate: DEFAULT_RATE }
    }

    /// Sets the cables between two groups, which their switches take in turn. The default is 1.
    pub const fn global_links(self, global_links: u8) -> Self {
        Self { global_links, ..self }
    }

    /// Sets the rate of every link. The default is 4xEDR.
    pub const fn rate(self, rate: LinkRate) -> Self {
        Self { rate, ..self }
    }

    /// Generates it.
    ///
    /// # Errors
    ///
    /// If a number is 0, a switch would need more than 254 ports, or the nodes more than 49,151 LIDs.
    pub fn build(&self) -> Result<Topology> {
        let (groups, size, links) =
            (usize::from(self.groups), usize::from(self.switches), usize::from(self.global_links));
        ensure(groups * size * links != 0, "there must be a group, a switch and a global link")?;
        let trunks = size - 1 + ((groups - 1) * links).div_ceil(size);
        let name = |index: usize| format!("group{}-switch{}", index / size + 1, index % size + 1);
        let mut generator = Generator::new(self.rate);
        let switches = generator.add_edge_switches((groups * size, self.hosts, trunks), name)?;

        let mut last_ports = vec![self.hosts; switches.len()];
        let mut link = |ends: [usize; 2]| {
            let [a, b] = ends.map(|switch| {
                last_ports[switch] += 1;
                PortId::new(switches[switch], last_ports[switch])
            });
            generator.link(a, b)
        };
        for switch in 0..groups * size {
            (switch + 1..(switch / size + 1) * size).try_for_each(|other| link([switch, other]))?;
        }
        let mut taken = vec![0; groups];
        for pair in
            (0..groups).flat_map(|first| (first + 1..groups).map(move |second| [first, second]))
        {
            for _ in 0..links {
                link(pair.map(|group| {
                    taken[group] += 1;
                    group * size + (taken[group] - 1) % size
                }))?;
            }
        }
        generator.build()
    }
}
