//! The checks that need no table.

use crate::driver::DriverError;
use crate::qp::{Access, QpState, QpType, Transition};
use crate::verbs::{DeviceLimits, Operation, Payload, QpConfig, Segment, SendWork, SrqConfig};
use crate::wire::Mtu;

type Checked = Result<(), DriverError>;

/// `Ok` if the caller has kept a rule.
///
/// # Errors
///
/// [`DriverError::Invalid`], with the statement of what is wrong.
pub const fn require(is_kept: bool, otherwise: &'static str) -> Checked {
    if is_kept { Ok(()) } else { Err(DriverError::Invalid(otherwise)) }
}

/// `Ok` if a QP in this state takes sends. One in SQE or ERR does, and flushes them.
///
/// # Errors
///
/// It has not reached RTS.
pub const fn check_sending(state: QpState) -> Checked {
    let is_early = matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
    require(!is_early, "a QP takes no sends before it reaches RTS")
}

/// `Ok` if a QP in this state takes receives.
///
/// # Errors
///
/// It is in RESET.
pub const fn check_receiving(state: QpState) -> Checked {
    require(!matches!(state, QpState::Reset), "a QP in RESET takes no receives")
}

/// Posts requests until one is refused, and says how many were taken.
///
/// # Errors
///
/// The first was refused.
pub fn post_each<W>(work: &[W], mut post: impl FnMut(&W) -> Checked) -> Result<usize, DriverError> {
    for (taken, request) in work.iter().enumerate() {
        if let Err(error) = post(request) {
            return if taken == 0 { Err(error) } else { Ok(taken) };
        }
    }
    Ok(work.len())
}

pub(super) fn check_region(len: usize, access: Access) -> Checked {
    let is_changed_remotely = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    require(len != 0, "a region has at least one byte")?;
    require(
        access.contains(Access::LOCAL_WRITE) || !is_changed_remotely,
        "remote write and atomic access need LOCAL_WRITE too",
    )
}

pub(super) fn check_port(limits: &DeviceLimits, port: u8) -> Checked {
    require((1..=limits.port_count()).contains(&port), "the port is not one of the device's")
}

pub(super) fn check_qp(limits: &DeviceLimits, config: &QpConfig) -> Checked {
    require(
        matches!(config.qp_type(), QpType::Rc | QpType::Uc | QpType::Ud),
        "a data QP is RC, UC or UD; open_port makes QP0 and QP1",
    )?;
    require(
        config.send_depth().max(config.receive_depth()) <= limits.max_queue_depth(),
        "a queue is deeper than DeviceLimits::max_queue_depth",
    )?;
    require(
        config.max_segments() <= limits.max_segments(),
        "the QP has more segments than DeviceLimits::max_segments",
    )?;
    require(
        config.max_inline() <= limits.max_inline(),
        "the QP has more inline bytes than DeviceLimits::max_inline",
    )
}

pub(super) fn check_srq(limits: &DeviceLimits, config: &SrqConfig) -> Checked {
    if limits.max_srq_depth() == 0 {
        return Err(crate::verbs::NO_SRQS);
    }
    require(
        (1..=limits.max_srq_depth()).contains(&config.depth()),
        "the SRQ's depth is not from 1 to DeviceLimits::max_srq_depth",
    )?;
    require(
        config.max_segments() <= limits.max_srq_segments(),
        "the SRQ has more segments than DeviceLimits::max_srq_segments",
    )
}

pub(super) fn check_values(limits: &DeviceLimits, change: &Transition<'_>) -> Checked {
    let alternate = change.alternate_path();
    if alternate.is_some() && !limits.has_path_migration() {
        return Err(DriverError::Unsupported("path migration on this device"));
    }
    let mut ports = change.port().into_iter().chain(alternate.map(|path| path.port()));
    ports.try_for_each(|port| check_port(limits, port))?;
    let pkey_index = change.pkey_index().max(alternate.map(|path| path.pkey_index()));
    require(pkey_index < Some(limits.pkey_table_len()), "the P_Key index is past the table")?;
    require(
        change.path_mtu().is_none_or(|mtu| (Mtu::BYTES_256..=limits.max_mtu()).contains(&mtu)),
        "the path MTU is not from 256 to DeviceLimits::max_mtu",
    )?;
    require(
        change.initiator_depth() <= Some(limits.max_initiator_depth()),
        "the initiator depth is above DeviceLimits::max_initiator_depth",
    )?;
    require(
        change.responder_resources() <= Some(limits.max_responder_resources()),
        "the responder resources are above DeviceLimits::max_responder_resources",
    )
}

/// Gives the segments of a send that suits the QP, and the access that they need.
pub(super) fn check_send<'w>(
    limits: &DeviceLimits,
    config: &QpConfig,
    work: &SendWork<'w>,
) -> Result<(&'w [Segment], Access), DriverError> {
    let is_datagram = config.qp_type() == QpType::Ud;
    match work.destination() {
        Some(_) => require(is_datagram, "a send on a connected QP takes no destination")?,
        None => require(!is_datagram, "a send on a UD QP needs a destination")?,
    }
    let segments = match work.payload() {
        Payload::Segments(segments) => segments,
        Payload::Inline(bytes) => {
            let fits = bytes.len() <= config.max_inline();
            require(fits, "the payload is longer than the QP's max_inline").map(|()| &[][..])?
        }
    };
    match work.operation() {
        Operation::Send => return Ok((segments, Access::NONE)),
        Operation::Write(_) => {
            require(!is_datagram, "a write needs an RC or UC QP")?;
            return Ok((segments, Access::NONE));
        }
        Operation::Read(_) => {}
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => {
            if !limits.has_atomics() {
                return Err(DriverError::Unsupported("atomics on this device"));
            }
            let is_8_bytes = matches!(segments, [result] if result.size() == 8);
            require(is_8_bytes, "an atomic's result takes exactly 8 bytes")?;
        }
    }
    require(config.qp_type() == QpType::Rc, "a read or an atomic needs an RC QP")?;
    require(work.immediate().is_none(), "only a send or a write carries immediate data")?;
    Ok((segments, Access::LOCAL_WRITE))
}
