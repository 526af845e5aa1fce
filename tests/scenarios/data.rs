//! Data queue pairs across a fabric, between each pair of devices.

use hca_sim::topology::{PortId, Topology};
use hca_sim::{DriverKind, Fabric, Fault, SoftHca};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::*;
use mad_core::verbs::*;
use mad_core::wire::*;
use mad_core::{Address, GlobalRoute, Route};
use proptest::prelude::*;

use crate::lab::*;

const ACCESS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC);
const DEPTH: usize = 64;
const MESSAGE_LEN: usize = 5000;

#[derive(Clone, Copy)]
struct End {
    host: PortId,
    pd: Pd,
    cq: Cq,
    qp: Qp,
    region: Region,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Sim,
    Tavor,
    Soft,
}

/// The devices of a client and a server.
const PAIRS: [[Kind; 2]; 4] = [
    [Kind::Sim, Kind::Tavor],
    [Kind::Tavor, Kind::Sim],
    [Kind::Soft, Kind::Tavor],
    [Kind::Sim, Kind::Soft],
];

fn mixed_lab(seed: u64, pair: [Kind; 2]) -> Lab {
    let mut fabric = Fabric::new(Topology::fat_tree(3).unwrap(), seed);
    for (name, kind) in ["host2", "host3"].into_iter().zip(pair) {
        let host = fabric.find(name).unwrap();
        match kind {
            Kind::Sim => {}
            Kind::Tavor => fabric = fabric.with_driver_on(host, DriverKind::Mthca),
            Kind::Soft => fabric.plug(host, SoftHca::new).unwrap(),
        }
    }
    Lab::on(fabric, "host2", "host3")
}

impl Lab {
    fn end(&mut self, host: PortId, qp_type: QpType) -> End {
        let verbs = self.fabric.verbs(host);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(2 * DEPTH).unwrap());
        let qp = verbs
            .create_qp(
                &QpConfig::new(qp_type, pd, cq).with_send_depth(DEPTH).with_receive_depth(DEPTH),
            )
            .unwrap();
        End {
            host,
            pd,
            cq,
            qp,
            region: verbs.alloc_region(pd, DEPTH * MESSAGE_LEN, ACCESS).unwrap(),
        }
    }

    fn modify<const N: usize>(&mut self, end: End, steps: [QpAttributes; N]) {
        steps.iter().for_each(|step| self.fabric.verbs(end.host).modify_qp(end.qp, step).unwrap());
    }

    fn connect(&mut self, qp_type: QpType, pkey_indices: [u16; 2]) -> (End, End) {
        let ends = [self.end(self.client, qp_type), self.end(self.server, qp_type)];
        self.join(ends, pkey_indices)
    }

    fn join(&mut self, ends: [End; 2], pkey_indices: [u16; 2]) -> (End, End) {
        let qp_type = ends[0].qp.qp_type();
        let (psns, mtu) = ([Psn::new(0xff_ffe0), Psn::new(77)], Mtu::BYTES_1024);
        for (own, peer) in [(0, 1), (1, 0)] {
            let (route, qpn) =
                (Route::to(self.fabric.lid(ends[peer].host)), ends[peer].qp.number());
            let init =
                rc::ResetToInit::new(1, pkey_indices[own], ACCESS.difference(Access::LOCAL_WRITE))
                    .into();
            let (timeout, retries, rnr_retries) =
                (AckTimeout::new(10), RetryCount::new(7), RnrRetryCount::new(7));
            self.modify(
                ends[own],
                match qp_type {
                    QpType::Rc => [
                        init,
                        rc::InitToRtr::new(route, mtu, qpn, psns[peer], 4, RnrTimer::new(5)).into(),
                        rc::RtrToRts::new(psns[own], timeout, retries, rnr_retries, 4).into(),
                    ],
                    _ => [
                        init,
                        uc::InitToRtr::new(route, mtu, qpn, psns[peer]).into(),
                        uc::RtrToRts::new(psns[own]).into(),
                    ],
                },
            );
        }
        (ends[0], ends[1])
    }

    fn completions(&mut self, end: End) -> Vec<WorkCompletion> {
        self.fabric.run_for(ms(2000));
        let mut all = vec![WorkCompletion::default(); 2 * DEPTH];
        let count = self.fabric.verbs(end.host).poll_cq(end.cq, &mut all).unwrap();
        all[..count].to_vec()
    }

    fn post(&mut self, end: End, work: SendWork<'_>) {
        assert_eq!(self.fabric.verbs(end.host).post_send(end.qp, &[work]), Ok(1));
    }

    fn post_receive(&mut self, end: End, place: usize) {
        let segments = [end.place(place, MESSAGE_LEN)];
        assert_eq!(
            self.fabric
                .verbs(end.host)
                .post_recv(end.qp, &[ReceiveWork::new(id(place), &segments)]),
            Ok(1)
        );
    }

    fn send_numbered(&mut self, end: End, number: usize, len: usize) {
        self.fabric
            .verbs(end.host)
            .write_region(end.region, number * MESSAGE_LEN, &contents(number, len))
            .unwrap();
        self.post(
            end,
            SendWork::send(id(number), &[end.place(number, len)]).with_immediate(number as u32),
        );
    }

    fn bytes(&mut self, end: End, place: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fabric
            .verbs(end.host)
            .read_region(end.region, place * MESSAGE_LEN, &mut bytes)
            .unwrap();
        bytes
    }

    fn inject_loss(&mut self) {
        for fault in
            [Fault::Drop, Fault::Corrupt, Fault::Duplicate, Fault::Reorder, Fault::Delay(ms(1))]
        {
            self.fabric.inject_everywhere(fault, 0.02);
        }
    }
}

impl End {
    fn place(self, place: usize, len: usize) -> Segment {
        self.region.segment(place * MESSAGE_LEN, len as u32)
    }
}

fn id(number: usize) -> WorkId {
    WorkId::new(number as u64)
}

fn contents(number: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index + index / 255 + number) as u8).collect()
}

fn assert_all_succeeded_in_order(completions: &[WorkCompletion], count: usize) {
    let outcomes: Vec<_> = completions.iter().map(|done| (done.id(), done.status())).collect();
    assert_eq!(
        outcomes,
        (0..count).map(|number| (id(number), CompletionStatus::SUCCESS)).collect::<Vec<_>>()
    );
}

fn any_pair() -> impl Strategy<Value = (u64, [Kind; 2])> {
    (any::<u64>(), prop::sample::select(&PAIRS[..]))
}

#[test]
fn rc_sends_arrive_whole_once_and_in_order_under_loss() {
    for_seeded_cases(
        40,
        &(any_pair(), prop::collection::vec(0..=MESSAGE_LEN, 50)),
        |((seed, pair), lengths)| {
            let mut lab = mixed_lab(seed, pair);
            let (sender, receiver) = lab.connect(QpType::Rc, [0, 0]);
            lab.inject_loss();
            // Receives come late, so that "receiver not ready" is mixed in, and there are spare ones.
            (0..20).for_each(|place| lab.post_receive(receiver, place));
            lengths
                .iter()
                .enumerate()
                .for_each(|(number, &len)| lab.send_numbered(sender, number, len));
            lab.fabric.run_for(ms(30));
            (20..DEPTH).for_each(|place| lab.post_receive(receiver, place));

            assert_all_succeeded_in_order(&lab.completions(sender), lengths.len());
            let received = lab.completions(receiver);
            assert_all_succeeded_in_order(&received, lengths.len());
            for (number, (done, &len)) in received.iter().zip(&lengths).enumerate() {
                assert_eq!((done.length() as usize, done.immediate()), (len, Some(number as u32)));
                assert!(lab.bytes(receiver, number, len) == contents(number, len));
            }
            assert!(lab.fabric.statistics()["faults_struck"] > 0);
        },
    );
}

#[test]
fn reads_and_writes_are_whole_and_atomics_happen_once_under_loss() {
    for_seeded_cases(40, &any_pair(), |(seed, pair)| {
        let mut lab = mixed_lab(seed, pair);
        let (near, far) = lab.connect(QpType::Rc, [0, 0]);
        lab.inject_loss();
        let remote = |place: usize| far.region.remote().plus((place * MESSAGE_LEN) as u64);
        for round in 0..20 {
            let [source, copy, old] = [0, 1, 2].map(|offset| 3 * round + offset);
            lab.fabric
                .verbs(near.host)
                .write_region(near.region, source * MESSAGE_LEN, &contents(round, MESSAGE_LEN))
                .unwrap();
            lab.post(
                near,
                SendWork::write(id(source), &[near.place(source, MESSAGE_LEN)], remote(round)),
            );
            lab.post(
                near,
                SendWork::read(id(copy), &[near.place(copy, MESSAGE_LEN)], remote(round)),
            );
            lab.post(near, SendWork::fetch_add(id(old), &near.place(old, 8), remote(20), 1));
        }
        assert_all_succeeded_in_order(&lab.completions(near), 60);
        for round in 0..20 {
            assert!(lab.bytes(near, 3 * round + 1, MESSAGE_LEN) == contents(round, MESSAGE_LEN));
            assert_eq!(lab.bytes(near, 3 * round + 2, 8), (round as u64).to_ne_bytes());
        }
        assert_eq!(lab.bytes(far, 20, 8), 20u64.to_ne_bytes());
    });
}

#[test]
fn uc_loses_whole_messages_and_never_delivers_a_broken_one() {
    for pair in PAIRS {
        let mut lab = mixed_lab(1, pair);
        let (sender, receiver) = lab.connect(QpType::Uc, [0, 0]);
        lab.fabric.inject_everywhere(Fault::Drop, 0.1);
        (0..DEPTH).for_each(|place| lab.post_receive(receiver, place));
        (0..DEPTH).for_each(|number| lab.send_numbered(sender, number, MESSAGE_LEN));
        assert_all_succeeded_in_order(&lab.completions(sender), DEPTH);
        let received = lab.completions(receiver);
        assert!((10..60).contains(&received.len()));
        for (place, done) in received.iter().enumerate() {
            assert!(
                lab.bytes(receiver, place, MESSAGE_LEN)
                    == contents(done.immediate().unwrap() as usize, MESSAGE_LEN)
            );
        }
    }
}

#[test]
fn two_limited_members_of_a_partition_cannot_talk() {
    for pair in PAIRS {
        let mut lab = mixed_lab(1, pair);
        let keys: PKeyTable = [0xffff, 0x8005, 0x0005].into_iter().map(PKey::new).collect();
        for hops in [&[][..], &[1, 3]] {
            let mut set = Mad::directed_smp(Method::SET, AttributeId::PKEY_TABLE, 0, &path(hops));
            lab.ask(set.set_attribute(&keys), Address::DIRECTED).unwrap();
        }
        for (indices, is_allowed) in [([1, 2], true), ([2, 2], false), ([0, 1], false)] {
            let (sender, receiver) = lab.connect(QpType::Rc, indices);
            lab.post(sender, SendWork::write(id(0), &[], receiver.region.remote()));
            let expected = if is_allowed {
                CompletionStatus::SUCCESS
            } else {
                CompletionStatus::RETRIES_EXCEEDED
            };
            assert_eq!(lab.completions(sender)[0].status(), expected);
        }
        assert_eq!(lab.fabric.port_info(lab.server).pkey_violations(), 16);
    }
}

#[test]
fn a_switch_copies_multicast_to_the_ports_of_its_table() {
    let mut lab = mixed_lab(1, [Kind::Soft, Kind::Tavor]);
    let (group, lid, qkey) = (Gid::new(0xff12 << 48, Guid::new(9)), Lid::new(0xc001), QKey::new(5));
    let ends =
        [lab.fabric.first_host(), lab.client, lab.server].map(|host| lab.end(host, QpType::Ud));
    for end in ends {
        lab.modify(
            end,
            [
                ud::ResetToInit::new(1, 0, qkey).into(),
                ud::InitToRtr::new().into(),
                ud::RtrToRts::new(Psn::new(0)).into(),
            ],
        );
        lab.fabric.verbs(end.host).attach_multicast(end.qp, group, lid).unwrap();
        lab.post_receive(end, 0);
    }
    let ports_2_and_3: MulticastForwardingTable = [0, 0b1100].into_iter().collect();
    let mut set =
        Mad::directed_smp(Method::SET, AttributeId::MULTICAST_FORWARDING_TABLE, 0, &path(&[1]));
    lab.ask(set.set_attribute(&ports_2_and_3), Address::DIRECTED).unwrap();

    let sender = ends[1];
    let own = Gid::new(
        Gid::DEFAULT_PREFIX,
        lab.fabric.topology().nodes()[sender.host.node()].port(1).unwrap().guid(),
    );
    let route = Route::to(lid).with_global(GlobalRoute::new(own, group));
    let handle = lab.fabric.verbs(sender.host).create_ah(sender.pd, 1, &route).unwrap();
    lab.post(
        sender,
        SendWork::send(id(1), &[])
            .to(Datagram::new(handle, Qpn::MULTICAST, qkey))
            .with_signaled(false),
    );
    assert_eq!(ends.map(|end| lab.completions(end).len()), [0, 1, 1]);
}

/// Two connections into one SRQ, whose receives lie in the server's own memory.
fn shared_lab(seed: u64, pair: [Kind; 2], receives: usize) -> (Lab, Srq, [(End, End); 2]) {
    let mut lab = mixed_lab(seed, pair);
    let (host, memory) = (lab.server, vec![0; receives * MESSAGE_LEN].leak());
    let verbs = lab.fabric.verbs(host);
    let pd = verbs.alloc_pd().unwrap();
    let region = verbs.register_memory(pd, memory, Access::LOCAL_WRITE).unwrap();
    let srq = verbs.create_srq(&SrqConfig::new(pd, receives)).unwrap();
    let pairs = [(); 2].map(|()| {
        let verbs = lab.fabric.verbs(host);
        let cq = verbs.create_cq(2 * DEPTH).unwrap();
        let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq).with_srq(srq)).unwrap();
        let sender = lab.end(lab.client, QpType::Rc);
        lab.join([sender, End { host, pd, cq, qp, region }], [0, 0])
    });
    (0..receives).for_each(|place| lab.post_shared(srq, pairs[0].1, place));
    (lab, srq, pairs)
}

impl Lab {
    fn post_shared(&mut self, srq: Srq, end: End, place: usize) {
        let segments = [end.place(place, MESSAGE_LEN)];
        let work = [ReceiveWork::new(id(place), &segments)];
        assert_eq!(self.fabric.verbs(end.host).post_srq_recv(srq, &work), Ok(1));
    }
}

#[test]
fn connections_share_a_few_receives_in_the_callers_memory_under_loss() {
    const MESSAGES: usize = 20;
    for_seeded_cases(10, &any_pair(), |(seed, pair)| {
        let (mut lab, srq, pairs) = shared_lab(seed, pair, 5);
        lab.inject_loss();
        for (number, (sender, _)) in (0..MESSAGES).flat_map(|n| pairs.map(|pair| (n, pair))) {
            lab.send_numbered(sender, number, MESSAGE_LEN - number);
        }
        let mut counts = [0; 2];
        for side in (0..2).cycle().take(8 * MESSAGES) {
            let (end, mut batch) = (pairs[side].1, [WorkCompletion::default(); 5]);
            lab.fabric.run_for(ms(10));
            let polled = lab.fabric.verbs(end.host).poll_cq(end.cq, &mut batch).unwrap();
            for done in &batch[..polled] {
                let (place, number) = (done.id().get() as usize, counts[side]);
                let verbs = lab.fabric.verbs(end.host);
                let bytes =
                    verbs.region_part(end.region, place * MESSAGE_LEN, done.length() as usize);
                assert!(*bytes.unwrap() == contents(number, MESSAGE_LEN - number), "{done:?}");
                lab.post_shared(srq, end, place);
                counts[side] += 1;
            }
        }
        assert_eq!(counts, [MESSAGES; 2]);
    });
}

#[test]
fn a_qp_that_is_destroyed_in_mid_message_gives_its_shared_receive_back() {
    for pair in PAIRS {
        let (mut lab, _, [(first, doomed), (second, survivor)]) = shared_lab(1, pair, 1);
        let is_last_packet = |packet: &hca_sim::Packet| packet.bth().opcode().get() == 0x03;
        lab.fabric.inject(lab.client, Fault::Drop, hca_sim::Aim::matching(is_last_packet));
        lab.send_numbered(first, 0, MESSAGE_LEN);
        lab.fabric.run_for(ms(1));
        assert_eq!(lab.bytes(doomed, 0, 100), contents(0, 100));
        let verbs = lab.fabric.verbs(doomed.host);
        assert_eq!(verbs.poll_cq(doomed.cq, &mut [WorkCompletion::default()]), Ok(0));
        verbs.destroy_qp(doomed.qp).unwrap();

        lab.send_numbered(second, 1, 100);
        assert_all_succeeded_in_order(&lab.completions(survivor), 1);
        assert_eq!(lab.bytes(survivor, 0, 100), contents(1, 100));
    }
}
