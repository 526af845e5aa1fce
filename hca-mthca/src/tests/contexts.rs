//! The mailboxes, against those of Linux.

use std::vec::Vec;

use mad_core::driver::{Driver, DriverError, Incoming};
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, QpAttributes, QpState, QpType,
    RetryCount, RnrRetryCount, RnrTimer, ToError, ToReset, management, rc,
};
use mad_core::verbs::{QpConfig, Verbs};
use mad_core::wire::{
    AttributeId, Gid, Guid, Lid, LinkSpeeds, LinkWidths, Mad, Method, Mtu, PortInfo, Qpn, Rate,
};
use mad_core::{Address, GlobalRoute, Route};

use super::mock::{BUNDLED, Mock, NODE_GUID, be, hex};
use super::rig::*;

/// The numbers of the QP, its PD, its key, its CQs and its RDB, which each driver chooses.
const CHOSEN: [usize; 6] = [0x18, 0x6c, 0x74, 0x84, 0xa0, 0xa4];

/// Compares the commands since the last call with those of one of Linux's phases.
fn assert_as_linux(hca: &mut Hca, phase: &str, opcodes: &[u8]) {
    let phases = BUNDLED["commands"]["phases"].as_array().unwrap();
    let phase = phases.iter().find(|known| known["name"] == phase).unwrap();
    let normal = |opcode: u8, variant: u8, mut inbox: Vec<u8>| {
        inbox.resize(0x200, 0);
        if (0x19..=0x20).contains(&opcode) {
            CHOSEN.iter().for_each(|&at| inbox[at..at + 4].fill(0));
        }
        opcodes.contains(&opcode).then_some((opcode, variant, inbox))
    };
    let theirs = phase["commands"].as_array().unwrap().iter().filter_map(|command| {
        let opcode = u8::from_str_radix(&command["opcode"].as_str().unwrap()[2..], 16).unwrap();
        let inbox = command.get("inbox").map(hex).unwrap_or_default();
        normal(opcode, command["op_modifier"].as_u64().unwrap() as u8, inbox)
    });
    let theirs: Vec<_> = theirs.collect();
    let ours = mock(hca).commands.drain(..).filter_map(|c| normal(c.opcode, c.variant, c.inbox));
    assert!(!theirs.is_empty());
    assert_eq!(ours.collect::<Vec<_>>(), theirs);
}

#[test]
fn management_qps_and_mad_ifc_match_linux() {
    let mut hca = opened();
    assert_as_linux(&mut hca, "mad_port_1", &[0x09, 0x19, 0x1a, 0x1b]);
    open(&mut hca, 2).unwrap();
    assert_as_linux(&mut hca, "mad_port_2", &[0x09, 0x19, 0x1a, 0x1b]);
    assert!(hca.platform().qps.keys().copied().eq(0x400..0x404));

    Driver::modify_qp(&mut hca, QP1, &management::SqeToRts::new().into()).unwrap();
    assert_as_linux(&mut hca, "sqerr2rts", &[0x1c, 0x1d]);

    let source = Address::smi(Route::to(Lid::new(0x1234)).with_path_bits(1)).with_pkey_index(2);
    let request = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0);
    hca.process_mad(1, &Incoming::new(request, source, 1), &mut Mad::default());
    assert_eq!(hca.platform().commands[0].object, 0x1234_0001);
    assert_as_linux(&mut hca, "mad_ifc_for_received_smp", &[0x24]);
}

#[test]
fn an_rc_qp_with_an_alternate_path_matches_linux() {
    let mut hca = started();
    let (pd, cq) = (hca.alloc_pd().unwrap(), hca.create_cq(8).unwrap());
    let qp = hca.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
    let primary = Route::to(Lid::new(0x11)).with_service_level(3).with_path_bits(1);
    let other =
        AlternatePath::new(2, Route::to(Lid::new(0x22)).with_service_level(5), AckTimeout::new(15));
    let (retries, rnr_retries) = (RetryCount::new(6), RnrRetryCount::new(7));
    let steps: [QpAttributes; 7] = [
        rc::ResetToInit::new(1, 1, Access::REMOTE_READ | Access::REMOTE_WRITE).into(),
        rc::InitToRtr::new(
            primary,
            Mtu::BYTES_1024,
            Qpn::new(0x20405),
            Psn::new(0x12_3456),
            4,
            RnrTimer::new(12),
        )
        .into(),
        rc::RtrToRts::new(Psn::new(0xab_cdef), AckTimeout::new(14), retries, rnr_retries, 2).into(),
        rc::RtsToRts::new()
            .alternate_path(other.with_pkey_index(2))
            .migration_state(MigrationState::Rearm)
            .into(),
        rc::RtsToRts::new().migration_state(MigrationState::Migrated).into(),
        ToError::new().into(),
        ToReset::new().into(),
    ];
    steps.iter().for_each(|step| Verbs::modify_qp(&mut hca, qp, step).unwrap());
    assert_as_linux(&mut hca, "rc_qp_with_apm", &[0x19, 0x1a, 0x1b, 0x1c, 0x1e, 0x21]);
}

#[test]
fn a_drained_qp_takes_new_paths_and_a_query_reads_them_back() {
    let mut hca = started();
    let (_, _, qp) = ready_qp(&mut hca, QpType::Rc).unwrap();
    let local = Gid::new(Gid::DEFAULT_PREFIX, Guid::new(NODE_GUID + 2));
    let global = GlobalRoute::new(local, Gid::new(1, Guid::new(2))).with_flow_label(5);
    let route = Route::to(Lid::new(7))
        .with_static_rate(Rate::GBPS_2_5)
        .with_global(global.with_traffic_class(9));
    let other = AlternatePath::new(2, route, AckTimeout::new(3)).with_pkey_index(63);
    let change = rc::SqdToSqd::new().port(2).route(route).alternate_path(other).initiator_depth(3);

    mock(&mut hca).commands.clear();
    Verbs::modify_qp(&mut hca, qp, &rc::RtsToSqd::new().notify_when_drained(true).into()).unwrap();
    Verbs::modify_qp(&mut hca, qp, &change.into()).unwrap();
    let status = hca.query_qp(qp).unwrap();
    assert_eq!((status.state(), status.port(), status.route()), (QpState::Sqd, 2, route));
    assert_eq!((status.alternate_path(), status.initiator_depth()), (Some(other), 4));

    for refused in [
        change.port(0),
        change.port(3),
        change.port(1),
        change.pkey_index(64),
        change.initiator_depth(129),
        change.responder_resources(5),
        change.alternate_path(other.with_port(3)),
        change.alternate_path(other.with_pkey_index(64)),
    ] {
        let result = Verbs::modify_qp(&mut hca, qp, &refused.into());
        assert!(matches!(result, Err(DriverError::Invalid(_))), "{refused:?}");
    }
    Verbs::modify_qp(&mut hca, qp, &rc::SqdToRts::new().into()).unwrap();
    let issued =
        hca.platform().commands.iter().map(|command| (command.opcode, command.object >> 24));
    assert!(issued.eq([(0x1f, 0x80), (0x38, 0), (0x22, 0), (0x20, 0)]));
}

#[test]
fn the_tables_lie_apart_below_the_firmware() {
    let hca = started();
    let init = &hca.platform().commands.iter().find(|command| command.opcode == 7).unwrap().inbox;
    let table = |at, entry_len: u64, log: u8| {
        let base = be(init, at, 8) & !0xff;
        base..base + (entry_len << log)
    };
    assert_eq!([init[0x37], init[0x57], init[0x87], init[0xfb]], [11, 8, 5, 9]);
    let mut tables = [
        table(0x30, 256, 11),
        table(0x48, 32, init[0x4f]),
        table(0x50, 64, 8),
        table(0x60, 32, 11),
        table(0x80, 64, 5),
        table(0x90, 32 * 4, 11),
        table(0xc0, 1 << init[0xd3], init[0xdb]),
        table(0xf0, 64, 9),
        table(0x100, 64, 12),
        table(0x130, 32, 11),
    ];
    tables.sort_by_key(|table| table.start);
    assert!(tables.iter().all(|table| table.start % (table.end - table.start) == 0));
    assert!(tables.windows(2).all(|pair| pair[0].end <= pair[1].start));
    assert!(tables[0].start >= 0xf000_0000 && tables[9].end <= 0xf7a0_0000);
}

#[test]
fn the_events_that_linux_asks_for_are_asked_for() {
    const LINUX_WITHOUT_SRQS: u64 = 0x3_43fe;
    let hca = started();
    let map = hca.platform().commands.iter().find(|command| command.opcode == 0x12).unwrap();
    assert_eq!(map.input & LINUX_WITHOUT_SRQS, LINUX_WITHOUT_SRQS);
}

/// A card whose QUERY_DEV_LIM has these bytes changed.
fn card_with(changes: &[(usize, u8)]) -> Hca {
    let mut answer = hex(&BUNDLED["commands"]["answers"]["QUERY_DEV_LIM"]);
    changes.iter().for_each(|&(at, byte)| answer[at] = byte);
    let mut board = Mock::new();
    board.answers.insert(0x03, answer);
    start(board, PROFILE).unwrap_or_else(|error| panic!("{changes:x?}: {error}"))
}

#[test]
fn each_limit_is_read_at_its_own_width() {
    // The MPT, the MTT, reads in each direction and PDs have six bits. The sizes of a QP and a CQ,
    // and the multicast table and its groups, have eight. The bits above a field are reserved.
    let six_bits = [0x1d, 0x23, 0x29, 0x2b, 0x65].map(|at| (at, 0xc0 | 32));
    let eight_bits = [0x11, 0x19, 0x61, 0x63].map(|at| (at, 64));
    let others = [(0x13, 0xe0 | 24), (0x1b, 0xe0 | 24), (0x1f, 0xf8 | 6), (0x49, 0xc0 | 3)];
    let usual = started().limits();
    for change in six_bits.into_iter().chain(eight_bits).chain(others) {
        let limits = card_with(&[change]).limits();
        assert_eq!(limits.max_responder_resources(), usual.max_responder_resources());
        assert_eq!(limits.max_initiator_depth(), usual.max_initiator_depth());
    }
}

#[test]
fn a_card_with_few_eqs_or_small_groups_is_not_asked_for_more() {
    let mut hca = card_with(&[(0x1f, 3), (0x61, 1)]);
    let init = &hca.platform().commands.iter().find(|command| command.opcode == 7).unwrap().inbox;
    assert_eq!(init[0x87], 3);
    let attached = [(); 3].map(|()| {
        let qp = ready_qp(&mut hca, QpType::Ud).unwrap().2;
        hca.attach_multicast(qp, Gid::new(0xff12 << 48, Guid::new(1)), Lid::new(0xc000)).is_ok()
    });
    assert_eq!(attached, [true, true, false]);
}

#[test]
fn a_path_gets_the_fastest_static_rate_that_the_card_has_and_the_route_allows() {
    let (sdr, ddr) = (LinkSpeeds::SDR, LinkSpeeds::DDR);
    for (mask, width, speed, asked, granted) in [
        (0x0, LinkWidths::X4, sdr, Rate::GBPS_5, Rate::GBPS_2_5),
        (0xf, LinkWidths::X4, sdr, Rate::GBPS_5, Rate::GBPS_5),
        (0xf, LinkWidths::X4, sdr, Rate::GBPS_10, Rate::PORT),
        (0xf, LinkWidths::X4, ddr, Rate::GBPS_10, Rate::GBPS_10),
        (0xf, LinkWidths::X4, ddr, Rate::GBPS_14, Rate::GBPS_10),
        (0x0, LinkWidths::X4, ddr, Rate::GBPS_10, Rate::GBPS_2_5),
        (0x0, LinkWidths::X1, ddr, Rate::GBPS_2_5, Rate::GBPS_2_5),
        (0xf, LinkWidths::X1, sdr, Rate::GBPS_2_5, Rate::PORT),
    ] {
        let mut hca = card_with(&[(0x3d, mask)]);
        let mut set = Mad::lid_routed_smp(Method::SET, AttributeId::PORT_INFO, 0);
        set.set_attribute(PortInfo::default().set_width_active(width).set_speed_active(speed));
        hca.process_mad(1, &Incoming::new(set, Address::DIRECTED, 1), &mut Mad::default());

        let (_, _, qp) = ready_qp(&mut hca, QpType::Rc).unwrap();
        let change =
            rc::SqdToSqd::new().port(1).route(Route::to(Lid::new(7)).with_static_rate(asked));
        Verbs::modify_qp(&mut hca, qp, &rc::RtsToSqd::new().into()).unwrap();
        Verbs::modify_qp(&mut hca, qp, &change.into()).unwrap();
        let rate = hca.query_qp(qp).unwrap().route().static_rate();
        assert_eq!(rate, granted, "{asked} on {width} {speed} with mask {mask:#x}");
    }
}
