//! Three RoCE nodes whose connections come, carry mixed work at once, and go, while frames suffer
//! every fault and links flap.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../roce/node.rs"]
mod node;

use std::net::SocketAddr;

use hca_sim::{Aim, Fault};
use mad_core::cm::{CmEventKind, Listen};
use mad_core::qp::QpType;
use mad_core::verbs::{SendWork, Verbs};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use self::node::{End, ID, Net, Node, ip, link};
use crate::world::ms;

const ROUNDS: usize = 6;
/// Each has a place of its own at both ends.
const REQUESTS: usize = 12;
const PLACE_LEN: usize = 8192;

pub(crate) fn run(seed: u64) {
    let (mut net, mut random) = (Net::new(seed), SplitMix64::seed_from_u64(seed));
    let mut below = |bound: usize| random.next_u64() as usize % bound;
    let nodes = [1, 2, 3].map(|number| net.add(link(&net.lan, number, 1500)));
    let any_address = Listen::ip("0.0.0.0:7".parse().expect("it is valid"));
    nodes.iter().for_each(|node| _ = node.borrow_mut().stack.cm().listen(any_address).unwrap());
    for _ in 0..ROUNDS {
        for fault in
            [Fault::Drop, Fault::Reorder, Fault::Duplicate, Fault::Corrupt, Fault::Delay(ms(2))]
        {
            net.lan.inject(fault, Aim::rate(below(3) as f64 / 100.0));
        }
        let connections = [(0, 1), (1, 2), (2, 0)].map(|(from, to)| {
            let ends = [from, to].map(|at| End::new(&nodes[at], QpType::Rc, REQUESTS * PLACE_LEN));
            let host = format!("{}{}", ["10.0.0.", "fd00::", "10.0.7."][below(3)], to + 1);
            let id = net.call(&ends[0], SocketAddr::new(ip(&host), 7), &[]);
            ends[1].accept(net.expect(&nodes[to], CmEventKind::Request).id());
            ends.iter().for_each(|end| _ = net.expect(&end.node, CmEventKind::Established));
            (id, ends)
        });
        let expected = connections.each_ref().map(|(_, ends)| post_work(ends, &mut below));

        let (flapping, until) = (nodes[below(3)].clone(), net.now + ms(below(1000) as u64));
        flapping.borrow_mut().hca.link_mut().set_up(false);
        net.tasks = vec![Box::new(move |now| {
            flapping.borrow_mut().hca.link_mut().set_up(now >= until);
            (now < until).then_some(until)
        })];
        for ((id, ends), expected) in connections.iter().zip(expected) {
            (0..REQUESTS).for_each(|_| _ = net.succeed(&ends[0]));
            assert!(ends.each_ref().map(End::read) == expected, "the data is not whole");
            ends[0].node.borrow_mut().stack.cm().disconnect(*id).unwrap();
            for end in ends {
                net.expect(&end.node, CmEventKind::Disconnected);
            }
        }
        net.wait(|| {
            let is_at_rest = |node: &mut Node| {
                let event = node.stack.cm().next_event().map(|event| event.kind());
                assert!(matches!(event, None | Some(CmEventKind::TimewaitEnded)), "{event:?}");
                node.stack.cm().slots_in_use() == 1
            };
            (nodes.iter().filter(|node| is_at_rest(&mut node.borrow_mut())).count() == 3)
                .then_some(())
        });
        for end in connections.iter().flat_map(|(_, ends)| ends) {
            let hca = &mut end.node.borrow_mut().hca;
            hca.destroy_qp(end.qp)
                .and(hca.destroy_cq(end.cq))
                .and(hca.free_region(end.region))
                .unwrap();
        }
    }
}

/// Gives what the memory of both ends must become.
fn post_work([near, far]: &[End; 2], below: &mut impl FnMut(usize) -> usize) -> [Vec<u8>; 2] {
    let [mut ours, mut theirs] =
        [(); 2].map(|()| (0..REQUESTS * PLACE_LEN).map(|_| below(256) as u8).collect::<Vec<_>>());
    near.write(&ours);
    far.write(&theirs);
    for at in (0..REQUESTS).map(|place| place * PLACE_LEN) {
        let (kind, remote) = (below(3), far.region.remote().plus(at as u64));
        let bytes = at..at + if kind == 2 { 8 } else { below(PLACE_LEN + 1) };
        let part = [near.region.segment(at, bytes.len() as u32)];
        if kind == 0 {
            theirs[bytes.clone()].copy_from_slice(&ours[bytes]);
            near.post(SendWork::write(ID, &part, remote));
            continue;
        }
        ours[bytes.clone()].copy_from_slice(&theirs[bytes.clone()]);
        if kind == 1 {
            near.post(SendWork::read(ID, &part, remote));
        } else {
            let old = u64::from_ne_bytes(ours[bytes.clone()].try_into().unwrap());
            theirs[bytes].copy_from_slice(&old.wrapping_add(1).to_ne_bytes());
            near.post(SendWork::fetch_add(ID, &part[0], remote, 1));
        }
    }
    [ours, theirs]
}
