//! What the software SMA and PMA need from a device.

use super::PortEvent;
use crate::wire::{
    Gid, GuidInfo, NodeDescription, NodeInfo, Notice, PKey, PKeyTable, PortInfo, Status, SwitchInfo,
};

/// The registers and tables of a node whose firmware has no SMA or PMA.
///
/// The device only stores and acts. The agents check keys, port numbers, block numbers and
/// values first, against the capacities that the device states here.
///
/// | The agents do | The device does |
/// |---|---|
/// | Check the M_Key, its lease and its protection level | Keeps each port's `PortInfo` |
/// | Check port numbers and block numbers | Keeps 64-byte blocks of tables |
/// | Check the values of a Set, and change nothing if one is invalid | Hears which field it was, in `set_refused` |
/// | Work out what a Set changes, and which events follow | Changes the link, and queues the events for `poll_event` |
/// | Send traps until they are repressed | Offers a `Notice` when a link or a capability changes |
/// | Stop each counter at the width of its field | Counts in 64 bits |
///
/// An adapter's ports can be in different subnets. An SMP that names another port needs the M_Keys
/// of both, and a Set that does so is answered as a Get, as in Linux's `qib` driver.
pub trait Management {
    /// The node, with the port GUID of this end port.
    fn node_info(&self, port: u8) -> NodeInfo;

    /// The node's name.
    fn node_description(&self) -> NodeDescription;

    /// A port as it is now, with the M_Key and every other field that was last set.
    fn port_info(&self, port: u8) -> PortInfo;

    /// Stores a changed copy of [`port_info`](Self::port_info) and acts on what differs. A new
    /// state of Down, or physical state of Polling, retrains the link; Disabled turns it off.
    fn set_port_info(&mut self, port: u8, info: &PortInfo);

    /// Keeps an event that a Set has caused, to give from
    /// [`poll_event`](super::Driver::poll_event). [`PortEvents`](super::PortEvents) holds them.
    fn raise(&mut self, port: u8, event: PortEvent);

    /// Copies one block of a table into `data`, 64 bytes that start as zeros.
    ///
    /// # Errors
    ///
    /// The status to answer with, such as [`Status::UNSUPPORTED_ATTRIBUTE`].
    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status>;

    /// Stores one block of a table.
    ///
    /// # Errors
    ///
    /// The status to answer with.
    fn write_block(&mut self, block: Block, data: &[u8]) -> Result<(), Status>;

    /// The switch's settings; by default, as on an adapter, none.
    fn switch_info(&self) -> Option<SwitchInfo> {
        None
    }

    /// Stores a changed copy of [`switch_info`](Self::switch_info).
    fn set_switch_info(&mut self, info: &SwitchInfo) {
        let _ = info;
    }

    /// Removes and gives a notice that this end port should send as a trap. The SMA fills in the
    /// issuer and the producer. By default there are none.
    fn take_notice(&mut self, port: u8) -> Option<Notice> {
        let _ = port;
        None
    }

    /// Keeps a notice for [`take_notice`](Self::take_notice) to give. The SMA of one port of an
    /// adapter tells that of another in this way that its M_Key was violated, which starts its
    /// lease and its trap. A switch, and an adapter with one port, are never given one.
    fn queue_notice(&mut self, port: u8, notice: &Notice) {
        let _ = (port, notice);
    }

    /// Hears which field made the SMA refuse a Set of this port's PortInfo, or of SwitchInfo as
    /// port 0. The answer has only [`Status::INVALID_FIELD`], so this is the place to log it.
    fn set_refused(&mut self, port: u8, field: InvalidField) {
        let _ = (port, field);
    }

    /// A counter at its full width; by default 0.
    fn counter(&self, port: u8, counter: PortCounter) -> u64 {
        let _ = (port, counter);
        0
    }

    /// Sets a counter to 0.
    fn clear_counter(&mut self, port: u8, counter: PortCounter) {
        let _ = (port, counter);
    }
}

pub(super) fn gid(device: &dyn Management, port: u8, index: u8) -> Option<Gid> {
    const ENTRIES: u8 = GuidInfo::ENTRIES as u8;
    let info = device.port_info(port);
    if index >= info.guid_capacity().max(1) {
        return None;
    }
    let mut block = GuidInfo::default();
    let guid = if index == 0 {
        device.node_info(port).port_guid()
    } else {
        let place = Block::Guids { port, index: (index / ENTRIES).into() };
        device.read_block(place, block.as_bytes_mut()).ok()?;
        block.entry((index % ENTRIES).into())?
    };
    Some(if guid.get() == 0 { Gid::default() } else { Gid::new(info.gid_prefix(), guid) })
}

pub(super) fn pkey(device: &dyn Management, port: u8, index: u16) -> Option<PKey> {
    const ENTRIES: u16 = PKeyTable::ENTRIES as u16;
    if index >= device.node_info(port).partition_capacity() {
        return None;
    }
    let mut block = PKeyTable::default();
    device.read_block(Block::PKeys { port, index: index / ENTRIES }, block.as_bytes_mut()).ok()?;
    block.entry((index % ENTRIES).into())
}

code! {
    /// The field for which the SMA refused a Set. It prints as the rule that the value broke.
    pub struct InvalidField(u8) {
        LID = 1, "LID is above the unicast range";
        SM_LID = 2, "MasterSMLID is above the unicast range";
        WIDTH_ENABLED = 3, "LinkWidthEnabled is not within LinkWidthSupported";
        SPEED_ENABLED = 4, "LinkSpeedEnabled is not within LinkSpeedSupported";
        EXTENDED_SPEED_ENABLED = 5, "LinkSpeedExtEnabled is not within LinkSpeedExtSupported";
        EXTENDED_SPEED2_ENABLED = 6, "LinkSpeedExtEnabled2 is not within LinkSpeedExtSupported2";
        NEIGHBOR_MTU = 7, "NeighborMTU is above MTUCap";
        OPERATIONAL_VLS = 8, "OperationalVLs is above VLCap";
        STATE = 9, "PortState is not Down, Armed after Initialize, or Active after Armed";
        PHYSICAL_STATE = 10, "PortPhysicalState is not Sleep, Polling or Disabled";
        LINK_DOWN_DEFAULT_STATE = 11, "LinkDownDefaultState is not Sleep or Polling";
        LINEAR_TOP = 12, "LinearFDBTop is not below LinearFDBCap";
    }
}

/// One block of one of a node's tables. Its bytes are those of the attribute of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Block {
    /// [`GuidInfo`](crate::wire::GuidInfo).
    #[non_exhaustive]
    Guids {
        /// The end port.
        port: u8,
        /// The block.
        index: u16,
    },
    /// [`PKeyTable`](crate::wire::PKeyTable).
    #[non_exhaustive]
    PKeys {
        /// The port.
        port: u8,
        /// The block.
        index: u16,
    },
    /// [`SlToVlTable`](crate::wire::SlToVlTable).
    #[non_exhaustive]
    SlToVl {
        /// The port at which packets arrive; 0 on an adapter.
        input: u8,
        /// The port by which they leave.
        output: u8,
    },
    /// [`VlArbitrationTable`](crate::wire::VlArbitrationTable).
    #[non_exhaustive]
    VlArbitration {
        /// The port.
        port: u8,
        /// The block, 1 to 4.
        index: u16,
    },
    /// [`LinearForwardingTable`](crate::wire::LinearForwardingTable).
    #[non_exhaustive]
    LinearForwarding {
        /// The block.
        index: u16,
    },
    /// [`MulticastForwardingTable`](crate::wire::MulticastForwardingTable).
    #[non_exhaustive]
    MulticastForwarding {
        /// The block.
        index: u16,
        /// The group of 16 ports.
        position: u8,
    },
    /// [`MlnxExtPortInfo`](crate::wire::MlnxExtPortInfo).
    #[non_exhaustive]
    MlnxExtPortInfo {
        /// The port.
        port: u8,
    },
}

named! {
    /// A counter that the PMA reports, with the name that perfquery prints.
    #[derive(PartialOrd, Ord)]
    pub enum PortCounter {
        /// Minor errors on the lanes.
        SymbolErrors = "SymbolErrorCounter",
        /// Times that the link recovered from errors.
        LinkErrorRecoveries = "LinkErrorRecoveryCounter",
        /// Times that the link went down.
        LinkDowned = "LinkDownedCounter",
        /// Packets that arrived damaged or malformed.
        ReceiveErrors = "PortRcvErrors",
        /// Packets that arrived marked as bad.
        ReceiveRemotePhysicalErrors = "PortRcvRemotePhysicalErrors",
        /// Packets that the switch could not forward.
        ReceiveSwitchRelayErrors = "PortRcvSwitchRelayErrors",
        /// Packets discarded because the port was down or congested.
        TransmitDiscards = "PortXmitDiscards",
        /// Packets not sent because of their partition.
        TransmitConstraintErrors = "PortXmitConstraintErrors",
        /// Packets not accepted because of their partition.
        ReceiveConstraintErrors = "PortRcvConstraintErrors",
        /// Times that physical errors passed their threshold.
        LocalLinkIntegrityErrors = "LocalLinkIntegrityErrors",
        /// Times that overruns passed their threshold.
        ExcessiveBufferOverruns = "ExcessiveBufferOverrunErrors",
        /// SMPs dropped for want of a buffer.
        Vl15Dropped = "VL15Dropped",
        /// 4-byte words sent.
        TransmitData = "PortXmitData",
        /// 4-byte words received.
        ReceiveData = "PortRcvData",
        /// Packets sent.
        TransmitPackets = "PortXmitPkts",
        /// Packets received.
        ReceivePackets = "PortRcvPkts",
        /// Ticks in which the port had data but could not send.
        TransmitWait = "PortXmitWait",
        /// Unicast packets sent.
        UnicastTransmitPackets = "PortUnicastXmitPkts",
        /// Unicast packets received.
        UnicastReceivePackets = "PortUnicastRcvPkts",
        /// Multicast packets sent.
        MulticastTransmitPackets = "PortMulticastXmitPkts",
        /// Multicast packets received.
        MulticastReceivePackets = "PortMulticastRcvPkts",
    }
}
