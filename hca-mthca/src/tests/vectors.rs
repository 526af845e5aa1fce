//! Replays what Linux and rdma-core did on plain memory through the driver's rings.
//!
//! `TAVOR_VECTORS` names another file of the same schema.

use std::vec::Vec;
use std::{env, fs, println, vec};

use mad_core::Address;
use mad_core::driver::{Interface, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::{
    AddressHandle, Datagram, Handle, Notify, Payload, Region, RemoteAddress, SendWork, WorkKind,
};
use mad_core::wire::{PKey, QKey, Qpn, Rate};
use serde_json::{Value, json};

use super::mock::{BUNDLED, Mock, hex};
use super::rig::{self, PROFILE};
use super::schema::*;
use crate::data::work_completion;
use crate::hca::{Buffer, Hca};
use crate::hw::address::{AddressVector, Headers, LocalRoute, StaticRates};
use crate::hw::entries::event;
use crate::hw::qp_context::QpSettings;
use crate::hw::wqe::{DataSegment, opcode};
use crate::layout::data_zones;
use crate::queue::{CompletionQueue, Poster, Purpose, QueuePair, Shape, Side, Slot};

/// What one step did, apart from its doorbells and its writes to the rings.
#[derive(Default, Debug)]
struct Outcome {
    accepted: usize,
    headers: Vec<(u64, Vec<u8>)>,
    completions: Vec<Value>,
}

struct Replay<'a> {
    case: &'a Value,
    slots: Vec<Slot>,
    qp: QueuePair,
    cq: CompletionQueue,
    psn: u32,
}

fn with_hca<T>(card: &mut rig::Hca, act: impl FnOnce(&mut Hca<'_>) -> T) -> T {
    card.with(|adapter| Ok(act(&mut adapter.hca))).unwrap()
}

fn contents(hca: &mut Hca<'_>, buffer: &Buffer, len: u32) -> Vec<u8> {
    let mut bytes = vec![0; (len as usize).next_multiple_of(4096)];
    hca.memory.read(buffer, 0, &mut bytes);
    bytes
}

impl<'a> Replay<'a> {
    fn new(case: &'a Value, hca: &mut Hca<'_>) -> Self {
        let given = &case["qp"];
        let or_zero = |name: &str| given.get(name).map_or(0, word);
        let qp_type = match given["type"].as_str().unwrap() {
            "rc" => QpType::Rc,
            "uc" => QpType::Uc,
            "ud" => QpType::Ud,
            "qp0" => QpType::Smi,
            "qp1" => QpType::Gsi,
            other => panic!("unknown QP type {other}"),
        };
        let shape = Shape {
            qp_type,
            sends: word(&given["sq_entries"]),
            receives: word(&given["rq_entries"]),
            send_segments: word(&given["max_send_sge"]),
            receive_segments: word(&given["max_recv_sge"]),
            inline: or_zero("max_inline"),
        };
        let settings = QpSettings::new(qp_type, word(&given["qpn"]), 0);
        let settings = QpSettings { pkey_index: or_zero("pkey_index") as u16, ..settings };
        let (rings, zone) = (shape.geometry(), data_zones(&PROFILE).queues);
        let mut qp = QueuePair::new(rings, settings);
        qp.alloc(hca, &zone).unwrap();
        let (send, receive) = (rings.send, rings.receive);
        assert_eq!(
            [receive.start, 1 << receive.log_stride, send.start, 1 << send.log_stride],
            ["rq_offset", "rq_stride", "sq_offset", "sq_stride"].map(|name| word(&given[name])),
        );

        let mut cq = CompletionQueue::new(hca, &zone, 2, word(&case["cq"]["entries"])).unwrap();
        cq.cqn = word(&case["cq"]["cqn"]);

        // A WQE must not depend on what its place held before.
        let memory = contents(hca, &qp.buffer, rings.len(qp_type));
        let link_of = |entry| &memory[receive.address(entry) as usize..][..4];
        hca.memory.write(&qp.buffer, 0, &vec![0x5a; memory.len()]);
        for entry in 0..receive.entries {
            hca.memory.write(&qp.buffer, receive.address(entry) as usize, link_of(entry));
        }
        for (entry, expected) in (0..).zip(list(&given["rq_word0_at_creation"])) {
            assert!(fits(expected, link_of(entry)));
        }
        if let Some(av) = case.get("av") {
            let gid_index = av["grh"].get("sgid_index").map_or(0, number) as u8;
            let rate = StaticRates::new(0).code(route_of(av).static_rate(), Rate::GBPS_10);
            let local = LocalRoute { route: &route_of(av), gid_index, rate };
            let vector = AddressVector::for_datagrams(
                local,
                number(&av["port"]) as u8,
                word(&given["pd"]),
                32,
            );
            let mut right =
                ["expect_bytes", "rdma_core_bytes"].into_iter().filter_map(|name| av.get(name));
            assert!(right.any(|pattern| fits(pattern, &vector.0)), "{:02x?}", vector.0);
        }
        Self {
            case,
            slots: vec![Slot::default(); rings.slots() as usize],
            qp,
            cq,
            psn: or_zero("psn"),
        }
    }

    /// The bytes of the QP's buffer and of the CQ's.
    fn memory(&self, hca: &mut Hca<'_>) -> (Vec<u8>, Vec<u8>) {
        let rings = contents(hca, &self.qp.buffer, self.qp.rings.len(self.qp.settings.qp_type));
        (rings, contents(hca, &self.cq.ring.buffer, word(&self.case["cq"]["entries"]) * 32))
    }

    fn post_packet(
        &mut self,
        hca: &mut Hca<'_>,
        poster: &mut Poster,
        request: &Value,
        outcome: &mut Outcome,
    ) -> bool {
        assert!(request["opcode"] == "send" && has_flag(request, "signaled"), "no MAD is sent so");
        let (given, qpn) = (&self.case["qp"], Qpn::new(word(&request["remote_qpn"])));
        let to =
            Address::new(route_of(&self.case["av"]), qpn, QKey::new(word(&request["remote_qkey"])))
                .with_pkey_index(number(&request["pkey_index"]) as u16);
        let ring = self.qp.rings.send;
        if ring.posted == ring.entries {
            return false;
        }
        let pkey = &list(&given["pkey_table"])[usize::from(self.qp.settings.pkey_index_for(&to))];
        let from =
            if self.qp.settings.qp_type == QpType::Smi { Interface::Smi } else { Interface::Gsi };
        let qkey = QKey::new(given.get("qkey").map_or(0, word));
        let mut headers = Headers::new(from, &to, PKey::new(number(pkey) as u16), qkey, self.psn);
        self.psn += 1;
        // The driver's callers cannot ask for this bit.
        headers.bth.set_solicited(has_flag(request, "solicited"));
        let at = number(&given["header_addr"]) + u64::from(ring.next()) * 72;
        outcome.headers.push((at, headers.parts().concat()));
        let first = DataSegment::new(word(&given["header_lkey"]), at, headers.len());
        let queue = self.qp.queue(Side::Send, &mut self.slots);
        let id = WorkId::new(number(&request["wr_id"]));
        poster
            .packet(
                hca,
                queue,
                (id, Purpose::Signaled),
                &headers.lrh,
                &mut [first].into_iter().chain(gather(request)),
            )
            .is_ok()
    }

    fn post_send(&mut self, hca: &mut Hca<'_>, poster: &mut Poster, request: &Value) -> bool {
        let (id, handle) = (WorkId::new(number(&request["wr_id"])), Handle::new(0, 0));
        // The segments go to the ring already resolved.
        let unresolved = Region::new(handle, 0, RemoteAddress::new(0, 0)).all();
        let inline: Vec<u8> =
            list(&request["sges"]).iter().filter_map(|sge| sge.get("data")).flat_map(hex).collect();
        let payload = if has_flag(request, "inline") {
            Payload::Inline(&inline)
        } else {
            Payload::Segments(&[])
        };
        let remote = || RemoteAddress::new(number(&request["remote_addr"]), word(&request["rkey"]));
        let (name, operand) =
            (request["opcode"].as_str().unwrap(), |name: &str| number(&request[name]));
        let mut work = match name.trim_end_matches("_imm") {
            "send" => SendWork::send(id, payload),
            "rdma_write" => SendWork::write(id, payload, remote()),
            "rdma_read" => SendWork::read(id, &[], remote()),
            "compare_swap" => SendWork::compare_swap(
                id,
                &unresolved,
                remote(),
                operand("compare_add"),
                operand("swap"),
            ),
            "fetch_add" => SendWork::fetch_add(id, &unresolved, remote(), operand("compare_add")),
            other => panic!("unknown opcode {other}"),
        }
        .with_signaled(has_flag(request, "signaled"))
        .with_solicited(has_flag(request, "solicited"))
        .with_fenced(has_flag(request, "fence"));
        if name.ends_with("_imm") {
            work = work.with_immediate(word(&request["imm"]));
        }
        let mut vector = (0, 0);
        if self.qp.settings.qp_type == QpType::Ud {
            let (qpn, qkey) =
                (Qpn::new(word(&request["remote_qpn"])), QKey::new(word(&request["remote_qkey"])));
            work = work.to(Datagram::new(AddressHandle::new(handle), qpn, qkey));
            vector = (word(&self.case["av"]["lkey"]), number(&self.case["av"]["addr"]));
        }
        let queue = self.qp.queue(Side::Send, &mut self.slots);
        poster.send(hca, queue, &work, vector, &mut gather(request)).is_ok()
    }

    /// The next completion, with the fields that the vectors have.
    fn poll(&mut self, hca: &mut Hca<'_>) -> Option<Value> {
        let cqe = self.cq.peek(hca).unwrap()?;
        assert_eq!(cqe.qpn(), self.qp.settings.qpn);
        let side = if cqe.is_send() { Side::Send } else { Side::Receive };
        let finished = self.cq.take(hca, self.qp.queue(side, &mut self.slots), &cqe).unwrap();
        let done = work_completion(&self.qp.settings, &finished.slot, &cqe);
        let sender = done.source().unwrap_or(cqe.sender());
        let sent_immediate =
            [opcode::SEND, opcode::WRITE].map(|plain| plain | 1).contains(&finished.slot.opcode);
        Some(json!({
            "wr_id": done.id().get(),
            "status": done.status().get(),
            "vendor_err": done.vendor_code(),
            "opcode": done.kind().map(|kind| match kind {
                WorkKind::Send => "send",
                WorkKind::Write => "rdma_write",
                WorkKind::Read => "rdma_read",
                WorkKind::CompareSwap => "compare_swap",
                WorkKind::FetchAdd => "fetch_add",
                WorkKind::Receive => "recv",
                _ => "recv_rdma_imm",
            }),
            "byte_len": done.length(),
            "with_imm": sent_immediate || done.immediate().is_some(),
            "imm": done.immediate(),
            "grh": sender.has_grh(),
            "src_qp": sender.source_qp().get(),
            "slid": sender.source_lid().get(),
            "sl": sender.service_level(),
            "path_bits": sender.path_bits(),
            "pkey_index": sender.pkey_index(),
        }))
    }

    fn act(&mut self, hca: &mut Hca<'_>, step: &Value) -> Outcome {
        let (mut outcome, mut poster) = (Outcome::default(), Poster::default());
        match step["op"].as_str().unwrap() {
            op @ ("post_send" | "post_recv") => {
                let requests = requests_of(step);
                let taken = requests.iter().take_while(|request| match op {
                    "post_send"
                        if matches!(self.qp.settings.qp_type, QpType::Smi | QpType::Gsi) =>
                    {
                        self.post_packet(hca, &mut poster, request, &mut outcome)
                    }
                    "post_send" => self.post_send(hca, &mut poster, request),
                    _ => {
                        let queue = self.qp.queue(Side::Receive, &mut self.slots);
                        let id = WorkId::new(number(&request["wr_id"]));
                        poster.receive(hca, queue, id, &mut gather(request)).is_ok()
                    }
                });
                outcome.accepted = taken.count();
                poster.finish(hca);
            }
            "poll" => {
                outcome.completions =
                    (0..number(&step["max"])).map_while(|_| self.poll(hca)).collect();
                self.cq.report(hca, 0);
            }
            "arm" if step["solicited_only"] == true => self.cq.arm(hca, Notify::Solicited),
            "arm" => self.cq.arm(hca, Notify::Any),
            "clean" => self.cq.clean(hca, self.qp.settings.qpn, &mut |_, _| {}),
            other => panic!("unknown step {other}"),
        }
        outcome
    }

    fn check(&mut self, card: &mut rig::Hca, step: &Value) {
        if step["op"] == "device_writes_cqe" {
            let (at, bytes) = (word(&step["slot"]) as usize * 32, hex(&step["bytes"]));
            return with_hca(card, |hca| hca.memory.write(&self.cq.ring.buffer, at, &bytes));
        }
        // An earlier arming has fired, so each step rings its own doorbell.
        with_hca(card, |hca| self.cq.on_event(hca, event::COMPLETION));
        rig::doorbells(card);
        let ((rings_before, cqes_before), outcome, (rings, cqes)) =
            with_hca(card, |hca| (self.memory(hca), self.act(hca, step), self.memory(hca)));
        let join = |(at, first, second)| (at, u64::from(first) << 32 | u64::from(second));
        let rung: Vec<_> = rig::doorbells(card).into_iter().map(join).collect();

        let holds = |name: &str, expected: &Value| match name {
            "accepted" => number(expected) == outcome.accepted as u64,
            "wqes" => list(expected).iter().all(|wqe| fits(&wqe["bytes"], &rings[span(wqe)])),
            "previous_wqe" => fits(&expected["bytes"], &rings[span(expected)]),
            "headers" => pairwise(expected, &outcome.headers, |expected, (at, bytes)| {
                number(&expected["addr"]) == *at && fits(&expected["bytes"], bytes)
            }),
            "doorbells" => pairwise(expected, &rung, |expected, (offset, value)| {
                word(&expected["offset"]) == *offset
                    && fits(&expected["bytes"], &value.to_be_bytes())
            }),
            "completions" => pairwise(expected, &outcome.completions, completion_fits),
            "cq_slots_changed" => {
                let slots = (0..).zip(cqes.chunks(32).zip(cqes_before.chunks(32)));
                let changed: Vec<_> = slots.filter(|(_, (now, before))| now != before).collect();
                pairwise(expected, &changed, |expected, (slot, (now, _))| {
                    number(&expected["slot"]) == *slot && fits(&expected["bytes"], now)
                })
            }
            other => panic!("unknown expectation {other}"),
        };
        let expect = step["expect"].as_object().unwrap();
        for (name, expected) in expect {
            let other = step["rdma_core_differs"].get(name);
            let is_right = holds(name, expected) || other.is_some_and(|other| holds(name, other));
            assert!(is_right, "{name} is not {expected}: {outcome:x?}, doorbells {rung:x?}");
        }
        if step.get("repeat").is_none() {
            let wqes = list(&step["expect"]["wqes"]).iter().chain(expect.get("previous_wqe"));
            let allowed: Vec<_> = wqes.map(span).collect();
            for at in (0..rings.len()).filter(|&at| rings[at] != rings_before[at]) {
                assert!(allowed.iter().any(|span| span.contains(&at)), "a stray write at {at:#x}");
            }
        }
    }
}

#[test]
fn the_rings_reproduce_the_reference_drivers() {
    let vectors = match env::var_os("TAVOR_VECTORS") {
        Some(path) => serde_json::from_slice(&fs::read(path).unwrap()).unwrap(),
        None => BUNDLED.clone(),
    };
    let cases = list(&vectors["cases"]);
    assert!(!cases.is_empty(), "the file has no cases");
    for case in cases {
        println!("{}", case["name"]);
        for is_32_bit in [false, true] {
            let mut board = Mock::new();
            board.is_32_bit = is_32_bit;
            let mut card = rig::start(board, PROFILE).unwrap();
            let mut replay = with_hca(&mut card, |hca| Replay::new(case, hca));
            list(&case["steps"]).iter().for_each(|step| replay.check(&mut card, step));
            // The rings are in no table, so only a reset takes them back.
            card.restart().unwrap();
        }
    }
    println!("{} cases", cases.len());
}
