//! RoCE v2 between our own nodes, on a simulated Ethernet. `linux.rs` has Soft-RoCE as the peer.

#[path = "../../hca-soft/examples/cm_only/gateware.rs"]
mod gateware;
mod node;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::ethernet::{Lan, Nic};
use hca_sim::{Aim, Fault};
use hca_soft::ethernet::smoltcp::iface::{Config, Interface, SocketSet};
use hca_soft::ethernet::smoltcp::phy::{Device, RxToken, TxToken};
use hca_soft::ethernet::smoltcp::socket::tcp;
use hca_soft::ethernet::smoltcp::time::Instant as Timestamp;
use hca_soft::ethernet::smoltcp::wire::{EthernetAddress, IpCidr, Ipv4Packet};
use hca_soft::ethernet::{Ethernet, IpAddress};
use mad_core::cm::{CmError, CmEventKind as Kind, Listen, PathError, Request};
use mad_core::driver::CompletionStatus;
use mad_core::qp::QpType;
use mad_core::verbs::{Datagram, SendWork, Verbs};
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{Grh, Mtu, QKey};
use mad_core::{Instant, Route};

use self::node::*;

const LEN: usize = 60_000;

fn pattern(seed: u64) -> Vec<u8> {
    (0..LEN).map(|index| (index % 251) as u8 ^ seed as u8).collect()
}

fn timestamp(now: Instant) -> Timestamp {
    Timestamp::from_micros((now.as_nanos() / 1000) as i64)
}

fn two_nodes(seed: u64) -> (Net, [Rc<RefCell<Node>>; 2]) {
    let mut net = Net::new(seed);
    let nodes = [1, 2].map(|number| net.add(link(&net.lan, number, 1500)));
    (net, nodes)
}

fn connect(net: &mut Net, nodes: &[Rc<RefCell<Node>>; 2], server: &str) -> [End; 2] {
    let (server, ends) = (
        SocketAddr::new(ip(server), 7),
        nodes.each_ref().map(|node| End::new(node, QpType::Rc, LEN)),
    );
    let listener = nodes[1].borrow_mut().stack.cm().listen(Listen::ip(server)).unwrap();
    net.call(&ends[0], server, &[]);
    ends[1].accept(net.expect(&nodes[1], Kind::Request).id());
    nodes[1].borrow_mut().stack.cm().destroy(listener).unwrap();
    nodes.iter().for_each(|node| _ = net.expect(node, Kind::Established));
    ends
}

/// A send, a write, a read and an atomic, each checked.
fn exercise(net: &mut Net, [near, far]: &[End; 2], round: u64) {
    let (all, remote) = ([near.region.all()], far.region.remote());
    far.post_receive();
    for (seed, work) in
        [(round, SendWork::send(ID, &all)), (round + 1, SendWork::write(ID, &all, remote))]
    {
        near.write(&pattern(seed));
        near.post(work);
        net.succeed(near);
        assert!(far.read() == pattern(seed));
    }
    assert_eq!(net.succeed(far).length() as usize, LEN);
    far.write(&pattern(round + 2));
    near.post(SendWork::read(ID, &all, remote));
    net.succeed(near);
    assert!(near.read() == pattern(round + 2));
    far.write(&round.to_ne_bytes());
    near.post(SendWork::fetch_add(ID, &near.region.segment(0, 8), remote, 5));
    net.succeed(near);
    assert_eq!([&near.read()[..8], &far.read()[..8]], [round, round + 5].map(u64::to_ne_bytes));
}

#[test]
fn every_operation_survives_every_fault_with_default_settings() {
    let seeds = std::env::var("SEEDS").map_or(12, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (mut net, nodes) = two_nodes(seed);
        let delay = Fault::Delay(Duration::from_millis(1));
        for fault in [Fault::Drop, Fault::Reorder, Fault::Duplicate, Fault::Corrupt, delay] {
            net.lan.inject(fault, Aim::rate(0.02));
        }
        let ends =
            connect(&mut net, &nodes, ["10.0.0.2", "fd00::2", "10.0.7.2"][seed as usize % 3]);
        (0..3).for_each(|round| exercise(&mut net, &ends, round));
        assert!(nodes[1].borrow().hca.link().counters().bad_icrc > 0, "seed {seed}");
    }
}

#[test]
fn each_mistake_gets_an_error_that_names_it() {
    let mut net = Net::new(1);
    let [jumbo, plain] =
        [(1, 9000), (2, 1500)].map(|(number, mtu)| net.add(link(&net.lan, number, mtu)));
    let mut refusal = |host| net.resolve(&jumbo, ip(host)).unwrap_err().to_string();
    assert_eq!(refusal("10.0.0.9"), "no host answers at that IP address");
    assert_eq!(refusal("fd00::9"), "no host answers at that IP address");
    assert!(refusal("10.1.0.2").contains("gateway"));
    assert!(net.now < Instant::ZERO + Duration::from_secs(7));

    net.call(&End::new(&plain, QpType::Rc, 1), "10.0.0.1:9".parse().unwrap(), &[]);
    net.expect(&plain, Kind::Rejected(RejectReason::INVALID_SERVICE));
    let server = "10.0.0.2:7".parse().unwrap();
    plain.borrow_mut().stack.cm().listen(Listen::ip(server)).unwrap();
    net.call(&End::new(&jumbo, QpType::Rc, 1), server, &[]);
    net.expect(&jumbo, Kind::Rejected(RejectReason::INVALID_MTU));

    let ((own, mut path), end) =
        (net.resolve(&plain, ip("10.0.0.1")).unwrap(), End::new(&plain, QpType::Rc, 1));
    assert_eq!(path.mtu(), Mtu::BYTES_1024);
    let request = Request::ip(own, "10.0.0.1:7".parse().unwrap(), path.set_mtu(Mtu::BYTES_2048));
    let Node { hca, stack, .. } = &mut *plain.borrow_mut();
    assert_eq!(
        stack.cm().connect(hca, end.qp, &request),
        Err(CmError::Path(PathError::InvalidMtu))
    );
}

#[test]
fn a_ud_service_is_found_and_answers_by_the_header_that_came() {
    const QKEY: QKey = QKey::new(0x0123_4567);
    let ((mut net, nodes), server) = (two_nodes(1), "[fd00::2]:7".parse().unwrap());
    let [near, far] = nodes.each_ref().map(|node| End::new(node, QpType::Ud, 100));
    for end in [&near, &far] {
        end.ready(QKEY);
        end.post_receive();
    }
    nodes[1].borrow_mut().stack.cm().listen_sidr(Listen::ip(server)).unwrap();
    let (own, path) = net.resolve(&nodes[0], ip("fd00::2")).unwrap();
    {
        let Node { hca, stack, .. } = &mut *nodes[0].borrow_mut();
        stack.cm().send_sidr_req(hca, &Request::ip(own, server, &path)).unwrap();
    }
    let (id, answer) = (net.expect(&nodes[1], Kind::SidrRequest).id(), Ok((far.qp.number(), QKEY)));
    nodes[1].borrow_mut().stack.cm().send_sidr_rep(id, answer, &[]).unwrap();
    net.expect(&nodes[0], Kind::SidrReply(answer));

    let (mut route, mut qpn) = (Route::along(&path, 0), far.qp.number());
    for (from, to) in [(&near, &far), (&far, &near)] {
        let pd = from.node.borrow().pd;
        let handle = from.node.borrow_mut().hca.create_ah(pd, 1, &route).unwrap();
        from.post(
            SendWork::send(ID, &[]).with_signaled(false).to(Datagram::new(handle, qpn, QKEY)),
        );
        qpn = net.succeed(to).source().unwrap().source_qp();
        route = Route::ethernet(mad_core::GlobalRoute::back_along(
            &Grh::from_prefix(&to.read()).unwrap(),
        ));
    }
}

#[test]
fn a_peer_that_vanishes_ends_a_transfer_and_can_be_called_again() {
    let (mut net, nodes) = two_nodes(1);
    let [near, far] = connect(&mut net, &nodes, "10.0.0.2");
    nodes[1].borrow_mut().hca.link_mut().set_addresses(&[]).unwrap();
    near.post(SendWork::write(ID, &[near.region.all()], far.region.remote()));
    assert_eq!(net.completion(&near).status(), CompletionStatus::RETRIES_EXCEEDED);
    net.expect(&nodes[0], Kind::QpError);
    net.expect(&nodes[0], Kind::TimedOut);

    // Its successor has another MAC address, which is asked for once the old one has aged.
    let mut successor = link(&net.lan, 3, 1500);
    successor.set_addresses(&[IpAddress::new(ip("10.0.0.2"), 24)]).unwrap();
    let nodes = [nodes[0].clone(), net.add(successor)];
    let ends = connect(&mut net, &nodes, "10.0.0.2");
    exercise(&mut net, &ends, 0);
}

fn take_frame(nic: &mut Nic, now: Instant) -> Option<Vec<u8>> {
    Some(nic.receive(timestamp(now))?.0.consume(<[u8]>::to_vec))
}

fn send_frame(nic: &mut Nic, now: Instant, frame: &[u8]) {
    nic.transmit(timestamp(now)).unwrap().consume(frame.len(), |into| into.copy_from_slice(frame));
}

/// Two nodes with a bridge between them, which may change each frame.
fn bridged(mut edit: impl FnMut(&mut Vec<u8>) + 'static) -> (Net, [Rc<RefCell<Node>>; 2]) {
    let (mut net, far) = (Net::new(1), Lan::new(1));
    let mut sides = [net.lan.nic(mac(2), 1500), far.nic(mac(1), 1500)];
    let nodes = [net.add(link(&net.lan, 1, 1500)), net.add(link(&far, 2, 1500))];
    net.tasks.push(Box::new(move |now| {
        for side in [0, 1] {
            while let Some(mut frame) = take_frame(&mut sides[side], now) {
                edit(&mut frame);
                send_frame(&mut sides[1 - side], now, &frame);
            }
        }
        far.next_deadline()
    }));
    (net, nodes)
}

#[test]
fn marked_frames_slow_the_sender_until_they_stop() {
    const OPCODE: usize = 42;
    let state = Rc::new(RefCell::new((false, 0)));
    let shared = state.clone();
    let (mut net, nodes) = bridged(move |frame| {
        let (is_congested, notifications) = &mut *shared.borrow_mut();
        *notifications += usize::from(frame.get(OPCODE) == Some(&0x81));
        if *is_congested && frame[12..14] == [8, 0] && frame[15] & 3 == 2 && frame.len() > 1000 {
            let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
            ip.set_ecn(3);
            ip.fill_checksum();
        }
    });
    let [near, far] = connect(&mut net, &nodes, "10.0.0.2");
    let (all, remote) = ([near.region.all()], far.region.remote());
    for work in [SendWork::write(ID, &all, remote), SendWork::read(ID, &all, remote)] {
        let mut time = |is_congested, rounds| {
            state.borrow_mut().0 = is_congested;
            let mut once = || {
                let start = net.now;
                near.post(work);
                net.succeed(&near);
                net.now.since(start)
            };
            (0..rounds)
                .map(|_| once())
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
                .take(5)
                .sum::<Duration>()
        };
        let (free, congested, after) = (time(false, 100), time(true, 20), time(false, 100));
        assert!(congested > 2 * free && after == free, "{free:?} {congested:?} {after:?}");
    }
    assert!(state.borrow().1 > 0);
}

/// Linux 6.12's REQ for `rping -c`, from 10.0.0.2 to port 7174 of 10.0.0.1.
fn linuxs_req() -> Vec<u8> {
    let text = [
        "020000000001525400000002080045000134f05940004011355d0a0000020a000001d87212b70120",
        "00006400ffff00000001800000028001000000000001010702030000000000000002c471fbe40010",
        "000000000000e4fb71c4000000000000000001061c06505400fffe00000200000000000000000000",
        "120100000001000000a09874efa7ffff37f0ffffffff00000000000000000000ffff0a0000020000",
        "0000000000000000ffff0a0000014da9700000400088",
        &"00".repeat(45),
        "40ab4f0000000000000000000000000a0000020000000000000000000000000a000001",
        &"00".repeat(56),
        "6bd32a21",
    ]
    .concat();
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

#[test]
fn a_frame_of_linuxs_is_taken_and_no_damaged_one() {
    let mut net = Net::new(1);
    let (node, mut linux) =
        (net.add(link(&net.lan, 1, 1500)), net.lan.nic([0x52, 0x54, 0, 0, 0, 2], 1500));
    node.borrow_mut().stack.cm().listen(Listen::ip("10.0.0.1:7174".parse().unwrap())).unwrap();
    let req = linuxs_req();
    // The source MAC address and the BTH's byte of congestion bits are under no check.
    let covered = (12..req.len()).filter(|&at| at != 46);
    let damaged = covered.map(|at| [&req[..at], &[req[at] ^ 0x10], &req[at + 1..]].concat());
    let bad: Vec<_> = damaged.chain((6..req.len()).map(|len| req[..len].to_vec())).collect();
    bad.iter().for_each(|frame| send_frame(&mut linux, net.now, frame));
    let counters = || node.borrow().hca.link().counters();
    net.wait(|| {
        (counters().bad_icrc + counters().malformed + counters().dropped == bad.len() as u64)
            .then_some(())
    });
    assert!(counters().bad_icrc > 250 && counters().delivered == 0);

    send_frame(&mut linux, net.now, &req);
    let addresses = net.expect(&node, Kind::Request).ip_addresses().unwrap();
    assert_eq!(addresses.0, "10.0.0.2:43855".parse().unwrap());
}

fn interface(device: &mut impl Device, number: u8) -> Interface {
    let mut interface =
        Interface::new(Config::new(EthernetAddress(mac(number)).into()), device, Timestamp::ZERO);
    interface.update_ip_addrs(|all| {
        all.push(IpCidr::new(ip(&format!("10.0.0.{number}")).into(), 24)).unwrap();
        all.push(IpCidr::new(ip(&format!("fd00::{number}")).into(), 64)).unwrap();
    });
    interface
}

#[test]
fn tcp_goes_on_beside_rdma_on_the_same_port_and_address() {
    for server in ["10.0.0.2", "fd00::2"] {
        let mut net = Net::new(1);
        let nodes =
            [1, 2].map(|number| net.add(link(&net.lan, number, 1500).sharing(vec![0; 1514])));
        let received = Rc::new(RefCell::new(Vec::new()));
        for (number, node) in (1..).zip(nodes.clone()) {
            let mut interface = interface(node.borrow_mut().hca.link_mut(), number);
            let buffer = || tcp::SocketBuffer::new(vec![0; LEN]);
            let (mut socket, mut sockets) =
                (tcp::Socket::new(buffer(), buffer()), SocketSet::new(Vec::new()));
            match number {
                1 => socket.connect(interface.context(), (ip(server), 80), 5000).unwrap(),
                _ => socket.listen(80).unwrap(),
            }
            let (handle, received, mut is_sent) =
                (sockets.add(socket), received.clone(), number != 1);
            net.tasks.push(Box::new(move |now| {
                interface.poll(timestamp(now), node.borrow_mut().hca.link_mut(), &mut sockets);
                let socket: &mut tcp::Socket<'_> = sockets.get_mut(handle);
                is_sent = is_sent || socket.send_slice(&pattern(9)).is_ok();
                let _ = socket
                    .recv(|bytes| (bytes.len(), received.borrow_mut().extend_from_slice(bytes)));
                Some(now + interface.poll_delay(timestamp(now), &sockets)?.into())
            }));
        }
        let ends = connect(&mut net, &nodes, server);
        exercise(&mut net, &ends, 0);
        net.wait(|| (*received.borrow() == pattern(9)).then_some(()));
        assert_eq!(nodes[1].borrow().hca.link().counters().dropped, 0);
    }
}

#[test]
fn smoltcp_answers_our_requests_and_a_gateway_stands_for_far_hosts() {
    let mut net = Net::new(1);
    let mut nic = net.lan.nic(mac(9), 1500);
    let (mut router, mut sockets) = (interface(&mut nic, 9), SocketSet::new(Vec::new()));
    net.tasks.push(Box::new(move |now| {
        router.poll(timestamp(now), &mut nic, &mut sockets);
        None
    }));
    let node = net.add(link(&net.lan, 1, 1500));
    let addresses = [("10.0.0.1", 24, "10.0.0.9"), ("fd00::1", 64, "fd00::9")];
    let addresses =
        addresses.map(|(own, len, router)| IpAddress::new(ip(own), len).gateway(ip(router)));
    node.borrow_mut().hca.link_mut().set_addresses(&addresses).unwrap();
    for (host, own) in [("192.0.2.1", "10.0.0.1"), ("2001:db8::1", "fd00::1")] {
        assert_eq!(net.resolve(&node, ip(host)).unwrap().0.ip(), ip(own));
    }
}

#[test]
fn the_cm_alone_connects_a_qp_that_is_not_its_own() {
    let mut net = Net::new(1);
    let mut link = Ethernet::new(net.lan.nic(mac(2), 1500), mac(2));
    link.set_addresses(&[IpAddress::new(ip("10.0.0.2"), 24)]).unwrap();
    let firmware = Rc::new(RefCell::new(gateware::Firmware::start(link, 7, 1).unwrap()));
    let shared = firmware.clone();
    net.tasks.push(Box::new(move |now| shared.borrow_mut().poll(now)));

    let node = net.add(self::link(&net.lan, 1, 1500));
    let end = End::new(&node, QpType::Rc, 1);
    let id = net.call(&end, "10.0.0.2:7".parse().unwrap(), &[]);
    net.expect(&node, Kind::Established);
    let registers = net.wait(|| firmware.borrow().registers.filter(|registers| registers.may_send));
    let status = node.borrow_mut().hca.query_qp(end.qp).unwrap();
    assert_eq!((status.destination_qp(), registers.peer_qp), (gateware::QPN, end.qp.number()));
    assert_eq!(
        (status.send_psn(), status.receive_psn()),
        (registers.receive_psn, registers.send_psn)
    );
    assert_eq!((registers.peer, registers.mtu), (ip("10.0.0.1"), Mtu::BYTES_1024));

    node.borrow_mut().stack.cm().disconnect(id).unwrap();
    net.expect(&node, Kind::Disconnected);
    assert!(firmware.borrow().registers.is_none());
}

#[test]
fn a_capture_has_each_frame_and_a_flow_keeps_its_source_port() {
    let ((mut net, nodes), file) = (two_nodes(1), tempfile::NamedTempFile::new().unwrap());
    net.lan.start_capture(file.reopen().unwrap());
    for _ in 0..2 {
        let ends = connect(&mut net, &nodes, "10.0.0.2");
        exercise(&mut net, &ends, 0);
    }
    net.lan.finish_capture().unwrap();
    let frames = frames(file.path());
    assert!(frames.iter().all(|frame| frame.len() >= 60));
    let data =
        frames.iter().filter(|frame| frame[6..14] == [2, 0, 0, 0, 0, 1, 8, 0] && frame[42] < 0x20);
    let mut ports: Vec<_> = data.map(|frame| u16::from_be_bytes([frame[34], frame[35]])).collect();
    ports.dedup();
    assert!(ports.len() == 2 && ports.iter().all(|&port| port >= 0xc000), "{ports:?}");
}
