//! Packets from real cards: our CRCs are theirs, and our fields are tshark's.

use hca_sim::Packet;
use mad_core::wire::*;
use stack_tests::{packets_in, tshark_fields};

pub(crate) fn real_packets() -> (String, Vec<Packet>) {
    let path = crate::sample("captures/infiniband.pcap");
    let packets = packets_in(&std::fs::read(&path).unwrap());
    assert_eq!(packets.len(), 43);
    (path.display().to_string(), packets)
}

#[test]
fn both_crcs_match_and_one_flipped_bit_does_not() {
    for packet in real_packets().1 {
        assert!(packet.has_valid_crcs(), "{packet}");
        let mut bytes = packet.as_bytes().to_vec();
        bytes[17] ^= 1;
        assert!(!Packet::from_bytes(bytes).unwrap().has_valid_crcs());
    }
}

/// A value as tshark prints it: decimal, hexadecimal, or an IPv6 address.
pub(crate) fn number(text: &str) -> u128 {
    match text.strip_prefix("0x") {
        Some(digits) => u128::from_str_radix(digits, 16).unwrap(),
        None if text.contains(':') => text.parse::<std::net::Ipv6Addr>().unwrap().into(),
        None => text.replace("True", "1").replace("False", "0").parse().unwrap(),
    }
}

pub(crate) fn gid(gid: Gid) -> u128 {
    u128::from_be_bytes(gid.octets())
}

/// Checks one kind of header in every packet that has it, and says how many do. Each field must be
/// tshark's, and the fields alone must build the same bytes again.
macro_rules! check_header {
    ($type:ident, $find:expr, $len:expr; $($field:literal: $get:ident, $set:ident, $value:expr;)*) => {{
        let (path, packets) = real_packets();
        let rows = tshark_fields(&path, &[$(concat!("infiniband.", $field)),*]);
        let mut count = 0;
        for (packet, row) in packets.iter().zip(rows) {
            let header: Option<$type> = $find(packet);
            assert_eq!(header.is_none(), row[0].is_empty(), "{packet}");
            let Some(header) = header else { continue };
            let ours: Vec<u128> = vec![$($value(header.$get()).into()),*];
            assert_eq!(ours, row.iter().map(|text| number(text)).collect::<Vec<_>>(), "{packet}");

            let mut rebuilt = $type::default();
            $(rebuilt.$set(header.$get());)*
            let bytes = &rebuilt.as_bytes()[..$len];
            assert_eq!(bytes, &header.as_bytes()[..$len]);
            assert!(packet.as_bytes().windows($len).any(|window| window == bytes));
            count += 1;
        }
        count
    }};
}

#[test]
fn headers_decode_to_tsharks_values_and_encode_back() {
    use std::convert::identity as same;
    let lrh = check_header! { Lrh, |packet: &Packet| Some(packet.lrh()), Lrh::LEN;
        "lrh.vl": virtual_lane, set_virtual_lane, same;
        "lrh.lver": link_version, set_link_version, same;
        "lrh.sl": service_level, set_service_level, same;
        "lrh.lnh": next_header, set_next_header, NextHeader::get;
        "lrh.dlid": destination, set_destination, Lid::get;
        "lrh.pktlen": packet_words, set_packet_words, same;
        "lrh.slid": source, set_source, Lid::get;
    };
    let grh = check_header! { Grh, Packet::grh, Grh::LEN;
        "grh.ipver": version, set_version, same;
        "grh.tclass": traffic_class, set_traffic_class, same;
        "grh.flowlabel": flow_label, set_flow_label, same;
        "grh.paylen": payload_len, set_payload_len, same;
        "grh.nxthdr": next_header, set_next_header, same;
        "grh.hoplmt": hop_limit, set_hop_limit, same;
        "grh.sgid": source, set_source, gid;
        "grh.dgid": destination, set_destination, gid;
    };
    let bth = check_header! { Bth, |packet: &Packet| Some(packet.bth()), Bth::LEN;
        "bth.opcode": opcode, set_opcode, Opcode::get;
        "bth.se": solicited, set_solicited, same;
        "bth.m": migrated, set_migrated, same;
        "bth.padcnt": pad_count, set_pad_count, same;
        "bth.tver": version, set_version, same;
        "bth.p_key": pkey, set_pkey, PKey::get;
        "bth.destqp": destination_qp, set_destination_qp, Qpn::get;
        "bth.a": ack_request, set_ack_request, same;
        "bth.psn": psn, set_psn, same;
    };
    let deth = check_header! { Deth, Packet::deth, Deth::LEN;
        "deth.q_key": qkey, set_qkey, QKey::get;
        "deth.srcqp": source_qp, set_source_qp, Qpn::get;
    };
    let mad = check_header! { Mad, Packet::mad, Mad::HEADER_LEN;
        "mad.baseversion": base_version, set_base_version, same;
        "mad.mgmtclass": class, set_class, Class::get;
        "mad.classversion": class_version, set_class_version, same;
        "mad.method": method, set_method, Method::get;
        "mad.status": raw_status, set_raw_status, same;
        "mad.classspecific": class_specific, set_class_specific, same;
        "mad.transactionid": tid, set_tid, same;
        "mad.attributeid": attribute_id, set_attribute_id, AttributeId::get;
        "mad.attributemodifier": modifier, set_modifier, same;
    };
    assert_eq!([lrh, grh, bth, deth, mad], [43, 6, 43, 24, 17]);
}
