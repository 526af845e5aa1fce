//! What the dispatcher and a driver tell each other about a port.

use crate::LinkLayer;
use crate::wire::{Lid, PortInfo, PortState};

/// How many work requests each of QP0 and QP1 holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueDepths {
    send: u16,
    receive: u16,
}

impl QueueDepths {
    /// 128 sends and 512 receives, as in Linux.
    pub const DEFAULT: Self = Self::new(128, 512);

    /// These depths; 0 counts as 1.
    pub const fn new(send: u16, receive: u16) -> Self {
        Self {
            send: if send == 0 { 1 } else { send },
            receive: if receive == 0 { 1 } else { receive },
        }
    }

    /// The depth of each send queue.
    pub const fn send(self) -> usize {
        self.send as usize
    }

    /// The depth of each receive queue.
    pub const fn receive(self) -> usize {
        self.receive as usize
    }

    /// The completions that both QPs can have pending together.
    pub const fn completion_entries(self) -> usize {
        self.send().saturating_add(self.receive()).saturating_mul(2)
    }
}

properties! {
    /// What [`open_port`](super::Driver::open_port) made.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct OpenedPort {
        /// The depths that the driver granted.
        depths: QueueDepths = QueueDepths::DEFAULT;
        /// What it is plugged into.
        link_layer: LinkLayer = LinkLayer::InfiniBand;
        /// Whether the port has a QP0.
        has_smi, with_smi: bool = true;
        /// Whether the driver moves an outgoing SMP's hop pointer and delivers local SMPs itself,
        /// as one over another MAD layer does.
        has_routing, with_routing: bool = false;
        /// For port 0 of a switch, how many external ports the switch has.
        switch_ports, with_switch_ports: Option<u8> = None;
    }
}

impl OpenedPort {
    /// An adapter's port with both QPs. The depths may be less than were asked for.
    pub const fn new(depths: QueueDepths) -> Self {
        Self { depths, ..Self::initial() }
    }

    /// A RoCE port. It has only QP1, and no call names its QP0.
    pub const fn ethernet(depths: QueueDepths) -> Self {
        Self { link_layer: LinkLayer::Ethernet, has_smi: false, ..Self::new(depths) }
    }

    pub(crate) fn limited_to(self, asked: QueueDepths) -> Self {
        let QueueDepths { send, receive } = self.depths;
        Self { depths: QueueDepths::new(send.min(asked.send), receive.min(asked.receive)), ..self }
    }
}

properties! {
    /// A port's state, and the addresses that the subnet manager gave it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PortAttributes {
        /// The logical state.
        state, with_state: PortState = PortState::DOWN;
        /// The base LID.
        lid, with_lid: Lid = Lid::UNASSIGNED;
        /// The port has two to this power LIDs.
        lmc, with_lmc: u8 = 0;
        /// The master SM's LID.
        sm_lid, with_sm_lid: Lid = Lid::UNASSIGNED;
        /// The service level on which to reach the master SM.
        sm_service_level, with_sm_service_level: u8 = 0;
        /// A packet crosses the subnet in 4.096 µs times two to this power.
        subnet_timeout, with_subnet_timeout: u8 = 0;
        /// What it is plugged into. A [`Port`](crate::Port) takes this from its [`OpenedPort`].
        link_layer, with_link_layer: LinkLayer = LinkLayer::InfiniBand;
        /// Whether each packet needs a GRH, as those of a virtual function that shares its LID do.
        requires_grh, with_grh_required: bool = false;
    }
}

impl PortAttributes {
    /// A port in this state that has no addresses.
    pub const fn new(state: PortState) -> Self {
        Self { state, ..Self::initial() }
    }
}

impl From<&PortInfo> for PortAttributes {
    fn from(info: &PortInfo) -> Self {
        Self {
            lid: info.lid(),
            lmc: info.lmc(),
            sm_lid: info.sm_lid(),
            sm_service_level: info.sm_service_level(),
            subnet_timeout: info.subnet_timeout(),
            ..Self::new(info.state())
        }
    }
}
