//! Generates fat trees.
//!
//! OpenSM's ftree engine wants the switches of one level to be cabled alike, and every leaf to
//! have a host. So all pods have the same number of leaves, and hosts are spread evenly.

use mad_core::wire::{Guid, Lid, NodeDescription, NodeType};

use super::{Builder, LinkRate, LinkSpeed, LinkWidth, Node, PortId, Topology, TopologyError};

const RATE: LinkRate = LinkRate::new(LinkWidth::X4, LinkSpeed::Edr);
/// Policy: the port counts to choose from, narrowest first.
const RADIXES: [u8; 7] = [36, 40, 48, 64, 80, 128, 144];
const LIDS: usize = Lid::LAST_UNICAST.get() as usize;

const MELLANOX: u32 = 0x2c9;
const CONNECTX_4: u16 = 0x1013;
const SWITCH_IB: u16 = 0xcb20;

impl Topology {
    /// A non-blocking fat tree of 4xEDR links, with one-port hosts `host1`, `host2` and so on.
    ///
    /// Switches are `leaf1`, `spine1`, `core1` and so on. With 36 ports each, one level holds 36
    /// hosts, two hold 648 and three 11,664; larger trees have wider switches. No LIDs are set.
    ///
    /// # Errors
    ///
    /// If `hosts` is 0, or the hosts and switches need more than a subnet's 49,151 LIDs.
    pub fn fat_tree(hosts: usize) -> Result<Self, TopologyError> {
        let Some(shape) = Shape::fitting(hosts) else {
            let most = (1..LIDS).rev().find(|&hosts| Shape::fitting(hosts).is_some()).unwrap_or(1);
            return Err(TopologyError::new(format!(
                "a fat tree has 1 to {most} hosts, not {hosts}: \
                 its hosts and switches share {LIDS} LIDs"
            )));
        };
        shape.build()
    }
}

/// A pod is a set of leaves and spines in which every leaf is linked to every spine. Each spine
/// of a pod leads up to a group of cores, which it shares with its like in the other pods.
struct Shape {
    hosts: usize,
    radix: u8,
    pods: usize,
    leaves_per_pod: usize,
    spines_per_pod: usize,
    cores_per_group: usize,
}

impl Shape {
    fn fitting(hosts: usize) -> Option<Self> {
        if !(1..LIDS).contains(&hosts) {
            return None;
        }
        RADIXES
            .into_iter()
            .filter_map(|radix| Self::with_radix(hosts, radix))
            .find(|shape| hosts + shape.leaves() + shape.spines() + shape.cores() <= LIDS)
    }

    fn with_radix(hosts: usize, radix: u8) -> Option<Self> {
        let ports = usize::from(radix);
        let half = ports / 2;
        // The fewest switches that take all the uplinks of `below` others in equal bundles.
        let above = |below: usize| {
            (1..=half).find(|&count| half.is_multiple_of(count) && below * (half / count) <= ports)
        };
        let leaves = hosts.div_ceil(half);
        let (pods, leaves_per_pod, spines_per_pod, cores_per_group) = if hosts <= ports {
            (1, 1, 0, 0)
        } else if let Some(spines) = above(leaves) {
            (1, leaves, spines, 0)
        } else {
            let pods = leaves.div_ceil(half);
            (pods, leaves.div_ceil(pods), half, above(pods)?)
        };
        Some(Self { hosts, radix, pods, leaves_per_pod, spines_per_pod, cores_per_group })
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

    fn build(&self) -> Result<Topology, TopologyError> {
        let mut builder = Builder::default();
        let switch = (NodeType::SWITCH, self.radix, SWITCH_IB);
        let host = (NodeType::CHANNEL_ADAPTER, 1, CONNECTX_4);
        let leaves = add_level(&mut builder, "leaf", 1, self.leaves(), switch)?;
        let spines = add_level(&mut builder, "spine", 2, self.spines(), switch)?;
        let cores = add_level(&mut builder, "core", 3, self.cores(), switch)?;
        let mut hosts = add_level(&mut builder, "host", 0, self.hosts, host)?.into_iter();

        for (position, &leaf) in leaves.iter().enumerate() {
            let share = hosts.len().div_ceil(leaves.len() - position);
            for (number, host) in (1..=self.radix).zip(hosts.by_ref().take(share)) {
                builder.link(PortId::new(leaf, number), PortId::new(host, 1), RATE)?;
            }
        }
        if !spines.is_empty() {
            let pods = leaves.chunks(self.leaves_per_pod).zip(spines.chunks(self.spines_per_pod));
            for (leaves, spines) in pods {
                self.link_levels(&mut builder, leaves, spines)?;
            }
        }
        if !cores.is_empty() {
            for (position, group) in cores.chunks(self.cores_per_group).enumerate() {
                let alike = spines[position..].iter().step_by(self.spines_per_pod);
                self.link_levels(&mut builder, &alike.copied().collect::<Vec<_>>(), group)?;
            }
        }
        builder.build()
    }

    /// Spreads the upper half of each lower switch's ports evenly over the upper switches.
    fn link_levels(
        &self,
        builder: &mut Builder,
        lower: &[usize],
        upper: &[usize],
    ) -> Result<(), TopologyError> {
        let half = usize::from(self.radix / 2);
        let bundle = half / upper.len();
        for (position, &switch) in lower.iter().enumerate() {
            for uplink in 0..half {
                // Neither number exceeds the radix.
                let up = (half + uplink + 1) as u8;
                let down = (position * bundle + uplink % bundle + 1) as u8;
                let above = PortId::new(upper[uplink / bundle], down);
                builder.link(PortId::new(switch, up), above, RATE)?;
            }
        }
        Ok(())
    }
}

fn add_level(
    builder: &mut Builder,
    name: &str,
    level: u64,
    count: usize,
    (kind, port_count, device_id): (NodeType, u8, u16),
) -> Result<Vec<usize>, TopologyError> {
    let add = |number: u64| {
        let guid = Guid::new(u64::from(MELLANOX) << 40 | level << 32 | number << 8);
        let description = NodeDescription::new(format!("{name}{number}")).unwrap_or_default();
        let node = Node::new(kind, guid, port_count).with_description(description);
        builder.add(node.with_vendor_id(MELLANOX).with_device_id(device_id))
    };
    (1..).take(count).map(add).collect()
}
