//! Notices a subnet manager that has started again on the same LID.
//!
//! It has lost its subscriptions and groups, and sets ClientReregister to say so. Neither umad nor
//! sysfs shows that bit, so the SA is asked for its manager's activity count, which then starts anew.

use std::time::Duration;

use mad_core::wire::{AttributeId, Class, Guid, Lid, Mad, Method, SmInfo, Status};

/// How often to ask (policy).
pub(crate) const INTERVAL: Duration = Duration::from_secs(3);
const SM_INFO_RECORD: AttributeId = AttributeId::new(0x0018);
/// The record starts with the manager's LID.
const SM_INFO_OFFSET: usize = 4;

pub(crate) fn query(lid: Lid) -> Mad {
    let mut query =
        Mad::new(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION, Method::GET, SM_INFO_RECORD);
    query.data_mut()[..2].copy_from_slice(&lid.get().to_be_bytes());
    if let Some(mut header) = query.sa_mut() {
        header.set_component_mask(1);
    }
    query
}

#[derive(Default)]
pub(crate) struct Activity(Option<(Guid, u32)>);

impl Activity {
    /// Whether this answer is from another run of a manager than the last was.
    pub(crate) fn has_restarted(&mut self, answer: &Mad) -> bool {
        let info = SmInfo::from_prefix(&answer.data()[SM_INFO_OFFSET..]);
        let Some(info) = info.filter(|_| answer.status() == Status::OK) else { return false };
        let last = self.0.replace((info.guid(), info.activity()));
        last.is_some_and(|(guid, count)| guid != info.guid() || info.activity() < count)
    }
}
