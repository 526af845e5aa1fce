//! Packets from the wrong place, and what makes a QP migrate.

use mad_core::GlobalRoute;
use mad_core::wire::{Gid, Guid};

use crate::rig::*;

fn global(local: u64, remote: u64) -> GlobalRoute {
    GlobalRoute::new(Gid::new(1, Guid::new(local)), Gid::new(1, Guid::new(remote)))
}

fn write() -> Arrival<'static> {
    arrival(packet(WRITE_ONLY, 0, 4), 4)
}

/// Its alternate path is from port 2, with path bits 1 and a GRH, to LID 3.
fn armed() -> Rig {
    let route = Route::to(Lid::new(3)).with_path_bits(1).with_global(global(1, 2));
    let path = AlternatePath::new(2, route, AckTimeout::new(10));
    Rig::new(QpType::Rc, |status| {
        status.with_alternate_path(Some(path)).with_migration_state(MigrationState::Armed)
    })
}

#[test]
fn a_packet_of_another_port_peer_or_partition_is_dropped() {
    for opcode in [WRITE_ONLY, CONGESTION_NOTIFICATION] {
        let mut wrong = [arrival(packet(opcode, 0, 4), 4); 3];
        wrong[0].port = 2;
        wrong[1].source = wrong[1].source.with_source_lid(Lid::new(3));
        wrong[2].headers.bth.set_pkey(PKey::new(0x8005));
        let mut rig = Rig::rc();
        let discards = wrong.map(|arrival| rig.receive(&arrival).unwrap_err());
        assert_eq!(discards, [Discard::NoQp, Discard::NoQp, Discard::PKey]);
        assert_eq!((rig.psns(), rig.host.memory[0]), (vec![], 0));
    }
    let mut datagram = arrival(packet(UD | SEND_ONLY, 0, 0), 4);
    datagram.port = 2;
    assert_eq!(Rig::new(QpType::Ud, |status| status).receive(&datagram), Err(Discard::NoQp));
}

#[test]
fn on_ethernet_both_addresses_must_be_the_connections() {
    let mut rig = Rig::new(QpType::Rc, |status| status.with_route(Route::ethernet(global(1, 2))));
    for (from, to) in [(3, 1), (2, 3), (2, 1)] {
        let (grh, mut arrival) = (global(from, to).header(0), write());
        arrival.grh = Some(&grh);
        assert_eq!(rig.receive(&arrival).is_ok(), (from, to) == (2, 1));
    }
}

#[test]
fn an_armed_qp_follows_only_a_packet_of_its_alternate_path() {
    let (grh, other_grh) = (global(2, 1).header(0), global(3, 1).header(0));
    let mut right = write();
    (right.port, right.lmc, right.grh) = (2, 1, Some(&grh));
    right.source = right.source.with_source_lid(Lid::new(3)).with_path_bits(1);
    let mut wrong = [right; 6];
    wrong[0].port = 1;
    wrong[1].source = right.source.with_source_lid(PEER);
    wrong[2].source = right.source.with_path_bits(0);
    wrong[3].grh = None;
    wrong[4].grh = Some(&other_grh);
    wrong[5].headers.bth.set_pkey(PKey::new(0x8005));
    let mut rig = armed();
    for arrival in wrong {
        assert!(rig.receive(&arrival).is_err());
        assert_eq!((rig.qp.status().port(), rig.host.memory[0]), (1, 0));
    }
    assert_eq!(rig.host.events, [Event::MigrationFailed; 5]);
    rig.receive(&right).unwrap();
    assert_eq!((rig.qp.status().port(), rig.host.memory[0]), (2, 1));
}

#[test]
fn an_armed_qp_migrates_for_silence_but_not_for_a_refusal() {
    let mut rig = armed();
    rig.post(Action::Send, 4);
    (0..9).for_each(|_| assert_eq!(rig.psns_after(TIMEOUT), [0]));
    assert_eq!(rig.host.events, [Event::PathMigrated]);

    let mut rig = armed();
    rig.post(Action::Send, 4);
    rig.psns();
    let mut refusal = packet(ACKNOWLEDGE, 0, 0);
    refusal.bth.set_migrated(false);
    refusal.syndrome = syndrome::ACCESS_ERROR;
    rig.take(refusal, 0);
    assert_eq!(rig.host.sent, [Status::REMOTE_ACCESS_ERROR]);
}
