//! MADs through QP0 and QP1, and through the firmware.

use std::vec::Vec;

use mad_core::driver::{
    Completion, CompletionStatus, DeviceEvent, Driver, DriverError, Incoming, Interface,
    MadOutcome, PortEvent, SendRequest, WorkId,
};
use mad_core::qp::ToReset;
use mad_core::qp::management::{InitToInit, InitToRtr, ResetToInit};
use mad_core::wire::{
    Attribute, AttributeId, Capabilities, Class, DirectedPath, Gid, Lid, Mad, Method, PKey,
    PKeyTable, PortInfo,
};
use mad_core::{Address, Instant, Limits, Port, PortConfig};

use super::mock::be;
use super::rig::*;

fn offer(hca: &mut Hca, mad: Mad, from: u16) -> (MadOutcome, Mad) {
    let mut reply = Mad::default();
    (hca.process_mad(1, &Incoming::new(mad, Address::smi(Lid::new(from)), 1), &mut reply), reply)
}

fn set(hca: &mut Hca, attribute: &impl Attribute) -> Vec<DeviceEvent> {
    let mut mad = Mad::lid_routed_smp(Method::SET, AttributeId::NOTICE, 0);
    offer(hca, *mad.set_attribute(attribute), 1);
    core::iter::from_fn(|| hca.poll_event(1)).collect()
}

fn port_info(lid: u16) -> PortInfo {
    let mut info = PortInfo::default();
    info.set_gid_prefix(Gid::DEFAULT_PREFIX).set_lid(Lid::new(lid));
    *info.set_sm_lid(Lid::new(0x33)).set_sm_service_level(6)
}

/// The headers and the MAD that a send WQE gathers.
fn packet(hca: &mut Hca, qpn: u32, wqe: u32) -> Vec<u8> {
    let wqe = read_wqe(hca, qpn, wqe, 48);
    let mut part =
        |at| mock(hca).read(be(&wqe, at + 4, 4) as u32, be(&wqe, at + 8, 8), be(&wqe, at, 4));
    [part(16), part(32)].concat()
}

fn send(
    hca: &mut Hca,
    qp: mad_core::driver::MadQp,
    ids: core::ops::Range<u64>,
    to: &Address,
) -> usize {
    let mad = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    let sends: Vec<_> = ids.map(|id| SendRequest::new(WorkId::new(id), &mad, to)).collect();
    hca.post_send(qp, &sends).unwrap_or(0)
}

#[test]
fn the_firmware_gets_only_its_own_mads() {
    let mut hca = opened();
    for (class, method, attribute, expected) in [
        (0x01, Method::GET, 0x11, MadOutcome::Reply),
        (0x01, Method::TRAP_REPRESS, 0x02, MadOutcome::Consumed),
        (0x01, Method::TRAP, 0x02, MadOutcome::Pass),
        (0x01, Method::GET_RESPONSE, 0x11, MadOutcome::Pass),
        (0x01, Method::GET, 0x20, MadOutcome::Pass),
        (0x81, Method::GET, 0xff00, MadOutcome::Pass),
        (0x04, Method::SET, 0x12, MadOutcome::Reply),
        (0x09, Method::GET, 0x50, MadOutcome::Reply),
        (0x0a, Method::SEND, 0x50, MadOutcome::Pass),
        (0x03, Method::GET, 0x35, MadOutcome::Pass),
    ] {
        let mad = Mad::new(Class::new(class), 1, method, AttributeId::new(attribute));
        assert_eq!(offer(&mut hca, mad, 1).0, expected, "{mad:?}");
    }
    let directed =
        Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &DirectedPath::local());
    assert_eq!(offer(&mut hca, directed, 0xffff).1.raw_status(), 0x8000);
    for (status, expected) in [(0x30, MadOutcome::Consumed), (1, MadOutcome::Failed)] {
        mock(&mut hca).refusal = Some((0x24, status));
        assert_eq!(offer(&mut hca, directed, 0xffff).0, expected);
    }
}

#[test]
fn sets_that_succeed_become_events_and_reach_the_headers() {
    use PortEvent::{ClientReregister, LidChanged, PKeyChanged, SmChanged};
    let mut hca = opened();
    assert_eq!(set(&mut hca, &port_info(5)), [LidChanged, SmChanged].map(DeviceEvent::Port));
    assert_eq!(set(&mut hca, &port_info(5)), []);
    let both = *port_info(6).set_client_reregister(true);
    assert_eq!(set(&mut hca, &both), [LidChanged, ClientReregister].map(DeviceEvent::Port));
    assert_eq!(hca.query_port(1).unwrap().lid(), Lid::new(6));

    let table: PKeyTable = [0xffff, 0x8123].map(PKey::new).into_iter().collect();
    assert_eq!(set(&mut hca, &table), [DeviceEvent::Port(PKeyChanged)]);
    let to = Address::gsi(Lid::new(2));
    assert_eq!(send(&mut hca, QP1, 0..1, &to.with_pkey_index(64)), 0);
    assert_eq!(send(&mut hca, QP1, 0..1, &to.with_pkey_index(1)), 1);
    let wqe = last_wqe(&hca);
    assert_eq!(be(&packet(&mut hca, 0x402, wqe), 10, 2), 0x8123);

    mock(&mut hca).answers.insert(0x24, std::vec![1, 1, 1, 0x81, 0, 0x1c]);
    assert_eq!(set(&mut hca, &both), []);
}

#[test]
fn a_firmware_trap_goes_to_the_sm_and_its_failure_is_mended() {
    let mut hca = opened();
    let trap = Mad::lid_routed_smp(Method::TRAP, AttributeId::NOTICE, 0);
    assert_eq!(offer(&mut hca, trap, 0).0, MadOutcome::Consumed);
    assert_eq!(doorbells(&mut hca), []);
    set(&mut hca, &port_info(5));
    assert_eq!(offer(&mut hca, trap, 0).0, MadOutcome::Consumed);
    let wqe = last_wqe(&hca);
    let sent = packet(&mut hca, 0x400, wqe);
    assert_eq!((&sent[..4], &sent[28..]), (&[0xf0, 0x62, 0, 0x33][..], trap.as_bytes()));

    assert_eq!(send(&mut hca, QP0, 1..9, &Address::DIRECTED), 4);
    complete(&mut hca, 0x400, [0x0200_0001, 0, wqe, SEND_FAILED]);
    for id in 1..5 {
        assert_eq!(poll_one(&mut hca).unwrap().unwrap().0, Completion::displaced(WorkId::new(id)));
    }
    assert_eq!(poll_one(&mut hca), Ok(None));
    assert_eq!(hca.platform().commands.last().unwrap().opcode, 0x1d);

    // The same slots, behind an error of the caller's.
    assert_eq!(send(&mut hca, QP0, 1..5, &Address::DIRECTED), 4);
    let wqe = last_wqe(&hca);
    complete(&mut hca, 0x400, [0x0200_0004, 0, wqe, SEND_FAILED]);
    poll_one(&mut hca).unwrap();
    for id in 2..5 {
        let flushed = Completion::failed(WorkId::new(id), CompletionStatus::FLUSHED, 0);
        assert_eq!(poll_one(&mut hca).unwrap().unwrap().0, flushed);
    }
}

#[test]
fn round_trips_read_no_register_and_share_cq_doorbells() {
    let mut hca = start(
        super::mock::Mock::new(),
        crate::Profile::new(mad_core::driver::QueueDepths::new(8, 16)),
    )
    .unwrap();
    open(&mut hca, 1).unwrap();
    let (reads, cqn) = (hca.platform().register_reads, cqn_of(&hca, 0x402));
    let (entries, mut unreported, mut rung) = (hca.platform().rings[&cqn].entries, 0, 0);
    for trip in 0..650u32 {
        let id = WorkId::new(trip.into());
        hca.post_recv(QP1, &[id]).unwrap();
        let receive = last_wqe(&hca);
        send(&mut hca, QP1, 7..8, &Address::gsi(Lid::new(2)));
        let (sent, wqe) = (last_wqe(&hca), read_wqe(&mut hca, 0x402, receive, 32));
        mock(&mut hca).write(be(&wqe, 20, 4) as u32, be(&wqe, 24, 8), &[trip as u8; 296]);
        complete(&mut hca, 0x402, [0, 0, sent, SENT]);
        complete(&mut hca, 0x402, [3 << 16, 296, receive, RECEIVED | 1 << 24]);

        assert_eq!(poll_one(&mut hca).unwrap().unwrap().0, Completion::sent(WorkId::new(7)));
        let (completion, bytes) = poll_one(&mut hca).unwrap().unwrap();
        assert_eq!((completion.id(), completion.receive().unwrap().pkey_index()), (id, 3));
        assert_eq!((bytes, poll_one(&mut hca)), ([trip as u8; 296].to_vec(), Ok(None)));
        let bells = doorbells(&mut hca);
        rung += bells.len();
        unreported += 2;
        unreported -=
            bells.iter().filter(|bell| bell.0 == 0x20).map(|bell| bell.2 + 1).sum::<u32>();
        assert!(unreported + 2 * (8 + 2 + 16) < entries, "full queues would overrun the CQ");
    }
    assert_eq!((hca.platform().register_reads, rung), (reads, 2 * 650 + 20));
}

#[test]
fn a_reset_drops_only_that_qps_completions_and_takes_the_link_down() {
    let mut hca = opened();
    for (qp, qpn, id) in [(QP1, 0x402, 1), (QP0, 0x400, 2), (QP1, 0x402, 3)] {
        send(&mut hca, qp, id..id + 1, &Address::DIRECTED);
        let wqe = last_wqe(&hca);
        complete(&mut hca, qpn, [0, 0, wqe, SENT]);
    }
    raise(&mut hca, 5, 0x400);
    raise(&mut hca, 5, 0x402);
    Driver::modify_qp(&mut hca, QP0, &ToReset::new().into()).unwrap();
    assert_eq!(hca.platform().commands.last().unwrap().opcode, 0x0a);
    let ids = core::iter::from_fn(|| poll_one(&mut hca).unwrap()).map(|(done, _)| done.id().get());
    assert!(ids.eq([1, 3]));
    mock(&mut hca).produce(0, entry([0x0009_0004, 0, 0, 2 << 28, 0, 0, 0, 0]));
    assert_eq!(hca.poll_event(1), Some(DeviceEvent::QpFailed(Interface::Gsi)));
    assert_eq!(
        [1, 2].map(|port| hca.poll_event(port)),
        [None, Some(DeviceEvent::Port(PortEvent::Active))]
    );
}

#[test]
fn the_result_of_modify_qp_is_true_of_qp0_when_the_links_command_is_refused() {
    const INIT_IB: u8 = 0x09;
    const CLOSE_IB: u8 = 0x0a;
    const INIT2RTR_QP: u8 = 0x1a;
    const INIT2INIT_QP: u8 = 0x2d;
    let count =
        |hca: &Hca, opcode| hca.platform().commands.iter().filter(|c| c.opcode == opcode).count();
    let (init, rtr) = (ResetToInit::new(0, Interface::Smi.qkey()).into(), InitToRtr::new().into());
    let reset = ToReset::new().into();
    let mut hca = started();
    hca.open_port(1, DEPTHS).unwrap();

    // After a failure the caller may start afresh, or repeat the call.
    for step in [&reset, &rtr] {
        Driver::modify_qp(&mut hca, QP0, &init).unwrap();
        mock(&mut hca).refusal = Some((INIT_IB, 1));
        assert_eq!(Driver::modify_qp(&mut hca, QP0, &rtr), Err(DriverError::Command("INIT_IB", 1)));
        // The caller's QP is in INIT. The card's is in RTR, where it would refuse the command.
        Driver::modify_qp(&mut hca, QP0, &InitToInit::new().into()).unwrap();
        assert_eq!(count(&hca, INIT2INIT_QP), 0);
        Driver::modify_qp(&mut hca, QP0, step).unwrap();
    }
    assert_eq!([INIT2RTR_QP, INIT_IB].map(|opcode| count(&hca, opcode)), [2, 3]);

    mock(&mut hca).refusal = Some((CLOSE_IB, 1));
    assert_eq!(Driver::modify_qp(&mut hca, QP0, &reset), Ok(()));
    hca.close_port(1);
    assert_eq!(count(&hca, CLOSE_IB), 2);
}

#[test]
fn capabilities_are_changed_from_what_the_port_has() {
    let mut hca = opened();
    hca.modify_capabilities(2, Capabilities::IS_SM, Capabilities::TRAP).unwrap();
    let command = hca.platform().commands.last().unwrap();
    assert_eq!((command.opcode, command.object, be(&command.inbox, 0, 8)), (0x0c, 2, 0x62));
}

#[test]
fn the_dispatcher_opens_a_port_again_after_an_overrun() {
    const LIMITS: Limits = Limits::SMALL;
    let mut hca = started();
    let arena = std::vec![0; LIMITS.arena_len()];
    let mut port = Port::open(Instant::ZERO, &mut hca, PortConfig::new(1, LIMITS), arena).unwrap();
    let cqn = cqn_of(&hca, 0x400);
    raise(&mut hca, 4, cqn);
    for second in 0..3 {
        port.poll(Instant::from_nanos(second * 1_000_000_000), &mut hca, 16);
    }
    assert_ne!(cqn_of(&hca, 0x400), cqn);
    assert_eq!((hca.fault(), hca.platform().qps.len()), (None, 2));
}
