//! What the ports and switches of a running fabric held, in the form that JSON keeps it in.

use std::collections::BTreeMap;

use mad_core::wire::{Lid, PortInfo, SwitchInfo};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::counter::PmaCounter;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeState {
    /// The entries in the P_Key table of an end port.
    pub(crate) partition_capacity: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) switch: Option<SwitchState>,
    pub(crate) ports: Vec<PortState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SwitchState {
    pub(crate) switch_info: Bytes<{ SwitchInfo::LEN }>,
    /// The port for each LID.
    #[serde(with = "hex")]
    pub(crate) linear_forwarding: Vec<u8>,
    /// The ports for each multicast LID that has any.
    pub(crate) multicast_forwarding: BTreeMap<u16, Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PortState {
    pub(crate) number: u8,
    /// With no M_Key.
    pub(crate) port_info: Bytes<{ PortInfo::LEN }>,
    /// A rate. A switch's port 0 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) supported: Option<String>,
    /// To the last that is not 0, as are the GUIDs.
    pub(crate) pkeys: Vec<Bytes<2>>,
    /// The aliases, which follow the port's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) guids: Vec<Bytes<8>>,
    /// A table for each port by which packets come, or one for all.
    pub(crate) sl_to_vl: Vec<Bytes<8>>,
    /// By block, of those that have entries.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) vl_arbitration: BTreeMap<u16, Bytes<64>>,
    /// By name, of those that are not 0.
    pub(crate) counters: BTreeMap<String, u64>,
}

/// Bytes as they are on the wire, in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bytes<const N: usize>(pub(crate) [u8; N]);

impl<const N: usize> Bytes<N> {
    pub(crate) const ZERO: Self = Self([0; N]);

    /// Cut, or filled with zeros.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
    }
}

impl<const N: usize> Serialize for Bytes<N> {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        hex::serialize(self.0, output)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Bytes<N> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut bytes = Self::ZERO;
        let decoded = hex::decode_to_slice(String::deserialize(input)?, &mut bytes.0);
        let expected =
            |_| serde::de::Error::custom(format!("expected {} hexadecimal digits", 2 * N));
        decoded.map(|()| bytes).map_err(expected)
    }
}

impl NodeState {
    /// Says what does not fit the node.
    pub(super) fn check(&self, node: &Node) -> Result<(), String> {
        let ensure = |holds: bool, cause: &str| holds.then_some(()).ok_or_else(|| cause.to_owned());
        ensure(self.partition_capacity != 0, "`partition_capacity` is 0")?;
        ensure(self.switch.is_none() || node.is_switch(), "only a switch has `switch`")?;
        if let Some(switch) = &self.switch {
            let is_short =
                switch.linear_forwarding.len() <= usize::from(Lid::LAST_UNICAST.get()) + 1;
            ensure(is_short, "`linear_forwarding` goes beyond the unicast LIDs")?;
            for (&lid, ports) in &switch.multicast_forwarding {
                let fits =
                    Lid::new(lid).is_multicast() && ports.iter().all(|&it| it <= node.port_count());
                ensure(
                    fits,
                    "`multicast_forwarding` needs multicast LIDs, and the switch's ports",
                )?;
            }
        }
        ensure(self.ports.is_sorted_by(|a, b| a.number < b.number), "its ports are not in order")?;
        for port in &self.ports {
            let inputs = if node.is_switch() { usize::from(node.port_count()) + 1 } else { 1 };
            let checks = || {
                ensure(node.port(port.number).is_some(), "the node has no such port")?;
                ensure(port.pkeys.len() <= u16::MAX.into(), "`pkeys` has more than 65535 entries")?;
                ensure(port.guids.len() < u8::MAX.into(), "`guids` has more than 254 entries")?;
                let is_whole = [0, 1, inputs].contains(&port.sl_to_vl.len());
                ensure(is_whole, "`sl_to_vl` needs one table, or one for each port from 0")?;
                let blocks = port.vl_arbitration.keys().all(|block| (1..=4).contains(block));
                ensure(blocks, "the blocks of `vl_arbitration` are 1 to 4")?;
                port.counters.keys().try_for_each(|name| {
                    name.parse::<PmaCounter>()
                        .map(drop)
                        .map_err(|error| format!("`{name}` is unknown: {error}"))
                })
            };
            checks().map_err(|cause| format!("port {}: {cause}", port.number))?;
        }
        Ok(())
    }
}
