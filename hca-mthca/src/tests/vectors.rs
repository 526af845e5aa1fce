//! Replays what Linux and rdma-core did on plain memory through the driver's rings.
//!
//! `TAVOR_VECTORS` names another file of the same schema.

use std::vec::Vec;
use std::{env, fs, println, vec};

use mad_core::Address;
use mad_core::driver::WorkId;
use mad_core::qp::QpType;
use mad_core::verbs::{
    AddressHandle, Datagram, Handle, Notify, Payload, Region, RemoteAddress, SendWork, WorkKind,
};
use mad_core::wire::{QKey, Qpn, Rate};
use serde_json::{Value, json};

use super::mock::{BUNDLED, Mock, hex};
use super::schema::*;
use crate::bus::{Buffer, Bus};
use crate::dma::Memory;
use crate::hw::address::{AddressVector, LocalRoute, StaticRates};
use crate::hw::wqe::{DataSegment, opcode};
use crate::queue::{CompletionQueue, EntryRing, Poster, Shape, Slot, pages_for};
use crate::records::QpRecord;
use crate::table::Table;

/// What one step did, apart from its doorbells and its writes to the rings.
#[derive(Default, Debug)]
struct Outcome {
    accepted: usize,
    headers: Vec<(u64, Vec<u8>)>,
    completions: Vec<Value>,
}

struct Replay<'a> {
    case: &'a Value,
    mock: Mock,
    pages: Vec<Memory>,
    slots: Vec<Slot>,
    qp: QpRecord,
    cq: CompletionQueue,
}

macro_rules! bus {
    ($replay:expr) => {
        &mut Bus { platform: &mut $replay.mock, pages: &mut $replay.pages, doorbells: 0 }
    };
}

impl<'a> Replay<'a> {
    fn new(case: &'a Value, is_32_bit: bool) -> Self {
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
        let mut qp = QpRecord::new(qp_type, shape.queues());
        (qp.pkey_index, qp.qkey, qp.send_psn) =
            (or_zero("pkey_index") as u16, or_zero("qkey"), or_zero("psn"));
        let (send, receive) = (qp.queues.send, qp.queues.receive);
        assert_eq!(
            [receive.start, 1 << receive.log_stride, send.start, 1 << send.log_stride],
            ["rq_offset", "rq_stride", "sq_offset", "sq_stride"].map(|name| word(&given[name])),
        );

        let entries = word(&case["cq"]["entries"]);
        let rings = Buffer { pages: pages_for(qp.queues.end()), ..Buffer::NONE };
        let cqes =
            Buffer { first_page: rings.pages, pages: pages_for(entries * 32), ..Buffer::NONE };
        let mut mock = Mock::new();
        mock.is_32_bit = is_32_bit;
        let pages =
            (0..rings.pages + cqes.pages).map(|_| Memory::alloc(&mut mock, 1).unwrap()).collect();
        let slots = vec![Slot::default(); qp.queues.slots() as usize];
        let mut this = Self { case, mock, pages, slots, qp, cq: CompletionQueue::default() };
        // A WQE must not depend on what its place held before.
        bus!(this).write(rings, 0, &vec![0x5a; qp.queues.end() as usize]);
        this.qp.queues.install(bus!(this), word(&given["qpn"]), rings, 0);
        (this.cq.cqn, this.cq.ring) =
            (word(&case["cq"]["cqn"]), EntryRing::new(bus!(this), cqes, entries));

        let memory = this.contents(rings);
        for (entry, expected) in (0..).zip(list(&given["rq_word0_at_creation"])) {
            assert!(fits(expected, &memory[receive.address(entry) as usize..][..4]));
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
        this
    }

    fn contents(&mut self, buffer: Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.pages as usize * 4096];
        bus!(self).read(buffer, 0, &mut bytes);
        bytes
    }

    fn post_packet(&mut self, poster: &mut Poster, request: &Value, outcome: &mut Outcome) -> bool {
        assert!(request["opcode"] == "send" && has_flag(request, "signaled"), "no MAD is sent so");
        let (given, qpn) = (&self.case["qp"], Qpn::new(word(&request["remote_qpn"])));
        let to =
            Address::new(route_of(&self.case["av"]), qpn, QKey::new(word(&request["remote_qkey"])))
                .with_pkey_index(number(&request["pkey_index"]) as u16);
        let pkeys: Vec<_> = list(&given["pkey_table"])
            .iter()
            .map(|key| (number(key) as u16).to_be_bytes())
            .collect();
        if self.qp.queues.send.is_full() {
            return false;
        }
        let mut headers = self.qp.next_headers(&to, &pkeys).unwrap();
        // The driver's callers cannot ask for this bit.
        headers.bth.set_solicited(has_flag(request, "solicited"));
        let at = number(&given["header_addr"]) + u64::from(self.qp.queues.send.next()) * 72;
        outcome.headers.push((at, headers.parts().concat()));
        let first = DataSegment::new(word(&given["header_lkey"]), at, headers.len());
        let target = (bus!(self), &mut Table::new(&mut self.slots, 0), &mut self.qp.queues);
        let id = WorkId::new(number(&request["wr_id"]));
        poster.packet(target, id, &headers, &mut [first].into_iter().chain(gather(request))).is_ok()
    }

    fn post_send(&mut self, poster: &mut Poster, request: &Value) -> bool {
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
        if self.qp.qp_type() == QpType::Ud {
            let (qpn, qkey) =
                (Qpn::new(word(&request["remote_qpn"])), QKey::new(word(&request["remote_qkey"])));
            work = work.to(Datagram::new(AddressHandle::new(handle), qpn, qkey));
            vector = (word(&self.case["av"]["lkey"]), number(&self.case["av"]["addr"]));
        }
        let target = (bus!(self), &mut Table::new(&mut self.slots, 0), &mut self.qp.queues);
        poster.send(target, &work, vector, &mut gather(request)).is_ok()
    }

    /// The next completion, with the fields that the vectors have.
    fn poll(&mut self) -> Option<Value> {
        let cqe = self.cq.peek(bus!(self))?;
        assert_eq!(cqe.qpn(), { self.qp.queues.qpn });
        let source = (bus!(self), &Table::new(&mut self.slots, 0), &mut self.qp.queues);
        let finished = self.cq.take(source, cqe).unwrap();
        let done = finished.work_completion(&self.qp.facts());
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

    fn act(&mut self, step: &Value) -> Outcome {
        let (mut outcome, mut poster) = (Outcome::default(), Poster::default());
        match step["op"].as_str().unwrap() {
            op @ ("post_send" | "post_recv") => {
                let requests = requests_of(step);
                let taken = requests.iter().take_while(|request| match op {
                    "post_send" if self.qp.is_special() => {
                        self.post_packet(&mut poster, request, &mut outcome)
                    }
                    "post_send" => self.post_send(&mut poster, request),
                    _ => {
                        let target =
                            (bus!(self), &mut Table::new(&mut self.slots, 0), &mut self.qp.queues);
                        poster
                            .receive(
                                target,
                                WorkId::new(number(&request["wr_id"])),
                                &mut gather(request),
                            )
                            .is_ok()
                    }
                });
                outcome.accepted = taken.count();
                poster.finish(bus!(self));
            }
            "poll" => {
                outcome.completions =
                    (0..number(&step["max"])).map_while(|_| self.poll()).collect();
                self.cq.report(bus!(self));
            }
            "arm" if step["solicited_only"] == true => self.cq.arm(bus!(self), Notify::Solicited),
            "arm" => self.cq.arm(bus!(self), Notify::Any),
            "clean" => self.cq.clean(bus!(self), self.qp.queues.qpn),
            other => panic!("unknown step {other}"),
        }
        outcome
    }

    fn check(&mut self, step: &Value) {
        let (rings, cqes) = (self.qp.queues.buffer, self.cq.ring.buffer);
        if step["op"] == "device_writes_cqe" {
            return bus!(self).write(cqes, word(&step["slot"]) * 32, &hex(&step["bytes"]));
        }
        let (rings_before, cqes_before) = (self.contents(rings), self.contents(cqes));
        let outcome = self.act(step);
        let (rings, cqes) = (self.contents(rings), self.contents(cqes));
        let rung: Vec<_> = self.mock.doorbells.drain(..).collect();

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

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        self.pages.iter_mut().for_each(|page| page.free(&mut self.mock));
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
            let mut replay = Replay::new(case, is_32_bit);
            list(&case["steps"]).iter().for_each(|step| replay.check(step));
        }
    }
    println!("{} cases", cases.len());
}
