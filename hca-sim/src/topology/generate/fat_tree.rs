//! Fat trees, and rail-optimised ones.
//!
//! OpenSM's ftree engine wants the switches of one level to be cabled alike, and every leaf to
//! have a host. So all pods have the same number of leaves, and hosts are spread evenly.

use mad_core::wire::NodeType;

use super::{DEFAULT_RATE, Generator, HOST_LEVEL, LIDS, ensure, guid};
use crate::topology::error::Result;
use crate::topology::limits::MAX_PORT_NUMBER;
use crate::topology::{LinkRate, PortId, Topology, TopologyError};

/// Policy: the port counts to choose from, narrowest first.
const RADIXES: [u8; 7] = [36, 40, 48, 64, 80, 128, 144];

impl Topology {
    /// A non-blocking fat tree of 4xEDR links, with one-port hosts `host1`, `host2` and so on.
    ///
    /// Switches are `leaf1`, `spine1`, `core1` and so on. With 36 ports each, one level holds 36
    /// hosts, two hold 648 and three 11,664; larger trees have wider switches. No LIDs are set.
    ///
    /// # Errors
    ///
    /// If `hosts` is 0, or the hosts and switches need more than a subnet's 49,151 LIDs.
    pub fn fat_tree(hosts: usize) -> Result<Self> {
        FatTree::new(hosts).build()
    }
}

/// A [fat tree](Topology::fat_tree) with settings of your own.
///
/// ```
/// use hca_sim::topology::FatTree;
///
/// let tree = FatTree::new(64).rails(8).radix(64).rate("4xNDR".parse()?).build()?;
/// assert!(tree.find("host64 mlx5_7").is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct FatTree {
    hosts: usize,
    radix: Option<u8>,
    rate: LinkRate,
    oversubscription: u8,
    rails: u8,
}

impl FatTree {
    /// A tree for this many machines.
    pub const fn new(hosts: usize) -> Self {
        Self { hosts, radix: None, rate: DEFAULT_RATE, oversubscription: 1, rails: 1 }
    }

    /// Sets the ports of a switch. By default they are the fewest from 36 that hold the hosts.
    pub const fn radix(self, ports: u8) -> Self {
        Self { radix: Some(ports), ..self }
    }

    /// Sets the rate of every link. The default is 4xEDR.
    pub const fn rate(self, rate: LinkRate) -> Self {
        Self { rate, ..self }
    }

    /// Sets how many hosts a leaf takes for each of its uplinks. The default is 1.
    pub const fn oversubscription(self, oversubscription: u8) -> Self {
        Self { oversubscription, ..self }
    }

    /// Sets the adapters in a machine. With more than the default of 1 they are `host1 mlx5_0` and so
    /// on, share a system GUID, and each goes to a leaf that has only adapters of its number.
    pub const fn rails(self, rails: u8) -> Self {
        Self { rails, ..self }
    }

    /// Generates it.
    ///
    /// # Errors
    ///
    /// If a setting is 0, or the hosts do not fit in three levels of such switches and 49,151 LIDs.
    pub fn build(&self) -> Result<Topology> {
        let is_radix = self.radix.is_none_or(|radix| (4..=MAX_PORT_NUMBER).contains(&radix));
        ensure(is_radix, format!("a fat tree's switches have 4 to {MAX_PORT_NUMBER} ports"))?;
        ensure(
            self.rails != 0 && self.oversubscription != 0,
            "the rails and the oversubscription are at least 1",
        )?;
        if let Some(shape) = self.shape() {
            return shape.build(self);
        }
        let most = (1..LIDS).rev().find(|&hosts| Self { hosts, ..*self }.shape().is_some());
        Err(TopologyError::new(match most {
            Some(most) => format!(
                "a fat tree has 1 to {most} hosts, not {}: it has three levels at most, and \
                 its hosts and switches share {LIDS} LIDs",
                self.hosts
            ),
            None => {
                "its switches have too few ports for these rails and this oversubscription".into()
            }
        }))
    }

    fn shape(&self) -> Option<Shape> {
        (1..LIDS).contains(&self.hosts).then_some(())?;
        let adapters = self.hosts * usize::from(self.rails);
        let radixes = if self.radix.is_some() { self.radix.as_slice() } else { &RADIXES };
        let mut shapes = radixes.iter().filter_map(|&radix| Shape::new(self, radix));
        shapes.find(|shape| adapters + shape.leaves() + shape.spines() + shape.cores() <= LIDS)
    }
}

/// A pod is a set of leaves and spines in which every leaf is linked to every spine. Each spine
/// of a pod leads up to a group of cores, which it shares with its like in the other pods.
struct Shape {
    radix: u8,
    /// Those of a leaf.
    uplinks: usize,
    pods: usize,
    leaves_per_pod: usize,
    spines_per_pod: usize,
    cores_per_group: usize,
}

impl Shape {
    fn new(tree: &FatTree, radix: u8) -> Option<Self> {
        let (ports, rails, ratio) =
            (usize::from(radix), usize::from(tree.rails), usize::from(tree.oversubscription));
        let (half, uplinks) = (ports / 2, Some(ports / (ratio + 1)).filter(|&it| it != 0)?);
        // The fewest switches that take all the uplinks of `below` others in equal bundles.
        let above = |below: usize, uplinks: usize| {
            (1..=uplinks)
                .find(|&count| uplinks.is_multiple_of(count) && below * (uplinks / count) <= ports)
        };
        // A unit has a leaf for each rail, and the machines that fill them.
        let units = tree.hosts.div_ceil(uplinks * ratio);
        let (pods, leaves_per_pod, spines_per_pod, cores_per_group) =
            if rails == 1 && tree.hosts <= ports {
                (1, 1, 0, 0)
            } else if let Some(spines) = above(units * rails, uplinks) {
                (1, units * rails, spines, 0)
            } else {
                let pods = units.div_ceil(Some(half / rails).filter(|&it| it != 0)?);
                (pods, units.div_ceil(pods) * rails, uplinks, above(pods, half)?)
            };
        Some(Self { radix, uplinks, pods, leaves_per_pod, spines_per_pod, cores_per_group })
    }

    fn leaves(&self) -> usize {
        self.pods * self.leaves_per_pod
    }

    fn spines(&self) -> usize {
        self.pods * self.spines_per_pod
    }

    fn cores(&self) -> usize {
        self.spines_per_pod * self.cores_per_group
    }

    fn build(&self, tree: &FatTree) -> Result<Topology> {
        let mut generator = Generator::new(tree.rate);
        let mut add_level = |level, name, count| {
            generator.add_switches(
                level,
                self.radix,
                (1..=count).map(|number| format!("{name}{number}")),
            )
        };
        let leaves = add_level(1, "leaf", self.leaves())?;
        let (spines, cores) =
            (add_level(2, "spine", self.spines())?, add_level(3, "core", self.cores())?);

        let (rails, mut machines) = (usize::from(tree.rails), 0..tree.hosts);
        for (position, unit) in leaves.chunks(rails).enumerate() {
            let share = machines.len().div_ceil(leaves.len() / rails - position);
            for (number, machine) in (1..=self.radix).zip(machines.by_ref().take(share)) {
                for (rail, &leaf) in unit.iter().enumerate() {
                    let device = if rails == 1 { String::new() } else { format!(" mlx5_{rail}") };
                    let [own, first] =
                        [rail, 0].map(|rail| guid(HOST_LEVEL, machine * rails + rail));
                    let host = generator.node(
                        NodeType::CHANNEL_ADAPTER,
                        own,
                        1,
                        &format!("host{}{device}", machine + 1),
                    );
                    generator.add_host(host.with_system_guid(first), PortId::new(leaf, number))?;
                }
            }
        }
        if !spines.is_empty() {
            let pods = leaves.chunks(self.leaves_per_pod).zip(spines.chunks(self.spines_per_pod));
            for (leaves, spines) in pods {
                self.link_levels(&mut generator, leaves, spines, self.uplinks)?;
            }
        }
        if !cores.is_empty() {
            for (position, group) in cores.chunks(self.cores_per_group).enumerate() {
                let alike: Vec<_> =
                    spines[position..].iter().step_by(self.spines_per_pod).copied().collect();
                self.link_levels(&mut generator, &alike, group, usize::from(self.radix / 2))?;
            }
        }
        generator.build()
    }

    /// Spreads the last ports of each lower switch evenly over the upper switches.
    fn link_levels(
        &self,
        generator: &mut Generator,
        lower: &[usize],
        upper: &[usize],
        uplinks: usize,
    ) -> Result<()> {
        let bundle = uplinks / upper.len();
        for (position, &switch) in lower.iter().enumerate() {
            for uplink in 0..uplinks {
                // Neither number exceeds the radix.
                let up = (usize::from(self.radix) - uplinks + uplink + 1) as u8;
                let down = (position * bundle + uplink % bundle + 1) as u8;
                generator
                    .link(PortId::new(switch, up), PortId::new(upper[uplink / bundle], down))?;
            }
        }
        Ok(())
    }
}
