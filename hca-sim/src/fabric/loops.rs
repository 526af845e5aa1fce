//! Names the forwarding loops in which packets have died.

use std::collections::BTreeSet;

use mad_core::wire::Lid;

use super::Fabric;
use crate::topology::PortId;

/// How many of a loop's ports its description lists (policy).
const PORTS_SHOWN: usize = 8;

#[derive(Default)]
pub(super) struct Loops {
    pub(super) packets: u64,
    /// The ports of each unicast loop, in order, and the LID of each multicast one.
    named: BTreeSet<(Vec<PortId>, Option<Lid>)>,
    observer: Option<Observer>,
}

type Observer = Box<dyn FnMut(&str)>;

impl Fabric {
    /// Gives `observer` a sentence on each forwarding loop, the first time that a packet dies in it.
    pub fn on_loop(&mut self, observer: impl FnMut(&str) + 'static) {
        self.loops.observer = Some(Box::new(observer));
    }

    #[cold]
    pub(super) fn report_loop(&mut self, at: PortId, lid: Lid) {
        self.loops.packets += 1;
        let ports = if lid.is_multicast() { vec![at] } else { self.cycle(at, lid) };
        let key = if lid.is_multicast() { (Vec::new(), Some(lid)) } else { (ports.clone(), None) };
        if !ports.is_empty() && self.loops.named.insert(key) {
            let mut names: Vec<_> =
                ports.iter().take(PORTS_SHOWN).map(|&it| self.name(it)).collect();
            names.extend((ports.len() > PORTS_SHOWN).then(|| "and more".into()));
            let text =
                format!("packets for LID {lid} go round a forwarding loop: {}", names.join(", "));
            self.loops.observer.iter_mut().for_each(|observer| observer(&text));
        }
    }

    /// The ports by which the tables send a LID round and round, from the lowest. There are none if
    /// they have just been mended.
    fn cycle(&self, mut at: PortId, lid: Lid) -> Vec<PortId> {
        let mut exits = Vec::new();
        while let Some(exit) =
            self.nodes[at.node()].chip().next_hop(lid).map(|it| at.with_number(it))
            && let Some(peer) = self.chip_port(exit).peer
        {
            if let Some(start) = exits.iter().position(|&earlier| earlier == exit) {
                let mut cycle = exits.split_off(start);
                let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or(0);
                cycle.rotate_left(lowest);
                return cycle;
            }
            exits.push(exit);
            at = peer;
        }
        Vec::new()
    }
}
