//! The fields of each message. Offsets count from the end of the MAD's header.

use core::borrow::{Borrow, BorrowMut};

use super::{AprStatus, Failover, RejectReason, SidrStatus, Subject, Transport, start, tail_of};
use crate::wire::field::copy_prefix;
use crate::wire::{AttributeId, Class, Gid, Guid, Lid, Mad, Mtu, PKey, QKey, Qpn, Rate, ServiceId};

wire_struct! {
    /// One of the two paths of a [`Req`].
    pub struct ReqPath[44] {
        /// The sender's LID. In the alternate path, 0 says that there is none.
        0 + 16 => local_lid, set_local_lid: Lid;
        /// The receiver's LID.
        16 + 16 => remote_lid, set_remote_lid: Lid;
        /// The sender's GID.
        32 + 128 => local_gid, set_local_gid: Gid;
        /// The receiver's GID.
        160 + 128 => remote_gid, set_remote_gid: Gid;
        /// The flow label.
        288 + 20 => flow_label, set_flow_label: u32;
        /// The lowest rate on the way.
        314 + 6 => rate, set_rate: Rate;
        /// The traffic class.
        320 + 8 => traffic_class, set_traffic_class: u8;
        /// The hop limit.
        328 + 8 => hop_limit, set_hop_limit: u8;
        /// The service level.
        336 + 4 => service_level, set_service_level: u8;
        /// Whether both ports are in one subnet.
        340 + 1 => is_subnet_local, set_subnet_local: bool;
        /// The ACK timeout that the receiver's QP is to use.
        344 + 5 => ack_timeout, set_ack_timeout: u8;
        other 308 + 6, 341 + 3, 349 + 3;
    }
}

nested_field!(ReqPath);

message! {
    /// A request for a connection.
    Req = CM_REQ, 1120 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The service wanted.
        64 + 64 => service, set_service: ServiceId;
        /// The sender's node.
        128 + 64 => node_guid, set_node_guid: Guid;
        /// For RD only.
        224 + 32 => qkey, set_qkey: QKey;
        /// The sender's QP.
        256 + 24 => qpn, set_qpn: Qpn;
        /// The reads and atomics that the sender can serve at once.
        280 + 8 => responder_resources, set_responder_resources: u8;
        /// The reads and atomics that the sender wants to have open.
        312 + 8 => initiator_depth, set_initiator_depth: u8;
        /// The receiver is to answer in 4.096 µs times two to this power.
        344 + 5 => remote_response_timeout, set_remote_response_timeout: u8;
        /// The service of both QPs.
        349 + 2 => transport, set_transport: Transport;
        /// Whether the sender's QP gives credits.
        351 + 1 => has_flow_control, set_flow_control: bool;
        /// The first PSN that the sender expects.
        352 + 24 => starting_psn, set_starting_psn: u32;
        /// The sender answers in 4.096 µs times two to this power.
        376 + 5 => local_response_timeout, set_local_response_timeout: u8;
        /// The retry count of both QPs.
        381 + 3 => retry_count, set_retry_count: u8;
        /// The partition.
        384 + 16 => pkey, set_pkey: PKey;
        /// The MTU of both paths.
        400 + 4 => mtu, set_mtu: Mtu;
        /// The RNR retry count of the receiver's QP.
        405 + 3 => rnr_retry_count, set_rnr_retry_count: u8;
        /// How often either side sends a message again.
        408 + 4 => max_retries, set_max_retries: u8;
        /// Whether the sender's QP has a shared receive queue.
        412 + 1 => has_srq, set_srq: bool;
        /// A further transport, such as XRC; 0 if none.
        413 + 3 => extended_transport, set_extended_transport: u8;
        /// The path on which the connection starts.
        416 + 352 => primary, set_primary: ReqPath;
        /// The path to which it can migrate.
        768 + 352 => alternate, set_alternate: ReqPath;
        other 32 + 32, 192 + 32, 288 + 24, 320 + 24, 404 + 1;
    }
}

message! {
    /// Says that a message has come, and that its answer will take longer.
    Mra = CM_MRA, 80 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
        /// The message that has come.
        64 + 2 => subject, set_subject: Subject;
        /// The answer comes in 4.096 µs times two to this power.
        72 + 5 => service_timeout, set_service_timeout: u8;
        other 66 + 6, 77 + 3;
    }
}

message! {
    /// Rejects a connection.
    Rej = CM_REJ, 672 {
        /// The sender's name for the connection; 0 if it has none.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's; 0 if the sender does not know it.
        32 + 32 => remote_id, set_remote_id: u32;
        /// The message that is rejected.
        64 + 2 => subject, set_subject: Subject;
        /// The bytes of additional information.
        72 + 7 => information_len, set_information_len: u8;
        /// Why.
        80 + 16 => reason, set_reason: RejectReason;
        /// The first 8 bytes of additional information. For a timeout they are the sender's node.
        96 + 64 => node_guid, set_node_guid: Guid;
        other 66 + 6, 79 + 1, 160 + 512;
    }
}

message! {
    /// Accepts a connection.
    Rep = CM_REP, 288 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
        /// For RD only.
        64 + 32 => qkey, set_qkey: QKey;
        /// The sender's QP.
        96 + 24 => qpn, set_qpn: Qpn;
        /// The first PSN that the sender expects.
        160 + 24 => starting_psn, set_starting_psn: u32;
        /// The reads and atomics that the sender serves at once.
        192 + 8 => responder_resources, set_responder_resources: u8;
        /// The reads and atomics that the sender may have open.
        200 + 8 => initiator_depth, set_initiator_depth: u8;
        /// The sender's device acknowledges in 4.096 µs times two to this power.
        208 + 5 => ack_delay, set_ack_delay: u8;
        /// What became of the alternate path.
        213 + 2 => failover, set_failover: Failover;
        /// Whether the sender's QP gives credits.
        215 + 1 => has_flow_control, set_flow_control: bool;
        /// The RNR retry count of the receiver's QP.
        216 + 3 => rnr_retry_count, set_rnr_retry_count: u8;
        /// Whether the sender's QP has a shared receive queue.
        219 + 1 => has_srq, set_srq: bool;
        /// The sender's node.
        224 + 64 => node_guid, set_node_guid: Guid;
        other 120 + 40, 184 + 8, 220 + 4;
    }
}

message! {
    /// Says that the connection is ready to use.
    Rtu = CM_RTU, 64 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
    }
}

message! {
    /// Asks to disconnect.
    Dreq = CM_DREQ, 96 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
        /// The receiver's QP.
        64 + 24 => remote_qpn, set_remote_qpn: Qpn;
        other 88 + 8;
    }
}

message! {
    /// Answers a [`Dreq`].
    Drep = CM_DREP, 64 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
    }
}

message! {
    /// Asks to load an alternate path.
    Lap = CM_LAP, 512 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
        /// The receiver's QP.
        96 + 24 => remote_qpn, set_remote_qpn: Qpn;
        /// The receiver is to answer in 4.096 µs times two to this power.
        120 + 5 => remote_response_timeout, set_remote_response_timeout: u8;
        /// The sender's LID on the new path.
        160 + 16 => local_lid, set_local_lid: Lid;
        /// The receiver's.
        176 + 16 => remote_lid, set_remote_lid: Lid;
        /// The sender's GID on the new path.
        192 + 128 => local_gid, set_local_gid: Gid;
        /// The receiver's.
        320 + 128 => remote_gid, set_remote_gid: Gid;
        /// The flow label.
        448 + 20 => flow_label, set_flow_label: u32;
        /// The traffic class.
        472 + 8 => traffic_class, set_traffic_class: u8;
        /// The hop limit.
        480 + 8 => hop_limit, set_hop_limit: u8;
        /// The lowest rate on the way.
        490 + 6 => rate, set_rate: Rate;
        /// The service level.
        496 + 4 => service_level, set_service_level: u8;
        /// Whether both ports are in one subnet.
        500 + 1 => is_subnet_local, set_subnet_local: bool;
        /// The ACK timeout that the receiver's QP is to use on it.
        504 + 5 => ack_timeout, set_ack_timeout: u8;
        other 64 + 32, 125 + 35, 468 + 4, 488 + 2, 501 + 3, 509 + 3;
    }
}

message! {
    /// Answers a [`Lap`].
    Apr = CM_APR, 672 {
        /// The sender's name for the connection.
        0 + 32 => local_id, set_local_id: u32;
        /// The receiver's.
        32 + 32 => remote_id, set_remote_id: u32;
        /// The bytes of additional information.
        64 + 8 => information_len, set_information_len: u8;
        /// Whether the path was loaded.
        72 + 8 => status, set_status: AprStatus;
        other 80 + 16, 96 + 576;
    }
}

message! {
    /// Asks which UD queue pair gives a service.
    SidrReq = CM_SIDR_REQ, 128 {
        /// The sender's name for the request.
        0 + 32 => request_id, set_request_id: u32;
        /// The partition.
        32 + 16 => pkey, set_pkey: PKey;
        /// The service wanted.
        64 + 64 => service, set_service: ServiceId;
        other 48 + 16;
    }
}

message! {
    /// Answers a [`SidrReq`].
    SidrRep = CM_SIDR_REP, 768 {
        /// The receiver's name for the request.
        0 + 32 => request_id, set_request_id: u32;
        /// Whether the QP and its key are valid.
        32 + 8 => status, set_status: SidrStatus;
        /// The bytes of additional information.
        40 + 8 => information_len, set_information_len: u8;
        /// The queue pair that gives the service.
        64 + 24 => qpn, set_qpn: Qpn;
        /// The service.
        96 + 64 => service, set_service: ServiceId;
        /// The queue pair's key.
        160 + 32 => qkey, set_qkey: QKey;
        other 48 + 16, 88 + 8, 192 + 576;
    }
}

/// The additional information of the messages that have it, from this byte of the payload.
macro_rules! information {
    ($($name:ident at $start:literal),*) => {$(
        impl<M: Borrow<Mad>> $name<M> {
            /// The additional information, whose meaning depends on the reason or status.
            pub fn information(&self) -> &[u8] {
                let rest = self.as_bytes().get($start..).unwrap_or_default();
                rest.get(..usize::from(self.information_len()).min(INFORMATION_LEN)).unwrap_or_default()
            }
        }

        impl<M: BorrowMut<Mad>> $name<M> {
            /// Writes up to 72 bytes of additional information, and their length.
            pub fn set_information(&mut self, data: &[u8]) -> &mut Self {
                let data = data.get(..INFORMATION_LEN).unwrap_or(data);
                copy_prefix(self.as_bytes_mut().get_mut($start..).unwrap_or_default(), data);
                self.set_information_len(data.len() as u8)
            }
        }
    )*};
}

const INFORMATION_LEN: usize = 72;

information!(Rej at 12, Apr at 12, SidrRep at 24);
