//! A port's performance counters.
//!
//! A packet adds to one total, from which the dozen counters that follow the traffic are worked out
//! when they are read. All else is rare, and takes memory only once it has happened.

use std::collections::BTreeMap;

use mad_core::driver::PortCounter;
use mad_core::wire::{Lid, Lrh};

use crate::counter::PmaCounter;
use crate::fault::Fault;

/// Stands for the period of flow control updates, of which there are none here (policy).
const PERIOD_PACKETS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Transmit,
    Receive,
}

/// All that the counters tell packets apart by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Flow {
    lane: u8,
    service_level: u8,
    is_multicast: bool,
}

impl Flow {
    pub(crate) const DATA: Self = Self { lane: 0, service_level: 0, is_multicast: false };
    const MANAGEMENT: Self = Self { lane: Lrh::MANAGEMENT_LANE, ..Self::DATA };

    #[inline(always)]
    pub(crate) fn of(lrh: Lrh) -> Self {
        let is_multicast = lrh.destination().is_multicast();
        Self { lane: lrh.virtual_lane(), service_level: lrh.service_level(), is_multicast }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Volume {
    pub(crate) packets: u64,
    pub(crate) words: u64,
}

/// Why a port has lost a packet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loss {
    Damaged,
    Malformed,
    Overrun,
    /// On this lane.
    FlowControl(u8),
    NoRoute,
    NoLane,
    Reflected,
    Inactive,
    TooLong,
    TooOld,
    Stalled,
}

impl Loss {
    /// What a fault of the arriving side does to a packet on this lane.
    pub(crate) fn by(fault: Fault, lane: u8) -> Self {
        match fault {
            Fault::BufferOverrun => Self::Overrun,
            Fault::FlowControlError => Self::FlowControl(lane),
            _ => Self::Damaged,
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    /// By direction: [`Flow::DATA`], and [`Flow::MANAGEMENT`].
    usual: [[Volume; 2]; 2],
    rare: Option<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    flows: BTreeMap<(Direction, Flow), Volume>,
    /// What each counter has beyond its share of the traffic. Clearing makes it negative.
    offsets: BTreeMap<PmaCounter, i128>,
    /// The errors that have not yet passed their threshold, and the packets received by the last.
    bursts: BTreeMap<Loss, (u64, u64)>,
}

impl Counters {
    #[inline(always)]
    fn volume(&mut self, direction: Direction, flow: Flow) -> &mut Volume {
        match flow {
            Flow::DATA => &mut self.usual[direction as usize][0],
            Flow::MANAGEMENT => &mut self.usual[direction as usize][1],
            _ => self.rare.get_or_insert_default().flows.entry((direction, flow)).or_default(),
        }
    }

    #[inline(always)]
    pub(crate) fn add_traffic(&mut self, direction: Direction, flow: Flow, more: Volume) {
        let volume = self.volume(direction, flow);
        volume.packets = volume.packets.saturating_add(more.packets);
        volume.words = volume.words.saturating_add(more.words);
    }

    #[inline(always)]
    pub(crate) fn add_packet(&mut self, direction: Direction, lrh: Lrh) {
        let volume = match (lrh.virtual_lane(), lrh.service_level(), lrh.destination()) {
            (Lrh::MANAGEMENT_LANE, 0, Lid::PERMISSIVE) => self.volume(direction, Flow::MANAGEMENT),
            _ => self.volume(direction, Flow::of(lrh)),
        };
        volume.packets = volume.packets.saturating_add(1);
        volume.words = volume.words.saturating_add(lrh.packet_words().into());
    }

    /// Counts a packet that was counted as sent, and has then timed out in its queue.
    pub(crate) fn stall(&mut self, lrh: Lrh) {
        let volume = self.volume(Direction::Transmit, Flow::of(lrh));
        volume.packets = volume.packets.saturating_sub(1);
        volume.words = volume.words.saturating_sub(lrh.packet_words().into());
        self.lose(Loss::Stalled, 1);
    }

    #[cold]
    pub(crate) fn lose(&mut self, loss: Loss, packets: u64) {
        use PmaCounter::*;
        use PortCounter::*;
        let (counter, detail) = match loss {
            Loss::Damaged => (ReceiveErrors, LocalPhysicalErrors),
            Loss::Malformed => (ReceiveErrors, MalformedPackets),
            Loss::Overrun => (ReceiveErrors, BufferOverruns),
            Loss::FlowControl(lane) => (LinkErrorRecoveries, VlFlowControlErrors(lane)),
            Loss::NoRoute => (ReceiveSwitchRelayErrors, DlidMappingErrors),
            Loss::NoLane => (ReceiveSwitchRelayErrors, VlMappingErrors),
            Loss::Reflected => (ReceiveSwitchRelayErrors, LoopingErrors),
            Loss::Inactive => (TransmitDiscards, InactiveDiscards),
            Loss::TooLong => (TransmitDiscards, NeighborMtuDiscards),
            Loss::TooOld => (TransmitDiscards, SwitchLifetimeDiscards),
            Loss::Stalled => (TransmitDiscards, HeadOfQueueDiscards),
        };
        self.add(counter.into(), packets);
        self.add(detail, packets);
        if loss == Loss::Damaged {
            self.add(SymbolErrors.into(), packets);
        }
    }

    /// Takes in errors that have just been counted, and says how often they reached the limit.
    pub(crate) fn reach(&mut self, loss: Loss, errors: u64, limit: u8) -> u64 {
        let received = self.of_traffic(PortCounter::ReceivePackets.into()) as u64;
        let (pending, last) = self.rare.get_or_insert_default().bursts.entry(loss).or_default();
        let good = received.saturating_sub(std::mem::replace(last, received));
        let burst = match loss {
            // Each good packet takes one error back, as Linux's qib has it.
            Loss::Damaged => pending.saturating_add(errors).saturating_sub(good).max(1),
            // Overruns count while no period passes without one.
            Loss::Overrun if good / errors > PERIOD_PACKETS => 1,
            _ => pending.saturating_add(errors),
        };
        *pending = burst % u64::from(limit);
        burst / u64::from(limit)
    }

    pub(crate) fn add(&mut self, counter: PmaCounter, amount: u64) {
        *self.rare.get_or_insert_default().offsets.entry(counter).or_default() +=
            i128::from(amount);
    }

    pub(crate) fn get(&self, counter: PmaCounter) -> u64 {
        let offset = self.rare.as_ref().and_then(|rare| rare.offsets.get(&counter));
        (self.of_traffic(counter) + offset.unwrap_or(&0)).clamp(0, u64::MAX.into()) as u64
    }

    pub(crate) fn set(&mut self, counter: PmaCounter, value: u64) {
        let offset = i128::from(value) - self.of_traffic(counter);
        if offset != 0 || self.get(counter) != value {
            self.rare.get_or_insert_default().offsets.insert(counter, offset);
        }
    }

    fn of_traffic(&self, counter: PmaCounter) -> i128 {
        let usual = [Direction::Transmit, Direction::Receive].into_iter().flat_map(|direction| {
            let [data, management] = self.usual[direction as usize];
            [((direction, Flow::DATA), data), ((direction, Flow::MANAGEMENT), management)]
        });
        let rare = self.rare.iter().flat_map(|rare| &rare.flows).map(|(&key, &it)| (key, it));
        usual.chain(rare).map(|(key, volume)| i128::from(share(counter, key, volume))).sum()
    }
}

/// What some traffic adds to a counter.
fn share(counter: PmaCounter, (direction, flow): (Direction, Flow), volume: Volume) -> u64 {
    use Direction::*;
    use PmaCounter::*;
    use PortCounter::*;
    let (amount, counts) =
        match (counter, direction) {
            (Port(TransmitData), Transmit) | (Port(ReceiveData) | OpReceiveData, Receive) => {
                (volume.words, true)
            }
            (Port(TransmitPackets), Transmit)
            | (Port(ReceivePackets) | OpReceivePackets, Receive) => (volume.packets, true),
            (Port(UnicastTransmitPackets), Transmit) | (Port(UnicastReceivePackets), Receive) => {
                (volume.packets, !flow.is_multicast)
            }
            (Port(MulticastTransmitPackets), Transmit)
            | (Port(MulticastReceivePackets), Receive) => (volume.packets, flow.is_multicast),
            // One update of the credits answers each packet on a data lane.
            (TransmitFlowPackets, Receive) | (ReceiveFlowPackets, Transmit) => {
                (volume.packets, flow.lane != Lrh::MANAGEMENT_LANE)
            }
            (VlPackets(lane), Receive) => (volume.packets, flow.lane == lane),
            (VlData(lane), Receive) => (volume.words, flow.lane == lane),
            (SlTransmitData(level), Transmit) | (SlReceiveData(level), Receive) => {
                (volume.words, flow.service_level == level)
            }
            _ => (0, false),
        };
    if counts { amount } else { 0 }
}
