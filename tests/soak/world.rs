//! The fabric of a run, and its random numbers.

use std::collections::BTreeMap;
use std::time::Duration;

use hca_sim::{Fabric, PortId};
use mad_core::Counter;
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use stack_tests::fabric_with_drivers;

/// Four hosts with a port on each leaf, and two on which the subnet manager takes turns.
const FABRIC: &str = r#"
Hca 1 "manager1"
[1] "leaf1"[5]
Hca 1 "manager2"
[1] "leaf2"[5]
Hca 2 "host1"
[1] "leaf1"[1]
[2] "leaf2"[1]
Hca 2 "host2"
[1] "leaf1"[2]
[2] "leaf2"[2]
Hca 2 "host3"
[1] "leaf2"[3]
[2] "leaf1"[3]
Hca 2 "host4"
[1] "leaf2"[4]
[2] "leaf1"[4]
Switch 8 "leaf1"
[7] "spine1"[1]
[8] "spine2"[1]
Switch 8 "leaf2"
[7] "spine1"[2]
[8] "spine2"[2]
Switch 2 "spine1"
Switch 2 "spine2"
"#;

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) struct World {
    pub(crate) fabric: Fabric,
    /// Each host's first port.
    pub(crate) hosts: [PortId; 4],
    pub(crate) managers: [PortId; 2],
    pub(crate) faults_cleared: bool,
    random: SplitMix64,
    counts: BTreeMap<&'static str, u64>,
    is_traced: bool,
}

impl World {
    pub(crate) fn new(seed: u64, is_traced: bool) -> Self {
        let names = ["host1", "host2", "host3", "host4"];
        let mut fabric = fabric_with_drivers(FABRIC, &names, seed);
        if is_traced {
            fabric.on_packet(|time, from, packet| {
                println!("{:>12} {from:?} {packet}", time.as_nanos());
            });
        }
        fabric.bring_up().unwrap();
        let hosts = names.map(|name| fabric.find(name).unwrap());
        let managers = ["manager1", "manager2"].map(|name| fabric.find(name).unwrap());
        let random = SplitMix64::seed_from_u64(seed);
        Self {
            fabric,
            hosts,
            managers,
            faults_cleared: false,
            random,
            counts: BTreeMap::new(),
            is_traced,
        }
    }

    pub(crate) fn below(&mut self, end: usize) -> usize {
        (self.random.next_u64() % end as u64) as usize
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    pub(crate) fn pick<T>(&mut self, mut items: impl ExactSizeIterator<Item = T>) -> Option<T> {
        items.nth(self.below(items.len().max(1)))
    }

    /// Both ports of every host.
    pub(crate) fn ports(&self) -> [PortId; 8] {
        std::array::from_fn(|index| PortId::new(self.hosts[index / 2].node(), 1 + index as u8 % 2))
    }

    pub(crate) fn any_port(&mut self) -> PortId {
        self.ports()[self.below(8)]
    }

    /// Every port that has a MAD layer.
    pub(crate) fn end_ports(&self) -> Vec<PortId> {
        let switches =
            ["leaf1", "leaf2", "spine1", "spine2"].map(|name| self.fabric.find(name).unwrap());
        [&self.ports()[..], &self.managers, &switches].concat()
    }

    /// Counts something that the run has seen, so that its report shows what it has covered.
    pub(crate) fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_insert(0) += 1;
    }

    pub(crate) fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12} {what}", self.fabric.now().as_nanos());
        }
    }

    pub(crate) fn counts(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = self.counts.clone();
        for (name, count) in self.fabric.statistics() {
            *counts.entry(name).or_insert(0) += count;
        }
        counts
    }

    /// Keeps the counts that the node loses.
    pub(crate) fn reboot(&mut self, port: PortId) {
        self.trace(format_args!("the node of {port:?} reboots"));
        self.assert_sound(port);
        let before = self.fabric.statistics();
        self.fabric.power_off(port);
        for (name, left) in self.fabric.statistics() {
            *self.counts.entry(name).or_insert(0) += before[name] - left;
        }
        self.fabric.power_on(port).unwrap();
        self.count("reboots");
    }

    fn assert_sound(&mut self, port: PortId) {
        assert_eq!(self.fabric.total(Counter::StrayCompletions), 0);
        let breaches = self.fabric.tavor(port).map(|card| card.breaches()).unwrap_or_default();
        assert!(breaches.is_empty(), "{breaches:?}");
    }

    pub(crate) fn assert_at_rest(&mut self) {
        self.fabric.run_for(ms(60_000));
        let total = |counter| self.fabric.total(counter);
        assert_eq!(total(Counter::SendsAccepted), total(Counter::SendsEnded));
        for port in self.end_ports() {
            let layer = self.fabric.port(port);
            assert_eq!((layer.open_sends(), layer.next_deadline()), (0, None), "{port:?}");
            self.assert_sound(port);
        }
    }
}
