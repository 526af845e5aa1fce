//! RoCE v2 against Linux's Soft-RoCE and unmodified programs, in a guest. `make test-roce` runs it.

mod guest;
mod node;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use hca_sim::{Aim, Fault};
use mad_core::cm::{CmEventKind as Kind, Listen, Request};
use mad_core::driver::CompletionStatus;
use mad_core::qp::{Access, Psn, QpType, uc};
use mad_core::verbs::{Datagram, RemoteAddress, SendWork, Verbs, WorkKind};
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{Grh, Mtu, QKey, Qpn};
use mad_core::{GlobalRoute, Route};
use stack_tests::{output_of, rping_line};

use self::guest::Program;
use self::node::*;

const CONNECTIONS: usize = 50;
const CM_PROGRAM_PORT: u16 = 7471;

struct Lab {
    net: Net,
    linux: Program,
    /// At 10.0.0.3.
    node: Rc<RefCell<Node>>,
}

type Case = (&'static str, fn(&mut Lab));

const CASES: &[Case] = &[
    ("rping", rping),
    ("rping under faults", rping_under_faults),
    ("wrong port", a_wrong_port_is_refused),
    ("ucmatose", ucmatose),
    ("udaddy", udaddy),
    ("uc", uc_pingpong),
    ("atomics", atomics),
    ("nvme", the_bare_metal_image_reads_a_block),
    ("reboot", linux_reboots_in_mid_transfer),
];

#[test]
fn the_example_pings_through_interfaces_and_says_when_its_own_goes_down() {
    let script = r#"
        export PATH="$PATH:/usr/sbin" RUST_BACKTRACE=0
        ip link add near type veth peer far
        for end in near far; do ip link set $end up promisc on; done
        for end in near far; do until ip link show $end | grep -q 'state UP'; do sleep 0.05; done; done
        serve() {
            timeout 60 "$RPING" -s -a 10.0.0.1 -S 9000 --interface near 2>&1 &
            until grep -q '^[0-9a-f]' /proc/net/packet; do kill -0 $!; sleep 0.05; done
        }
        serve; "$RPING" -c -a 10.0.0.1 -I 10.0.0.2 -C 3 -V -S 9000 --interface far; wait $!
        serve; ip link set near down; wait $! || echo "status $?"
    "#;
    let output = output_of("timeout", &["120", "unshare", "-rn", "sh", "-ec", script]);
    assert_eq!(output.matches("3 pings").count(), 2, "{output}");
    assert!(output.contains("near is down") && output.ends_with("status 1\n"), "{output}");
}

/// One guest serves every case, as booting takes longer than any of them. `CASES` picks some.
#[test]
fn soft_roce_is_our_peer() {
    let (mut net, capture) = (Net::new(1), tempfile::NamedTempFile::new().unwrap());
    net.started = Some(std::time::Instant::now());
    net.lan.start_capture(capture.reopen().unwrap());
    let (linux, node) = (Program::linux(&mut net), net.add(link(&net.lan, 3, 1500)));
    let (mut lab, wanted) = (Lab { net, linux, node }, std::env::var("CASES").unwrap_or_default());
    for (name, case) in CASES
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.split(',').any(|it| it == *name))
    {
        case(&mut lab);
        println!("{name}: ok at {:?}", lab.net.now);
    }
    lab.net.lan.finish_capture().unwrap();
    let counters = lab.node.borrow().hca.link().counters();
    assert_eq!((counters.bad_icrc, counters.malformed), (0, 0));

    let path = capture.path().to_str().unwrap();
    let is_ipv4_roce = |frame: &&Vec<u8>| {
        let ip = &frame[if frame[12] == 0x81 { 18 } else { 14 }..];
        ip[0] == 0x45 && ip[9] == 17 && ip[22..24] == [0x12, 0xb7]
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/roce/icrc.py");
    let count = frames(capture.path()).iter().filter(is_ipv4_roce).count();
    assert_eq!(output_of("/usr/bin/python3", &[script, path]).trim(), count.to_string());
    // That dissector takes any send of no bytes for a malformed packet of its own.
    let options = ["--disable-protocol", "rpcordma", "-r", path, "-Y", "eth.src[0] == 2"];
    let decoded = output_of("tshark", &options);
    assert!(decoded.contains("CM: Connect"));
    assert_eq!(decoded.lines().find(|line| line.contains("Malformed")), None);
    println!("Scapy agrees with {count} ICRCs");
}

fn rping_both_ways(lab: &mut Lab, prefix: &str, size: usize, count: usize) {
    let Lab { net, linux, .. } = lab;
    let (address_end, vlan) = match prefix {
        "fd00::" => ([0, 0, 0, 1], ""),
        "10.0.7." => ([10, 0, 7, 1], "--vlan 7"),
        _ => ([10, 0, 0, 1], ""),
    };
    let (terms, done) = (format!("-V -S {size} -C {count}"), format!("{count} pings\n"));
    let mut ours = Program::rping(net, address_end, &format!("-s -a {prefix}1 {terms} {vlan}"));
    let complaints = linux.run(net, &rping_line(&format!("-c -a {prefix}1 {terms}")));
    assert!(!complaints.contains("mismatch"), "{complaints}");
    ours.read_until(net, &done);
    drop(ours);

    linux.serve(net, &rping_line(&format!("-s -a {prefix}2 {terms}")));
    let options = format!("-c -a {prefix}2 -I {prefix}1 {terms} {vlan}");
    Program::rping(net, address_end, &options).read_until(net, &done);
    linux.finish(net);
}

fn rping(lab: &mut Lab) {
    for prefix in ["10.0.0.", "fd00::", "10.0.7."] {
        rping_both_ways(lab, prefix, 64, 10);
        rping_both_ways(lab, prefix, 60_000, 2);
    }
}

fn rping_under_faults(lab: &mut Lab) {
    let set_rate = |lab: &Lab, rate| {
        [Fault::Drop, Fault::Reorder]
            .into_iter()
            .for_each(|fault| lab.net.lan.inject(fault, Aim::rate(rate)));
    };
    set_rate(lab, 0.02);
    rping_both_ways(lab, "10.0.0.", 60_000, 4);
    set_rate(lab, 0.0);
    assert!(lab.net.lan.faults_struck() > 20);
}

fn linux_at(port: u16) -> SocketAddr {
    SocketAddr::new(ip("10.0.0.2"), port)
}

fn a_wrong_port_is_refused(Lab { net, node, .. }: &mut Lab) {
    let end = End::new(node, QpType::Rc, 1);
    net.call(&end, linux_at(9), &[]);
    net.expect(node, Kind::Rejected(RejectReason::INVALID_SERVICE));
    node.borrow_mut().hca.destroy_qp(end.qp).unwrap();
}

/// Its server sends ten messages on each connection, takes ten, and disconnects.
fn ucmatose(Lab { net, linux, node }: &mut Lab) {
    let own = SocketAddr::new(ip("10.0.0.3"), CM_PROGRAM_PORT);
    let listener = node.borrow_mut().stack.cm().listen(Listen::ip(own)).unwrap();
    linux.begin(&format!("ucmatose -s 10.0.0.3 -c {CONNECTIONS}"));
    let (mut ends, mut ids) = (Vec::new(), Vec::new());
    while ids.len() < CONNECTIONS {
        let event = net.event(node);
        if event.kind() == Kind::Request {
            let end = End::new(node, QpType::Rc, 100);
            end.accept(event.id());
            (0..10).for_each(|_| end.post_receive());
            ends.push(end);
        } else {
            assert_eq!(event.kind(), Kind::Established);
            ids.push(event.id());
        }
    }
    for end in &ends {
        (0..10).for_each(|_| end.post(SendWork::send(ID, &[end.region.all()])));
    }
    for end in &ends {
        assert_eq!((0..20).map(|_| net.succeed(end).length()).sum::<u32>(), 1000);
    }
    ids.iter().for_each(|&id| node.borrow_mut().stack.cm().disconnect(id).unwrap());
    ids.iter().for_each(|_| _ = net.expect(node, Kind::Disconnected));
    assert!(linux.finish(net).contains("return status 0"));
    let Node { hca, stack, .. } = &mut *node.borrow_mut();
    ids.into_iter().chain([listener]).for_each(|id| _ = stack.cm().destroy(id));
    ends.iter().for_each(|end| hca.destroy_qp(end.qp).unwrap());
}

/// Its client sends ten datagrams with its QP's number as immediate data, and its server ten back.
fn udaddy(Lab { net, linux, node }: &mut Lab) {
    const QKEY: QKey = QKey::new(0x0123_4567);
    const PORT: u16 = 7174;
    let end = End::new(node, QpType::Ud, 140);
    end.ready(QKEY);
    let send_ten = |route: Route, qpn| {
        let pd = node.borrow().pd;
        let to = Datagram::new(node.borrow_mut().hca.create_ah(pd, 1, &route).unwrap(), qpn, QKEY);
        let text = [end.region.segment(40, 100)];
        (0..10).for_each(|_| {
            end.post(SendWork::send(ID, &text).with_immediate(end.qp.number().get()).to(to));
        });
    };

    (0..10).for_each(|_| end.post_receive());
    let own = SocketAddr::new(ip("10.0.0.3"), PORT);
    node.borrow_mut().stack.cm().listen_sidr(Listen::ip(own)).unwrap();
    linux.begin("udaddy -s 10.0.0.3");
    let id = net.expect(node, Kind::SidrRequest).id();
    node.borrow_mut().stack.cm().send_sidr_rep(id, Ok((end.qp.number(), QKEY)), &[]).unwrap();
    let received: Vec<_> = (0..10).map(|_| net.succeed(&end)).collect();
    let back = GlobalRoute::back_along(&Grh::from_prefix(&end.read()).unwrap());
    send_ten(Route::ethernet(back), received[0].source().unwrap().source_qp());
    (0..10).for_each(|_| _ = net.succeed(&end));
    assert!(linux.finish(net).contains("return status 0"));

    (0..10).for_each(|_| end.post_receive());
    linux.serve(net, "udaddy");
    let (own, path) = net.resolve(node, ip("10.0.0.2")).unwrap();
    {
        let Node { hca, stack, .. } = &mut *node.borrow_mut();
        stack.cm().send_sidr_req(hca, &Request::ip(own, linux_at(PORT), &path)).unwrap();
    }
    let Kind::SidrReply(Ok((qpn, QKEY))) = net.event(node).kind() else { panic!("udaddy refused") };
    send_ten(Route::along(&path, 0), qpn);
    assert_eq!((0..20).map(|_| net.succeed(&end).length()).sum::<u32>(), 1400);
    assert!(linux.finish(net).contains("return status 0"));
}

fn uc_pingpong(Lab { net, linux, node }: &mut Lab) {
    const ROUNDS: usize = 20;
    let (end, (_, path)) =
        (End::new(node, QpType::Uc, 4096), net.resolve(node, ip("10.0.0.2")).unwrap());
    let gid = u128::from_be_bytes(path.source_gid().octets());
    let own = format!("0000:{:06x}:000000:{gid:032x}", end.qp.number().get());
    linux.begin(&format!(
        "index=$(grep -l 0a00:0002 /sys/class/infiniband/rxe0/ports/1/gids/[0-9] | tail -c 2); \
         ibv_uc_pingpong -g $index -n {ROUNDS} >/tmp/out & until netstat -ltn | grep -q 18515; do sleep 0.2; done; \
         {{ printf '{own}\\0'; sleep 2; printf 'done\\0'; }} | nc 127.0.0.1 18515; echo ' told'; wait $! && cat /tmp/out"
    ));
    let theirs = linux.read_until(net, " told\n");
    let field = |place| u32::from_str_radix(theirs.split(':').nth(place).unwrap(), 16).unwrap();
    let to_rtr = uc::InitToRtr::new(
        Route::along(&path, 0),
        Mtu::BYTES_1024,
        Qpn::new(field(1)),
        Psn::new(field(2)),
    );
    for step in [
        uc::ResetToInit::new(1, 0, Access::NONE).into(),
        to_rtr.into(),
        uc::RtrToRts::new(Psn::new(0)).into(),
    ] {
        node.borrow_mut().hca.modify_qp(end.qp, &step).unwrap();
    }
    for _ in 0..ROUNDS {
        end.post_receive();
        end.post(SendWork::send(ID, &[end.region.all()]));
        assert_eq!([(); 2].map(|()| net.succeed(&end).length()), [0, 4096]);
    }
    assert!(linux.finish(net).contains(&format!("{ROUNDS} iters in")));
}

fn place(at: RemoteAddress) -> Vec<u8> {
    [&at.address().to_be_bytes()[..], &at.key().to_be_bytes()].concat()
}

/// Connects to the guest's program for atomics, and gives the place of its counter.
fn call_for_atomics(Lab { net, linux, node }: &mut Lab) -> (End, RemoteAddress) {
    let end = End::new(node, QpType::Rc, 16);
    end.write(&40u64.to_ne_bytes());
    linux.serve(net, "atomics 10.0.0.2 4000");
    net.call(&end, linux_at(4000), &place(end.region.remote()));
    let event = net.expect(node, Kind::Established);
    let number = u128::from_be_bytes(*event.private_data().first_chunk().unwrap());
    net.wait(|| (end.read()[..8] == 43u64.to_ne_bytes()).then_some(()));
    (end, RemoteAddress::new((number >> 64) as u64, (number >> 32) as u32))
}

fn atomics(lab: &mut Lab) {
    let (end, counter) = call_for_atomics(lab);
    let (Lab { net, linux, node }, old) = (lab, end.region.segment(8, 8));
    for (work, before) in [
        (SendWork::fetch_add(ID, &old, counter, 11), 100u64),
        (SendWork::compare_swap(ID, &old, counter, 5, 6), 111),
        (SendWork::compare_swap(ID, &old, counter, 111, 1 << 40), 111),
    ] {
        end.post(work);
        assert!(matches!(
            net.succeed(&end).kind(),
            Some(WorkKind::FetchAdd | WorkKind::CompareSwap)
        ));
        assert_eq!(end.read()[8..], before.to_ne_bytes());
    }
    end.post(SendWork::send(ID, &[]).with_signaled(false));
    assert!(linux.finish(net).contains("theirs was 40, ours is 1099511627776"));
    net.expect(node, Kind::Disconnected);
}

fn the_bare_metal_image_reads_a_block(Lab { net, linux, .. }: &mut Lab) {
    linux.run(net, "serve_nvme");
    // A gzip file ends in the CRC of its contents, and their length.
    let crc =
        "dd if=/tmp/disk bs=4096 skip=5 count=1 2>/dev/null | gzip | tail -c 8 | od -An -N4 -tx4";
    let crc = linux.run(net, crc).trim().to_owned();
    let image = std::env::var("NVME_IMAGE").expect("`make test-roce` sets NVME_IMAGE");
    for (asked, told) in [
        ("nqn=disk block=5", &*format!("block 5 has 4096 bytes and CRC 0x{crc}, as expected")),
        ("nqn=disk block=6", "which is wrong"),
        ("nqn=other block=5", "the target ended Connect with status 0x182"),
    ] {
        let line = format!("ip=10.0.0.4 prefix=24 target=10.0.0.2:4420 crc={crc} {asked}");
        let boot = ["-kernel", &image, "-append", &line];
        Program::qemu(net, mac(4), "virtio-net-device", &boot).read_until(net, told);
    }
}

fn linux_reboots_in_mid_transfer(lab: &mut Lab) {
    let (end, counter) = call_for_atomics(lab);
    let (start, word) = (lab.net.now, [end.region.segment(8, 8)]);
    end.post(SendWork::write(ID, &word, counter));
    lab.net.succeed(&end);
    (0..8).for_each(|_| end.post(SendWork::write(ID, &word, counter)));
    lab.linux.power_off();
    assert_eq!(lab.net.completion(&end).status(), CompletionStatus::RETRIES_EXCEEDED);
    assert!(lab.net.now.since(start).as_secs() < 30);
    let failed = lab.net.expect(&lab.node, Kind::QpError).id();
    lab.node.borrow_mut().stack.cm().destroy(failed).unwrap();

    lab.linux = Program::linux(&mut lab.net);
    atomics(lab);
}
