//! A device that moves only when told to, and that asserts the dispatcher's side of the contract.

use std::collections::VecDeque;

use mad_core::Address;
use mad_core::driver::*;
use mad_core::qp::{QpAttributes, QpState};
use mad_core::wire::{Grh, Lid, Mad, NodeDescription, NodeInfo, PortInfo, PortState, Status};

pub(crate) const SEND_ERROR: CompletionStatus = CompletionStatus::LOCAL_PROTECTION_ERROR;
pub(crate) const VENDOR_CODE: u32 = 0x77;
pub(crate) const BROKEN: DriverError = DriverError::Device("the mock was told to fail");

#[derive(Clone, Debug)]
pub(crate) struct Sent {
    pub id: WorkId,
    pub mad: Mad,
    pub address: Address,
    pub exit_port: Option<u8>,
}

pub(crate) struct Qp {
    /// What the driver believes, which polling never changes.
    pub recorded: QpState,
    pub actual: QpState,
    pub sends: VecDeque<Sent>,
    pub receives: VecDeque<WorkId>,
    /// Posted, with the completion not yet polled.
    pub sends_held: usize,
    pub most_sends_held: usize,
}

impl Default for Qp {
    fn default() -> Self {
        Self {
            recorded: QpState::Reset,
            actual: QpState::Reset,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            sends_held: 0,
            most_sends_held: 0,
        }
    }
}

pub(crate) struct Entry {
    interface: Interface,
    is_send: bool,
    completion: Completion,
    buffer: Vec<u8>,
}

type Firmware = Box<dyn FnMut(&Incoming, &mut Mad) -> MadOutcome>;

/// Only one port carries traffic; others can be opened and closed.
pub(crate) struct Mock {
    pub open_ports: Vec<u8>,
    pub depths: QueueDepths,
    pub has_smi: bool,
    pub switch_ports: Option<u8>,
    pub attributes: PortAttributes,
    pub qps: [Qp; 2],
    pub cq: VecDeque<Entry>,
    pub events: VecDeque<DeviceEvent>,
    pub wire: Vec<Sent>,
    /// Each accepted transition: the QP, the mask, and the states.
    pub transitions: Vec<(Interface, u32, QpState, QpState)>,
    /// Answers for the next calls; `None` lets one through.
    pub modify_script: VecDeque<Option<DriverError>>,
    pub post_script: VecDeque<Option<DriverError>>,
    pub recv_script: VecDeque<Option<DriverError>>,
    pub open_script: VecDeque<Option<DriverError>>,
    pub query_script: VecDeque<Option<DriverError>>,
    pub poll_error: Option<DriverError>,
    pub cq_polls: usize,
    /// Fails the call of any kind that comes after this many.
    pub calls_until_failure: Option<usize>,
    pub firmware: Option<Firmware>,
    pub offered_to_firmware: usize,
    pub management: Option<Blank>,
}

impl Default for Mock {
    fn default() -> Self {
        Self {
            open_ports: Vec::new(),
            depths: QueueDepths::DEFAULT,
            has_smi: true,
            switch_ports: None,
            attributes: PortAttributes::new(PortState::ACTIVE).with_lid(Lid::new(4)),
            qps: Default::default(),
            cq: VecDeque::new(),
            events: VecDeque::new(),
            wire: Vec::new(),
            transitions: Vec::new(),
            modify_script: VecDeque::new(),
            post_script: VecDeque::new(),
            recv_script: VecDeque::new(),
            open_script: VecDeque::new(),
            query_script: VecDeque::new(),
            poll_error: None,
            cq_polls: 0,
            calls_until_failure: None,
            firmware: None,
            offered_to_firmware: 0,
            management: None,
        }
    }
}

impl Mock {
    pub(crate) fn qp(&mut self, interface: Interface) -> &mut Qp {
        &mut self.qps[interface as usize]
    }

    pub(crate) fn push(&mut self, interface: Interface, is_send: bool, completion: Completion) {
        self.cq.push_back(Entry { interface, is_send, completion, buffer: Vec::new() });
    }

    /// Sends the oldest posted MAD, and says whether there was one.
    pub(crate) fn transmit(&mut self, interface: Interface) -> bool {
        let Some(sent) = self.qp(interface).sends.pop_front() else { return false };
        self.push(interface, true, Completion::sent(sent.id));
        self.wire.push(sent);
        true
    }

    pub(crate) fn transmit_all(&mut self) -> bool {
        let before = self.wire.len();
        while self.transmit(Interface::Smi) || self.transmit(Interface::Gsi) {}
        self.wire.len() != before
    }

    /// Fails the oldest posted send, with no flushes yet.
    pub(crate) fn fail_oldest(&mut self, interface: Interface) {
        let Some(sent) = self.qp(interface).sends.pop_front() else { return };
        self.push(interface, true, Completion::failed(sent.id, SEND_ERROR, VENDOR_CODE));
        self.qp(interface).actual = QpState::Sqe;
    }

    pub(crate) fn flush_sends(&mut self, interface: Interface) {
        while let Some(sent) = self.qp(interface).sends.pop_front() {
            self.push(interface, true, Completion::failed(sent.id, CompletionStatus::FLUSHED, 0));
        }
    }

    pub(crate) fn send_error(&mut self, interface: Interface) {
        if !self.qp(interface).sends.is_empty() {
            self.fail_oldest(interface);
            self.flush_sends(interface);
        }
    }

    /// Fails one receive, which takes the QP to ERR and flushes everything.
    pub(crate) fn receive_error(&mut self, interface: Interface) {
        if self.qp(interface).receives.is_empty() {
            return;
        }
        self.qp(interface).actual = QpState::Error;
        let mut status = SEND_ERROR;
        while let Some(id) = self.qp(interface).receives.pop_front() {
            self.push(interface, false, Completion::failed(id, status, VENDOR_CODE));
            status = CompletionStatus::FLUSHED;
        }
        self.flush_sends(interface);
    }

    /// Fills a receive, if one is posted. The place of the GRH holds rubbish unless one is given.
    pub(crate) fn receive(
        &mut self,
        interface: Interface,
        info: ReceiveInfo,
        grh: Option<Grh>,
        mad: &Mad,
    ) {
        let Some(id) = self.qp(interface).receives.pop_front() else { return };
        let mut buffer = grh.map_or(vec![0xee; Grh::LEN], |grh| grh.as_bytes().to_vec());
        buffer.extend(mad.as_bytes());
        let completion = Completion::received(id, info.with_grh(grh.is_some()));
        self.cq.push_back(Entry { interface, is_send: false, completion, buffer });
    }

    fn call(
        &mut self,
        script: fn(&mut Self) -> &mut VecDeque<Option<DriverError>>,
    ) -> Result<(), DriverError> {
        let left = self.calls_until_failure;
        self.calls_until_failure = left.and_then(|left| left.checked_sub(1));
        if left == Some(0) {
            return Err(BROKEN);
        }
        script(self).pop_front().flatten().map_or(Ok(()), Err)
    }
}

impl Driver for Mock {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.call(|mock| &mut mock.open_script)?;
        assert!(!self.open_ports.contains(&port), "the port was opened twice");
        self.open_ports.push(port);
        (self.depths, self.qps, self.poll_error) = (depths, Default::default(), None);
        self.cq.clear();
        Ok(OpenedPort::new(depths).with_smi(self.has_smi).with_switch_ports(self.switch_ports))
    }

    fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
        self.call(|mock| &mut mock.query_script).map(|()| self.attributes)
    }

    fn close_port(&mut self, port: u8) {
        assert!(self.open_ports.contains(&port), "a port that is not open was closed");
        self.open_ports.retain(|&open| open != port);
        self.qps = Default::default();
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        assert!(self.open_ports.contains(&qp.port()));
        self.call(|mock| &mut mock.modify_script)?;
        let interface = qp.interface();
        let change = attributes.check(interface.qp_type(), self.qp(interface).recorded).unwrap();
        if change.to() == QpState::Reset {
            *self.qp(interface) = Qp::default();
            self.cq.retain(|entry| entry.interface != interface);
        } else if change.from() != self.qp(interface).actual {
            return Err(DriverError::Command("the transition", 0x10));
        }
        (self.qp(interface).recorded, self.qp(interface).actual) = (change.to(), change.to());
        self.transitions.push((interface, change.mask().bits(), change.from(), change.to()));
        Ok(())
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        assert!(self.open_ports.contains(&qp.port()));
        // With a script, each send is a call of its own.
        let sends = if self.post_script.is_empty() { sends } else { &sends[..1] };
        self.call(|mock| &mut mock.post_script)?;
        let (depth, queue) = (self.depths.send(), self.qp(qp.interface()));
        assert_eq!(queue.recorded, QpState::Rts);
        queue.sends.extend(sends.iter().map(|send| Sent {
            id: send.id(),
            mad: Mad::from_prefix(send.payload()).unwrap(),
            address: send.address(),
            exit_port: send.exit_port(),
        }));
        queue.sends_held += sends.len();
        queue.most_sends_held = queue.most_sends_held.max(queue.sends_held);
        assert!(queue.sends_held <= depth, "the send queue overflowed");
        if queue.actual != QpState::Rts {
            self.flush_sends(qp.interface());
        }
        Ok(sends.len())
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        assert!(self.open_ports.contains(&qp.port()));
        self.call(|mock| &mut mock.recv_script)?;
        let (depth, queue) = (self.depths.receive(), self.qp(qp.interface()));
        assert_ne!(queue.recorded, QpState::Reset);
        queue.receives.extend(ids);
        assert!(queue.receives.len() <= depth, "the receive queue overflowed");
        if queue.actual == QpState::Error {
            self.receive_error(qp.interface());
        }
        Ok(ids.len())
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        assert!(self.open_ports.contains(&port));
        self.cq_polls += 1;
        while batch.room() > 0
            && let Some(entry) = self.cq.pop_front()
        {
            batch.push(entry.completion).unwrap()[..entry.buffer.len()]
                .copy_from_slice(&entry.buffer);
            self.qp(entry.interface).sends_held -= usize::from(entry.is_send);
        }
        self.poll_error.map_or(Ok(()), Err)
    }

    fn process_mad(&mut self, _: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.offered_to_firmware += 1;
        self.firmware.as_mut().map_or(MadOutcome::Pass, |firmware| firmware(incoming, reply))
    }

    fn poll_event(&mut self, _: u8) -> Option<DeviceEvent> {
        self.events.pop_front()
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        Some(self.management.as_mut()?)
    }
}

/// A node with nothing to tell. Only who answers matters here.
pub(crate) struct Blank;

impl Management for Blank {
    fn node_info(&self, _: u8) -> NodeInfo {
        NodeInfo::default()
    }

    fn node_description(&self) -> NodeDescription {
        NodeDescription::default()
    }

    fn port_info(&self, _: u8) -> PortInfo {
        PortInfo::default()
    }

    fn set_port_info(&mut self, _: u8, _: &PortInfo) {}

    fn raise(&mut self, _: u8, _: PortEvent) {}

    fn read_block(&self, _: Block, _: &mut [u8]) -> Result<(), Status> {
        Err(Status::UNSUPPORTED_ATTRIBUTE)
    }

    fn write_block(&mut self, _: Block, _: &[u8]) -> Result<(), Status> {
        Err(Status::UNSUPPORTED_ATTRIBUTE)
    }
}
