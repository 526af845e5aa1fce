//! The QP and the terms that either side brings to a connection.

use super::engine::Engine;
use super::index::Key;
use super::{CmError, Connection, Parameters};
use crate::driver::Driver;
use crate::hash::scramble;
use crate::qp::{Psn, QpType};
use crate::verbs::Qp;
use crate::wire::{Guid, Qpn};

#[derive(Clone, Copy)]
pub(super) struct LocalQp {
    pub number: Qpn,
    pub qp_type: QpType,
    pub managed: Option<Qp>,
}

impl LocalQp {
    pub(super) fn managed(qp: Qp) -> Self {
        Self { number: qp.number(), qp_type: qp.qp_type(), managed: Some(qp) }
    }
}

/// What this side can give, once the user's wishes have been held against the device.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    node: Guid,
    ack_delay: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
}

/// For a driver that has no [`Verbs`](crate::verbs::Verbs) to ask: about 134 ms (policy).
const UNKNOWN_ACK_DELAY: u8 = 15;

/// A driver without verbs keeps its QPs to itself, so its user must know.
pub(super) fn can_migrate(driver: &mut dyn Driver) -> bool {
    driver.verbs().is_none_or(|verbs| verbs.limits().has_path_migration())
}

#[inline(never)]
pub(super) fn offer(
    driver: &mut dyn Driver,
    port: u8,
    qp: LocalQp,
    wishes: &Parameters<'_>,
) -> Result<Offer, CmError> {
    let limits = driver.verbs().map(|verbs| verbs.limits());
    let depth = |wish: Option<u8>, limit: Option<u8>| match (wish, limit) {
        _ if qp.qp_type != QpType::Rc => Ok(0),
        (Some(wish), Some(limit)) if wish > limit => Err(CmError::TooDeep(limit)),
        _ => Ok(wish.or(limit).unwrap_or(0)),
    };
    Ok(Offer {
        node: driver.node_guid(port)?,
        ack_delay: limits.map_or(UNKNOWN_ACK_DELAY, |limits| limits.ack_delay()),
        responder_resources: depth(
            wishes.responder_resources,
            limits.map(|limits| limits.max_responder_resources()),
        )?,
        initiator_depth: depth(
            wishes.initiator_depth,
            limits.map(|limits| limits.max_initiator_depth()),
        )?,
    })
}

impl Engine<'_> {
    pub(super) fn require_unused(&mut self, qp: LocalQp) -> Result<(), CmError> {
        self.find(Key::LocalQp(qp.number)).map_or(Ok(()), |_| Err(CmError::QpInUse))
    }

    /// Whether we have a connection to this QP. Its peer has forgotten that, so it is ended.
    pub(super) fn end_stale(&mut self, node: Guid, qpn: Qpn) -> bool {
        let Some(old) = self.find(Key::RemoteQp(node, qpn)) else { return false };
        if self.slots.connection(old).is_some_and(|old| old.send_dreq(&[]).is_ok()) {
            self.sync(old);
        }
        true
    }
}

impl Connection {
    /// Takes this side's QP and terms.
    pub(super) fn adopt(
        &mut self,
        qp: LocalQp,
        parameters: &Parameters<'_>,
        offer: Offer,
        seed: u64,
    ) {
        (self.qp, self.context, self.own_node) = (qp.managed, parameters.context, offer.node);
        let drawn = Psn::new(scramble(seed ^ u64::from(self.local_id)) as u32);
        let terms = &mut self.terms;
        (terms.qp_type, terms.local_qpn) = (qp.qp_type, Some(qp.number));
        terms.receive_psn = parameters.receive_psn.unwrap_or(drawn);
        terms.responder_resources = offer.responder_resources;
        terms.initiator_depth = offer.initiator_depth;
        terms.min_rnr_timer = parameters.min_rnr_timer;
        terms.own_ack_delay = offer.ack_delay;
    }
}
