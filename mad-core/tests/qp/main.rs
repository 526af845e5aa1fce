//! The QP state table, against the masks that verbs programs know.

use mad_core::qp::QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
use mad_core::qp::*;
use mad_core::wire::{Lid, Mtu, QKey, Qpn};
use mad_core::{Errno, Route};

const TYPES: [QpType; 5] = [QpType::Rc, QpType::Uc, QpType::Ud, QpType::Smi, QpType::Gsi];
const ROUTE: Route = Route::to(Lid::new(1));
const CUR_STATE: u32 = 0x2;

/// The required and the optional mask for RC, UC, UD, and QP0 and QP1.
fn expected(qp_type: QpType, from: QpState, to: QpState) -> Option<(u32, u32)> {
    let row = match (from, to) {
        (Reset, Init) => [(0x38, 0), (0x38, 0), (0x70, 0), (0x50, 0)],
        (Init, Init) => [(0, 0x38), (0, 0x38), (0, 0x70), (0, 0x50)],
        (Init, Rtr) => [(0x129180, 0x4018), (0x101180, 0x4018), (0, 0x50), (0, 0x50)],
        (Rtr, Rts) => [(0x12e00, 0x4c00a), (0x10000, 0x4400a), (0x10000, 0x42), (0x10000, 0x42)],
        (Rts | Sqd, Rts) => [(0, 0x4c00a), (0, 0x4400a), (0, 0x42), (0, 0x42)],
        (Rts, Sqd) => [(0, 0x4); 4],
        (Sqd, Sqd) => [(0, 0x6eeb8), (0, 0x44098), (0, 0x50), (0, 0x50)],
        (Sqe, Rts) => [(0, 0), (0, 0xa), (0, 0x42), (0, 0x42)],
        (Reset, Error) => return None,
        (_, Reset | Error) => [(0, 0); 4],
        _ => return None,
    };
    Some(row[TYPES.iter().position(|&other| other == qp_type).unwrap().min(3)])
}

/// Every bit but STATE, and CAP, which no transition takes and no setter gives.
fn bits() -> impl Iterator<Item = u32> {
    (1..=20).filter(|&bit| bit != 19).map(|bit| 1 << bit)
}

fn with_mask(mask: u32, from: QpState) -> QpAttributes {
    bits().filter(|bit| mask & bit != 0).fold(QpAttributes::new(), |set, bit| match bit {
        0x2 => set.current_state(from),
        0x4 => set.notify_when_drained(true),
        0x8 => set.access(Access::NONE),
        0x10 => set.pkey_index(0),
        0x20 => set.port(1),
        0x40 => set.qkey(QKey::GSI),
        0x80 => set.route(ROUTE),
        0x100 => set.path_mtu(Mtu::BYTES_256),
        0x200 => set.timeout(AckTimeout::new(1)),
        0x400 => set.retry_count(RetryCount::new(1)),
        0x800 => set.rnr_retry_count(RnrRetryCount::new(1)),
        0x1000 => set.receive_psn(Psn::new(1)),
        0x2000 => set.initiator_depth(1),
        0x4000 => set.alternate_path(AlternatePath::new(1, ROUTE, AckTimeout::new(1))),
        0x8000 => set.min_rnr_timer(RnrTimer::new(1)),
        0x10000 => set.send_psn(Psn::new(1)),
        0x20000 => set.responder_resources(1),
        0x40000 => set.migration_state(MigrationState::Rearm),
        _ => set.destination_qp(Qpn::new(2)),
    })
}

fn message(qp_type: QpType, from: QpState, attributes: impl Into<QpAttributes>) -> String {
    attributes.into().check(qp_type, from).unwrap_err().to_string()
}

#[test]
fn every_pair_of_states_with_each_bit_missing_or_added() {
    for qp_type in TYPES {
        let mut pairs = 0;
        for (&from, &to) in
            QpState::ALL.iter().flat_map(|from| QpState::ALL.iter().map(move |to| (from, to)))
        {
            let verdict = |mask| {
                let attributes = with_mask(mask, from).state(to);
                assert_eq!(attributes.mask().bits(), mask | 1);
                let checked = attributes.check(qp_type, from);
                checked
                    .map(|ok| (ok.from(), ok.to()))
                    .map_err(|error| (error.missing().bits(), error.surplus().bits()))
            };
            let Some((required, optional)) = expected(qp_type, from, to) else {
                assert!(
                    bits().chain([0]).all(|mask| verdict(mask).is_err()),
                    "{qp_type} {from}->{to}"
                );
                continue;
            };
            pairs += 1;
            assert_eq!(verdict(required), Ok((from, to)));
            assert_eq!(verdict(required | optional), Ok((from, to)));
            for bit in bits() {
                let wanted = match (required & bit != 0, optional & bit != 0) {
                    (true, _) => Err((bit, 0)),
                    (_, true) => Ok((from, to)),
                    _ => Err((0, bit)),
                };
                assert_eq!(
                    verdict(required ^ bit),
                    wanted,
                    "{qp_type} {from}->{to} with {bit:#x} flipped"
                );
            }
        }
        assert_eq!(pairs, 22);
    }
}

#[test]
fn without_a_state_the_target_is_the_present_one() {
    let nothing = QpAttributes::new();
    let stays: Vec<_> = QpState::ALL
        .iter()
        .filter_map(|&state| nothing.check(QpType::Ud, state).ok())
        .map(|t| t.to())
        .collect();
    assert_eq!(stays, [Reset, Init, Rts, Sqd, Error]);
}

#[test]
fn the_path_mtu_alone_is_refused_in_every_state() {
    let change = QpAttributes::new().path_mtu(Mtu::BYTES_1024);
    for (qp_type, &state) in
        TYPES.into_iter().flat_map(|qp_type| QpState::ALL.iter().map(move |state| (qp_type, state)))
    {
        assert_eq!(
            change.check(qp_type, state).map(drop).map_err(|error| error.errno()),
            Err(Errno::EINVAL)
        );
    }
    assert_eq!(
        message(QpType::Rc, Sqd, change),
        "RC SQD->SQD forbids PATH_MTU; it is allowed in INIT->RTR"
    );
    assert_eq!(
        message(QpType::Ud, Rts, change),
        "UD RTS->RTS forbids PATH_MTU; it is allowed in no UD transition"
    );

    let (psn, qpn) = (Psn::new(0), Qpn::new(2));
    let reliable = rc::InitToRtr::new(ROUTE, Mtu::BYTES_1024, qpn, psn, 1, RnrTimer::new(1));
    assert_eq!(QpAttributes::from(reliable).mask().bits(), 0x129181);
    assert_eq!(
        QpAttributes::from(uc::InitToRtr::new(ROUTE, Mtu::BYTES_1024, qpn, psn)).mask().bits(),
        0x101181
    );
}

#[test]
fn the_current_state_chooses_the_row_and_is_accepted_only_on_the_way_to_rts() {
    for (&named, &to) in
        QpState::ALL.iter().flat_map(|named| QpState::ALL.iter().map(move |to| (named, to)))
    {
        let required = expected(QpType::Ud, named, to).map_or(0, |(required, _)| required);
        let change = with_mask(required | CUR_STATE, named).state(to);
        let accepted = change.check(QpType::Ud, Init).map(|transition| transition.from()).ok();
        assert_eq!(accepted, (to == Rts && [Rtr, Rts, Sqd, Sqe].contains(&named)).then_some(named));
    }
    assert_eq!(
        message(QpType::Rc, Rts, QpAttributes::new().state(Rts).current_state(Sqe)),
        "RC SQE->RTS forbids CUR_STATE; it is allowed in RTR->RTS, RTS->RTS, SQD->RTS"
    );
    assert_eq!(QpAttributes::from(management::SqeToRts::new()).mask().bits(), 0x3);
}

#[test]
fn errors_say_what_would_be_accepted() {
    assert_eq!(
        message(QpType::Rc, Reset, ToError::new()),
        "RC RESET->ERR is not a transition; from RESET a QP can go to RESET, INIT"
    );
    assert_eq!(
        message(QpType::Uc, Init, with_mask(0x1080, Init).state(Rtr)),
        "UC INIT->RTR needs PATH_MTU | DEST_QPN"
    );
    assert_eq!(
        message(QpType::Gsi, Reset, with_mask(0x30, Reset).state(Init)),
        "QP1 RESET->INIT needs QKEY and forbids PORT; it is allowed in no QP1 transition"
    );
    assert_eq!(
        message(QpType::Rc, Rts, with_mask(0x10200, Rts)),
        "RC RTS->RTS forbids TIMEOUT | SQ_PSN; TIMEOUT is allowed in RTR->RTS, SQD->SQD; SQ_PSN is allowed in RTR->RTS"
    );
}

#[test]
fn a_checked_transition_gives_back_exactly_what_the_builder_was_given() {
    let timeout = AckTimeout::new(14);
    let builder = rc::RtrToRts::new(
        Psn::new(0x1ab_cdef),
        timeout,
        RetryCount::new(6),
        RnrRetryCount::new(5),
        4,
    );
    let attributes = QpAttributes::from(builder.migration_state(MigrationState::Rearm));
    let change = attributes.check(QpType::Rc, Rtr).unwrap();
    assert_eq!(
        (change.send_psn().map(Psn::get), change.timeout()),
        (Some(0xab_cdef), Some(timeout))
    );
    assert_eq!(
        (change.retry_count(), change.rnr_retry_count()),
        (Some(RetryCount::new(6)), Some(RnrRetryCount::new(5)))
    );
    assert_eq!(
        (change.initiator_depth(), change.migration_state()),
        (Some(4), Some(MigrationState::Rearm))
    );
    assert_eq!((change.responder_resources(), change.path_mtu()), (None, None));
}

#[test]
fn the_classic_mistakes_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/qp/misuse/*.rs");
}
