//! The coming and going of guests.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use hca_sim::card::{CardConfig, Ddr};
use hca_sim::topology::PortId;

use super::poller::Source;
use super::qemu::Guest;
use super::{Server, open_ports};
use crate::control::find_node;

impl Server<'_> {
    /// Gives QEMU's ends of the two sockets. `intx` is the qtest name of the card's interrupt line.
    pub(super) fn admit_guest(
        &mut self,
        name: &str,
        ddr: Ddr,
        intx: String,
    ) -> Result<[OwnedFd; 2]> {
        let node = find_node(self.fabric, name)?;
        let refused = || format!("\"{name}\" cannot be a guest's card");
        // The last one may have ended a moment ago.
        self.hear_guest(node);
        ensure!(!self.guests.contains_key(&node), "{}: another guest has it", refused());
        let is_in_use =
            open_ports(&mut self.clients).any(|(_, at)| at.agents.port().node() == node);
        ensure!(!is_in_use, "{}: a program is attached to it", refused());

        let (guest, bus, descriptors) = Guest::new(PortId::new(node, 1), intx)?;
        for socket in guest.sockets() {
            self.poller.watch(socket, Source::Guest(node))?;
        }
        self.clock.advance(self.fabric);
        self.fabric
            .plug_card(PortId::new(node, 1), CardConfig::new().with_ddr(ddr), bus)
            .with_context(refused)?;
        self.orphans.retain(|agents| agents.port().node() != node);
        self.guests.insert(node, guest);
        Ok(descriptors)
    }

    pub(super) fn hear_guest(&mut self, node: usize) {
        self.clock.advance(self.fabric);
        let Some(guest) = self.guests.get_mut(&node) else { return };
        match guest.listen(self.fabric) {
            Ok(true) => {}
            outcome => self.dismiss_guest(node, outcome.err()),
        }
    }

    pub(super) fn answer_guests(&mut self) {
        let answer =
            |(&node, guest): (_, &mut Guest)| Some((node, guest.answer(self.fabric).err()?));
        for (node, offence) in self.guests.iter_mut().filter_map(answer).collect::<Vec<_>>() {
            self.dismiss_guest(node, Some(offence));
        }
    }

    fn dismiss_guest(&mut self, node: usize, offence: Option<anyhow::Error>) {
        if let Some(offence) = offence {
            let name = self.fabric.topology().nodes()[node].description();
            crate::output::report(format_args!(
                "hca-sim: dropped the guest on \"{name}\": {offence:#}"
            ));
        }
        if let Some(guest) = self.guests.remove(&node) {
            guest.unplug(self.fabric);
        }
    }
}
