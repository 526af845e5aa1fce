//! Start, shutdown and restart, with a failure at each step.

use std::string::ToString;
use std::vec::Vec;

use mad_core::driver::{Driver, DriverError, QueueDepths};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::{SrqConfig, Verbs};
use mad_core::wire::{Gid, Guid, Lid};

use super::mock::{Failure, Mock, NODE_GUID};
use super::rig::*;
use crate::{InterruptStatus, Interrupts, Mthca, Profile};

const FAILURES: [Failure; 3] = [Failure::Refuse, Failure::Hang, Failure::Vanish];

fn use_everything(hca: &mut Hca) -> Result<(), DriverError> {
    open(hca, 1)?;
    open(hca, 2)?;
    let (pd, _, qp) = ready_qp(hca, QpType::Ud)?;
    hca.alloc_region(pd, 9000, Access::LOCAL_WRITE)?;
    hca.register_memory(pd, std::vec![0; 5000].leak(), Access::NONE).map_err(|e| e.error())?;
    hca.create_srq(&SrqConfig::new(pd, 4))?;
    hca.attach_multicast(qp, Gid::new(0xff12 << 48, Guid::new(1)), Lid::new(0xc000))
}

fn assert_released(mock: &Mock) {
    assert!(mock.blocks.is_empty() && !mock.is_bus_master() && !mock.interrupts_enabled);
}

#[test]
fn it_starts_and_stops_in_order_on_every_kind_of_board() {
    for (has_bridge, is_ddr_hidden) in [(false, false), (true, true)] {
        let mut board = Mock::new();
        (board.has_bridge, board.is_ddr_hidden) = (has_bridge, is_ddr_hidden);
        let before = board.config.clone();
        let mut hca = start(board, PROFILE).unwrap();
        assert_eq!((hca.node_guid().get(), hca.firmware_version()), (NODE_GUID, (3, 5, 0)));
        assert_eq!(hca.is_ddr_hidden(), is_ddr_hidden);
        let functions = if has_bridge { 2 } else { 1 };
        for (now, before) in hca.platform().config.iter().zip(&before).take(functions) {
            assert_eq!((&now[2..], now[1] & 6), (&before[2..], 6));
        }
        use_everything(&mut hca).unwrap();

        let (board, _, result) = hca.shutdown();
        assert_eq!((result, board.resets), (Ok(()), 1));
        assert_released(&board);
        let opcodes: Vec<_> = board.commands.iter().map(|command| command.opcode).collect();
        assert!(opcodes.starts_with(&[1, 4, 5, 3, 7, 6, 0x11, 0x0d, 0x13, 0x12, 0x23, 0x23]));
        assert!(opcodes.ends_with(&[0x0a, 0x17, 0x0f, 0x23, 0x23, 0x12, 0x14, 0x0f, 8, 2]));
    }
}

#[test]
fn a_failure_at_any_step_gives_all_memory_back() {
    let life = |failure| {
        let mut board = Mock::new();
        board.failure = failure;
        match start(board, PROFILE) {
            Err(error) => (error.into_parts().0, false),
            Ok(mut hca) => {
                let used = use_everything(&mut hca);
                let (board, _, stopped) = hca.shutdown();
                (board, used.and(stopped).is_ok())
            }
        }
    };
    let steps = life(None).0.steps;
    assert!(steps > 100);
    for (step, failure) in (1..=steps).flat_map(|step| FAILURES.map(|failure| (step, failure))) {
        let (board, is_ok) = life(Some((step, failure)));
        assert!(board.failure.is_none(), "step {step} was never reached");
        assert_released(&board);
        let refused_close_ib = || {
            failure == Failure::Refuse
                && board.commands.iter().filter(|c| c.opcode == 0x0a).count() == 2
        };
        assert!(!is_ok || refused_close_ib(), "{failure:?} at step {step} went unreported");
    }
}

#[test]
fn a_port_that_fails_to_open_leaves_nothing_and_opens_next_time() {
    let mut hca = started();
    let before = (hca.platform().blocks.len(), hca.platform().mpts.len());
    for step in 1.. {
        mock(&mut hca).failure = Some((hca.platform().steps + step, Failure::Refuse));
        if hca.open_port(1, DEPTHS).is_ok() {
            return assert_eq!(step, 11);
        }
        assert_eq!((hca.platform().blocks.len(), hca.platform().mpts.len()), before);
    }
}

#[test]
fn dropping_it_gives_all_memory_back() {
    let mut hca = started();
    use_everything(&mut hca).unwrap();
    let outstanding = hca.platform().outstanding.clone();
    assert!(outstanding.get() > 10);
    drop(hca);
    assert_eq!(outstanding.get(), 0);
}

#[test]
fn a_hung_card_is_given_up_on_once_and_then_restarts() {
    let mut hca = opened();
    let pd = hca.alloc_pd().unwrap();
    mock(&mut hca).failure = Some((hca.platform().steps + 1, Failure::Hang));
    let fault = hca.query_port(1).unwrap_err();
    let waited = hca.platform().waited;
    assert_eq!((waited.as_secs(), hca.fault()), (61, Some(fault)));
    assert_eq!(poll_one(&mut hca), Err(fault));
    hca.close_port(1);
    assert_eq!(hca.open_port(1, DEPTHS), Err(fault));
    assert_eq!(hca.platform().waited, waited);

    hca.restart().unwrap();
    use_everything(&mut hca).unwrap();
    assert_eq!(hca.dealloc_pd(pd), Err(DriverError::Stale("protection domain")));
}

#[test]
fn a_card_that_vanishes_can_come_back() {
    let mut hca = opened();
    mock(&mut hca).is_gone = true;
    let error = (0..2000).find_map(|_| poll_one(&mut hca).err()).unwrap();
    assert!(error.to_string().contains("all ones"));
    assert!(hca.restart().is_err());
    assert_released(hca.platform());
    mock(&mut hca).is_gone = false;
    mock(&mut hca).config[0][4] = 0;
    hca.restart().unwrap();
    open(&mut hca, 1).unwrap();
}

#[test]
fn memory_is_kept_from_a_card_that_stays_on_the_bus() {
    let mut hca = opened();
    let pd = hca.alloc_pd().unwrap();
    let region = hca.alloc_region(pd, 1, Access::NONE).unwrap();
    let blocks = hca.platform().blocks.len();
    mock(&mut hca).ignores_config_writes = true;
    mock(&mut hca).report_catastrophe(4 << 24);
    assert!(hca.check_health().unwrap_err().to_string().contains("DDR"));
    hca.close_port(1);
    assert!(hca.region_bytes(region).is_err() && hca.free_region(region).is_err());
    assert_eq!(hca.platform().blocks.len(), blocks);
    assert_released(&hca.shutdown().0);
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let short = start_in(Mock::new(), PROFILE, PROFILE.arena_len() - 1).unwrap_err();
    assert!(short.to_string().contains("arena_len"));
    let huge = PROFILE.with_qps(65_536).with_responder_resources(128);
    assert!(start(Mock::new(), huge).unwrap_err().to_string().contains("the card's memory"));
    let mut other = Mock::new();
    other.config[0][0] = 0x6282_15b3;
    assert_eq!(start(other, PROFILE).unwrap_err().into_parts().0.resets, 0);
}

#[test]
fn queues_take_single_pages_and_a_small_port_takes_six() {
    let mut hca = start(Mock::new(), Profile::new(DEPTHS)).unwrap();
    assert_eq!(hca.open_port(1, QueueDepths::DEFAULT).unwrap().depths(), DEPTHS);
    assert_eq!(hca.platform().blocks.len(), 6);

    let mut large = start(Mock::new(), Profile::DEFAULT).unwrap();
    open(&mut large, 1).unwrap();
    assert_eq!((large.platform().blocks.len(), large.platform().largest_block), (138, 4096));
    // The tables hold pointers and offsets.
    let kibibytes = if cfg!(target_pointer_width = "64") { [2, 691] } else { [2, 610] };
    assert_eq!([Profile::new(DEPTHS), Profile::DEFAULT].map(|p| p.arena_len() / 1024), kibibytes);
}

#[test]
fn each_kind_of_interrupt_is_set_up_and_acknowledged() {
    for (kind, state, vector) in
        [(Interrupts::Polled, 2, 63), (Interrupts::Intx, 1, 63), (Interrupts::MsiX, 1, 128)]
    {
        let mut board = Mock::new();
        board.interrupts = kind;
        let mut hca = start(board, PROFILE).unwrap();
        let context = &hca.platform().commands.iter().find(|c| c.opcode == 0x13).unwrap().inbox;
        assert_eq!((context[2], context[0x17]), (state, vector));
        open(&mut hca, 1).unwrap();
        assert_eq!(hca.arm(1).and(hca.arm(1)).is_ok(), kind != Interrupts::Polled);
        assert_eq!(hca.handle_interrupt(), kind == Interrupts::MsiX);
        if kind == Interrupts::Polled {
            continue;
        }
        let cqn = cqn_of(&hca, 0x400);
        let armed = (0x20, 2 << 24 | cqn, u32::MAX);
        assert!(doorbells(&mut hca).into_iter().filter(|bell| bell.0 == 0x20).eq([armed]));

        raise(&mut hca, 0, cqn);
        mock(&mut hca).registers.insert(0x80704, 2);
        mock(&mut hca).register_writes.clear();
        assert!(hca.handle_interrupt());
        hca.arm(1).unwrap();
        let expected =
            [(0x28, 0x0300_0001, cqn), (0x28, 0x0400_0001, 1), (0x28, 0x0200_0001, 0), armed];
        assert_eq!(doorbells(&mut hca), expected);
        let writes: &[_] =
            if kind == Interrupts::Intx { &[(0xf00d8, 1 << 31), (0x8070c, 2)] } else { &[] };
        assert_eq!(hca.platform().register_writes, writes);
    }
}

#[test]
fn an_interrupt_is_trusted_only_while_it_arrives() {
    let mut board = Mock::new();
    board.interrupts = Interrupts::MsiX;
    let mut hca = start(board, PROFILE).unwrap();
    let after_two_checks = |hca: &mut Hca| {
        hca.check_health().and(hca.check_health()).unwrap();
        hca.interrupt_status()
    };
    for before in [InterruptStatus::Untested, InterruptStatus::Working] {
        assert_eq!(after_two_checks(&mut hca), before);
        raise(&mut hca, 0x0e, 0);
        assert_eq!(Verbs::poll_event(&mut hca), None);
        hca.check_health().unwrap();
        assert_eq!(hca.interrupt_status(), before, "the interrupt may be on its way");
        assert_eq!(after_two_checks(&mut hca), InterruptStatus::Missing);

        let reads = hca.platform().register_reads;
        assert!(hca.handle_interrupt());
        assert_eq!(hca.platform().register_reads, reads, "an event explains this interrupt");
    }
    hca.restart().unwrap();
    assert_eq!(hca.interrupt_status(), InterruptStatus::Untested);
}

#[test]
#[expect(unsafe_code, reason = "it starts the driver")]
fn storage_may_have_any_alignment_or_be_an_array_that_moves() {
    const SMALL: Profile = Profile::new(DEPTHS).with_pds(1);
    fn exercise<S: mad_core::Storage>(storage: S) {
        // SAFETY: slices and arrays keep their bytes.
        let mut hca = unsafe { Mthca::start(Mock::new(), SMALL, storage) }.unwrap();
        let (pd, _) = (hca.alloc_pd().unwrap(), hca.open_port(1, DEPTHS).unwrap());
        let mut moved = std::boxed::Box::new((0u8, hca));
        assert_eq!(moved.1.dealloc_pd(pd), Ok(()));
        let (board, storage, result) = moved.1.shutdown();
        assert_released(&board);
        assert!(result.is_ok() && storage.as_ref().iter().all(|&byte| byte == 0));
    }
    exercise([0xa5; SMALL.arena_len()]);
    (0..8).for_each(|skew| exercise(&mut [0xa5; 8192][skew..][..SMALL.arena_len()]));
}

#[test]
fn a_profile_for_mads_alone_has_no_verbs() {
    let mut hca = start(Mock::new(), Profile::new(DEPTHS)).unwrap();
    assert!(hca.verbs().is_none() && started().verbs().is_some());
    assert!(hca.alloc_pd().unwrap_err().to_string().contains("for MADs only"));
}
