//! Real cards' CM handshakes and path query: our fields are tshark's, and build the same bytes.

use mad_core::wire::connection::{Failover, Rep, Req, ReqPath, Rtu, Transport};
use mad_core::wire::*;
use stack_tests::tshark_fields;
use std::convert::identity as same;

use crate::capture::{gid, number, real_packets};

/// Copies these fields from one value to another, and checks each against tshark's in that frame.
macro_rules! copy_checked {
    ($frame:expr, $from:expr, $to:expr, $prefix:expr; $($field:literal: $get:ident, $set:ident, $value:expr;)*) => {{
        let names = [$(format!("infiniband.{}{}", $prefix, $field)),*];
        let rows = tshark_fields(&real_packets().0, &names.each_ref().map(String::as_str));
        let ours: Vec<u128> = vec![$($value($from.$get()).into()),*];
        let theirs: Vec<u128> = rows[$frame].iter().map(|text| number(text)).collect();
        assert_eq!(ours, theirs, "frame {}: {names:?}", $frame + 1);
        $($to.$set($from.$get());)*
    }};
}

/// The MADs with this attribute, each with its place in the capture.
fn mads(class: Class, attribute: AttributeId) -> Vec<(usize, Mad)> {
    let all = real_packets()
        .1
        .into_iter()
        .enumerate()
        .filter_map(|(frame, packet)| Some((frame, packet.mad()?)));
    all.filter(|(_, mad)| (mad.class(), mad.attribute_id()) == (class, attribute)).collect()
}

fn messages(attribute: AttributeId) -> Vec<(usize, Mad)> {
    let found = mads(Class::CONNECTION_MANAGEMENT, attribute);
    assert_eq!(found.len(), 3);
    found
}

fn assert_private_data(frame: usize, field: &str, ours: &[u8]) {
    let hex: String = ours.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(tshark_fields(&real_packets().0, &[field])[frame], [hex]);
}

#[test]
fn each_req() {
    for (frame, mad) in messages(AttributeId::CM_REQ) {
        let (real, mut rebuilt) = (Req::of(&mad).unwrap(), Mad::default());
        let mut req = Req::write(&mut rebuilt, mad.tid());
        copy_checked! { frame, real, req, "cm.req";
            "": local_id, set_local_id, same;
            ".serviceid": service, set_service, ServiceId::get;
            ".localcaguid": node_guid, set_node_guid, Guid::get;
            ".localqkey": qkey, set_qkey, QKey::get;
            ".localqpn": qpn, set_qpn, Qpn::get;
            ".responderres": responder_resources, set_responder_resources, same;
            ".initdepth": initiator_depth, set_initiator_depth, same;
            ".remoteresptout": remote_response_timeout, set_remote_response_timeout, same;
            ".transpsvctype": transport, set_transport, Transport::get;
            ".e2eflowctrl": has_flow_control, set_flow_control, same;
            ".startpsn": starting_psn, set_starting_psn, same;
            ".localresptout": local_response_timeout, set_local_response_timeout, same;
            ".retrcount": retry_count, set_retry_count, same;
            ".pkey": pkey, set_pkey, PKey::get;
            ".pppmtu": mtu, set_mtu, Mtu::get;
            ".rnrretrcount": rnr_retry_count, set_rnr_retry_count, same;
            ".maxcmretr": max_retries, set_max_retries, same;
            ".srq": has_srq, set_srq, same;
            ".ext_transport": extended_transport, set_extended_transport, same;
        }
        let [primary, alternate] =
            [("prim", real.primary()), ("alt", real.alternate())].map(|(name, real)| {
                let mut path = ReqPath::default();
                copy_checked! { frame, real, path, format!("cm.req.{name}_");
                    "locallid": local_lid, set_local_lid, Lid::get;
                    "remotelid": remote_lid, set_remote_lid, Lid::get;
                    "localgid": local_gid, set_local_gid, gid;
                    "remotegid": remote_gid, set_remote_gid, gid;
                    "flowlabel": flow_label, set_flow_label, same;
                    "tfcclass": traffic_class, set_traffic_class, same;
                    "hoplim": hop_limit, set_hop_limit, same;
                    "sl": service_level, set_service_level, same;
                    "subnetlocal": is_subnet_local, set_subnet_local, same;
                    "localacktout": ack_timeout, set_ack_timeout, same;
                }
                // tshark 4.0 takes the rate from the first byte of its word, not the last. The
                // capture's path record says 3 too, and `cm_layout` has Linux's offset.
                assert_eq!(real.rate().get(), if name == "prim" { 3 } else { 0 });
                *path.set_rate(real.rate())
            });
        assert_private_data(frame, "infiniband.cm.req.private", real.private_data());
        req.set_primary(primary).set_alternate(alternate).set_private_data(real.private_data());
        assert_eq!(rebuilt.as_bytes(), mad.as_bytes());
    }
}

#[test]
fn each_rep() {
    for (frame, mad) in messages(AttributeId::CM_REP) {
        let (real, mut rebuilt) = (Rep::of(&mad).unwrap(), Mad::default());
        let mut rep = Rep::write(&mut rebuilt, mad.tid());
        copy_checked! { frame, real, rep, "cm.rep";
            "": local_id, set_local_id, same;
            ".remotecommid": remote_id, set_remote_id, same;
            ".localqkey": qkey, set_qkey, QKey::get;
            ".localqpn": qpn, set_qpn, Qpn::get;
            ".startpsn": starting_psn, set_starting_psn, same;
            ".respres": responder_resources, set_responder_resources, same;
            ".initdepth": initiator_depth, set_initiator_depth, same;
            ".tgtackdelay": ack_delay, set_ack_delay, same;
            ".failoveracc": failover, set_failover, Failover::get;
            ".e2eflowctrl": has_flow_control, set_flow_control, same;
            ".rnrretrcount": rnr_retry_count, set_rnr_retry_count, same;
            ".srq": has_srq, set_srq, same;
            ".localcaguid": node_guid, set_node_guid, Guid::get;
        }
        assert_private_data(frame, "infiniband.cm.rep.private", real.private_data());
        rep.set_private_data(real.private_data());
        assert_eq!(rebuilt.as_bytes(), mad.as_bytes());
    }
}

#[test]
fn each_rtu() {
    for (frame, mad) in messages(AttributeId::CM_RTU) {
        let (real, mut rebuilt) = (Rtu::of(&mad).unwrap(), Mad::default());
        let mut rtu = Rtu::write(&mut rebuilt, mad.tid());
        copy_checked! { frame, real, rtu, "cm.rtu.";
            "localcommid": local_id, set_local_id, same;
            "remotecommid": remote_id, set_remote_id, same;
        }
        assert_private_data(frame, "infiniband.cm.rtu.private", real.private_data());
        rtu.set_private_data(real.private_data());
        assert_eq!(rebuilt.as_bytes(), mad.as_bytes());
    }
}

#[test]
fn the_path_query_and_its_answer() {
    let found = mads(Class::SUBNET_ADMINISTRATION, AttributeId::PATH_RECORD);
    assert_eq!(found.len(), 2);
    for (frame, mad) in found {
        let (real, mut path) = (mad.attribute::<PathRecord>(), PathRecord::default());
        copy_checked! { frame, real, path, "pathrecord.";
            "dgid": destination_gid, set_destination_gid, gid;
            "sgid": source_gid, set_source_gid, gid;
            "dlid": destination_lid, set_destination_lid, Lid::get;
            "slid": source_lid, set_source_lid, Lid::get;
            "rawtraffic": is_raw, set_raw, same;
            "flowlabel": flow_label, set_flow_label, same;
            "hoplimit": hop_limit, set_hop_limit, same;
            "tclass": traffic_class, set_traffic_class, same;
            "reversible": is_reversible, set_reversible, same;
            "numbpath": path_count, set_path_count, same;
            "p_key": pkey, set_pkey, PKey::get;
            "sl": service_level, set_service_level, same;
            "mtuselector": mtu_selector, set_mtu_selector, Selector::get;
            "mtu": mtu, set_mtu, Mtu::get;
            "rateselector": rate_selector, set_rate_selector, Selector::get;
            "rate": rate, set_rate, Rate::get;
            "packetlifetimeselector": packet_life_selector, set_packet_life_selector, Selector::get;
            "packetlifetime": packet_life, set_packet_life, same;
            "preference": preference, set_preference, same;
        }
        let mut rebuilt =
            Mad::new(mad.class(), Mad::SA_CLASS_VERSION, mad.method(), mad.attribute_id());
        let (header, mut ours) = (mad.sa().unwrap(), rebuilt.sa_mut().unwrap());
        copy_checked! { frame, header, ours, "sa.";
            "smkey": sm_key, set_sm_key, same;
            "attributeoffset": record_stride, set_record_stride, same;
            "componentmask": component_mask, set_component_mask, same;
        }
        assert_eq!(rebuilt.set_tid(mad.tid()).set_attribute(&path).as_bytes(), mad.as_bytes());
    }
}

#[test]
fn a_starting_psn_is_the_one_that_its_sender_expects() {
    let (packets, (_, rep)) = (real_packets().1, messages(AttributeId::CM_REP)[0]);
    let rep = Rep::of(&rep).unwrap();
    let first_data = packets.iter().find(|packet| packet.bth().destination_qp() == rep.qpn());
    assert_eq!(first_data.unwrap().bth().psn(), rep.starting_psn());
}
