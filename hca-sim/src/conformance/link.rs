//! The cases of QP0 and QP1 that need a peer: what is on the cable, and what the port lets in.

use hca_soft::packet::{Crc32, SoftCrc};
use mad_core::driver::Interface::{self, Gsi, Smi};
use mad_core::driver::{CompletionStatus, Completions, DeviceEvent, PortEvent, ReceiveInfo};
use mad_core::qp::{ToError, ToReset, management};
use mad_core::wire::{
    AttributeId, Class, Deth, Gid, Grh, Guid, Lid, Lrh, Mad, Method, Opcode, PKey, PKeyTable,
    PhysicalState, PortCounters, PortState, QKey, Qpn,
};
use mad_core::{Address, GlobalRoute, Route};

use super::Rig;
use super::check::Outcome;
use super::frame::{Body, Frame};
use super::mad::{Bench, numbered_mad};
use super::management::events;
use super::peer::{self, OWN_LID, PEER_GID, PEER_LID, SECOND_PKEY, peer_of, set_pkeys, set_port};

cases![
    a_mad_leaves_with_its_headers,
    a_permissive_destination_makes_the_source_permissive,
    a_grh_leaves_and_arrives_only_for_an_own_gid,
    a_peers_mad_arrives_with_its_source,
    a_burst_arrives_whole_and_in_order,
    packets_for_other_lids_are_dropped,
    packets_for_other_qps_lanes_and_transports_are_dropped,
    a_datagram_of_another_length_is_not_taken_for_a_mad,
    bad_crcs_are_dropped,
    counters_follow_the_traffic,
    qp1_checks_its_keys_and_qp0_does_not,
    pkeys_are_kept_and_go_by_their_index,
    path_bits_select_and_report_the_lid,
    qp1_waits_for_the_port_to_be_active,
    a_qp_receives_from_rtr_on_and_in_sqe,
    failed_and_flushed_sends_do_not_leave,
    the_port_follows_its_cable,
    an_unreported_port_event_outlasts_a_reopening,
    the_sma_can_disable_and_retrain_the_link,
];

const NUMBER: u64 = 5;

/// An Active port with [`OWN_LID`].
pub(super) fn bench(rig: &mut dyn Rig) -> Outcome<Bench<'_>> {
    let mut bench = Bench::active(rig)?;
    set_port(bench.rig, |info| info.set_lid(OWN_LID))?;
    bench.lid = OWN_LID;
    peer::sent(bench.rig)?;
    Ok(bench)
}

pub(super) fn datagram_body(qkey: QKey, source: Qpn, payload: &[u8]) -> Body {
    Body([Deth::default().set_qkey(qkey).set_source_qp(source).as_bytes(), payload].concat())
}

fn mad_body(interface: Interface, qkey: QKey, source: Qpn) -> Body {
    datagram_body(qkey, source, numbered_mad(interface, NUMBER).as_bytes())
}

/// A MAD from the peer's QP to the same QP of the port.
fn inbound(interface: Interface) -> Frame {
    Frame {
        source: PEER_LID,
        destination: OWN_LID,
        lane: if interface == Smi { Lrh::MANAGEMENT_LANE } else { 0 },
        opcode: Opcode::UD_SEND_ONLY.get(),
        pkey: PKey::DEFAULT,
        qpn: interface.qpn(),
        body: mad_body(interface, interface.qkey(), interface.qpn()),
        ..Frame::default()
    }
}

fn outbound(interface: Interface) -> Frame {
    Frame { source: OWN_LID, destination: PEER_LID, ..inbound(interface) }
}

fn to_peer(interface: Interface) -> Address {
    Address::new(Route::to(PEER_LID), interface.qpn(), interface.qkey())
}

/// What a send that succeeds puts on the cable.
#[track_caller]
fn transmit(bench: &mut Bench<'_>, interface: Interface, to: Address) -> Outcome<Vec<Frame>> {
    expect_eq!(bench.post_sends(interface, to, NUMBER..NUMBER + 1), Ok(1));
    expect_eq!(bench.drain_statuses()?[0], [(NUMBER, CompletionStatus::SUCCESS)]);
    let mut frames = peer::sent(bench.rig)?;
    // No receiver looks at an SMP's P_Key.
    frames.iter_mut().filter(|frame| frame.qpn == Qpn::SMI).for_each(|it| it.pkey = PKey::DEFAULT);
    frames.iter_mut().for_each(|frame| frame.is_solicited = false);
    Ok(frames)
}

/// Fills the receive queues that take receives.
fn post_receives(bench: &mut Bench<'_>) {
    for interface in [Smi, Gsi] {
        let _ = bench.post_receives(interface, 16);
    }
}

/// What the driver gives for these packets of the peer's.
fn deliver_bytes(
    bench: &mut Bench<'_>,
    packets: &[Vec<u8>],
) -> Outcome<Vec<(ReceiveInfo, Vec<u8>)>> {
    post_receives(bench);
    packets.iter().for_each(|packet| peer_of(bench.rig).send(packet));
    let completions = bench.drain()?.into_iter();
    Ok(completions.filter_map(|(done, buffer)| Some((*done.receive()?, buffer))).collect())
}

fn deliver(bench: &mut Bench<'_>, frame: &Frame) -> Outcome<Option<ReceiveInfo>> {
    let arrivals = deliver_bytes(bench, &[frame.to_bytes()])?;
    expect_match!(arrivals.len(), 0 | 1);
    Ok(arrivals.first().map(|(info, _)| *info))
}

fn arrives(bench: &mut Bench<'_>, frame: &Frame) -> Outcome<bool> {
    Ok(deliver(bench, frame)?.is_some())
}

fn state(bench: &mut Bench<'_>) -> Outcome<PortState> {
    let port = bench.rig.port();
    Ok(bench.rig.driver().query_port(port)?.state())
}

fn a_mad_leaves_with_its_headers(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    for interface in [Smi, Gsi] {
        expect_eq!(transmit(bench, interface, to_peer(interface))?, [outbound(interface)]);
    }
    // A redirected request goes to any QP.
    let (route, qpn) = (Route::to(PEER_LID).with_service_level(14), Qpn::new(0x12_3456));
    for (given, used) in [(0x1234, QKey::new(0x1234)), (0x8000_0000, QKey::GSI)] {
        let body = mad_body(Gsi, used, Qpn::GSI);
        let expected = Frame { service_level: 14, qpn, body, ..outbound(Gsi) };
        expect_eq!(transmit(bench, Gsi, Address::new(route, qpn, QKey::new(given)))?, [expected]);
    }
    Ok(())
}

fn a_permissive_destination_makes_the_source_permissive(rig: &mut dyn Rig) -> Outcome {
    let expected = Frame { source: Lid::PERMISSIVE, destination: Lid::PERMISSIVE, ..outbound(Smi) };
    expect_eq!(transmit(&mut bench(rig)?, Smi, Address::DIRECTED)?, [expected]);
    Ok(())
}

fn a_grh_leaves_and_arrives_only_for_an_own_gid(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let route = |from, to| {
        GlobalRoute::new(from, to)
            .with_flow_label(0xabcde)
            .with_traffic_class(0x9c)
            .with_hop_limit(7)
    };
    let there = route(bench.gid, PEER_GID);
    expect_eq!(
        transmit(bench, Gsi, Address::gsi(Route::to(PEER_LID).with_global(there)))?,
        [Frame { global: Some(there), ..outbound(Gsi) }]
    );
    let back = Frame { global: Some(route(PEER_GID, bench.gid)), ..inbound(Gsi) }.to_bytes();
    let arrivals = deliver_bytes(bench, std::slice::from_ref(&back))?;
    let grhs = arrivals.iter().map(|(info, buffer)| (info.has_grh(), &buffer[..Grh::LEN]));
    expect_eq!(grhs.collect::<Vec<_>>(), [(true, &back[Lrh::LEN..][..Grh::LEN])]);

    let stranger = Gid::new(Gid::DEFAULT_PREFIX, Guid::new(0xdead));
    let astray = Frame { global: Some(route(PEER_GID, stranger)), ..inbound(Gsi) };
    expect_eq!(deliver(bench, &astray)?, None);
    Ok(())
}

fn a_peers_mad_arrives_with_its_source(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let source = |info: ReceiveInfo| (info.source_lid(), info.source_qp(), info.service_level());
    expect_eq!(deliver(bench, &inbound(Smi))?.map(source), Some((PEER_LID, Qpn::SMI, 0)));
    let directed = Frame { source: Lid::PERMISSIVE, destination: Lid::PERMISSIVE, ..inbound(Smi) };
    expect_eq!(deliver(bench, &directed)?.map(source), Some((Lid::PERMISSIVE, Qpn::SMI, 0)));
    let qpn = Qpn::new(0x12_3456);
    let mad = Frame { service_level: 11, body: mad_body(Gsi, QKey::GSI, qpn), ..inbound(Gsi) };
    expect_eq!(deliver(bench, &mad)?.map(source), Some((PEER_LID, qpn, 11)));
    Ok(())
}

fn a_burst_arrives_whole_and_in_order(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let count = bench.depths.receive().min(12) as u64;
    let mads: Vec<_> = (0..count).map(|number| numbered_mad(Gsi, number)).collect();
    let packet = |mad: &Mad| {
        Frame { body: datagram_body(QKey::GSI, Qpn::GSI, mad.as_bytes()), ..inbound(Gsi) }
            .to_bytes()
    };
    let arrivals = deliver_bytes(bench, &mads.iter().map(packet).collect::<Vec<_>>())?;
    let arrivals = arrivals.iter().filter_map(|(_, buffer)| Mad::from_prefix(&buffer[Grh::LEN..]));
    expect_eq!(arrivals.collect::<Vec<_>>(), mads);
    Ok(())
}

fn packets_for_other_lids_are_dropped(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    for interface in [Smi, Gsi] {
        for destination in [0, OWN_LID.get() + 1, OWN_LID.get() ^ 0x4000, 0xc001].map(Lid::new) {
            expect_eq!(deliver(bench, &Frame { destination, ..inbound(interface) })?, None);
        }
        expect_eq!(arrives(bench, &inbound(interface))?, true);
    }
    expect_eq!(deliver(bench, &Frame { destination: Lid::PERMISSIVE, ..inbound(Gsi) })?, None);
    Ok(())
}

fn packets_for_other_qps_lanes_and_transports_are_dropped(rig: &mut dyn Rig) -> Outcome {
    const RC_SEND_ONLY: u8 = 0x04;
    let bench = &mut bench(rig)?;
    expect_eq!(deliver(bench, &Frame { lane: 0, ..inbound(Smi) })?, None);
    expect_eq!(deliver(bench, &Frame { lane: Lrh::MANAGEMENT_LANE, ..inbound(Gsi) })?, None);
    for interface in [Smi, Gsi] {
        for qpn in [2, 3, 0x100, 0x1_0001].map(Qpn::new) {
            expect_eq!(deliver(bench, &Frame { qpn, ..inbound(interface) })?, None);
        }
        expect_eq!(deliver(bench, &Frame { opcode: RC_SEND_ONLY, ..inbound(interface) })?, None);
        expect_eq!(arrives(bench, &inbound(interface))?, true);
    }
    Ok(())
}

fn a_datagram_of_another_length_is_not_taken_for_a_mad(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    // The driver may drop it, or leave that to the port.
    for len in [24, Mad::LEN - 1] {
        let short = inbound(Gsi).but(|frame| frame.body.0.truncate(Deth::LEN + len));
        let length = deliver(bench, &short)?.map_or(Grh::LEN + len, |info| info.length() as usize);
        expect_eq!(length, Grh::LEN + len);
    }
    let length = deliver(bench, &inbound(Gsi))?.map(|info| info.length() as usize);
    expect_eq!(length, Some(Completions::BUFFER_LEN));
    Ok(())
}

struct WrongCrc;

impl Crc32 for WrongCrc {
    fn checksum(&mut self, head: &[u8], rest: &[u8]) -> u32 {
        !SoftCrc.checksum(head, rest)
    }
}

fn with_a_bad_vcrc(frame: &Frame) -> Vec<u8> {
    let mut bytes = frame.to_bytes();
    bytes.iter_mut().rev().take(1).for_each(|last| *last ^= 1);
    bytes
}

fn bad_crcs_are_dropped(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    for frame in [Smi, Gsi].map(inbound) {
        expect_eq!(deliver_bytes(bench, &[with_a_bad_vcrc(&frame)])?.len(), 0);
        expect_eq!(deliver_bytes(bench, &[frame.sealed_by(&mut WrongCrc)])?.len(), 0);
        expect_eq!(arrives(bench, &frame)?, true);
    }
    Ok(())
}

fn counters_follow_the_traffic(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let counters = |bench: &mut Bench<'_>, method| -> Outcome<[u32; 5]> {
        let mut request = Mad::new(Class::PERFORMANCE, 1, method, AttributeId::PORT_COUNTERS);
        let mut select = PortCounters::default();
        request.set_attribute(select.set_port_select(bench.rig.port()).set_counter_select(0xffff));
        let all: PortCounters = peer::ask(bench.rig, &request)?.attribute();
        let (packets, words) = (all.receive_packets(), all.receive_data());
        Ok([
            all.transmit_packets(),
            all.transmit_data(),
            packets,
            words,
            all.receive_errors().into(),
        ])
    };
    counters(bench, Method::SET)?;
    transmit(bench, Gsi, to_peer(Gsi))?;
    let good = inbound(Gsi).to_bytes();
    deliver_bytes(bench, &[good.clone(), with_a_bad_vcrc(&inbound(Gsi)), good])?;
    // A device may count nothing. A MAD is 72 words, from its LRH through its ICRC.
    expect_match!(counters(bench, Method::GET)?, [0, 0, 0, 0, 0] | [1, 72, 2, 144, 1]);
    counters(bench, Method::SET)?;
    expect_eq!(counters(bench, Method::GET)?, [0; 5]);
    Ok(())
}

fn qp1_checks_its_keys_and_qp0_does_not(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let keyed = |interface, pkey| Frame { pkey: PKey::new(pkey), ..inbound(interface) };
    // 0 and 0x8000 must not match the table's empty entries.
    for pkey in [0, 0x8000, 0x8123, 0xfffe] {
        expect_eq!(deliver(bench, &keyed(Gsi, pkey))?, None);
        expect_eq!(arrives(bench, &keyed(Smi, pkey))?, true);
    }
    // Two limited members may not talk.
    expect_eq!(arrives(bench, &keyed(Gsi, 0x7fff))?, true);
    set_pkeys(bench.rig, &[PKey::new(0x7fff)])?;
    expect_eq!(deliver(bench, &keyed(Gsi, 0x7fff))?, None);
    expect_eq!(arrives(bench, &keyed(Gsi, 0xffff))?, true);

    for (interface, is_taken) in [(Smi, true), (Gsi, false)] {
        let body = mad_body(interface, QKey::new(0x8001_0001), interface.qpn());
        expect_eq!(arrives(bench, &Frame { body, ..inbound(interface) })?, is_taken);
    }
    Ok(())
}

fn pkeys_are_kept_and_go_by_their_index(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    for table in [&[PKey::new(0x8456)][..], &[PKey::DEFAULT, SECOND_PKEY]] {
        if !set_pkeys(bench.rig, table)? {
            continue;
        }
        let kept: PKeyTable = peer::get(bench.rig, AttributeId::PKEY_TABLE)?.attribute();
        expect_eq!(kept, table.iter().copied().collect::<PKeyTable>());
        for (index, &pkey) in (0..).zip(table) {
            let to = to_peer(Gsi).with_pkey_index(index);
            expect_eq!(transmit(bench, Gsi, to)?, [Frame { pkey, ..outbound(Gsi) }]);
            let info = deliver(bench, &Frame { pkey, ..inbound(Gsi) })?;
            expect_eq!(info.map(|info| info.pkey_index()), Some(index));
        }
    }
    Ok(())
}

fn path_bits_select_and_report_the_lid(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    let with_bits = |bits| Address::gsi(Route::to(PEER_LID).with_path_bits(bits));
    let lid = |bits: u8| Lid::new(OWN_LID.get() + u16::from(bits));
    // Those beyond the LMC do not count.
    expect_eq!(transmit(bench, Gsi, with_bits(3))?, [outbound(Gsi)]);
    set_port(bench.rig, |info| info.set_lmc(2))?;
    let port = bench.rig.port();
    expect_eq!(bench.rig.driver().query_port(port)?.lmc(), 2);
    for bits in [0, 1, 3] {
        let expected = Frame { source: lid(bits), ..outbound(Gsi) };
        expect_eq!(transmit(bench, Gsi, with_bits(bits))?, [expected]);
        let info = deliver(bench, &Frame { destination: lid(bits), ..inbound(Gsi) })?;
        expect_eq!(info.map(|info| info.path_bits()), Some(bits));
    }
    expect_eq!(deliver(bench, &Frame { destination: lid(4), ..inbound(Gsi) })?, None);
    Ok(())
}

fn set_plugged(bench: &mut Bench<'_>, is_plugged: bool) -> Vec<DeviceEvent> {
    peer_of(bench.rig).set_plugged(is_plugged);
    events(bench.rig)
}

fn qp1_waits_for_the_port_to_be_active(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    set_plugged(bench, false);
    set_plugged(bench, true);
    for next in [PortState::ARMED, PortState::ACTIVE] {
        expect_eq!(transmit(bench, Smi, to_peer(Smi))?, [outbound(Smi)]);
        expect_eq!(arrives(bench, &inbound(Smi))?, true);
        expect_eq!(transmit(bench, Gsi, to_peer(Gsi))?, []);
        // An Armed port receives, as its neighbour may be Active first, and may go Active for it.
        expect_eq!(arrives(bench, &inbound(Gsi))?, next == PortState::ACTIVE);
        if state(bench)? != next {
            set_port(bench.rig, |info| info.set_state(next))?;
        }
    }
    expect_eq!(events(bench.rig).contains(&DeviceEvent::Port(PortEvent::Active)), true);
    expect_eq!(transmit(bench, Gsi, to_peer(Gsi))?, [outbound(Gsi)]);
    Ok(())
}

fn a_qp_receives_from_rtr_on_and_in_sqe(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    bench.rig.fail_next_send();
    bench.post_sends(Gsi, to_peer(Gsi), 0..1)?;
    expect_eq!(arrives(bench, &inbound(Gsi))?, true);
    bench.modify(Gsi, ToReset::new())?;
    bench.modify(Gsi, management::ResetToInit::new(0, QKey::GSI))?;
    expect_eq!(deliver(bench, &inbound(Gsi))?, None);
    bench.modify(Gsi, management::InitToRtr::new())?;
    expect_eq!(arrives(bench, &inbound(Gsi))?, true);
    Ok(())
}

fn failed_and_flushed_sends_do_not_leave(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    bench.rig.fail_next_send();
    expect_eq!(bench.post_sends(Gsi, to_peer(Gsi), 0..3), Ok(3));
    bench.modify(Smi, ToError::new())?;
    expect_eq!(bench.post_sends(Smi, to_peer(Smi), 3..4), Ok(1));
    expect_eq!(peer::sent(bench.rig)?, []);
    Ok(())
}

fn the_port_follows_its_cable(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    events(bench.rig);
    expect_eq!(set_plugged(bench, false), [DeviceEvent::Port(PortEvent::Down)]);
    expect_eq!(state(bench)?, PortState::DOWN);
    // A send ends well, and is not kept for later.
    expect_eq!(transmit(bench, Smi, Address::DIRECTED)?, []);
    expect_eq!(set_plugged(bench, true), []);
    expect_eq!(state(bench)?, PortState::INITIALIZE);
    expect_eq!(peer::sent(bench.rig)?, []);
    Ok(())
}

fn an_unreported_port_event_outlasts_a_reopening(rig: &mut dyn Rig) -> Outcome {
    let (port, bench) = (rig.port(), &mut bench(rig)?);
    events(bench.rig);
    peer_of(bench.rig).set_plugged(false);
    bench.drain()?;
    bench.rig.driver().close_port(port);
    bench.rig.driver().open_port(port, bench.depths)?;
    expect_eq!(events(bench.rig), [DeviceEvent::Port(PortEvent::Down)]);
    Ok(())
}

fn the_sma_can_disable_and_retrain_the_link(rig: &mut dyn Rig) -> Outcome {
    let bench = &mut bench(rig)?;
    set_port(bench.rig, |info| info.set_state(PortState::DOWN))?;
    expect_eq!(events(bench.rig).contains(&DeviceEvent::Port(PortEvent::Down)), true);
    expect_eq!(state(bench)?, PortState::INITIALIZE);
    for (physical, expected) in [
        (PhysicalState::DISABLED, (false, PortState::DOWN)),
        (PhysicalState::POLLING, (true, PortState::INITIALIZE)),
    ] {
        set_port(bench.rig, |info| info.set_physical_state(physical))?;
        events(bench.rig);
        expect_eq!((peer_of(bench.rig).is_up(), state(bench)?), expected);
    }
    Ok(())
}
