//! What can be made to go wrong, and when.

use std::fmt;
use std::mem::discriminant;
use std::time::Duration;

use mad_core::wire::AttributeId;
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::RngCore;

use crate::packet::Packet;

/// Something that goes wrong at a port.
///
/// A link's faults, from `Drop` to `LinkDown`, strike a packet as it leaves by the port, and
/// those from `PhysicalError` to `FlowControlError` as it arrives. The others strike the port's
/// device; on a switch that is port 0. An [`Aim`] says when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The packet is lost, and the port counts it in PortXmitDiscards.
    Drop,
    /// The packet arrives this much later, and others may overtake it.
    Delay(Duration),
    /// The packet arrives twice.
    Duplicate,
    /// The packet arrives after the next one, or a millisecond late if there is none.
    Reorder,
    /// One bit of the packet is flipped, so the next port finds a bad CRC and discards it.
    Corrupt,
    /// The cable is pulled under the packet. [`Fabric::link_up`](crate::Fabric::link_up) mends it.
    LinkDown,
    /// The packet arrives damaged. The port counts a symbol error and PortRcvErrors, and sends trap
    /// 129 when they pass its threshold.
    PhysicalError,
    /// The packet finds no buffer. The port counts PortRcvErrors, and sends trap 130 when they pass
    /// its threshold.
    BufferOverrun,
    /// The link loses the packet as it recovers from missing credits, and the port sends trap 131.
    FlowControlError,
    /// A request for the node goes unanswered: any, or one for this attribute. It may also be
    /// injected at the external port of a switch by which the requests come.
    IgnoreRequest(Option<AttributeId>),
    /// A MAD send fails in the send queue. Its QP enters SQE and flushes the sends behind it.
    SendError,
    /// A MAD receive fails. Its QP enters ERR.
    ReceiveError,
    /// The port's completion queue overruns as it takes a MAD's completion.
    CqOverrun,
    /// The driver refuses a MAD send.
    RefusedPost,
    /// A `modify_qp` of QP0 or QP1 fails.
    FailedModify,
    /// A `modify_qp` of QP0 or QP1 answers "again" for this long.
    SlowModify(Duration),
}

/// The points at which a fault can be injected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Site {
    /// A packet leaves the node that made it.
    Departure,
    /// A packet leaves a switch that is passing it on.
    Transit,
    /// A packet comes off a cable.
    Arrival,
    /// A MAD that is no response has reached its node.
    Request,
    Send,
    Receive,
    Completion,
    Post,
    Modify,
}

impl Fault {
    pub(crate) fn is_of_link(self) -> bool {
        matches!(self.site(), Site::Departure | Site::Arrival)
    }

    fn suits(self, packet: Option<&Packet>) -> bool {
        let Self::IgnoreRequest(Some(attribute)) = self else { return true };
        packet.and_then(Packet::mad).is_some_and(|mad| mad.attribute_id() == attribute)
    }

    pub(crate) fn site(self) -> Site {
        match self {
            Self::Drop
            | Self::Delay(_)
            | Self::Duplicate
            | Self::Reorder
            | Self::Corrupt
            | Self::LinkDown => Site::Departure,
            Self::PhysicalError | Self::BufferOverrun | Self::FlowControlError => Site::Arrival,
            Self::IgnoreRequest(_) => Site::Request,
            Self::SendError => Site::Send,
            Self::ReceiveError => Site::Receive,
            Self::CqOverrun => Site::Completion,
            Self::RefusedPost => Site::Post,
            Self::FailedModify | Self::SlowModify(_) => Site::Modify,
        }
    }
}

/// When a [`Fault`] strikes.
///
/// ```
/// use hca_sim::mad_core::{Counter, wire::Method};
/// use hca_sim::{Aim, Fabric, Fault, Packet, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(4)?, 1);
/// let is_set = |packet: &Packet| packet.mad().is_some_and(|mad| mad.method() == Method::SET);
/// fabric.inject(fabric.first_host(), Fault::Drop, Aim::matching(is_set));
/// fabric.inject(fabric.find("host2")?, Fault::SendError, Aim::after(1));
///
/// fabric.bring_up()?;
/// assert_eq!(fabric.statistics()["faults_struck"], 2);
/// assert_eq!(fabric.total(Counter::SqeRecoveries), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Aim(Trigger);

enum Trigger {
    After(u64),
    Matching(Box<dyn FnMut(&Packet) -> bool>),
    Rate(f64),
}

impl Aim {
    /// Once, at the next chance.
    pub fn next() -> Self {
        Self::after(0)
    }

    /// Once, after this many chances have gone by.
    pub fn after(spared: u64) -> Self {
        Self(Trigger::After(spared))
    }

    /// Once, at the first packet that `filter` accepts. It is for the faults that have a packet:
    /// those of a link, [`Fault::IgnoreRequest`], [`Fault::SendError`] and [`Fault::ReceiveError`].
    pub fn matching(filter: impl FnMut(&Packet) -> bool + 'static) -> Self {
        Self(Trigger::Matching(Box::new(filter)))
    }

    /// At this fraction of all chances, drawn from the port's own seeded sequence. It replaces an
    /// earlier rate of the same kind of fault at that port, so 0 turns one off.
    ///
    /// # Panics
    ///
    /// If the rate is not from 0 to 1.
    #[track_caller]
    pub fn rate(rate: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&rate),
            "a fault's rate is a fraction from 0 to 1, not {rate}"
        );
        Self(Trigger::Rate(rate))
    }
}

impl fmt::Debug for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Trigger::After(spared) => write!(f, "Aim::after({spared})"),
            Trigger::Matching(_) => f.write_str("Aim::matching(..)"),
            Trigger::Rate(rate) => write!(f, "Aim::rate({rate})"),
        }
    }
}

struct Rule {
    /// `None` for every port, and then only for the node's own packets: a fabric-wide rate is for
    /// each packet sent, however many hops it makes.
    port: Option<u8>,
    fault: Fault,
    trigger: Trigger,
}

impl Rule {
    fn covers(&self, port: u8, site: Site) -> bool {
        match self.port {
            None => self.fault.site() == site,
            Some(own) if site == Site::Transit => {
                own == port && self.fault.site() == Site::Departure
            }
            Some(own) => own == port && self.fault.site() == site,
        }
    }
}

/// The faults that wait at one node.
#[derive(Default)]
pub(crate) struct Faults {
    rules: Vec<Rule>,
    pub(crate) struck: u64,
}

impl Faults {
    #[track_caller]
    pub(crate) fn add(&mut self, port: Option<u8>, fault: Fault, Aim(trigger): Aim) {
        match trigger {
            Trigger::Matching(_) => assert!(
                !matches!(fault.site(), Site::Completion | Site::Post | Site::Modify),
                "{fault:?} has no packet to match; aim it with Aim::next, Aim::after or Aim::rate"
            ),
            Trigger::Rate(rate) => {
                self.rules.retain(|rule| {
                    let is_same =
                        rule.port == port && discriminant(&rule.fault) == discriminant(&fault);
                    !(is_same && matches!(rule.trigger, Trigger::Rate(_)))
                });
                if rate == 0.0 {
                    return;
                }
            }
            Trigger::After(_) => {}
        }
        self.rules.reserve_exact(1);
        self.rules.push(Rule { port, fault, trigger });
    }

    /// Withdraws those of a port's link.
    pub(crate) fn clear_link(&mut self, port: u8) {
        self.rules.retain(|rule| rule.port != Some(port) || !rule.fault.is_of_link());
    }

    pub(crate) fn clear(&mut self) {
        self.rules.clear();
    }

    /// Each with its port, and its rate unless it strikes only once.
    pub(crate) fn waiting(&self) -> impl Iterator<Item = (Option<u8>, Fault, Option<f64>)> {
        self.rules.iter().map(|rule| match rule.trigger {
            Trigger::Rate(rate) => (rule.port, rule.fault, Some(rate)),
            _ => (rule.port, rule.fault, None),
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn waits_at(&self, port: u8, site: Site) -> bool {
        self.rules.iter().any(|rule| rule.covers(port, site))
    }

    /// The first fault that strikes at this chance.
    pub(crate) fn strike(
        &mut self,
        port: u8,
        site: Site,
        mut packet: Option<&mut Packet>,
        random: &mut SplitMix64,
    ) -> Option<Fault> {
        let position = self.rules.iter_mut().position(|rule| {
            rule.covers(port, site)
                && rule.fault.suits(packet.as_deref())
                && match &mut rule.trigger {
                    Trigger::After(0) => true,
                    Trigger::After(spared) => {
                        *spared -= 1;
                        false
                    }
                    Trigger::Matching(filter) => packet.as_mut().is_some_and(|packet| {
                        packet.seal();
                        filter(packet)
                    }),
                    Trigger::Rate(rate) => {
                        ((random.next_u64() >> 11) as f64) < *rate * (1u64 << 53) as f64
                    }
                }
        })?;
        self.struck += 1;
        Some(match self.rules[position].trigger {
            Trigger::Rate(_) => self.rules[position].fault,
            _ => self.rules.remove(position).fault,
        })
    }
}
