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

/// Policy: all files together. A full subnet is about 40 MiB, and twice that in UTF-16.
pub(super) const MAX_BYTES: u64 = 256 << 20;
/// Policy: ibnetdiscover's longest line has about 250 bytes.
pub(super) const MAX_LINE_BYTES: usize = 1 << 16;
/// Policy: a node's name, an alias or a module. ibsim keeps 64 bytes.
pub(super) const MAX_NAME_BYTES: usize = 255;
/// Policy: includes within includes.
pub(super) const MAX_INCLUDE_DEPTH: usize = 16;
/// Policy: includes in all, since a few files that repeat each other multiply.
pub(super) const MAX_INCLUDES: usize = 4096;
/// Policy: `do` lines.
pub(super) const MAX_COMMANDS: usize = 1 << 16;
/// Policy: what follows a `do`, which is a name and a few numbers.
pub(super) const MAX_COMMAND_BYTES: usize = 1024;
