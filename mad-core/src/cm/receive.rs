//! Gives each message to its connection, and answers those that have none.

use super::actions::Actions;
use super::alternate::Paths;
use super::exchange::Input;
use super::manager::Manager;
use super::path::{Path, Ports, reverse};
use super::table::{Backlog, Key, at};
use super::{Connection, ConnectionState as State, PathError, handshake, ip, teardown};
use crate::LinkLayer;
use crate::driver::Driver;
use crate::qp::QpType;
use crate::wire::connection::{
    self, Apr, AprStatus, Drep, Mra, Rej, RejectReason, Rep, Req, Rtu, SidrRep, SidrReq,
    SidrStatus, Subject, Transport,
};
use crate::wire::{AttributeId, Guid, Lid, Mad, PathRecord, Qpn};

/// An answer that no connection remembers.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Rej(RejectReason),
    Drep,
    Apr(AprStatus),
    SidrRep(SidrStatus),
}

impl Refusal {
    pub(super) fn write(self, message: &Mad, answer: &mut Mad) {
        let (theirs, ours, tid) =
            (Rtu(message).local_id(), Rtu(message).remote_id(), message.tid());
        match self {
            Self::Rej(reason) => {
                let (subject, ours) = match message.attribute_id() {
                    AttributeId::CM_REQ => (Subject::REQ, 0),
                    _ => (Subject::REP, ours),
                };
                Rej::write(answer, tid)
                    .set_local_id(ours)
                    .set_remote_id(theirs)
                    .set_subject(subject)
                    .set_reason(reason);
            }
            Self::Drep => _ = Drep::write(answer, tid).set_local_id(ours).set_remote_id(theirs),
            Self::Apr(status) => {
                Apr::write(answer, tid).set_local_id(ours).set_remote_id(theirs).set_status(status);
            }
            Self::SidrRep(status) => {
                SidrRep::write(answer, tid)
                    .set_request_id(theirs)
                    .set_service(SidrReq(message).service())
                    .set_status(status);
            }
        }
    }
}

#[inline(never)]
pub(super) fn receive(
    cm: &mut Manager<'_>,
    input: &Input<'_>,
    driver: &mut dyn Driver,
) -> Result<(), Refusal> {
    let (mad, now, failover) = (input.mad, cm.state.now, cm.state.failover);
    let index = match mad.attribute_id() {
        AttributeId::CM_REQ => return take_req(cm, input, driver),
        AttributeId::CM_SIDR_REQ => return take_sidr_req(cm, input),
        AttributeId::CM_SIDR_REP => cm.state.table.find_local(cm.slots, SidrRep(mad).request_id()),
        AttributeId::CM_REJ => rejected(cm, &Rej(mad)).or_else(|| addressee(cm, mad)),
        _ => addressee(cm, mad),
    };
    let Some(index) = index else {
        return match mad.attribute_id() {
            AttributeId::CM_REP => Err(Refusal::Rej(RejectReason::INVALID_ID)),
            AttributeId::CM_DREQ => Err(Refusal::Drep),
            AttributeId::CM_LAP => Err(Refusal::Apr(AprStatus::INVALID_ID)),
            _ => Ok(()),
        };
    };
    let rep = Rep(mad);
    let is_stale_rep = mad.attribute_id() == AttributeId::CM_REP
        && at(cm.slots, index).is_some_and(|slot| slot.connection.state == State::ReqSent)
        && (cm.find(&Key::remote_id(rep.node_guid(), rep.local_id())).is_some()
            || end_stale(cm, rep.node_guid(), rep.qpn()));
    let Some(slot) = at(cm.slots, index) else { return Ok(()) };
    let c = &mut slot.connection;
    let actions = match mad.attribute_id() {
        _ if slot.work.is_pending() => {
            c.exchange.hold(input);
            Actions::NONE
        }
        AttributeId::CM_MRA => handshake::take_mra(c, &Mra(mad), now),
        AttributeId::CM_REJ => teardown::take_rej(c, &Rej(mad)),
        AttributeId::CM_REP if is_stale_rep => teardown::reject_stale_rep(c, input, rep.local_id()),
        AttributeId::CM_REP => handshake::take_rep(c, input, |paths| {
            failover.inspect(|it| it.settle_alternate(paths, input));
        }),
        // The peer has not had our REJ, and would think itself connected.
        AttributeId::CM_RTU if matches!(c.state, State::DreqSent | State::Timewait) => {
            c.exchange.repeat(AttributeId::CM_REJ, input)
        }
        AttributeId::CM_RTU => handshake::take_rtu(c),
        AttributeId::CM_DREQ => teardown::take_dreq(c, input)?,
        AttributeId::CM_DREP => teardown::take_drep(c),
        // One that has overtaken the RTU is dropped, and its retry will succeed.
        AttributeId::CM_LAP if c.is_established() => {
            let failover = failover.ok_or(Refusal::Apr(AprStatus::UNSUPPORTED))?;
            failover.take_lap(cm, index, input, driver).map_err(Refusal::Apr)?
        }
        AttributeId::CM_APR => failover.map_or(Actions::NONE, |it| it.take_apr(c, mad)),
        AttributeId::CM_SIDR_REP => cm.state.sidr.map_or(Actions::NONE, |it| it.take_rep(c, mad)),
        _ => Actions::NONE,
    };
    cm.act(index, actions, Some(mad));
    Ok(())
}

/// The connection that a message names by both ids. One whose REQ is open knows only its own.
fn addressee(cm: &mut Manager<'_>, mad: &Mad) -> Option<u32> {
    let ids = Rtu(mad);
    let index = cm.state.table.find_local(cm.slots, ids.remote_id())?;
    let c = &at(cm.slots, index)?.connection;
    let is_known = c.terms.remote_qpn.is_some() && c.exchange.remote_id == ids.local_id();
    (is_known || c.state == State::ReqSent).then_some(index)
}

/// A peer that gives up on its REQ may not know our id, and names its node instead.
fn rejected(cm: &mut Manager<'_>, rej: &Rej<&Mad>) -> Option<u32> {
    (rej.reason() == RejectReason::TIMEOUT && rej.information_len() >= 8).then_some(())?;
    cm.find(&Key::remote_id(rej.node_guid(), rej.local_id()))
}

/// Whether we have a connection to this QP. Its peer has forgotten that, so it is ended.
fn end_stale(cm: &mut Manager<'_>, node: Guid, qpn: Qpn) -> bool {
    let Some(old) = cm.find(&Key::remote_qp(node, qpn)) else { return false };
    if let Some(Ok(ending)) =
        at(cm.slots, old).map(|it| teardown::send_dreq(&mut it.connection, &[]))
    {
        cm.act(old, ending, None);
    }
    true
}

#[inline(never)]
fn take_req(
    cm: &mut Manager<'_>,
    input: &Input<'_>,
    driver: &mut dyn Driver,
) -> Result<(), Refusal> {
    let (req, stale) = (Req(input.mad), Refusal::Rej(RejectReason::STALE_CONNECTION));
    if let Some(index) = cm.find(&Key::remote_id(req.node_guid(), req.local_id()))
        && let Some(known) = at(cm.slots, index).map(|slot| &slot.connection)
    {
        let actions = handshake::take_repeated_req(known);
        (known.state != State::Timewait).then_some(()).ok_or(stale)?;
        cm.act(index, actions, None);
        return Ok(());
    }
    if end_stale(cm, req.node_guid(), req.qpn()) {
        return Err(stale);
    }
    let listener = cm.find(&Key::listener(req.service(), false));
    let listener = listener.ok_or(Refusal::Rej(RejectReason::INVALID_SERVICE))?;
    let qp_type = match (req.transport(), req.extended_transport()) {
        (Transport::RC, 0) => QpType::Rc,
        (Transport::UC, 0) => QpType::Uc,
        _ => return Err(Refusal::Rej(RejectReason::INVALID_TRANSPORT)),
    };
    let mut paths = Paths::new(path_back(input, false, &cm.state.ports, driver)?, None);
    if req.alternate().local_lid() != Lid::UNASSIGNED {
        paths.proposal = Some(path_back(input, true, &cm.state.ports, driver)?);
    }
    let admitted = admit(cm, listener, input, &|c| {
        (c.paths, c.terms.qp_type) = (paths, qp_type);
        handshake::take_req(c, input)
    });
    admitted.ok_or(Refusal::Rej(RejectReason::CONSUMER))
}

fn take_sidr_req(cm: &mut Manager<'_>, input: &Input<'_>) -> Result<(), Refusal> {
    let (req, unsupported) = (SidrReq(input.mad), Refusal::SidrRep(SidrStatus::UNSUPPORTED));
    let sidr = cm.state.sidr.ok_or(unsupported)?;
    if cm.find(&Key::at_port(&input.source, req.request_id())).is_some() {
        return Ok(());
    }
    let listener = cm.find(&Key::listener(req.service(), true)).ok_or(unsupported)?;
    let admitted = admit(cm, listener, input, &|c| sidr.take_req(c, input));
    admitted.ok_or(Refusal::SidrRep(SidrStatus::REJECTED))
}

/// Gives a request a slot; `None` if it is not for the listener's IP address. If there is no room
/// it is dropped, so that a retry succeeds once there is.
fn admit(
    cm: &mut Manager<'_>,
    listener: u32,
    input: &Input<'_>,
    take: &dyn Fn(&mut Connection) -> Actions,
) -> Option<()> {
    let slot = at(cm.slots, listener)?;
    let Backlog::Of(address, room) = slot.backlog else { return None };
    let (id, &Connection { service, context, .. }) = (slot.id(listener), &slot.connection);
    if let Some(own) = address {
        let (_, wanted) = ip::read_header(connection::private_data(input.mad), service)?;
        (own.is_unspecified() || own == wanted.ip()).then_some(())?;
    }
    if let Some(room) = room.checked_sub(1)
        && let Some(index) = cm.state.table.allocate(cm.slots)
    {
        at(cm.slots, listener)?.backlog = Backlog::Of(address, room);
        let slot = at(cm.slots, index)?;
        let c = &mut slot.connection;
        (c.service, c.context, slot.backlog) = (service, context, Backlog::In(id));
        c.has_ip_header = address.is_some();
        let actions = take(c);
        cm.act(index, actions, Some(input.mad));
    }
    Some(())
}

/// The way back along one of a REQ's paths.
#[inline(never)]
fn path_back(
    input: &Input<'_>,
    is_alternate: bool,
    ports: &Ports,
    driver: &mut dyn Driver,
) -> Result<Path, Refusal> {
    let (req, taken) = (Req(input.mad), input.source.route());
    let mut theirs = if is_alternate { req.alternate() } else { req.primary() };
    // A peer in another subnet does not know the LIDs in ours, so they are the packet's own.
    if !theirs.is_subnet_local() && taken.link_layer() == LinkLayer::InfiniBand {
        if theirs.local_lid() == Lid::PERMISSIVE {
            theirs.set_local_lid(taken.lid()).set_service_level(taken.service_level());
        }
        if theirs.remote_lid() == Lid::PERMISSIVE {
            theirs.set_remote_lid(input.lid);
        }
    }
    let mut record = PathRecord::ZERO;
    reverse(&theirs, record.set_service(req.service()).set_pkey(req.pkey()).set_mtu(req.mtu()));
    Path::resolve(record, taken.vlan(), ports, driver).map_err(|error| {
        Refusal::Rej(match (error, is_alternate) {
            (PathError::InvalidMtu, _) => RejectReason::INVALID_MTU,
            (PathError::WrongLid, false) => RejectReason::INVALID_LID,
            (PathError::WrongLid, true) => RejectReason::INVALID_ALTERNATE_LID,
            (_, false) => RejectReason::INVALID_GID,
            (_, true) => RejectReason::INVALID_ALTERNATE_GID,
        })
    })
}
