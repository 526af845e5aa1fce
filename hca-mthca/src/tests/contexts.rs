//! The mailboxes, against those of Linux.

use std::vec::Vec;

use mad_core::driver::{Driver, DriverError, Incoming};
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, QpAttributes, QpState, QpType,
    RetryCount, RnrRetryCount, RnrTimer, ToError, ToReset, management, rc,
};
use mad_core::verbs::{QpConfig, Verbs};
use mad_core::wire::{AttributeId, Gid, Guid, Lid, Mad, Method, Mtu, Qpn, Rate};
use mad_core::{Address, GlobalRoute, Route};

use super::mock::{BUNDLED, NODE_GUID, be, hex};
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
