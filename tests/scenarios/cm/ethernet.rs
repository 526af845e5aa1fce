//! Two ports on Ethernet, which have no LID, no QP0 and no SA.

use std::collections::VecDeque;
use std::net::SocketAddr;

use mad_core::cm::CmEventKind as Kind;
use mad_core::driver::*;
use mad_core::sa::{SaClient, SaSlot};
use mad_core::wire::connection::{AprStatus, Failover, Rep};
use mad_core::{Limits, LinkLayer, PortConfig, Route, Stack, StackPort};

use super::*;

const VLAN: u16 = 7;

/// A NIC that only carries MADs.
#[derive(Default)]
struct Nic {
    gid: Gid,
    receives: VecDeque<WorkId>,
    sends: VecDeque<WorkId>,
    outgoing: Vec<(Route, Mad)>,
    incoming: VecDeque<(Route, Mad)>,
}

fn assert_qp1(qp: MadQp) {
    assert_eq!(qp.interface(), Interface::Gsi, "there is no QP0");
}

impl Driver for Nic {
    fn open_port(&mut self, _: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        Ok(OpenedPort::ethernet(depths))
    }

    fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
        Ok(PortAttributes::new(PortState::ACTIVE))
    }

    fn close_port(&mut self, _: u8) {}

    fn modify_qp(&mut self, qp: MadQp, _: &QpAttributes) -> Result<(), DriverError> {
        assert_qp1(qp);
        Ok(())
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        assert_qp1(qp);
        for send in sends {
            let mut mad = Mad::default();
            mad.as_bytes_mut().copy_from_slice(send.payload());
            assert_eq!(
                (mad.class(), send.address().qpn()),
                (Class::CONNECTION_MANAGEMENT, Qpn::GSI)
            );
            self.outgoing.push((send.address().route(), mad));
            self.sends.push_back(send.id());
        }
        Ok(sends.len())
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        assert_qp1(qp);
        self.receives.extend(ids);
        Ok(ids.len())
    }

    fn poll_cq(&mut self, _: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        while batch.room() != 0 {
            if let Some(id) = self.sends.pop_front() {
                batch.push(Completion::sent(id));
                continue;
            }
            let Some((route, mad)) = self.incoming.pop_front() else { break };
            let global = route.global().unwrap();
            assert_eq!((route.link_layer(), global.remote()), (LinkLayer::Ethernet, self.gid));
            assert_eq!(route.vlan(), Some(VLAN));
            let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, Lid::UNASSIGNED, Qpn::GSI);
            let (id, info) =
                (self.receives.pop_front().unwrap(), info.with_grh(true).with_vlan(route.vlan()));
            let grh = *Grh::default().set_source(global.local()).set_destination(global.remote());
            let buffer = batch.push(Completion::received(id, info)).unwrap();
            buffer.copy_from_slice(&[grh.as_bytes(), mad.as_bytes()].concat());
        }
        Ok(())
    }

    fn node_guid(&mut self, _: u8) -> Result<Guid, DriverError> {
        Ok(self.gid.guid())
    }

    fn gid(&mut self, _: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        Ok((index == 0).then_some(self.gid))
    }

    fn pkey(&mut self, _: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        Ok((index == 0).then_some(PKey::DEFAULT))
    }
}

type Node = (Stack<Vec<u8>, [StackPort<Vec<u8>>; 1], [SaSlot; 1], [CmSlot; 3]>, Nic);

const CM: Cm<[CmSlot; 3]> = Cm::new([CmSlot::EMPTY; 3], 1);

fn node(gid: Gid, cm: Cm<[CmSlot; 3]>) -> Node {
    let port = StackPort::new(PortConfig::new(1, Limits::SMALL.with_receives(8)), vec![0; 16_384]);
    let mut stack = Stack::new([port]).with_sa(SaClient::new([SaSlot::EMPTY])).with_cm(cm);
    let mut nic = Nic { gid, ..Nic::default() };
    stack.open(Instant::ZERO, &mut nic).unwrap();
    stack.poll(Instant::ZERO, &mut nic, 16);
    (stack, nic)
}

fn carry(from: &mut Node, to: &mut Node) {
    (0..3).for_each(|_| _ = from.0.poll(Instant::ZERO, &mut from.1, 16));
    to.1.incoming.extend(from.1.outgoing.drain(..));
    (0..3).for_each(|_| _ = to.0.poll(Instant::ZERO, &mut to.1, 16));
}

/// Carries what one node has to send, and gives the other's event.
#[track_caller]
fn deliver(from: &mut Node, to: &mut Node, kind: Kind) -> CmEvent {
    carry(from, to);
    let event = to.0.cm().next_event();
    assert_eq!(event.as_ref().map(CmEvent::kind), Some(kind));
    event.unwrap()
}

/// The server's CM is without failover.
fn pair() -> ([SocketAddr; 2], PathRecord, [Node; 2]) {
    let addresses: [SocketAddr; 2] =
        ["10.0.0.2:43855", "10.0.0.1:7174"].map(|it| it.parse().unwrap());
    let path = PathRecord::ethernet(addresses[0].ip(), addresses[1].ip(), Mtu::BYTES_1024);
    let plain = Cm::without_failover([CmSlot::EMPTY; 3], 2);
    (addresses, path, [node(path.source_gid(), CM), node(path.destination_gid(), plain)])
}

#[test]
fn a_connection_is_made_and_ended() {
    let ([from, to], path, [mut client, mut server]) = pair();
    server.0.cm().listen(Listen::ip("0.0.0.0:7174".parse().unwrap())).unwrap();
    let request = Request::ip(from, to, &path).vlan(VLAN);
    let own = client.0.cm().send_req(&mut client.1, QpType::Rc, Qpn::new(0x12), &request).unwrap();
    let asked = deliver(&mut client, &mut server, Kind::Request);
    assert_eq!(asked.ip_addresses(), Some((from, to)));

    // These are the bytes of Linux's REQ for `rping -c`, but for its flow label.
    let req = Req::of(asked.message().unwrap()).unwrap();
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert_eq!(req.service(), ServiceId::new(0x0106_1c06));
    assert_eq!(
        hex(req.primary().as_bytes()),
        "ffffffff00000000000000000000ffff0a00000200000000000000000000ffff0a0000010000000000400088"
    );
    assert_eq!(
        hex(&req.private_data()[..36]),
        "0040ab4f0000000000000000000000000a0000020000000000000000000000000a000001"
    );

    server.0.cm().send_rep(&mut server.1, asked.id(), Qpn::new(0x13), &Parameters::new()).unwrap();
    deliver(&mut server, &mut client, Kind::Reply);
    client.0.cm().send_rtu(own, &[]).unwrap();
    deliver(&mut client, &mut server, Kind::Established);
    for (node, id, peer) in
        [(&mut client, own, path.destination_gid()), (&mut server, asked.id(), path.source_gid())]
    {
        let rtr = node.0.cm().connection(id).unwrap().rtr_attributes().unwrap();
        let route = rtr.check(QpType::Rc, mad_core::qp::QpState::Init).unwrap().route().unwrap();
        assert_eq!((route.link_layer(), route.vlan()), (LinkLayer::Ethernet, Some(VLAN)));
        assert_eq!(route.global().unwrap().remote(), peer);
    }

    server.0.cm().send_dreq(asked.id(), &[]).unwrap();
    deliver(&mut server, &mut client, Kind::DisconnectRequest);
    client.0.cm().send_drep(own, &[]).unwrap();
    deliver(&mut client, &mut server, Kind::Disconnected);
}

#[test]
fn a_cm_without_failover_declines_alternate_paths_and_sends_none() {
    let ([from, to], path, [mut client, mut server]) = pair();
    server.0.cm().listen(Listen::ip(to)).unwrap();
    let request = Request::ip(from, to, &path).vlan(VLAN).alternate(&path);
    let refused = server.0.cm().send_req(&mut server.1, QpType::Rc, Qpn::new(0x13), &request);
    assert_eq!(refused, Err(DriverError::Unsupported("path migration").into()));

    let own = client.0.cm().send_req(&mut client.1, QpType::Rc, Qpn::new(0x12), &request).unwrap();
    let asked = deliver(&mut client, &mut server, Kind::Request).id();
    server.0.cm().send_rep(&mut server.1, asked, Qpn::new(0x13), &Parameters::new()).unwrap();
    let reply = deliver(&mut server, &mut client, Kind::Reply);
    assert_eq!(Rep::of(reply.message().unwrap()).unwrap().failover(), Failover::UNSUPPORTED);
    client.0.cm().send_rtu(own, &[]).unwrap();
    deliver(&mut client, &mut server, Kind::Established);

    client.0.cm().send_lap(&mut client.1, own, &path, &[]).unwrap();
    carry(&mut client, &mut server);
    deliver(&mut server, &mut client, Kind::AlternateRefused(AprStatus::UNSUPPORTED));
    assert_eq!(server.0.cm().connection(asked).unwrap().state(), ConnectionState::Established);
}

#[test]
fn a_ud_service_is_found() {
    let ([from, to], path, [mut client, mut server]) = pair();
    server.0.cm().listen_sidr(Listen::ip(to)).unwrap();
    client.0.cm().send_sidr_req(&mut client.1, &Request::ip(from, to, &path).vlan(VLAN)).unwrap();
    let asked = deliver(&mut client, &mut server, Kind::SidrRequest);
    assert_eq!(
        (asked.service(), asked.ip_addresses()),
        (ServiceId::new(0x0111_1c06), Some((from, to)))
    );
    let answer = Ok((Qpn::new(0x42), QKey::new(0x0123_4567)));
    server.0.cm().send_sidr_rep(asked.id(), answer, &[]).unwrap();
    deliver(&mut server, &mut client, Kind::SidrReply(answer));
}

#[test]
fn peers_whose_addresses_differ_only_in_the_prefix_may_use_one_request_id() {
    let to: SocketAddr = "[fd00::1]:7174".parse().unwrap();
    let own = PathRecord::ethernet(to.ip(), to.ip(), Mtu::BYTES_1024).source_gid();
    let mut server = node(own, CM);
    server.0.cm().listen_sidr(Listen::ip(to)).unwrap();
    for from in ["[fd01::2]:1", "[fd02::2]:1"].map(|it| it.parse::<SocketAddr>().unwrap()) {
        let mut path = PathRecord::ethernet(from.ip(), to.ip(), Mtu::BYTES_1024);
        let mut client = node(path.source_gid(), CM);
        let request = Request::ip(from, to, path.set_hop_limit(0)).vlan(VLAN);
        let id = client.0.cm().send_sidr_req(&mut client.1, &request).unwrap();
        assert_eq!(client.0.cm().connection(id).unwrap().path().hop_limit(), 64);
        deliver(&mut client, &mut server, Kind::SidrRequest);
    }
}

#[test]
fn a_new_cm_forgets_what_its_slots_held() {
    let ([from, to], path, _) = pair();
    let (mut slots, mut nic) =
        (vec![CmSlot::EMPTY; 3], Nic { gid: path.source_gid(), ..Nic::default() });
    for _ in 0..2 {
        let config = PortConfig::new(1, Limits::SMALL);
        let mut port =
            mad_core::Port::open(Instant::ZERO, &mut nic, config, vec![0; 16_384]).unwrap();
        let mut cm = Cm::new(&mut slots[..], 1);
        cm.attach(&mut port, &mut nic).unwrap();
        cm.listen(SERVICE).unwrap();
        for qpn in [0x12, 0x13] {
            cm.send_req(&mut nic, QpType::Rc, Qpn::new(qpn), &Request::ip(from, to, &path))
                .unwrap();
        }
        cm.poll(Instant::ZERO, &mut port, &mut nic, 16);
        assert_eq!((cm.slots_in_use(), port.counter(mad_core::Counter::SendsAccepted)), (3, 2));
    }
}
