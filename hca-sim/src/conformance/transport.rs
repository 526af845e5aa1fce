//! The cases of data QPs that need a peer. Two QPs of one device agree on any mistake, and lose no
//! packet.

use mad_core::driver::CompletionStatus as Status;
use mad_core::qp::{
    Access, AckTimeout, Psn, QpType, RetryCount, RnrRetryCount, RnrTimer, rc, uc, ud,
};
use mad_core::verbs::{Datagram, RemoteAddress, SendWork};
use mad_core::wire::{Grh, Lid, Mtu, PKey, Qpn};
use mad_core::{GlobalRoute, Route};

use super::Rig;
use super::check::Outcome;
use super::frame::{Body, Frame};
use super::lab::{ALL_ACCESS, End, Lab, QKEY, REMOTE_ACCESS, id, pattern};
use super::link::{self, datagram_body};
use super::peer::{self, OWN_LID, PEER_GID, PEER_LID, SECOND_PKEY, set_pkeys, set_port};

cases![
    a_send_leaves_in_packets_and_ends_at_its_ack,
    writes_reads_and_atomics_leave_with_their_headers,
    a_nak_brings_the_rest_again,
    silence_brings_a_request_again_as_often_as_was_set,
    reads_keep_to_the_initiator_depth,
    a_fence_waits_for_the_read_before_it,
    a_malformed_request_is_refused,
    a_repeat_is_acknowledged_and_not_delivered,
    a_gap_is_answered_with_one_nak,
    a_send_with_no_receive_is_told_to_wait,
    the_peer_writes_and_reads_memory,
    a_repeated_atomic_acts_once,
    the_peer_gets_only_the_access_that_was_given,
    a_qp_takes_packets_only_of_its_partition_and_transport,
    uc_loses_a_message_with_a_gap_and_acknowledges_nothing,
    a_datagram_leaves_and_arrives_with_its_headers,
];

const SEND_FIRST: u8 = 0x00;
const SEND_MIDDLE: u8 = 0x01;
const SEND_LAST: u8 = 0x02;
const SEND_LAST_IMMEDIATE: u8 = 0x03;
const SEND_ONLY: u8 = 0x04;
const WRITE_FIRST: u8 = 0x06;
const WRITE_ONLY: u8 = 0x0a;
const READ: u8 = 0x0c;
const READ_FIRST: u8 = 0x0d;
const READ_LAST: u8 = 0x0f;
const READ_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const UC: u8 = 0x20;
const UD: u8 = 0x60;

/// Syndromes. The first gives no credit count.
const ACK: u8 = 0x1f;
const NOT_READY: u8 = 0x20;
const SEQUENCE_ERROR: u8 = 0x60;
const INVALID_REQUEST: u8 = 0x61;
const ACCESS_ERROR: u8 = 0x62;

const PEER_QPN: Qpn = Qpn::new(0x12_3456);
/// The first PSNs of the port's requests and of the peer's. Both wrap.
const OURS: u32 = 0xff_fffe;
const THEIRS: u32 = 0xff_ffff;
const RNR_TIMER: u8 = 13;
const RETRIES: u8 = 3;
const NEVER: AckTimeout = AckTimeout::new(0);
const FAR: RemoteAddress = RemoteAddress::new(0x0102_0304_0506_0708, 0x0a0b_0c0d);

/// A QP whose far end the peer plays, on a path that has no field at its default.
struct Connection<'a> {
    lab: Lab<'a>,
    end: End,
    route: Route,
    /// The headers of the QP's packets.
    outbound: Frame,
}

impl<'a> Connection<'a> {
    fn new(rig: &'a mut dyn Rig, qp_type: QpType, access: Access) -> Outcome<Self> {
        let mut lab = Lab::on(link::bench(rig)?)?;
        set_port(lab.rig, |info| info.set_lmc(2))?;
        let has_two = set_pkeys(lab.rig, &[PKey::DEFAULT, SECOND_PKEY])?;
        let (port, index, end) = (lab.port, has_two.into(), lab.end(qp_type)?);
        let route = Route::to(PEER_LID).with_service_level(6).with_path_bits(1);
        let (mtu, psn, timer) = (Mtu::BYTES_256, Psn::new(THEIRS), RnrTimer::new(RNR_TIMER));
        match qp_type {
            QpType::Rc => {
                let depth = lab.limits.max_responder_resources().min(2);
                lab.modify(end.qp, rc::ResetToInit::new(port, index, access))?;
                lab.modify(end.qp, rc::InitToRtr::new(route, mtu, PEER_QPN, psn, depth, timer))?;
            }
            QpType::Uc => {
                lab.modify(end.qp, uc::ResetToInit::new(port, index, access))?;
                lab.modify(end.qp, uc::InitToRtr::new(route, mtu, PEER_QPN, psn))?;
                lab.modify(end.qp, uc::RtrToRts::new(Psn::new(OURS)))?;
            }
            _ => {
                lab.modify(end.qp, ud::ResetToInit::new(port, index, QKEY))?;
                lab.modify(end.qp, ud::InitToRtr::new())?;
                lab.modify(end.qp, ud::RtrToRts::new(Psn::new(OURS)))?;
            }
        }
        let outbound = Frame {
            source: Lid::new(OWN_LID.get() + 1),
            destination: PEER_LID,
            service_level: 6,
            pkey: if has_two { SECOND_PKEY } else { PKey::DEFAULT },
            qpn: PEER_QPN,
            ..Frame::default()
        };
        Ok(Self { lab, end, route, outbound })
    }

    /// An RC QP in RTR.
    fn responder(rig: &'a mut dyn Rig) -> Outcome<Self> {
        Self::new(rig, QpType::Rc, REMOTE_ACCESS)
    }

    /// An RC QP in RTS, with one read or atomic under way at most.
    fn requester(rig: &'a mut dyn Rig, timeout: AckTimeout) -> Outcome<Self> {
        let mut it = Self::responder(rig)?;
        let (retries, rnr_retries) = (RetryCount::new(RETRIES), RnrRetryCount::new(7));
        it.lab.modify(
            it.end.qp,
            rc::RtrToRts::new(Psn::new(OURS), timeout, retries, rnr_retries, 1),
        )?;
        Ok(it)
    }

    /// A packet of the QP's.
    fn ours(&self, opcode: u8, psn: u32, parts: &[&[u8]]) -> Frame {
        Frame { opcode, psn: psn & 0xff_ffff, body: Body(parts.concat()), ..self.outbound.clone() }
    }

    /// A packet of the peer's.
    fn theirs(&self, opcode: u8, psn: u32, parts: &[&[u8]]) -> Frame {
        let (source, destination) = (PEER_LID, self.outbound.source);
        Frame { source, destination, qpn: self.end.qp.number(), ..self.ours(opcode, psn, parts) }
    }

    /// What the QP sends once the peer has sent these. Its credit counts are left out.
    fn exchange(&mut self, frames: &[Frame]) -> Outcome<Vec<Frame>> {
        peer::send(self.lab.rig, frames);
        let mut sent = peer::sent(self.lab.rig)?;
        let has_aeth = |frame: &&mut Frame| {
            matches!(frame.opcode, READ_FIRST | READ_LAST..=ATOMIC_ACKNOWLEDGE)
        };
        let syndromes =
            sent.iter_mut().filter(has_aeth).filter_map(|frame| frame.body.0.first_mut());
        syndromes.filter(|syndrome| **syndrome < ACK).for_each(|syndrome| *syndrome = ACK);
        Ok(sent)
    }

    fn answer(&self, syndrome: u8, psn: u32, messages: u8) -> Frame {
        self.ours(ACKNOWLEDGE, psn, &[&aeth(syndrome, messages)])
    }

    fn acknowledge(&mut self, syndrome: u8, psn: u32, messages: u8) -> Outcome<Vec<Frame>> {
        self.exchange(&[self.theirs(ACKNOWLEDGE, psn, &[&aeth(syndrome, messages)])])
    }

    fn post(&mut self, work: &[SendWork<'_>]) -> Outcome<Vec<Frame>> {
        self.lab.post(self.end, work)?;
        self.exchange(&[])
    }

    fn statuses(&mut self) -> Outcome<Vec<(u64, Status)>> {
        self.lab.statuses(self.end)
    }

    fn lengths(&mut self) -> Outcome<Vec<u32>> {
        Ok(self.lab.completions(self.end)?.iter().map(|done| done.length()).collect())
    }
}

fn aeth(syndrome: u8, messages: u8) -> [u8; 4] {
    [syndrome, 0, 0, messages]
}

fn place(at: RemoteAddress) -> Vec<u8> {
    [&at.address().to_be_bytes()[..], &at.key().to_be_bytes()].concat()
}

fn reth(at: RemoteAddress, len: u32) -> Vec<u8> {
    [&place(at)[..], &len.to_be_bytes()].concat()
}

fn atomic_eth(at: RemoteAddress, operand: u64, compare: u64) -> Vec<u8> {
    [&place(at)[..], &operand.to_be_bytes(), &compare.to_be_bytes()].concat()
}

fn a_send_leaves_in_packets_and_ends_at_its_ack(rig: &mut dyn Rig) -> Outcome {
    let (mut it, data) = (Connection::requester(rig, NEVER)?, pattern(601));
    let source = [it.lab.region(&data, Access::NONE)?.all()];
    let send = SendWork::send(id(1), &source).with_immediate(0x0102_0304).with_solicited(true);
    let last = it.ours(SEND_LAST_IMMEDIATE, OURS + 2, &[&[1, 2, 3, 4], &data[512..]]);
    let expected = [
        it.ours(SEND_FIRST, OURS, &[&data[..256]]),
        it.ours(SEND_MIDDLE, OURS + 1, &[&data[256..512]]),
        Frame { is_solicited: true, ..last },
    ];
    expect_eq!(it.post(&[send])?, expected);
    // Neither the ACK of a part ends it, nor that of a packet that was never sent.
    for psn in [OURS + 1, OURS + 9] {
        it.acknowledge(ACK, psn, 0)?;
        expect_eq!(it.statuses()?, []);
    }
    it.acknowledge(ACK, OURS + 2, 1)?;
    expect_eq!(it.statuses()?, [(1, Status::SUCCESS)]);
    Ok(())
}

fn writes_reads_and_atomics_leave_with_their_headers(rig: &mut dyn Rig) -> Outcome {
    let (mut it, data) = (Connection::requester(rig, NEVER)?, pattern(300));
    let region = it.lab.region(&[7; 300], Access::LOCAL_WRITE)?;
    let expected = it.ours(WRITE_ONLY, OURS, &[&reth(FAR, 5), &[7; 5]]);
    expect_eq!(it.post(&[SendWork::write(id(1), &[region.segment(0, 5)], FAR)])?, [expected]);
    it.acknowledge(ACK, OURS, 1)?;

    let expected = it.ours(READ, OURS + 1, &[&reth(FAR, 300)]);
    expect_eq!(it.post(&[SendWork::read(id(2), &[region.all()], FAR)])?, [expected]);
    it.exchange(&[
        it.theirs(READ_FIRST, OURS + 1, &[&aeth(ACK, 1), &data[..256]]),
        it.theirs(READ_LAST, OURS + 2, &[&aeth(ACK, 2), &data[256..]]),
    ])?;
    expect_eq!(it.statuses()?, [(1, Status::SUCCESS), (2, Status::SUCCESS)]);
    expect_eq!(it.lab.contents(region)? == data, true);

    if it.lab.limits.has_atomics() {
        // The read has taken a PSN for each packet of its answer.
        let (old, expected) =
            (region.segment(0, 8), it.ours(COMPARE_SWAP, OURS + 3, &[&atomic_eth(FAR, 2, 1)]));
        expect_eq!(it.post(&[SendWork::compare_swap(id(3), &old, FAR, 1, 2)])?, [expected]);
        let value = 0x1122_3344_5566_7788_u64;
        it.exchange(&[it.theirs(
            ATOMIC_ACKNOWLEDGE,
            OURS + 3,
            &[&aeth(ACK, 3), &value.to_be_bytes()],
        )])?;
        expect_eq!(it.statuses()?, [(3, Status::SUCCESS)]);
        expect_eq!(it.lab.contents(region)?[..8], value.to_ne_bytes());
    }
    Ok(())
}

fn a_nak_brings_the_rest_again(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::requester(rig, NEVER)?;
    let sent = it.post(&[1, 2, 3].map(|number| SendWork::send(id(number), &[])))?;
    expect_eq!(sent.len(), 3);
    expect_eq!(it.acknowledge(SEQUENCE_ERROR, OURS + 1, 1)?, sent[1..]);
    expect_eq!(it.statuses()?, [(1, Status::SUCCESS)]);
    // The peer asks for 10 µs.
    expect_eq!(it.acknowledge(NOT_READY | 1, OURS + 2, 2)?, sent[2..]);
    expect_eq!(it.acknowledge(ACCESS_ERROR, OURS + 2, 2)?, []);
    expect_eq!(it.statuses()?, [(2, Status::SUCCESS), (3, Status::REMOTE_ACCESS_ERROR)]);
    Ok(())
}

fn silence_brings_a_request_again_as_often_as_was_set(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::requester(rig, AckTimeout::new(8))?;
    let mut sent = it.post(&[SendWork::send(id(1), &[])])?;
    // A timer may take four times as long as it is asked to.
    sent.extend(it.exchange(&[])?);
    expect_eq!(sent, vec![it.ours(SEND_ONLY, OURS, &[]); usize::from(RETRIES) + 1]);
    expect_eq!(it.statuses()?, [(1, Status::RETRIES_EXCEEDED)]);
    Ok(())
}

fn reads_keep_to_the_initiator_depth(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::requester(rig, NEVER)?;
    let sink = [it.lab.region(&[0; 4], Access::LOCAL_WRITE)?.all()];
    let [first, second] = [OURS, OURS + 1].map(|psn| it.ours(READ, psn, &[&reth(FAR, 4)]));
    expect_eq!(it.post(&[1, 2].map(|number| SendWork::read(id(number), &sink, FAR)))?, [first]);
    expect_eq!(it.exchange(&[it.theirs(READ_ONLY, OURS, &[&aeth(ACK, 1), &[1; 4]])])?, [second]);
    Ok(())
}

fn post_receives(it: &mut Connection<'_>, count: u64) -> Outcome {
    let sink = [it.lab.region(&[0; 1024], Access::LOCAL_WRITE)?.all()];
    (0..count).try_for_each(|number| it.lab.receive(it.end, number, &sink))
}

fn a_fence_waits_for_the_read_before_it(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::requester(rig, NEVER)?;
    let bytes = [it.lab.region(&[0; 4], Access::LOCAL_WRITE)?.all()];
    let work =
        [SendWork::read(id(1), &bytes, FAR), SendWork::send(id(2), &bytes).with_fenced(true)];
    let (read, send) =
        (it.ours(READ, OURS, &[&reth(FAR, 4)]), it.ours(SEND_ONLY, OURS + 1, &[&[1; 4]]));
    expect_eq!(it.post(&work)?, [read]);
    expect_eq!(it.exchange(&[it.theirs(READ_ONLY, OURS, &[&aeth(ACK, 1), &[1; 4]])])?, [send]);
    Ok(())
}

fn a_malformed_request_is_refused(rig: &mut dyn Rig) -> Outcome {
    // A first packet that is shorter than the MTU, and an atomic that is not aligned.
    for is_atomic in [false, true] {
        let mut it = Connection::responder(rig)?;
        if is_atomic && !it.lab.limits.has_atomics() {
            break;
        }
        let region = it.lab.region(&[0; 512], ALL_ACCESS)?;
        let request = match is_atomic {
            true => it.theirs(FETCH_ADD, THEIRS, &[&atomic_eth(region.remote().plus(4), 1, 0)]),
            false => it.theirs(WRITE_FIRST, THEIRS, &[&reth(region.remote(), 512), &[1; 252]]),
        };
        expect_eq!(it.exchange(&[request])?, [it.answer(INVALID_REQUEST, THEIRS, 0)]);
        let port = it.lab.port;
        rig.driver().close_port(port);
    }
    Ok(())
}

fn a_repeat_is_acknowledged_and_not_delivered(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::responder(rig)?;
    post_receives(&mut it, 3)?;
    for (psn, messages, lengths) in [(THEIRS, 1, &[3][..]), (THEIRS, 1, &[]), (THEIRS + 1, 2, &[3])]
    {
        let send = it.theirs(SEND_ONLY, psn, &[b"abc"]);
        expect_eq!(it.exchange(&[send])?, [it.answer(ACK, psn, messages)]);
        expect_eq!(it.lengths()?, lengths);
    }
    Ok(())
}

fn a_gap_is_answered_with_one_nak(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::responder(rig)?;
    post_receives(&mut it, 3)?;
    let sends = [0, 1, 2].map(|number| it.theirs(SEND_ONLY, THEIRS + number, &[]));
    expect_eq!(it.exchange(&sends[1..])?, [it.answer(SEQUENCE_ERROR, THEIRS, 0)]);
    expect_eq!(it.lengths()?, [0; 0]);
    expect_eq!(it.exchange(&sends)?.pop(), Some(it.answer(ACK, THEIRS + 2, 3)));
    expect_eq!(it.lengths()?, [0; 3]);
    Ok(())
}

fn a_send_with_no_receive_is_told_to_wait(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::responder(rig)?;
    let send = [it.theirs(SEND_ONLY, THEIRS, &[])];
    expect_eq!(it.exchange(&send)?, [it.answer(NOT_READY | RNR_TIMER, THEIRS, 0)]);
    post_receives(&mut it, 1)?;
    expect_eq!(it.exchange(&send)?, [it.answer(ACK, THEIRS, 1)]);
    Ok(())
}

fn the_peer_writes_and_reads_memory(rig: &mut dyn Rig) -> Outcome {
    let (mut it, mut data) = (Connection::responder(rig)?, pattern(300));
    let region = it.lab.region(&data, ALL_ACCESS)?;
    let write = it.theirs(WRITE_ONLY, THEIRS, &[&reth(region.remote().plus(254), 3), b"abc"]);
    expect_eq!(it.exchange(&[write])?, [it.answer(ACK, THEIRS, 1)]);
    data[254..257].copy_from_slice(b"abc");
    expect_eq!(it.lab.contents(region)? == data, true);

    // A read whose answer was lost is answered again.
    for _ in 0..2 {
        let answer = it.exchange(&[it.theirs(READ, THEIRS + 1, &[&reth(region.remote(), 300)])])?;
        // Devices differ in whether these AETHs count the read.
        let answer = answer
            .iter()
            .map(|frame| frame.but(|it| it.body.0 = it.body.0.iter().skip(4).copied().collect()));
        let expected = [
            it.ours(READ_FIRST, THEIRS + 1, &[&data[..256]]),
            it.ours(READ_LAST, THEIRS + 2, &[&data[256..]]),
        ];
        expect_eq!(answer.collect::<Vec<_>>(), expected);
    }
    Ok(())
}

fn a_repeated_atomic_acts_once(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::responder(rig)?;
    if !it.lab.limits.has_atomics() {
        return Ok(());
    }
    let region = it.lab.region(&40u64.to_ne_bytes(), ALL_ACCESS)?;
    let add = [it.theirs(FETCH_ADD, THEIRS, &[&atomic_eth(region.remote(), 2, 0)])];
    let answer = [it.ours(ATOMIC_ACKNOWLEDGE, THEIRS, &[&aeth(ACK, 1), &40u64.to_be_bytes()])];
    for _ in 0..2 {
        expect_eq!(it.exchange(&add)?, answer);
        expect_eq!(it.lab.contents(region)?, 42u64.to_ne_bytes());
    }
    Ok(())
}

fn the_peer_gets_only_the_access_that_was_given(rig: &mut dyn Rig) -> Outcome {
    // The QP forbids it, the region is of another domain, and the payload is longer than is claimed.
    for (access, is_foreign, claimed) in
        [(Access::REMOTE_READ, false, 8), (REMOTE_ACCESS, true, 8), (REMOTE_ACCESS, false, 4)]
    {
        let mut it = Connection::new(rig, QpType::Rc, access)?;
        if is_foreign {
            it.lab.pd = it.lab.verbs().alloc_pd()?;
        }
        let region = it.lab.region(&[0; 8], ALL_ACCESS)?;
        let write = it.theirs(WRITE_ONLY, THEIRS, &[&reth(region.remote(), claimed), &[1; 8]]);
        let answers = it.exchange(&[write])?;
        let syndromes: Vec<_> =
            answers.iter().filter_map(|frame| frame.body.0.first().copied()).collect();
        expect_match!(&syndromes[..], [INVALID_REQUEST | ACCESS_ERROR]);
        expect_eq!(it.lab.contents(region)?[4..], [0; 4]);
        let port = it.lab.port;
        rig.driver().close_port(port);
    }
    Ok(())
}

fn a_qp_takes_packets_only_of_its_partition_and_transport(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::responder(rig)?;
    post_receives(&mut it, 2)?;
    let send = it.theirs(SEND_ONLY, THEIRS, &[]);
    // If it can be, the wrong key is one that the port has.
    let pkey = if send.pkey == SECOND_PKEY { PKey::DEFAULT } else { SECOND_PKEY };
    let strays = [
        Frame { pkey, ..send.clone() },
        Frame { opcode: UC | SEND_ONLY, ..send.clone() },
        Frame { destination: Lid::new(OWN_LID.get() + 4), ..send.clone() },
        Frame { lane: 15, ..send.clone() },
    ];
    for stray in strays {
        expect_eq!(it.exchange(&[stray])?, []);
        expect_eq!(it.lengths()?, [0; 0]);
    }
    expect_eq!(it.exchange(&[send])?, [it.answer(ACK, THEIRS, 1)]);
    Ok(())
}

fn uc_loses_a_message_with_a_gap_and_acknowledges_nothing(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::new(rig, QpType::Uc, Access::NONE)?;
    expect_eq!(it.post(&[SendWork::send(id(9), &[])])?, [it.ours(UC | SEND_ONLY, OURS, &[])]);
    expect_eq!(it.statuses()?, [(9, Status::SUCCESS)]);
    post_receives(&mut it, 2)?;
    let packets = [
        it.theirs(UC | SEND_FIRST, THEIRS, &[&[1; 256]]),
        it.theirs(UC | SEND_LAST, THEIRS + 2, &[&[1; 7]]),
        it.theirs(UC | SEND_ONLY, THEIRS + 5, &[&[2; 5]]),
    ];
    expect_eq!(it.exchange(&packets)?, []);
    expect_eq!(it.lengths()?, [5]);
    Ok(())
}

fn a_datagram_leaves_and_arrives_with_its_headers(rig: &mut dyn Rig) -> Outcome {
    let mut it = Connection::new(rig, QpType::Ud, Access::NONE)?;
    let (pd, port, own) = (it.lab.pd, it.lab.port, it.end.qp.number());
    let global = GlobalRoute::new(it.lab.gid, PEER_GID).with_flow_label(0x12345).with_hop_limit(3);
    let handle = it.lab.verbs().create_ah(pd, port, &it.route.with_global(global))?;
    let source = [it.lab.region(b"hello", Access::NONE)?.all()];
    let send = SendWork::send(id(9), &source).to(Datagram::new(handle, PEER_QPN, QKEY));
    let expected = it.ours(UD | SEND_ONLY, 0, &[&datagram_body(QKEY, own, b"hello").0]);
    expect_eq!(it.post(&[send])?, [Frame { global: Some(global), ..expected }]);
    it.statuses()?;

    post_receives(&mut it, 2)?;
    let datagram = it.theirs(UD | SEND_ONLY, 0, &[&datagram_body(QKEY, PEER_QPN, b"hi").0]);
    it.exchange(&[Frame { pkey: PKey::new(0x8456), ..datagram.clone() }, datagram])?;
    let arrivals = it.lab.completions(it.end)?.into_iter().filter_map(|done| {
        let from = done.source()?;
        Some((done.length() as usize, from.source_lid(), from.source_qp(), from.path_bits()))
    });
    expect_eq!(arrivals.collect::<Vec<_>>(), [(Grh::LEN + 2, PEER_LID, PEER_QPN, 1)]);
    Ok(())
}
