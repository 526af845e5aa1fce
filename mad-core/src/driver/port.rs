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

/// What [`open_port`](super::Driver::open_port) made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenedPort {
    depths: QueueDepths,
    link_layer: LinkLayer,
    has_smi: bool,
    switch_ports: Option<u8>,
}

impl OpenedPort {
    /// An adapter's port with both QPs. The depths may be less than were asked for.
    pub const fn new(depths: QueueDepths) -> Self {
        Self { depths, link_layer: LinkLayer::InfiniBand, has_smi: true, switch_ports: None }
    }

    /// A RoCE port. It has only QP1, and no call names its QP0.
    pub const fn ethernet(depths: QueueDepths) -> Self {
        Self { link_layer: LinkLayer::Ethernet, has_smi: false, ..Self::new(depths) }
    }

    /// What it is plugged into.
    pub const fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    pub(crate) fn limited_to(self, asked: QueueDepths) -> Self {
        let QueueDepths { send, receive } = self.depths;
        Self { depths: QueueDepths::new(send.min(asked.send), receive.min(asked.receive)), ..self }
    }

    /// The depths that the driver granted.
    pub const fn depths(&self) -> QueueDepths {
        self.depths
    }

    properties! {
        /// Whether the port has a QP0.
        has_smi, with_smi: bool;
        /// For port 0 of a switch, how many external ports the switch has.
        switch_ports, with_switch_ports: Option<u8>;
    }
}

/// A port's state, and the addresses that the subnet manager gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAttributes {
    state: PortState,
    lid: Lid,
    lmc: u8,
    sm_lid: Lid,
    sm_service_level: u8,
    subnet_timeout: u8,
    link_layer: LinkLayer,
    requires_grh: bool,
}

impl PortAttributes {
    /// A port in this state that has no addresses.
    pub const fn new(state: PortState) -> Self {
        Self {
            state,
            lid: Lid::UNASSIGNED,
            lmc: 0,
            sm_lid: Lid::UNASSIGNED,
            sm_service_level: 0,
            subnet_timeout: 0,
            link_layer: LinkLayer::InfiniBand,
            requires_grh: false,
        }
    }

    properties! {
        /// The logical state.
        state, with_state: PortState;
        /// The base LID.
        lid, with_lid: Lid;
        /// The port has two to this power LIDs.
        lmc, with_lmc: u8;
        /// The master SM's LID.
        sm_lid, with_sm_lid: Lid;
        /// The service level on which to reach the master SM.
        sm_service_level, with_sm_service_level: u8;
        /// A packet crosses the subnet in 4.096 µs times two to this power.
        subnet_timeout, with_subnet_timeout: u8;
        /// What it is plugged into. A [`Port`](crate::Port) takes this from its [`OpenedPort`].
        link_layer, with_link_layer: LinkLayer;
        /// Whether each packet needs a GRH, as those of a virtual function that shares its LID do.
        requires_grh, with_grh_required: bool;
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
