//! What a device reports without being asked.

use super::Interface;

/// Something that happened to a port or its management QPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// A change that every agent hears of.
    Port(PortEvent),
    /// The QP has entered ERR.
    QpFailed(Interface),
}

/// A change to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortEvent {
    /// The link went down.
    Down,
    /// The LID or the LMC changed.
    LidChanged,
    /// The subnet prefix or a GUID changed.
    GidChanged,
    /// The P_Key table was written.
    PKeyChanged,
    /// The master SM's LID or service level changed.
    SmChanged,
    /// The SM asks its clients to register again.
    ClientReregister,
    /// The port became Active.
    Active,
}

/// Port events that wait to be reported. Repeats merge, so it cannot overflow.
///
/// A port that went down and came back gives `Down` first and `Active` last; one that came up and
/// went down again gives only `Down`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortEvents(pub(crate) u8);

impl PortEvents {
    const IN_ORDER: [PortEvent; 7] = [
        PortEvent::Down,
        PortEvent::LidChanged,
        PortEvent::GidChanged,
        PortEvent::PKeyChanged,
        PortEvent::SmChanged,
        PortEvent::ClientReregister,
        PortEvent::Active,
    ];

    /// No events.
    pub const fn new() -> Self {
        Self(0)
    }

    const fn bit(event: PortEvent) -> u8 {
        1u8.wrapping_shl(event as u32)
    }

    /// Whether none waits.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Adds an event.
    pub const fn raise(&mut self, event: PortEvent) {
        if matches!(event, PortEvent::Down) {
            self.0 &= !Self::bit(PortEvent::Active);
        }
        self.0 |= Self::bit(event);
    }

    /// Removes and gives the next event.
    pub fn take(&mut self) -> Option<PortEvent> {
        let event = *Self::IN_ORDER.get(self.0.trailing_zeros() as usize)?;
        self.0 &= !Self::bit(event);
        Some(event)
    }
}
