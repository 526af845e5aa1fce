//! What Linux and rdma-core really emit must be accepted, and understood.

use mad_core::wire::Lid;
use serde_json::Value;

use super::host::{CQ, Host, number, words};
use super::queues::{Qp, RC, SEND, UC, UD, wqe};
use crate::device::tavor_model::Ddr;
use crate::device::tavor_model::bytes::{quad, word};
use crate::{Aim, Fault, Packet};

const MTU: usize = 2048;

#[test]
fn linux_loads_and_unloads_twice_with_no_breach() {
    for ddr in [Ddr::Visible, Ddr::Hidden] {
        let mut host = Host::new(ddr);
        for _ in 0..2 {
            host.replay(&["probe", "registration", "mad_port_1", "mad_port_2", "end_of_probe"]);
            host.replay(&["rc_qp_with_apm"]);

            host.card.chip_mut().faults.add(Some(1), Fault::SendError, Aim::next());
            let headers = [0x0002_0002, 0x0008_0000, 0x6400_ffff, 1, 0, 0x8001_0000, 1];
            host.poke(0x5000, &words(&headers));
            let send = wqe(SEND, 0, &[[32, 0x14, 0, 0x5000]]);
            host.post_sends(&mut Qp::existing(0x402, 0x18), &[send]);
            host.pump();
            assert_eq!(host.state(0x402), 4);
            host.replay(&["sqerr2rts"]);
            assert_eq!(host.state(0x402), 3);

            host.replay(&["mad_ifc_for_received_smp", "mad_ports_close", "unload"]);
        }
        assert_eq!(host.card.breaches(), []);
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The recorded keys and PD belong to another run than the recorded commands.
fn with_own_keys(hex: &Value, key: &str) -> String {
    let recorded = ["00040013", "00020011", "00060015"];
    recorded.iter().fold(hex.as_str().unwrap().to_owned(), |hex, old| hex.replace(old, key))
}

/// Fills a request's buffers, and gives its message.
fn fill(host: &mut Host, request: &Value) -> Vec<u8> {
    let mut message = Vec::new();
    for segment in list(&request["sges"]) {
        let (address, len) = (number(&segment["addr"]), number(&segment["length"]));
        let bytes: Vec<u8> = match segment["data"].as_str() {
            Some(inline) => (0..len as usize)
                .map(|at| u8::from_str_radix(&inline[2 * at..][..2], 16).unwrap())
                .collect(),
            None => (0..len).map(|at| ((address + at) % 251) as u8).collect(),
        };
        host.poke(address, &bytes);
        message.extend(bytes);
    }
    message
}

fn check_packet(case: &Value, request: &Value, message: &[u8], packet: &Packet) {
    let (name, body) = (&case["name"], packet.body());
    let (operation, has_target) = match request["opcode"].as_str().unwrap() {
        "send" if message.len() > MTU => (0x00, false),
        "rdma_write" if message.len() > MTU => (0x06, true),
        "send" => (0x04, false),
        "send_imm" => (0x05, false),
        "rdma_write" => (0x0a, true),
        "rdma_write_imm" => (0x0b, true),
        "rdma_read" => (0x0c, true),
        "compare_swap" => (0x13, true),
        "fetch_add" => (0x14, true),
        other => panic!("{name}: {other}"),
    };
    assert_eq!(packet.bth().opcode().get() & 0x1f, operation, "{name}");
    if has_target {
        let target = (quad(body, 0), u64::from(word(body, 8)));
        assert_eq!(target, (number(&request["remote_addr"]), number(&request["rkey"])), "{name}");
    }
    if operation < 0x0c {
        let first_part = &message[..message.len().min(MTU)];
        let headers = body.strip_suffix(first_part).unwrap_or_else(|| panic!("{name}: wrong data"));
        let immediate = (number(&request["imm"]) as u32).to_be_bytes();
        assert!(request["imm"].is_null() || headers.ends_with(&immediate), "{name}");
    }
    let [operand, swap] = ["compare_add", "swap"].map(|field| number(&request[field]));
    match operation {
        0x13 => assert_eq!([quad(body, 12), quad(body, 20)], [swap, operand]),
        0x14 => assert_eq!(quad(body, 12), operand),
        _ => {}
    }
    if !case["av"].is_null() {
        let (av, lrh) = (&case["av"], packet.lrh());
        assert_eq!(lrh.destination(), Lid::new(number(&av["dlid"]) as u16), "{name}");
        assert_eq!(u64::from(lrh.service_level()), number(&av["sl"]), "{name}");
        assert_eq!(packet.grh().is_some(), !av["grh"].is_null(), "{name}");
        let source =
            if lrh.destination() == Lid::PERMISSIVE { 0xffff } else { number(&av["port"]) };
        assert_eq!(u64::from(lrh.source().get()), source, "{name}");
        let peer = u64::from(packet.bth().destination_qp().get());
        assert_eq!(peer, number(&request["remote_qpn"]), "{name}");
    }
}

#[test]
fn recorded_wqes_become_the_packets_that_were_asked_for() {
    let file: Value = serde_json::from_str(include_str!("linux-wqes.json")).unwrap();
    assert_eq!(list(&file["cases"]).len(), 17);
    for case in list(&file["cases"]) {
        let (mut host, qpn) = (Host::probed(), number(&case["qp"]["qpn"]) as u32);
        let port = number(&case["av"]["port"]).max(1) as u32;
        let (qp, key) = match (case["qp"]["type"].as_str().unwrap(), qpn) {
            ("rc", _) => (host.qp(qpn, RC, port, 9), "00000014"),
            ("uc", _) => (host.qp(qpn, UC, port, 9), "00000014"),
            ("ud", _) => (host.qp(qpn, UD, port, 9), "00000014"),
            (_, 0x400 | 0x402) => (Qp::existing(qpn, 0x17 + (qpn >> 1 & 1)), "00000014"),
            _ => (Qp::existing(qpn, 0x1c + (qpn >> 1 & 1)), "00000019"),
        };
        // The card must not count on zeros where the driver writes nothing.
        host.poke(qp.base, &[0xa5; 4096]);
        for (slot, first) in (0..).zip(list(&case["qp"]["rq_word0_at_creation"])) {
            host.poke_hex(
                qp.base + slot * number(&case["qp"]["rq_stride"]),
                first.as_str().unwrap(),
            );
        }
        if let (address @ 1.., Some(hex)) =
            (number(&case["av"]["addr"]), case["av"]["expect_bytes"].as_str())
        {
            host.poke(address, &[0xa5; 32]);
            host.poke_hex(address, &hex.replacen("000007", "000001", 1));
        }

        let mut posted = 0;
        for step in list(&case["steps"]) {
            let (expect, requests) = (&step["expect"], list(&step["wrs"]));
            let messages: Vec<_> =
                requests.iter().map(|request| fill(&mut host, request)).collect();
            for wqe in list(&expect["wqes"]).iter().chain(expect.get("previous_wqe")) {
                host.poke_hex(qp.base + number(&wqe["offset"]), &with_own_keys(&wqe["bytes"], key));
            }
            for header in list(&expect["headers"]) {
                host.poke_hex(number(&header["addr"]), header["bytes"].as_str().unwrap());
            }
            for doorbell in list(&expect["doorbells"]) {
                let both = u64::from_str_radix(doorbell["bytes"].as_str().unwrap(), 16).unwrap();
                host.doorbell(number(&doorbell["offset"]), (both >> 32) as u32, both as u32);
            }
            host.card.run(&mut host.ram);
            let mut packets = host.take_packets();
            // Only the first of each message.
            packets.retain(|packet| !matches!(packet.bth().opcode().get(), 1..=3 | 7..=9));
            // Nothing answers a read here, so a fence behind one holds for good.
            let is_held = |pair: &[Value]| {
                pair[0]["opcode"] == "rdma_read"
                    && list(&pair[1]["flags"]).contains(&"fence".into())
            };
            let started = requests.windows(2).position(is_held).map_or(requests.len(), |at| at + 1);
            let expected = if step["op"] == "post_send" { started } else { 0 };
            assert_eq!(packets.len(), expected, "{}: {:?}", case["name"], host.card.breaches());
            for ((request, message), packet) in requests.iter().zip(&messages).zip(&packets) {
                check_packet(case, request, message, packet);
            }
            posted += requests.len();
        }
        if case["qp"]["type"] == "rc" {
            host.must(0x1e, qpn, &[]);
            let cqes = host.cqes(CQ);
            assert_eq!(
                (cqes.len(), host.expand(&qp, &cqes).len()),
                (1, posted),
                "{}",
                case["name"]
            );
        }
        assert_eq!(host.card.breaches(), [], "{}", case["name"]);
    }
}
