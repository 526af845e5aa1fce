//! A queue pair with a host and a link that record what it does.

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use hca_soft::packet::opcode::*;
pub(crate) use hca_soft::packet::{Headers, syndrome};
pub(crate) use hca_soft::transport::*;
pub(crate) use mad_core::Route;
pub(crate) use mad_core::driver::CompletionStatus as Status;
pub(crate) use mad_core::qp::*;
pub(crate) use mad_core::verbs::{QpStatus, RemoteAddress};
pub(crate) use mad_core::wire::{Lid, Mtu, PKey, Qpn};
use mad_core::{Address, Instant};

pub(crate) const MTU: usize = 256;
pub(crate) const PEER: Lid = Lid::new(2);
/// The start of the host's memory, with the one key that opens it.
pub(crate) const TARGET: RemoteAddress = RemoteAddress::new(0, 7);
/// Longer than the QP's wait for an acknowledgement.
pub(crate) const TIMEOUT: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Machine {
    pub sends: VecDeque<Request>,
    pub sent: Vec<Status>,
    pub receives: usize,
    pub received: Vec<Result<u32, Status>>,
    pub memory: Vec<u8>,
    pub is_broken: bool,
    pub events: Vec<Event>,
    resources: Vec<Resource>,
}

impl Host for Machine {
    fn send(&mut self, index: usize) -> Option<Request> {
        self.sends.get(index).copied()
    }

    fn destination(&mut self) -> Option<Address> {
        Some(Address::gsi(PEER))
    }

    fn gather(&mut self, _: usize, _: u32, _: &mut [u8]) -> Result<(), Status> {
        Ok(())
    }

    fn scatter(&mut self, _: u32, _: &[u8]) -> Result<(), Status> {
        Ok(())
    }

    fn complete_send(&mut self, status: Status) {
        self.sends.pop_front().unwrap();
        self.sent.push(status);
    }

    fn take_receive(&mut self) -> bool {
        self.receives != 0
    }

    fn fill(&mut self, _: u32, _: &[u8]) -> Result<(), Status> {
        if self.is_broken { Err(Status::LOCAL_LENGTH_ERROR) } else { Ok(()) }
    }

    fn complete_receive(&mut self, outcome: Result<&Received, Status>) -> bool {
        let Some(left) = self.receives.checked_sub(1) else { return false };
        self.receives = left;
        self.received.push(outcome.map(|received| received.info.length()));
        true
    }

    fn permits(&mut self, at: RemoteAddress, _: u32, _: Access) -> bool {
        at == TARGET.plus(at.address())
    }

    fn read(&mut self, at: RemoteAddress, into: &mut [u8]) -> bool {
        into.copy_from_slice(&self.memory[at.address() as usize..][..into.len()]);
        !self.is_broken
    }

    fn write(&mut self, at: RemoteAddress, from: &[u8]) -> bool {
        self.memory[at.address() as usize..][..from.len()].copy_from_slice(from);
        !self.is_broken
    }

    fn resources(&mut self, count: usize) -> &mut [Resource] {
        self.resources.resize(count.max(self.resources.len()), Resource::EMPTY);
        &mut self.resources
    }

    fn raise(&mut self, event: Event) {
        self.events.push(event);
    }
}

pub(crate) struct Wire {
    packets: Vec<(Headers, Vec<u8>)>,
    /// How many more packets it takes.
    pub room: usize,
    pub window: u16,
}

fn pkey(index: u16) -> Option<PKey> {
    [PKey::DEFAULT, PKey::new(0x8005)].get(usize::from(index)).copied()
}

impl Transmit for Wire {
    fn pkey(&self, _: u8, index: u16) -> Option<PKey> {
        pkey(index)
    }

    fn mtu(&self, _: u8) -> Mtu {
        Mtu::BYTES_256
    }

    fn window(&self) -> u16 {
        self.window
    }

    fn transmit(
        &mut self,
        _: &Envelope,
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), SendError> {
        self.room = self.room.checked_sub(1).ok_or(SendError::Busy)?;
        let mut payload = vec![0xa5; len];
        fill(&mut payload).map_err(SendError::Failed)?;
        self.packets.push((*headers, payload));
        Ok(())
    }
}

pub(crate) struct Rig {
    pub qp: QueuePair,
    pub host: Machine,
    pub wire: Wire,
    now: Instant,
}

/// The headers of a packet whose target is `len` bytes at [`TARGET`].
pub(crate) fn packet(opcode: u8, psn: u32, len: usize) -> Headers {
    let mut headers = Headers::new(opcode);
    headers.bth.set_pkey(PKey::DEFAULT).set_psn(psn).set_migrated(true);
    (headers.remote, headers.dma_len, headers.operand) = (TARGET, len as u32, 1);
    headers
}

/// Its arrival by the current path, with `len` bytes of ones.
pub(crate) fn arrival(headers: Headers, len: usize) -> Arrival<'static> {
    static ONES: [u8; 2 * MTU] = [1; 2 * MTU];
    let mut arrival = Arrival::new(1, &[0; 12], None).unwrap();
    (arrival.headers, arrival.payload) = (headers, &ONES[..len]);
    arrival.source = arrival.source.with_source_lid(PEER);
    arrival
}

impl Rig {
    /// In RTS, with both PSNs 0.
    pub(crate) fn new(qp_type: QpType, edit: impl FnOnce(QpStatus) -> QpStatus) -> Self {
        let status = QpStatus::new(QpState::Reset)
            .with_port(1)
            .with_route(Route::to(PEER))
            .with_access(Access::all())
            .with_timeout(AckTimeout::new(10))
            .with_retry_count(RetryCount::new(7))
            .with_initiator_depth(2)
            .with_responder_resources(2);
        let (mut qp, status) = (QueuePair::new(Qpn::new(2), qp_type), edit(status));
        let mut host = Machine { receives: 4, memory: vec![0; 8 * MTU], ..Machine::default() };
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            qp.modify(&mut host, &status.with_state(state));
        }
        let wire = Wire { packets: Vec::new(), room: usize::MAX, window: 64 };
        Self { qp, host, wire, now: Instant::ZERO }
    }

    pub(crate) fn rc() -> Self {
        Self::new(QpType::Rc, |status| status)
    }

    pub(crate) fn enter(&mut self, state: QpState) {
        self.qp.modify(&mut self.host, &self.qp.status().with_state(state));
    }

    pub(crate) fn post(&mut self, action: Action, len: usize) {
        self.host.sends.push_back(Request::new(action, len as u32));
    }

    pub(crate) fn receive(&mut self, arrival: &Arrival<'_>) -> Result<(), Discard> {
        self.qp.receive(self.now, &mut self.host, arrival, &pkey)
    }

    pub(crate) fn take(&mut self, headers: Headers, len: usize) {
        self.receive(&arrival(headers, len)).unwrap();
    }

    pub(crate) fn acknowledge(&mut self, psn: u32, syndrome: u8) {
        let mut headers = packet(ACKNOWLEDGE, psn, 0);
        headers.syndrome = syndrome;
        self.take(headers, 0);
    }

    /// Lets time pass, and gives what the QP then sends.
    pub(crate) fn after(&mut self, pause: Duration) -> Vec<(Headers, Vec<u8>)> {
        self.now += pause;
        while self.qp.advance(self.now, &mut self.host, &mut self.wire) == Progress::More {}
        std::mem::take(&mut self.wire.packets)
    }

    pub(crate) fn psns_after(&mut self, pause: Duration) -> Vec<u32> {
        self.after(pause).iter().map(|(headers, _)| headers.bth.psn()).collect()
    }

    pub(crate) fn psns(&mut self) -> Vec<u32> {
        self.psns_after(Duration::ZERO)
    }

    /// The PSN and the syndrome of each packet that it sends now.
    pub(crate) fn answers(&mut self) -> Vec<(u32, u8)> {
        let packets = self.after(Duration::ZERO);
        packets.iter().map(|(headers, _)| (headers.bth.psn(), headers.syndrome)).collect()
    }
}
