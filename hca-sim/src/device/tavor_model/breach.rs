//! What a driver has done that the hardware's contract forbids.

use std::fmt;

/// The first breach explains the most, so later ones are the ones to lose (policy).
const MAX_KEPT: usize = 64;

macro_rules! rules {
    ($($rule:ident = $name:literal,)*) => {
        /// `docs/card-model.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Rule {
            $($rule,)*
        }

        impl Rule {
            #[cfg(test)]
            pub(super) const ALL: &[Self] = &[$(Self::$rule,)*];

            pub(super) const fn name(self) -> &'static str {
                match self {
                    $(Self::$rule => $name,)*
                }
            }
        }
    };
}

rules! {
    MemorySpaceDisabled = "memory-space-disabled",
    BusMasterDisabled = "bus-master-disabled",
    BadAccess = "bad-access",
    UnknownRegister = "unknown-register",
    CommandWhileBusy = "command-while-busy",
    UnknownCommand = "unknown-command",
    CommandOutOfOrder = "command-out-of-order",
    CommandEventUnmapped = "command-event-unmapped",
    BadParameter = "bad-parameter",
    ReservedNumber = "reserved-number",
    NumberOutOfRange = "number-out-of-range",
    NumberInUse = "number-in-use",
    UnknownObject = "unknown-object",
    CqInUse = "cq-in-use",
    SrqInUse = "srq-in-use",
    WrongQpState = "wrong-qp-state",
    TornDoorbell = "torn-doorbell",
    UnknownDoorbell = "unknown-doorbell",
    WrongUarPage = "wrong-uar-page",
    WqeNotReady = "wqe-not-ready",
    WqeNotLinked = "wqe-not-linked",
    WqeLoop = "wqe-loop",
    WorkQueueOverflow = "work-queue-overflow",
    WrongLane = "wrong-lane",
    BadAddressVector = "bad-address-vector",
    BadKey = "bad-key",
    AccessDenied = "access-denied",
    DmaOutsideRegion = "dma-outside-region",
    PageNotPresent = "page-not-present",
    DmaOutsideMemory = "dma-outside-memory",
    ConsumerPastProducer = "consumer-past-producer",
    CqOverrun = "cq-overrun",
    EqOverrun = "eq-overrun",
}

impl Rule {
    #[cold]
    pub(super) fn broken(self, particulars: impl Into<String>) -> Breach {
        Breach { rule: self, particulars: particulars.into() }
    }

    pub(super) fn unless(self, is_kept: bool, particulars: &str) -> Result<(), Breach> {
        if is_kept { Ok(()) } else { Err(self.broken(particulars)) }
    }
}

/// A driver's breach of the card's contract. It prints as its name and the particulars.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breach {
    pub(super) rule: Rule,
    particulars: String,
}

impl Breach {
    /// The name of the rule, such as `wqe-not-ready`. Names are stable, and later releases may add
    /// some. The particulars are for people.
    pub const fn name(&self) -> &'static str {
        self.rule.name()
    }

    /// Says what the card was working on.
    #[cold]
    pub(super) fn during(self, subject: impl fmt::Display) -> Self {
        self.rule.broken(format!("{subject}: {}", self.particulars))
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.particulars)
    }
}

#[derive(Default)]
pub(super) struct Breaches(Vec<Breach>);

impl Breaches {
    pub(super) fn record(&mut self, breach: Breach) {
        if self.0.len() < MAX_KEPT {
            self.0.push(breach);
        }
    }

    /// The value, or `None` with the breach recorded.
    pub(super) fn check<T>(&mut self, result: Result<T, Breach>) -> Option<T> {
        result.map_err(|breach| self.record(breach)).ok()
    }

    pub(super) fn as_slice(&self) -> &[Breach] {
        &self.0
    }
}
