//! The firmware's agents, and QP0 and QP1.

use mad_core::Route;
use mad_core::driver::PortEvent;
use mad_core::wire::{AttributeId, Bth, Class, Lid, Mad, Method, Mtu, Opcode, PKey, PortInfo, Qpn};

use super::host::{CQ, Host, OUTBOX, words};
use super::queues::{Qp, data};
use crate::device::tavor_model::bytes::word;
use crate::{Aim, Fault, Packet};

/// The status of MAD_IFC on port 1, and its outbox.
fn mad_ifc(host: &mut Host, op_modifier: u32, mad: &Mad) -> (u8, Mad) {
    let status = host.command(op_modifier << 12 | 0x24, 7 << 16 | 1, mad.as_bytes());
    (status, Mad::from_prefix(&host.peek::<256>(OUTBOX)).unwrap())
}

fn gmp(pkey: u16) -> Packet {
    let mut bth = Bth::default();
    bth.set_opcode(Opcode::UD_SEND_ONLY).set_pkey(PKey::new(pkey)).set_destination_qp(Qpn::GSI);
    let parts = [&words(&[0x8001_0000, 1])[..], &[7; 256]];
    Packet::assemble(Lid::new(9), &Route::to(Lid::new(1)), bth, &parts)
}

#[test]
fn the_sma_leaves_the_direction_bit_alone() {
    let request = Mad::new(Class::SUBNET_DIRECTED_ROUTE, 1, Method::GET, AttributeId::PORT_INFO);
    let (status, reply) = mad_ifc(&mut Host::probed(), 0, &request);
    assert_eq!((status, reply.raw_status()), (0, 0));
    assert_eq!(reply.attribute::<PortInfo>().mtu_capability(), Mtu::BYTES_2048);
}

#[test]
fn the_op_modifier_skips_the_m_key_check() {
    let mut host = Host::probed();
    host.card.chip_mut().port_mut(1).info.set_m_key(0x5ec).set_m_key_protection(2);
    let request = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0);
    assert_eq!(mad_ifc(&mut host, 0, &request).0, 0x30);
    let (status, reply) = mad_ifc(&mut host, 1, &request);
    assert_eq!((status, reply.smp().unwrap().m_key()), (0, 0));
    assert_eq!((host.card.chip().port(1).info.m_key_violations(), host.breaches()), (1, vec![]));
}

#[test]
fn the_pma_answers_and_other_classes_get_no_reply() {
    let mut host = Host::probed();
    let statuses = [4, 9].map(|class| {
        let request = Mad::new(Class::new(class), 1, Method::GET, AttributeId::PORT_COUNTERS);
        mad_ifc(&mut host, 0, &request).0
    });
    assert_eq!(statuses, [0, 0x30]);
}

#[test]
fn a_trap_comes_from_lid_0_until_it_is_repressed() {
    let mut host = Host::probed();
    host.card.chip_mut().port_mut(1).info.set_sm_lid(Lid::new(7));
    host.post_receives(&mut Qp::existing(0x400, 0x17), &[data(0x2_0000, 296)]);
    host.must(0x0c, 1, &words(&[0, 1 << 16]));
    host.pump();
    let cqes: Vec<_> =
        host.cqes(CQ).iter().map(|cqe| [0, 12, 20].map(|at| word(cqe, at))).collect();
    assert_eq!(cqes, [[0x400, 0, 296]]);
    let mut trap = Mad::from_prefix(&host.peek::<256>(0x2_0028)).unwrap();
    assert_eq!(trap.method(), Method::TRAP);
    assert!(host.card.next_deadline().is_some());
    assert_eq!(mad_ifc(&mut host, 0, trap.set_method(Method::TRAP_REPRESS)).0, 0);
    assert_eq!(host.card.next_deadline(), None);
}

#[test]
fn port_events_name_the_port() {
    let mut host = Host::probed();
    host.card.chip_mut().set_link(1, false);
    host.card.chip_mut().port_mut(2).events.raise(PortEvent::Active);
    host.pump();
    let events: Vec<_> = host.eqes(2).iter().map(|eqe| [eqe[1], eqe[3], eqe[12]]).collect();
    assert_eq!(events, [[9, 1, 0x10], [9, 4, 0x20]]);
}

#[test]
fn qp1_reports_the_pkey_index_as_an_immediate() {
    let mut host = Host::probed();
    let mut keys = Mad::lid_routed_smp(Method::SET, AttributeId::new(0x16), 0);
    keys.as_bytes_mut()[64..70].copy_from_slice(&[0xff, 0xff, 0, 0, 0x80, 0x05]);
    mad_ifc(&mut host, 0, &keys);
    host.post_receives(&mut Qp::existing(0x402, 0x18), &[data(0x2_0000, 296)]);
    host.arrive(1, gmp(0x8005));
    let cqes: Vec<_> =
        host.cqes(CQ).iter().map(|cqe| [0, 8, 16, 28].map(|at| word(cqe, at))).collect();
    assert_eq!(cqes, [[0x402, 1, 2 << 16, 0x65 << 24]]);
}

#[test]
fn an_injected_overrun_is_a_real_one_but_no_breach() {
    let mut host = Host::probed();
    host.card.chip_mut().faults.add(Some(1), Fault::CqOverrun, Aim::next());
    host.post_receives(&mut Qp::existing(0x402, 0x18), &[data(0x2_0000, 296); 2]);
    host.arrive(1, gmp(0xffff));
    assert_eq!(host.events(2), [(0x04, CQ), (0x05, 0x400), (0x05, 0x402)]);
    assert_eq!((host.cqes(CQ), host.breaches()), (vec![], vec![]));
}
