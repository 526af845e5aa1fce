//! Bounds on what is loaded. `docs/topologies.md` lists them.

/// Protocol: port 255 stands for "no route" in a forwarding table.
pub(super) const MAX_PORT_NUMBER: u8 = 254;
/// Protocol: the LMC has three bits.
pub(super) const MAX_LMC: u8 = 7;

/// Policy: a subnet has LIDs for 49,151 nodes.
pub(super) const MAX_NODES: usize = 1 << 16;
/// Policy: keeps a short file of very wide switches from filling the memory.
pub(super) const MAX_PORTS: usize = 1 << 21;
/// Policy: warnings beyond these are only counted.
pub(super) const MAX_WARNINGS: usize = 1000;
