//! Wire formats: packet headers, MADs, SMPs and their attributes.
//!
//! Each structure holds exactly its wire bytes, so what is read encodes back unchanged, reserved
//! bits included. A setter cuts its value to the width of the field. Codes are newtypes with
//! constants, and an unknown value passes through.
//!
//! ```
//! use mad_core::wire::{AttributeId, DirectedPath, Mad, Method, NodeInfo, Status};
//!
//! let path = DirectedPath::from_ports(&[1, 7]).unwrap();
//! let request = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path);
//! assert_eq!(request.directed().unwrap().hop_count(), 2);
//!
//! let mut info = NodeInfo::default();
//! info.set_port_count(36);
//! let mut response = request.response(Status::OK);
//! response.set_attribute(&info);
//! assert_eq!(response.attribute::<NodeInfo>().port_count(), 36);
//! ```

#[macro_use]
pub(crate) mod field;
#[macro_use]
mod mad;

pub mod connection;

mod codes;
mod headers;
mod ids;
mod link;
mod node;
mod notice;
mod performance;
mod port_info;
mod rmpp;
mod sa;
mod smp;
mod tables;

pub use codes::{AttributeId, Class, Method, Status};
pub use headers::{Bth, Deth, Grh, Lrh, NextHeader, Opcode};
pub use ids::{Gid, Guid, Lid, PKey, QKey, Qpn, ServiceId};
pub use link::{ExtendedSpeeds, ExtendedSpeeds2, LinkSpeeds, LinkWidths, Rate};
pub use mad::{Attribute, Mad};
pub use node::{NodeDescription, NodeInfo, NodeType, SmInfo, SmState, SwitchInfo};
pub use notice::{Notice, TrapNumber};
pub use performance::{ClassPortInfo, PortCounters, PortCountersExtended};
pub use port_info::{
    Capabilities, Capabilities2, MlnxExtPortInfo, Mtu, PhysicalState, PortInfo, PortState,
};
pub use rmpp::{Rmpp, RmppStatus, RmppType};
pub use sa::{
    InformInfo, JoinState, McMemberRecord, NodeRecord, PathRecord, SaHeader, Selector,
    ServiceRecord,
};
pub use smp::{DirectedPath, DirectedSmp, Smp};
pub use tables::{
    GuidInfo, LinearForwardingTable, MulticastForwardingTable, PKeyTable, SlToVlTable,
    VlArbitrationTable,
};

pub(crate) use node::switch_info_fields;
pub(crate) use performance::{counter_fields, extended_counter_fields};
pub(crate) use port_info::port_info_fields;
