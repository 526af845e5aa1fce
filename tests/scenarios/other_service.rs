//! The SA client and discovery on a MAD layer that is not a `Port`.

use std::collections::{BTreeMap, VecDeque};

use hca_sim::discovery::Explorer;
use hca_sim::{Fabric, PortId, Topology};
use mad_core::driver::*;
use mad_core::sa::{Query, SaClient, SaEvent, SaSlot};
use mad_core::wire::*;
use mad_core::*;

use crate::lab::{Tap, ms, tap};

/// Its agents' ids, which no agent of a `Port` has.
const FIRST_AGENT: u64 = 0xab00_0000;

/// Does to a MAD what Linux's umad does: it replaces the upper half of the TID, and moves the hop
/// pointer both ways. It posts straight to a host's driver, and reads its answers off the wire.
struct Kernel {
    fabric: Fabric,
    host: PortId,
    wire: Tap,
    events: BTreeMap<AgentId, VecDeque<Event>>,
    /// By TID: the agent, the context, and what has come of a long response.
    open: BTreeMap<u64, (AgentId, u64, Vec<u8>)>,
    message: Vec<u8>,
    last_tid: u32,
}

impl Kernel {
    fn on(mut fabric: Fabric, name: &str) -> Self {
        let (host, wire) = (fabric.find(name).unwrap(), tap(&mut fabric));
        let (events, open) = Default::default();
        Self { fabric, host, wire, events, open, message: Vec::new(), last_tid: 0 }
    }

    fn driver(&mut self) -> &mut dyn Driver {
        self.fabric.cm_and_driver(self.host).1
    }

    fn post(&mut self, mad: &Mad, to: Address) {
        let qp = MadQp::new(1, Interface::of(mad.class()));
        let send = SendRequest::new(WorkId::new(u64::MAX), mad, &to);
        assert_eq!(self.driver().post_send(qp, &[send]), Ok(1));
    }

    fn poll(&mut self) {
        self.fabric.run_for(ms(1));
        for (_, from, packet) in self.wire.take() {
            if let Some(mad) = packet.mad().filter(|mad| mad.is_response() && from != self.host) {
                self.take(mad, Address::gsi(packet.lrh().source()));
            }
        }
    }

    fn take(&mut self, mut mad: Mad, source: Address) {
        let Some((_, _, message)) = self.open.get_mut(&mad.tid()) else { return };
        if let Some(header) = mad.rmpp().filter(|header| header.is_active()) {
            let (segment, is_last) = (header.segment(), header.is_last());
            let padding = if is_last { 220 - header.length_or_window() as usize } else { 0 };
            message.extend(&mad.as_bytes()[if segment == 1 { 0 } else { 56 }..Mad::LEN - padding]);
            let mut ack = mad;
            let mut header = ack.set_method(Method::GET_TABLE).rmpp_mut().unwrap();
            header.set_packet_type(RmppType::ACK).set_length_or_window(segment + 1);
            self.post(&ack, source);
            if !is_last {
                return;
            }
        }
        if let Some(mut smp) = mad.directed_mut() {
            smp.set_hop_pointer(0);
        }
        let (agent, context, message) = self.open.remove(&mad.tid()).unwrap();
        let id = SendId::new(mad.tid());
        let mut response = Received::new(Incoming::new(mad, source, 1)).answering(id, context);
        if !message.is_empty() {
            response = response.with_message(mad.tid(), message.len() as u32);
            self.message = message;
        }
        let done = SendDone::new(id, context, mad.tid(), 0, Ok(()));
        let events = self.events.get_mut(&agent).unwrap();
        events.extend([Event::Received(response), Event::SendDone(done)]);
    }
}

impl MadService for Kernel {
    fn number(&self) -> u8 {
        1
    }

    fn attributes(&self) -> PortAttributes {
        (&self.fabric.port_info(self.host)).into()
    }

    fn register(&mut self, registration: Registration) -> Result<AgentId, Error> {
        registration.validate()?;
        let agent = AgentId::new(FIRST_AGENT + self.events.len() as u64);
        self.events.insert(agent, VecDeque::new());
        Ok(agent)
    }

    fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        self.events.get_mut(&agent).ok_or(Error::StaleAgent)?.push_back(Event::Closed);
        Ok(())
    }

    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error> {
        self.last_tid += 1;
        let low =
            if options.get_tid() == TidPolicy::Assign { self.last_tid } else { mad.tid() as u32 };
        let (mut mad, tid) = (*mad, agent.get() << 32 | u64::from(low));
        self.open.insert(tid, (agent, options.get_context(), Vec::new()));
        let hops = mad.set_tid(tid).directed_mut().map(|mut smp| {
            assert_eq!(smp.hop_pointer(), 0, "moving the pointer is the layer's job");
            let hops = smp.hop_count();
            smp.set_hop_pointer(1);
            hops
        });
        if hops == Some(0) {
            let (request, now) = (Incoming::new(mad, Address::DIRECTED, 1), self.fabric.now());
            let device = self.driver().management().unwrap();
            SmaResponder::new(1).respond(now, device, &request, &mut mad);
            self.take(mad, Address::DIRECTED);
        } else {
            self.post(&mad, options.get_address());
        }
        Ok(SendId::new(tid))
    }

    fn send_vectored(
        &mut self,
        _: AgentId,
        _: &Mad,
        _: &[&[u8]],
        _: SendOptions,
    ) -> Result<SendId, Error> {
        Err(Error::AgentHasNoRmpp)
    }

    fn send_unsignaled(&mut self, _: AgentId, reply: &Mad, to: Address) {
        self.post(reply, to);
    }

    fn cancel(&mut self, _: SendId) -> Result<(), Error> {
        Err(Error::SendEnded)
    }

    fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        self.events.get_mut(&agent)?.pop_front()
    }

    fn read_message(
        &mut self,
        _: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        into.copy_from_slice(&self.message[offset..][..into.len()]);
        Ok(into.len())
    }
}

/// As sysfs would give them.
struct Tables(Gid);

impl PortTables for Tables {
    fn gid_at(&mut self, _: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        Ok((index == 0).then_some(self.0))
    }

    fn pkey_at(&mut self, _: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        Ok((index == 0).then_some(PKey::DEFAULT))
    }
}

fn fabric() -> Fabric {
    let mut fabric = Fabric::new(Topology::fat_tree(40).unwrap(), 1);
    fabric.bring_up().unwrap();
    fabric
}

#[test]
fn discovery_finds_what_it_does_on_a_port() {
    let mut kernel = Kernel::on(fabric(), "host7");
    let mut explorer = Explorer::new(&mut kernel).unwrap();
    for _ in 0..1000 {
        while explorer.poll(&mut kernel) != 0 {}
        kernel.poll();
    }
    assert!(explorer.is_finished());
    let (found, on_a_port) =
        (explorer.discovery().unwrap(), fabric().discover(kernel.host).unwrap());
    assert_eq!(found.problems(), [""; 0]);
    assert_eq!(found.topology().nodes().len(), kernel.fabric.topology().nodes().len());
    assert_eq!(found.topology().differences(on_a_port.topology()), [""; 0]);
}

#[test]
fn the_sa_client_gets_a_path_and_a_table() {
    let mut kernel = Kernel::on(fabric(), "host7");
    let mut sa = SaClient::new([SaSlot::EMPTY; 2]);
    sa.attach(&mut kernel).unwrap();
    let own = kernel.fabric.gid(kernel.host, 0).unwrap();
    let wait = |sa: &mut SaClient<_>, kernel: &mut Kernel| -> SaEvent {
        let step = |_| {
            kernel.poll();
            sa.poll(kernel.fabric.now(), kernel, &mut Tables(own), 16);
            sa.next_event()
        };
        (0..1000).find_map(step).unwrap()
    };

    let peer = kernel.fabric.lid(kernel.fabric.find("host30").unwrap());
    sa.get(1, &Query::path_to_lid(peer)).unwrap();
    let path: PathRecord = wait(&mut sa, &mut kernel).record().unwrap();
    assert_eq!((path.source_gid(), path.destination_lid()), (own, peer));

    sa.get_table(1, &Query::<NodeRecord>::all()).unwrap();
    let nodes: Vec<NodeRecord> = wait(&mut sa, &mut kernel).table(&mut kernel).unwrap().collect();
    assert_eq!(nodes.len(), kernel.fabric.topology().nodes().len());
    assert!(nodes.iter().any(|node| node.description().text() == b"host40"));
}
