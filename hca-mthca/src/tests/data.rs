//! Data queue pairs, and what keeps their memory alive.

use core::ptr::NonNull;
use std::string::ToString;
use std::vec::Vec;

use mad_core::Route;
use mad_core::driver::{DriverError, WorkId};
use mad_core::qp::{Access, QpType, ToReset};
use mad_core::verbs::{
    AsyncEvent, Datagram, Notify, Payload, QpConfig, ReceiveWork, RemoteAddress, SendWork,
    SrqConfig, Verbs,
};
use mad_core::wire::{Gid, Guid, Lid, QKey, Qpn};

use super::mock::be;
use super::rig::*;
use crate::Platform;

const ID: WorkId = WorkId::new(1);
const GROUP_LID: Lid = Lid::new(0xc000);

fn group(prefix: u64, hash: u64) -> Gid {
    Gid::new(0xff << 56 | prefix, Guid::new(hash))
}

#[test]
fn teardown_in_the_wrong_order_names_what_is_alive() {
    let mut hca = started();
    let (pd, cq, qp) = ready_qp(&mut hca, QpType::Ud).unwrap();
    let region = hca.alloc_region(pd, 100, Access::LOCAL_WRITE).unwrap();
    let handle = hca.create_ah(pd, 2, &Route::to(Lid::new(0x31))).unwrap();
    let segments = [region.segment(0, 10), region.segment(50, 0)];
    let send = SendWork::send(ID, &segments).to(Datagram::new(handle, Qpn::new(5), QKey::new(6)));
    assert_eq!(hca.post_send(qp, &[send.with_signaled(false), send]), Ok(2));
    let (first, qpn) = (last_wqe(&hca), qp.number().get());
    let wqe = read_wqe(&mut hca, qpn, first, 80);
    assert_eq!(be(&wqe, 4, 4), 5, "the empty segment is left out");
    assert_eq!(
        mock(&mut hca).read(be(&wqe, 20, 4) as u32, be(&wqe, 24, 8), 8),
        [2, 0, 0, 1, 0, 0, 0, 0x31]
    );
    hca.post_recv(qp, &[ReceiveWork::new(ID, &[region.all()])]).unwrap();
    hca.attach_multicast(qp, group(0, 1), GROUP_LID).unwrap();

    let errors = [
        hca.dealloc_pd(pd),
        hca.destroy_cq(cq),
        hca.destroy_qp(qp),
        hca.destroy_ah(handle),
        hca.free_region(region),
    ];
    assert_eq!(
        errors.map(|result| result.unwrap_err().to_string()),
        [
            "the protection domain is still used by 1 QP, 1 region, 1 address handle",
            "the completion queue is still used by 1 QP",
            "the QP is still used by 1 multicast group",
            "the address handle is still used by 2 posted work requests",
            "the region is still used by 3 posted work requests",
        ]
    );

    complete(&mut hca, qpn, [0, 0, first + 128, SENT]);
    assert_eq!(poll_data(&mut hca, cq).unwrap().len(), 1);
    hca.destroy_ah(handle).unwrap();
    assert!(hca.region_bytes(region).is_err());
    hca.modify_qp(qp, &ToReset::new().into()).unwrap();
    assert_eq!(hca.region_bytes(region).unwrap(), [0; 100]);
    hca.detach_multicast(qp, group(0, 1), GROUP_LID).unwrap();
    let results =
        [hca.free_region(region), hca.destroy_qp(qp), hca.destroy_cq(cq), hca.dealloc_pd(pd)];
    assert_eq!(
        (results, hca.free_region(region)),
        ([Ok(()); 4], Err(DriverError::Stale("region")))
    );
}

#[test]
fn work_that_would_reach_other_memory_is_refused() {
    let mut hca = started();
    let (pd, _, qp) = ready_qp(&mut hca, QpType::Rc).unwrap();
    let other_pd = hca.alloc_pd().unwrap();
    let [own, foreign] = [pd, other_pd].map(|pd| hca.alloc_region(pd, 64, Access::NONE).unwrap());
    let (all, remote) = ([own.all()], RemoteAddress::new(0, 0));
    for refused in [
        SendWork::send(ID, &[own.segment(1, 64)]),
        SendWork::send(ID, &[own.segment(usize::MAX, 2)]),
        SendWork::send(ID, &[foreign.all()]),
        SendWork::send(ID, &[own.all(); 3]),
        SendWork::send(ID, Payload::Inline(&[0; 17])),
        SendWork::read(ID, &all, remote),
    ] {
        assert!(
            matches!(hca.post_send(qp, &[refused]), Err(DriverError::Invalid(_))),
            "{refused:?}"
        );
    }
    assert!(hca.post_recv(qp, &[ReceiveWork::new(ID, &all)]).is_err());
    assert_eq!(doorbells(&mut hca), []);
    assert_eq!(hca.post_send(qp, &[SendWork::send(ID, &all); 5]), Ok(4));
    assert_eq!(doorbells(&mut hca).len(), 1);
    assert_eq!(
        hca.post_send(qp, &[SendWork::send(ID, &all)]),
        Err(DriverError::Exhausted("the send queue"))
    );
}

#[test]
#[expect(unsafe_code, reason = "it registers its own pages")]
fn the_card_sees_every_page_of_a_region() {
    let mut hca = started();
    let pd = hca.alloc_pd().unwrap();
    // More pages than one WRITE_MTT takes, and an odd number.
    let len = 513 * 4096;
    let large = hca.alloc_region(pd, len, Access::REMOTE_READ).unwrap();
    hca.write_region(large, len - 4099, b"across").unwrap();
    assert_eq!(mock(&mut hca).read(large.remote().key(), len as u64 - 4099, 6), b"across");
    assert!(hca.write_region(large, len - 1, b"ab").is_err() && hca.region_bytes(large).is_err());

    let block = mock(&mut hca).alloc_dma(8192).unwrap();
    let pages = [0, 4096].map(|offset| block.bus_address() + offset);
    let bytes =
        NonNull::slice_from_raw_parts(block.pointer().map_addr(|at| at.saturating_add(4090)), 10);
    // SAFETY: the bytes are inside a block that is freed only after the region.
    let [short, own] =
        [1, 2].map(|n| unsafe { hca.register_region(pd, bytes, &pages[..n], Access::LOCAL_WRITE) });
    assert!(matches!(short, Err(DriverError::Invalid(_))));
    let own = own.unwrap();
    mock(&mut hca).write(own.remote().key(), own.remote().address(), b"0123456789");
    assert_eq!(hca.region_bytes(own).unwrap(), b"0123456789");
    hca.free_region(own).unwrap();
    // SAFETY: the region is gone.
    unsafe { mock(&mut hca).free_dma(block) };
}

#[test]
fn events_merge_and_end_with_their_objects() {
    let mut hca = started();
    let (pd, cq, qp) = ready_qp(&mut hca, QpType::Rc).unwrap();
    let (qpn, cqn) = (qp.number().get(), cqn_of(&hca, qp.number().get()));
    hca.arm_cq(cq, Notify::Solicited).and(hca.arm_cq(cq, Notify::Any)).unwrap();
    hca.arm_cq(cq, Notify::Solicited).unwrap();
    assert!(doorbells(&mut hca).iter().map(|bell| bell.1 >> 24).eq([3, 2]));
    for (kind, object) in [(1, qpn), (0x11, qpn), (1, qpn), (0, cqn)] {
        raise(&mut hca, kind, object);
    }
    let events: Vec<_> = core::iter::from_fn(|| hca.poll_event()).collect();
    assert_eq!(
        events,
        [AsyncEvent::Completion(cq), AsyncEvent::PathMigrated(qp), AsyncEvent::AccessError(qp)]
    );

    hca.destroy_qp(qp).unwrap();
    let next = hca.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
    assert_ne!(next.number(), qp.number());
    raise(&mut hca, 5, qpn);
    raise(&mut hca, 4, cqn);
    assert_eq!([(); 2].map(|()| hca.poll_event()), [Some(AsyncEvent::CqFailed(cq)), None]);
    assert!(poll_data(&mut hca, cq).is_err() && hca.fault().is_none());
}

#[test]
fn groups_with_one_hash_stay_reachable_as_they_come_and_go() {
    let mut hca = started();
    let qps = [(); 2].map(|()| ready_qp(&mut hca, QpType::Ud).unwrap().2);
    let pairs = [(0, 1), (0, 2), (1, 1), (1, 3), (0, 3)];
    let chain = |hca: &Hca| {
        let (mut found, mut next) = (Vec::new(), Some(7));
        while let Some(entry) = next.map(|index| &hca.platform().groups[&index]) {
            let members =
                (32..256).step_by(4).map(|at| be(entry, at, 4)).take_while(|word| word >> 31 == 1);
            let qp = |word| {
                qps.iter().position(|qp| u64::from(qp.number().get()) == word & 0xff_ffff).unwrap()
            };
            found.extend(members.map(|word| (qp(word), u64::from(entry[23]))));
            next = Some(be(entry, 0, 4) as u32 >> 6).filter(|&index| index != 0);
        }
        found.sort_unstable();
        found
    };
    for (qp, prefix) in pairs.into_iter().chain(pairs) {
        hca.attach_multicast(qps[qp], group(prefix, 7), GROUP_LID).unwrap();
    }
    for gone in 0..pairs.len() {
        let mut left = pairs[gone..].to_vec();
        left.sort_unstable();
        assert_eq!(chain(&hca), left);
        hca.detach_multicast(qps[pairs[gone].0], group(pairs[gone].1, 7), GROUP_LID).unwrap();
    }
    assert_eq!(hca.platform().groups[&7], [0; 256]);
}

#[test]
fn registered_memory_comes_back_whatever_happens_to_the_card() {
    let mut hca = started();
    let (pd, blocks) = (hca.alloc_pd().unwrap(), hca.platform().blocks.len());
    let bytes = &mut std::vec![7; 9000].leak()[1..];
    mock(&mut hca).refusal = Some((0x0d, 1));
    let refused = hca.register_memory(pd, bytes, Access::NONE).unwrap_err();
    assert_eq!(
        (refused.error(), hca.platform().blocks.len()),
        (DriverError::Command("SW2HW_MPT", 1), blocks)
    );

    let region = hca.register_memory(pd, refused.into_bytes(), Access::NONE).unwrap();
    hca.restart().unwrap();
    // Its successor has the same place in the driver's table of blocks.
    let pd = hca.alloc_pd().unwrap();
    let successor = hca.alloc_region(pd, 9000, Access::NONE).unwrap();
    assert_eq!(hca.write_region(region, 0, &[1]), Err(DriverError::Stale("region")));
    assert_eq!(hca.deregister_memory(region).unwrap(), [7; 8999]);
    assert_eq!(hca.region_bytes(successor).unwrap(), [0; 9000]);
}

/// The layout is that of Linux's `mthca_srq.c`.
#[test]
fn an_srq_is_a_list_of_wqes_of_one_size() {
    let mut hca = started();
    let pd = hca.alloc_pd().unwrap();
    let region = hca.alloc_region(pd, 64, Access::LOCAL_WRITE).unwrap();
    let srq = hca.create_srq(&SrqConfig::new(pd, 2).with_max_segments(4)).unwrap();
    let made = hca.platform().commands.last().unwrap().clone();
    let word = |at| be(&made.inbox, at, 4);
    assert_eq!((made.opcode, made.object, [0, 4, 8, 16].map(word)), (0x35, 64, [0, 8, 1, 2]));

    let part = [region.segment(8, 5)];
    assert_eq!(hca.post_srq_recv(srq, &[ReceiveWork::new(ID, &part); 3]), Ok(2));
    assert_eq!(doorbells(&mut hca), [(0x18, 0, 64 << 8 | 2)]);
    for entry in 0..2 {
        let wqe = mock(&mut hca).read(word(12) as u32, entry * 128, 40);
        let expected = [(entry + 1) * 128 + 1, 0x80, 5, region.remote().key().into(), 8, 0, 0x100];
        assert_eq!([0, 4, 16, 20, 28, 32, 36].map(|at| be(&wqe, at, 4)), expected);
    }
}
