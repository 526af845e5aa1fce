//! What `modify_qp` says instead of a bare EINVAL.

use core::fmt;

use super::{AttributeMask, QpState, QpType};
use crate::Errno;

/// A `modify_qp` that the state table refuses. Its message says what would be accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransitionError {
    qp_type: QpType,
    from: QpState,
    to: QpState,
    given: AttributeMask,
}

impl TransitionError {
    pub(super) fn new(qp_type: QpType, from: QpState, to: QpState, given: AttributeMask) -> Self {
        Self { qp_type, from, to, given }
    }

    /// The required attributes that were not given; none if there is no such transition.
    pub const fn missing(&self) -> AttributeMask {
        match self.qp_type.rule(self.from, self.to) {
            Some(rule) => rule.required().difference(self.given),
            None => AttributeMask::NONE,
        }
    }

    /// The given attributes that the transition forbids; none if there is no such transition.
    pub const fn surplus(&self) -> AttributeMask {
        match self.qp_type.rule(self.from, self.to) {
            Some(rule) => self.given.difference(rule.allowed()).difference(AttributeMask::STATE),
            None => AttributeMask::NONE,
        }
    }

    /// Always `EINVAL`.
    pub const fn errno(&self) -> Errno {
        Errno::EINVAL
    }

    /// Says, for each of the attributes, which transitions take it.
    fn write_where_allowed(&self, f: &mut fmt::Formatter<'_>, mask: AttributeMask) -> fmt::Result {
        let flags =
            (0..u32::BITS).map(|bit| AttributeMask::from_bits_retain(1u32.wrapping_shl(bit)));
        for flag in flags.filter(|&flag| mask.contains(flag)) {
            let subject: &dyn fmt::Display = if flag == self.surplus() { &"it" } else { &flag };
            let mut count = 0u8;
            for &from in QpState::ALL {
                for &to in QpState::ALL {
                    if self.qp_type.rule(from, to).is_some_and(|r| r.allowed().contains(flag)) {
                        match count {
                            0 => write!(f, "; {subject} is allowed in {from}->{to}")?,
                            _ => write!(f, ", {from}->{to}")?,
                        }
                        count = count.saturating_add(1);
                    }
                }
            }
            if count == 0 {
                write!(f, "; {subject} is allowed in no {} transition", self.qp_type)?;
            }
        }
        Ok(())
    }

    fn write_exits(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " is not a transition; from {} a QP can go to", self.from)?;
        let exits = QpState::ALL.iter().filter(|&&to| self.qp_type.rule(self.from, to).is_some());
        for (position, to) in exits.enumerate() {
            write!(f, "{} {to}", if position == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl fmt::Display for TransitionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}->{}", self.qp_type, self.from, self.to)?;
        if self.qp_type.rule(self.from, self.to).is_none() {
            return self.write_exits(f);
        }
        let (missing, surplus) = (self.missing(), self.surplus());
        if !missing.is_empty() {
            write!(f, " needs {missing}{}", if surplus.is_empty() { "" } else { " and" })?;
        }
        if !surplus.is_empty() {
            write!(f, " forbids {surplus}")?;
        }
        self.write_where_allowed(f, surplus)
    }
}

impl core::error::Error for TransitionError {}
