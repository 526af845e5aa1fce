//! The QEMU guests that are attached.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use hca_sim::Fabric;
use hca_sim::card::CardConfig;
use hca_sim::topology::PortId;

use super::poller::{Poller, Source};
use super::qemu::Guest;
use crate::output::report;

/// By the node that is the card of each.
#[derive(Default)]
pub(super) struct Guests(BTreeMap<usize, Guest>);

impl Guests {
    /// Gives QEMU's ends of the two sockets. `intx` is the qtest name of the card's interrupt line.
    pub(super) fn attach(
        &mut self,
        fabric: &mut Fabric,
        poller: &Poller,
        node: usize,
        config: CardConfig,
        intx: String,
    ) -> Result<[OwnedFd; 2]> {
        ensure!(!self.has(fabric, node), "another guest has it");
        let (guest, bus, descriptors) = Guest::new(PortId::new(node, 1), intx)?;
        for socket in guest.sockets() {
            poller.watch(socket, Source::Guest(node))?;
        }
        fabric.plug_card(PortId::new(node, 1), config, bus)?;
        self.0.insert(node, guest);
        Ok(descriptors)
    }

    pub(super) fn has(&mut self, fabric: &mut Fabric, node: usize) -> bool {
        // The node's last guest may have ended a moment ago.
        self.read_input(fabric, node);
        self.0.contains_key(&node)
    }

    pub(super) fn reply_timeout(&self) -> Option<Duration> {
        self.0.values().filter_map(Guest::reply_timeout).min()
    }

    pub(super) fn read_input(&mut self, fabric: &mut Fabric, node: usize) {
        match self.0.get_mut(&node).map(|guest| guest.read_input(fabric)) {
            None | Some(Ok(true)) => {}
            Some(outcome) => self.detach(fabric, node, outcome.err()),
        }
    }

    pub(super) fn answer(&mut self, fabric: &mut Fabric) {
        let answer = |(&node, guest): (_, &mut Guest)| Some((node, guest.answer(fabric).err()?));
        for (node, error) in self.0.iter_mut().filter_map(answer).collect::<Vec<_>>() {
            self.detach(fabric, node, Some(error));
        }
    }

    fn detach(&mut self, fabric: &mut Fabric, node: usize, error: Option<anyhow::Error>) {
        if let Some(error) = error {
            let name = fabric.topology().nodes()[node].description();
            report(format_args!("hca-sim: dropped the guest on \"{name}\": {error:#}"));
        }
        if let Some(guest) = self.0.remove(&node) {
            guest.unplug(fabric);
        }
    }
}
