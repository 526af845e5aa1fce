//! Brings links up and down, and lays and pulls their cables.

use std::time::Duration;

use mad_core::Instant;
use mad_core::wire::Mtu;

use super::Fabric;
use super::schedule::SimEvent;
use crate::device::Device;
use crate::device::chip::{ChipPort, LinkChange};
use crate::topology::{LinkRate, PortId};

/// Time for the reply to the SMP that takes a link down to get across it.
const RETRAIN_GRACE: Duration = Duration::from_micros(10);
const TRAINING_TIME: Duration = Duration::from_millis(1);
/// A driver in another machine runs in real time, and Linux's is not ready for SMPs until a moment
/// after it has opened the port (policy).
const CARD_TRAINING_TIME: Duration = Duration::from_secs(1);

/// A cable that is pulled and put back by the clock.
#[derive(Clone, Copy)]
pub(super) struct Flap {
    due: Instant,
    down: Duration,
    /// `None` if it is put back for good.
    up: Option<Duration>,
}

impl Fabric {
    pub(super) fn chip_port(&self, port: PortId) -> &ChipPort {
        self.nodes[port.node()].chip().port(port.number())
    }

    pub(super) fn chip_port_mut(&mut self, port: PortId) -> &mut ChipPort {
        self.nodes[port.node()].chip_mut().port_mut(port.number())
    }

    /// The two ends of a port's cable, the lower first.
    #[track_caller]
    pub(super) fn cable(&self, port: PortId) -> [PortId; 2] {
        let Some(peer) = self.chip_with(port).port(port.number()).peer else {
            panic!("{} has no cable", self.name(port));
        };
        [port.min(peer), port.max(peer)]
    }

    #[cold]
    pub(super) fn plan_link_changes(&mut self, node: usize) {
        for (port, change) in std::mem::take(&mut self.nodes[node].chip_mut().link_changes) {
            let is_card_training = self.card(PortId::new(node, port)).is_some_and(|card| {
                card.chip().port(port).can_train() && !card.chip().port(port).has_link
            });
            let delay = if is_card_training { CARD_TRAINING_TIME } else { RETRAIN_GRACE };
            self.schedule.add(self.now + delay, SimEvent::Link(PortId::new(node, port), change));
        }
    }

    /// Sets a port's largest MTU, and has both ends of its link use the best MTU and the most lanes
    /// that they share.
    pub(super) fn limit_mtu(&mut self, near: PortId, mtu: Mtu) {
        let port = self.chip_port_mut(near);
        port.info.set_mtu_capability(mtu);
        let (lanes, far) = (port.info.vl_capability(), port.peer.unwrap_or(near));
        let other = self.port_info(far);
        for end in [near, far] {
            let info = &mut self.chip_port_mut(end).info;
            info.set_neighbor_mtu(mtu.min(other.mtu_capability()))
                .set_operational_vls(lanes.min(other.vl_capability()));
        }
    }

    /// Makes a link as its two ends and its cable now call for.
    pub(super) fn change_link(&mut self, near: PortId, change: LinkChange) {
        let port = |id: PortId| self.chip_port(id);
        let Some(far) = port(near).peer else { return };
        let (is_up, rate) = (port(near).has_link, port(near).negotiate(port(far)));
        // A link that is up keeps its rate, whatever has been enabled since.
        let can_be_up =
            port(near).can_train() && port(far).can_train() && (is_up || rate.is_some());
        let is_retraining = change == LinkChange::Retrain && is_up;
        if is_retraining {
            self.schedule.add(self.now + TRAINING_TIME, SimEvent::Link(near, LinkChange::Update));
        }
        let will_be_up = can_be_up && !is_retraining;
        if will_be_up != is_up {
            self.count_traffic_at(near);
            let rate =
                will_be_up.then(|| self.next_rates.remove(&near.min(far)).or(rate)).flatten();
            for end in [near, far] {
                let chip = self.nodes[end.node()].chip_mut();
                if let Some(rate) = rate {
                    chip.port_mut(end.number()).train_to(rate);
                }
                chip.set_link(end.number(), will_be_up);
                self.wake(end.node(), self.now);
            }
        }
    }

    #[track_caller]
    fn set_plugged(&mut self, port: PortId, is_plugged: bool) -> Option<Flap> {
        let ends = self.cable(port);
        ends.into_iter().for_each(|end| self.chip_port_mut(end).is_plugged = is_plugged);
        self.change_link(port, LinkChange::Update);
        self.flaps.remove(&ends[0])
    }

    /// Pulls the port's cable. Both ends go Down, and the packets on it are lost.
    ///
    /// # Panics
    ///
    /// If the port has no cable.
    #[track_caller]
    pub fn link_down(&mut self, port: PortId) {
        self.set_plugged(port, false);
    }

    /// Puts the port's cable back. Both ends go to Initialize, for a subnet manager to activate.
    ///
    /// # Panics
    ///
    /// If the port has no cable.
    #[track_caller]
    pub fn link_up(&mut self, port: PortId) {
        self.set_plugged(port, true);
    }

    /// Whether the port has a cable that has been pulled.
    #[track_caller]
    pub fn is_pulled(&self, port: PortId) -> bool {
        let port = self.chip_with(port).port(port.number());
        port.peer.is_some() && !port.is_plugged
    }

    /// Pulls the port's cable, and puts it back after `down`. With `up`, it is pulled again after
    /// that long, and so on until [`link_up`](Self::link_up) or [`link_down`](Self::link_down). Each
    /// time is at least a millisecond.
    ///
    /// # Panics
    ///
    /// If the port has no cable.
    #[track_caller]
    pub fn flap(&mut self, port: PortId, down: Duration, up: Option<Duration>) {
        self.link_down(port);
        self.plan_flap(self.cable(port)[0], down, Flap { due: self.now, down, up });
    }

    /// Whether [`flap`](Self::flap) is still at work on the port's cable.
    #[track_caller]
    pub fn is_flapping(&self, port: PortId) -> bool {
        let peer = self.chip_with(port).port(port.number()).peer;
        peer.is_some_and(|peer| self.flaps.contains_key(&port.min(peer)))
    }

    fn plan_flap(&mut self, port: PortId, pause: Duration, flap: Flap) {
        let due = self.now + pause.max(TRAINING_TIME);
        self.schedule.add(due, SimEvent::Flap(port));
        self.flaps.insert(port, Flap { due, ..flap });
    }

    pub(super) fn continue_flap(&mut self, port: PortId) {
        let was_out = self.is_pulled(port);
        if self.flaps.get(&port).is_some_and(|flap| flap.due <= self.now)
            && let Some(flap) = self.set_plugged(port, was_out)
            && let Some(pause) = if was_out { flap.up } else { Some(flap.down) }
        {
            self.plan_flap(port, pause, flap);
        }
    }

    /// The widest width and the fastest speed that both ends of the port's cable support.
    ///
    /// # Panics
    ///
    /// If the port has no cable.
    #[track_caller]
    pub fn best_rate(&self, port: PortId) -> LinkRate {
        let [near, far] = self.cable(port).map(|end| self.chip_port(end).supported);
        LinkRate::new(near.width().min(far.width()), near.speed().min(far.speed()))
    }

    /// Has the port's link go down and train at this rate, as one does that has lost lanes or speed.
    /// Its ports still support what they did, so the training after that heals it.
    ///
    /// # Panics
    ///
    /// If the port has no cable, or the width or the speed is above the
    /// [`best_rate`](Self::best_rate).
    #[track_caller]
    pub fn degrade(&mut self, port: PortId, rate: LinkRate) {
        let best = self.best_rate(port);
        assert!(rate.is_within(best), "the link of {} has no more than {best}", self.name(port));
        self.next_rates.insert(self.cable(port)[0], rate);
        self.change_link(port, LinkChange::Retrain);
    }

    /// Lays a cable between two ports, and takes away those that they had, with their faults and
    /// traffic. The link trains at the best that both support, and the [`topology`](Self::topology) has it from now on.
    ///
    /// # Panics
    ///
    /// If they are the same port, or one is a switch's port 0.
    #[track_caller]
    pub fn connect(&mut self, a: PortId, b: PortId) {
        assert!(a != b && a.number() != 0 && b.number() != 0, "a cable joins two external ports");
        for port in [a, b] {
            if self.chip_with(port).port(port.number()).peer.is_some() {
                self.link_down(port);
                for end in self.cable(port) {
                    self.next_rates.remove(&end);
                    self.loads.remove(&end);
                    self.nodes[end.node()].chip_mut().faults.clear_link(end.number());
                    self.chip_port_mut(end).peer = None;
                }
            }
        }
        // A packet is judged by the epoch of the port that it comes to.
        let epoch = self.chip_port(a).link_epoch.max(self.chip_port(b).link_epoch);
        for (near, far) in [(a, b), (b, a)] {
            let port = self.chip_port_mut(near);
            (port.peer, port.link_epoch) = (Some(far), epoch);
        }
        self.topology.connect(a, b, self.best_rate(a));
        self.limit_mtu(a, self.port_info(a).mtu_capability());
        self.link_up(a);
    }
}
