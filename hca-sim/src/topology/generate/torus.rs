//! Tori.

use super::{DEFAULT_RATE, Generator, guid};
use crate::topology::error::Result;
use crate::topology::{LinkRate, PortId, Topology};

/// Switches in rings along three axes. They are `switch-0-0-0` and so on, and hosts `host1` and so
/// on. After its hosts a switch has a port up and a port down for each axis.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Torus {
    sizes: [u8; 3],
    hosts: u8,
    rate: LinkRate,
}

impl Torus {
    /// So many switches along each axis, each with so many hosts. An axis of 2 has one cable.
    pub const fn new(sizes: [u8; 3], hosts: u8) -> Self {
        Self { sizes, hosts, rate: DEFAULT_RATE }
    }

    /// Sets the rate of every link. The default is 4xEDR.
    pub const fn rate(self, rate: LinkRate) -> Self {
        Self { rate, ..self }
    }

    /// The size of each axis, and how far apart the indices of neighbours on it are.
    fn axes(&self) -> [(usize, usize); 3] {
        let [x, y, z] = self.sizes.map(usize::from);
        [(x, y * z), (y, z), (z, 1)]
    }

    /// Generates it.
    ///
    /// # Errors
    ///
    /// If a number is 0, a switch would need more than 254 ports, or the nodes more than 49,151 LIDs.
    pub fn build(&self) -> Result<Topology> {
        let (axes, mut generator) = (self.axes(), Generator::new(self.rate));
        let name = |index: usize| {
            let [x, y, z] = axes.map(|(size, stride)| index / stride % size);
            format!("switch-{x}-{y}-{z}")
        };
        let count = axes.iter().map(|(size, _)| size).product();
        let switches = generator.add_edge_switches((count, self.hosts, 6), name)?;
        for index in 0..count {
            for (axis, (size, stride)) in (0..).zip(axes) {
                let (place, up) = (index / stride % size, self.hosts + 2 * axis + 1);
                if place + 1 < size || size > 2 {
                    let next = index - place * stride + (place + 1) % size * stride;
                    generator.link(
                        PortId::new(switches[index], up),
                        PortId::new(switches[next], up + 1),
                    )?;
                }
            }
        }
        generator.build()
    }

    /// The file that OpenSM's `torus-2QoS` engine needs as its `--torus_config`.
    pub fn opensm_config(&self) -> String {
        let sizes = self.sizes.map(|size| format!("{size}{}", if size == 2 { "m" } else { "" }));
        let mut text = format!("torus {}\n", sizes.join(" "));
        for (name, (size, stride)) in ["x", "y", "z"].into_iter().zip(self.axes()) {
            let seeds = [(size > 1, "p", 1), (size > 2, "m", size.saturating_sub(1))];
            for (_, way, place) in seeds.into_iter().filter(|seed| seed.0) {
                text += &format!("{name}{way}_link {} {}\n", guid(1, 0), guid(1, place * stride));
            }
        }
        // Port 0 counts as a host's.
        text + &format!("portgroup_max_ports {}\n", (usize::from(self.hosts) + 1).max(16))
    }
}
