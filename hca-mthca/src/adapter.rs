//! The whole card: brings it up, takes it down, and passes each event to the part that it is for.

use mad_core::driver::{DriverError, Interface};
use mad_core::wire::{AttributeId, Guid, NodeInfo};

use crate::arena::DataArena;
use crate::hca::{Hca, PciConfig};
use crate::hw::command;
use crate::hw::entries::{Eqe, Subject};
use crate::port::{Port, agents};
use crate::queue::{EventQueue, Slot};
use crate::{Profile, Result, layout};

/// What the adapter asks of its data objects. It is a table of pointers, so that a program whose
/// profile has none links none of their code.
pub(crate) struct DataHooks {
    /// `None` if the event's object does not exist.
    pub on_event: fn(&mut Adapter<'_>, Subject, u8) -> Option<()>,
    pub destroy_all: fn(&mut Adapter<'_>) -> Result,
    /// Forgets them all, after a reset.
    pub clear: fn(&mut Adapter<'_>),
}

/// The driver's parts, lent together for one call.
pub(crate) struct Adapter<'a> {
    pub hca: Hca<'a>,
    pub events: &'a mut EventQueue,
    /// Those that the card has, while its firmware runs.
    pub ports: &'a mut [Option<Port>],
    pub mad_slots: &'a mut [Slot],
    pub data: DataArena<'a>,
    pub hooks: Option<&'static DataHooks>,
    pub config: &'a mut Option<PciConfig>,
    pub profile: &'a Profile,
    pub node_guid: &'a mut Guid,
}

impl<'a> Adapter<'a> {
    /// A port, with what its methods take.
    pub(crate) fn port(&mut self, number: u8) -> Result<(&mut Port, &mut Hca<'a>, &mut [Slot])> {
        let Some(Some(port)) = self.ports.get_mut(usize::from(number.wrapping_sub(1))) else {
            return self.hca.bus().ensure_running().and(Err(DriverError::NoSuchPort(number)));
        };
        let half = self.mad_slots.len() / 2;
        let (first, second) = self.mad_slots.split_at_mut_checked(half).unwrap_or_default();
        Ok((port, &mut self.hca, if number == 1 { first } else { second }))
    }

    #[inline(never)]
    pub(crate) fn save_config(&mut self) -> Result {
        PciConfig::read(self.hca.bus().platform).map(|config| *self.config = Some(config))
    }

    pub(crate) fn restart(&mut self) -> Result {
        let result = self.reset().and_then(|()| {
            // The first error is the one to report, and the reset frees what it safely can.
            self.bring_up().inspect_err(|_| _ = self.reset())
        });
        result.map_err(|cause| self.hca.bus().set_fault(cause))
    }

    pub(crate) fn shut_down(&mut self) -> Result {
        // After a failed restart the card has been reset already and has no memory.
        let has_memory = self.hca.firmware.has_mailboxes();
        let result = self.wind_down();
        if result.is_ok() && self.hca.bus().stop_dma() {
            self.events.disable_interrupts(&mut self.hca);
            self.hca.release_memory();
        } else if has_memory {
            // Its next driver will turn bus mastering on, so it must not remember this memory.
            return result.and(self.reset());
        }
        result
    }

    /// Resets the card, and frees all memory unless the card could still reach it.
    fn reset(&mut self) -> Result {
        let config = self.config.as_ref().ok_or(DriverError::Device("the card was not found"))?;
        self.hca.bus().stop_dma();
        self.events.disable_interrupts(&mut self.hca);
        let result = self.hca.bus().reset(config);
        if self.hca.release_memory() {
            self.ports.iter_mut().for_each(|port| *port = None);
            self.hooks.inspect(|hooks| (hooks.clear)(self));
        }
        result.and(self.hca.bus().ensure_stoppable())
    }

    fn bring_up(&mut self) -> Result {
        let (hca, profile) = (&mut self.hca, self.profile);
        hca.start(&layout::counts(profile))?;
        self.events.create(
            hca,
            &layout::event_queue_zone(profile),
            layout::event_queue_entries(profile),
        )?;
        for (variant, interface) in [(0, Interface::Smi), (1, Interface::Gsi)] {
            let qpn = hca.setup.resources.special_qpn(1, interface);
            hca.firmware.run(command::CONF_SPECIAL_QP.variant(variant).on(qpn))?;
        }
        let data = agents::get_attribute(&mut hca.firmware, 1, AttributeId::NODE_INFO, 0)?;
        *self.node_guid = NodeInfo::from_prefix(&data).unwrap_or_default().node_guid();
        for (number, place) in (1..=hca.setup.limits.ports).zip(self.ports.iter_mut()) {
            Port::add(place, number, &hca.setup.limits).load(hca)?;
        }
        Ok(())
    }

    /// Takes everything back from the firmware, users before what they use.
    fn wind_down(&mut self) -> Result {
        self.hca.bus().ensure_running()?;
        self.hooks.map_or(Ok(()), |hooks| (hooks.destroy_all)(self))?;
        let hca = &mut self.hca;
        self.ports.iter_mut().flatten().for_each(|port| port.close(hca));
        hca.firmware.run(command::CONF_SPECIAL_QP.variant(0))?;
        hca.firmware.run(command::CONF_SPECIAL_QP.variant(1))?;
        self.events.destroy(hca)?;
        hca.firmware.run(command::CLOSE_HCA)?;
        hca.firmware.run(command::SYS_DIS)
    }

    pub(crate) fn handle_interrupt(&mut self) -> bool {
        let is_ours = self.events.acknowledge(&mut self.hca);
        if is_ours {
            // An error is the card's fault, which every later call gives.
            let _ = self.take_events().and_then(|()| self.events.rearm(&mut self.hca));
        }
        is_ours
    }

    /// Passes on the events that have come. It fails if the card has.
    #[inline]
    pub(crate) fn take_events(&mut self) -> Result {
        while let Some(entry) = self.events.next(&mut self.hca)? {
            // An event that has no place harms nothing. Linux too goes on.
            if self.deliver(&entry).is_none() {
                self.events.ignored = self.events.ignored.saturating_add(1);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn deliver(&mut self, entry: &Eqe) -> Option<()> {
        let (subject, kind) = (entry.subject()?, entry.get(Eqe::TYPE));
        if self.ports.iter_mut().flatten().any(|port| port.on_event(&mut self.hca, subject, kind)) {
            return Some(());
        }
        (self.hooks?.on_event)(self, subject, kind)
    }
}
