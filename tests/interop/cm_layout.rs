//! tshark decodes no LAP, APR, MRA or SIDR, so their fields are held against Linux's header.

use std::collections::BTreeMap;

use mad_core::wire::connection::*;
use mad_core::wire::{Gid, Lid, Mad, QKey, Qpn, Rate, ServiceId};
use stack_tests::output_of;

const SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";
const HEADER: &str = "linux-source-6.12/include/rdma/ibta_vol1_c12.h";

/// Each field's first bit after the MAD header, and its width, by the name of its macro.
fn linux_fields() -> BTreeMap<String, (usize, usize)> {
    let text = output_of("tar", &["--occurrence", "-xOf", SOURCE, HEADER]).replace("\\\n", " ");
    let field = |line: &str| {
        let (name, rest) = line.strip_prefix("#define CM_")?.split_once(char::is_whitespace)?;
        let (kind, arguments) = rest.trim().split_once('(')?;
        let numbers: Vec<usize> =
            arguments.split([',', ')']).filter_map(|word| word.trim().parse().ok()).collect();
        let place = match (kind, &numbers[..]) {
            ("CM_FIELD_BLOC", [byte, bit, width]) => (8 * byte + bit, *width),
            ("CM_FIELD64_LOC", [byte]) => (8 * byte, 64),
            (_, [byte, width]) => (8 * byte, *width),
            _ => return None,
        };
        Some((name.to_string(), place))
    };
    text.lines().filter_map(field).collect()
}

/// The first bit of the payload that is set, and how many in a row are.
fn bits_set(mad: &Mad) -> (usize, usize) {
    let is_set = |bit: &usize| mad.payload()[bit / 8] >> (7 - bit % 8) & 1 != 0;
    let set: Vec<usize> = (0..8 * mad.payload().len()).filter(is_set).collect();
    assert_eq!(set[set.len() - 1] - set[0] + 1, set.len());
    (set[0], set.len())
}

#[test]
fn fields_that_tshark_lacks_are_where_linux_has_them() {
    let mut linux = linux_fields();
    let (lid, gid, qpn) = (Lid::PERMISSIVE, Gid::from_octets([0xff; 16]), Qpn::MULTICAST);
    let (service, ones) = (ServiceId::new(!0), &[0xff; 256][..]);
    macro_rules! check {
        ($($message:ident $prefix:literal { $($name:literal: $set:ident($value:expr);)* })*) => {$($(
            let (mut mad, name) = (Mad::default(), concat!($prefix, "_", $name));
            $message::write(&mut mad, 0).$set($value);
            assert_eq!(Some(bits_set(&mad)), linux.remove(name), "{name}");
        )*)*};
    }
    check! {
        Req "REQ" {
            "PRIMARY_PACKET_RATE": set_primary(*ReqPath::default().set_rate(Rate::new(!0)));
            "ALTERNATE_PACKET_RATE": set_alternate(*ReqPath::default().set_rate(Rate::new(!0)));
        }
        Lap "LAP" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "REMOTE_QPN_EECN": set_remote_qpn(qpn);
            "REMOTE_CM_RESPONSE_TIMEOUT": set_remote_response_timeout(!0);
            "ALTERNATE_LOCAL_PORT_LID": set_local_lid(lid);
            "ALTERNATE_REMOTE_PORT_LID": set_remote_lid(lid);
            "ALTERNATE_LOCAL_PORT_GID": set_local_gid(gid);
            "ALTERNATE_REMOTE_PORT_GID": set_remote_gid(gid);
            "ALTERNATE_FLOW_LABEL": set_flow_label(!0);
            "ALTERNATE_TRAFFIC_CLASS": set_traffic_class(!0);
            "ALTERNATE_HOP_LIMIT": set_hop_limit(!0);
            "ALTERNATE_PACKET_RATE": set_rate(Rate::new(!0));
            "ALTERNATE_SL": set_service_level(!0);
            "ALTERNATE_SUBNET_LOCAL": set_subnet_local(true);
            "ALTERNATE_LOCAL_ACK_TIMEOUT": set_ack_timeout(!0);
            "PRIVATE_DATA": set_private_data(ones);
        }
        Apr "APR" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "ADDITIONAL_INFORMATION_LENGTH": set_information_len(!0);
            "AR_STATUS": set_status(AprStatus::new(!0));
            "PRIVATE_DATA": set_private_data(ones);
        }
        Mra "MRA" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "MESSAGE_MRAED": set_subject(Subject::new(!0));
            "SERVICE_TIMEOUT": set_service_timeout(!0);
            "PRIVATE_DATA": set_private_data(ones);
        }
        Rej "REJ" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "MESSAGE_REJECTED": set_subject(Subject::new(!0));
            "REJECTED_INFO_LENGTH": set_information_len(!0);
            "REASON": set_reason(RejectReason::new(!0));
            "PRIVATE_DATA": set_private_data(ones);
        }
        Dreq "DREQ" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "REMOTE_QPN_EECN": set_remote_qpn(qpn);
            "PRIVATE_DATA": set_private_data(ones);
        }
        Drep "DREP" {
            "LOCAL_COMM_ID": set_local_id(!0);
            "REMOTE_COMM_ID": set_remote_id(!0);
            "PRIVATE_DATA": set_private_data(ones);
        }
        SidrReq "SIDR_REQ" {
            "REQUESTID": set_request_id(!0);
            "PARTITION_KEY": set_pkey(mad_core::wire::PKey::DEFAULT);
            "SERVICEID": set_service(service);
            "PRIVATE_DATA": set_private_data(ones);
        }
        SidrRep "SIDR_REP" {
            "REQUESTID": set_request_id(!0);
            "STATUS": set_status(SidrStatus::new(!0));
            "ADDITIONAL_INFORMATION_LENGTH": set_information_len(!0);
            "QPN": set_qpn(qpn);
            "SERVICEID": set_service(service);
            "Q_KEY": set_qkey(QKey::new(!0));
            "PRIVATE_DATA": set_private_data(ones);
        }
    }
    macro_rules! check_information {
        ($($message:ident $name:literal),*) => {$(
            let mut mad = Mad::default();
            $message::write(&mut mad, 0).set_information(ones).set_information_len(0);
            assert_eq!(Some(bits_set(&mad)), linux.remove($name));
        )*};
    }
    check_information!(Apr "APR_ADDITIONAL_INFORMATION", Rej "REJ_ARI", SidrRep "SIDR_REP_ADDITIONAL_INFORMATION");

    let is_decoded_by_tshark =
        |name: &str| ["REQ_", "REP_", "RTU_"].iter().any(|kind| name.starts_with(kind));
    let unchecked: Vec<_> = linux.keys().filter(|name| !is_decoded_by_tshark(name)).collect();
    assert_eq!(unchecked, ["SIDR_REP_VENDOR_ID_H", "SIDR_REP_VENDOR_ID_L"]);
}
