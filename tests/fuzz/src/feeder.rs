//! A driver whose every receive the fuzzer writes. Its registers and QPs are a simulated host's.

use std::collections::VecDeque;

use hca_sim::DriverKind;
use hca_sim::conformance::{Rig, SimRig};
use mad_core::driver::*;
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::Verbs;
use mad_core::wire::{Lid, Mad, PortState};

pub(crate) const OWN_LID: Lid = Lid::new(7);
pub(crate) const PEER_LID: Lid = Lid::new(9);

pub(crate) struct Feeder {
    host: SimRig,
    pub(crate) sent: Vec<Mad>,
    pub(crate) events: PortEvents,
    receives: [VecDeque<WorkId>; 2],
    completions: VecDeque<(Completion, Mad)>,
}

impl Feeder {
    pub(crate) fn new() -> Self {
        let mut host = SimRig::new(DriverKind::Sim);
        host.activate();
        let (receives, completions) = Default::default();
        Self { host, sent: Vec::new(), events: PortEvents::new(), receives, completions }
    }

    pub(crate) fn feed(&mut self, interface: Interface, source: Lid, mad: Mad) {
        if let Some(id) = self.receives[usize::from(interface == Interface::Gsi)].pop_front() {
            let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, source, interface.qpn());
            self.completions.push_back((Completion::received(id, info.with_arrival_port(1)), mad));
        }
    }
}

impl Driver for Feeder {
    fn open_port(&mut self, _: u8, _: QueueDepths) -> Result<OpenedPort, DriverError> {
        Ok(OpenedPort::new(QueueDepths::new(8, 32)))
    }

    fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
        Ok(PortAttributes::new(PortState::ACTIVE).with_lid(OWN_LID).with_sm_lid(PEER_LID))
    }

    fn close_port(&mut self, _: u8) {}

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        let rebuilds = attributes.check(qp.interface().qp_type(), QpState::Error).is_ok();
        assert!(!rebuilds || self.sent.is_empty(), "no packet may make the port rebuild a QP");
        Ok(())
    }

    fn post_send(&mut self, _: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        for send in sends {
            self.sent.push(Mad::from_prefix(send.payload()).unwrap());
            self.completions.push_back((Completion::sent(send.id()), Mad::default()));
        }
        Ok(sends.len())
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.receives[usize::from(qp.interface() == Interface::Gsi)].extend(ids);
        Ok(ids.len())
    }

    fn poll_cq(&mut self, _: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        while let Some((completion, mad)) = self.completions.pop_front_if(|_| batch.room() > 0) {
            let buffer = batch.push(completion).unwrap();
            buffer[Completions::BUFFER_LEN - Mad::LEN..].copy_from_slice(mad.as_bytes());
        }
        Ok(())
    }

    fn poll_event(&mut self, _: u8) -> Option<DeviceEvent> {
        self.events.take().map(DeviceEvent::Port)
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        self.host.driver().management()
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        self.host.driver().verbs()
    }
}
