//! The event queue and its interrupt.
//!
//! There is one queue, for completions and everything else. It is in host memory, so looking at it
//! is free, and every poll does.

use mad_core::driver::DriverError;

use super::entry_ring::EntryRing;
use crate::hca::{Hca, VANISHED, Zone};
use crate::hw::context::EqContext;
use crate::hw::entries::{Eqe, event};
use crate::hw::{Doorbell, command, log2_ceil, register};
use crate::interrupt::InterruptWatch;
use crate::{Interrupts, Result};

/// Commands of the EQ doorbell.
const ARM: u32 = 2;
const DISARM_CQ: u32 = 3;
const SET_CONSUMER: u32 = 4;

fn ring_doorbell(hca: &mut Hca<'_>, command: u32, parameter: u32) {
    let first = command << 24 | u32::from(hca.setup.resources.eq);
    hca.bus().ring(Doorbell::Eq, [first, parameter]);
}

/// Until this, the card would not let a CQ that has fired be armed again.
pub(super) fn disarm_cq(hca: &mut Hca<'_>, cqn: u32) {
    ring_doorbell(hca, DISARM_CQ, cqn);
}

fn wanted(hca: &Hca<'_>) -> u64 {
    if hca.setup.limits.srq_depth == 0 { event::WANTED } else { event::WANTED | event::OF_SRQS }
}

#[derive(Default)]
pub(crate) struct EventQueue {
    ring: Option<EntryRing>,
    /// `None` while the platform's interrupts are disabled.
    pub interrupts: Option<Interrupts>,
    pub watch: InterruptWatch,
    pub ecc_errors: u32,
    pub ignored: u32,
}

impl EventQueue {
    pub(crate) fn create(&mut self, hca: &mut Hca<'_>, zone: &Zone, entries: u32) -> Result {
        let key = self.ring.insert(EntryRing::new(hca, zone, entries)?).buffer.key();
        let (arming, interrupt) =
            match *self.interrupts.insert(hca.bus().platform.enable_interrupts()) {
                // A queue that has fired takes events but stays silent until it is armed.
                Interrupts::Polled => (EqContext::FIRED, hca.setup.inta_pin),
                Interrupts::Intx => (EqContext::ARMED, hca.setup.inta_pin),
                Interrupts::MsiX => (EqContext::ARMED, EqContext::MSI_X_VECTOR_0),
            };
        let (resources, mut context) = (&hca.setup.resources, EqContext::ZERO);
        context
            .set(EqContext::FLAGS, EqContext::CARD_OWNS | arming)
            .set(EqContext::LOG_ENTRIES, log2_ceil(entries))
            .set(EqContext::UAR, resources.uar)
            .set(EqContext::PD, resources.own_pd.into())
            .set(EqContext::INTERRUPT, interrupt)
            .set(EqContext::KEY, key);
        let (number, types) = (resources.eq.into(), wanted(hca));
        hca.firmware.create_eq(number, &mut context)?;
        hca.firmware.run_with_value(command::MAP_EQ.on(number), types)
    }

    pub(crate) fn destroy(&mut self, hca: &mut Hca<'_>) -> Result {
        let (number, types) = (u32::from(hca.setup.resources.eq), wanted(hca));
        hca.firmware.run_with_value(command::MAP_EQ.on(command::UNMAP | number), types)?;
        hca.firmware.run(command::HW2SW_EQ.on(number))?;
        if let Some(ring) = self.ring.take() {
            hca.free(ring.buffer);
        }
        if self.interrupts == Some(Interrupts::Intx) {
            hca.firmware.bus.clear_interrupt(hca.setup.inta_pin);
        }
        Ok(())
    }

    pub(crate) fn disable_interrupts(&mut self, hca: &mut Hca<'_>) {
        self.watch = InterruptWatch::default();
        if self.interrupts.take().is_some() {
            hca.bus().platform.disable_interrupts();
        }
    }

    /// Acknowledges an interrupt, and says whether it is the card's.
    pub(crate) fn acknowledge(&mut self, hca: &mut Hca<'_>) -> bool {
        if self.interrupts != Some(Interrupts::Intx) {
            return self.interrupts == Some(Interrupts::MsiX);
        }
        let bus = &mut hca.firmware.bus;
        // The line goes down first, so that an event from here on raises it again.
        bus.clear_interrupt(hca.setup.inta_pin);
        match bus.read(register::ECR_LOW) {
            0 => return false,
            u32::MAX if bus.ensure_running().is_err() => return false,
            u32::MAX => _ = bus.fail(VANISHED),
            causes => bus.clear_causes(causes),
        }
        true
    }

    /// Allows the next interrupt, once the events of this one have been taken.
    pub(crate) fn rearm(&mut self, hca: &mut Hca<'_>) -> Result {
        // A catastrophic error interrupts, but writes no event.
        match self.watch.on_interrupt() {
            true => hca.bus().ensure_running()?,
            false => hca.bus().check_health()?,
        }
        ring_doorbell(hca, ARM, 0);
        Ok(())
    }

    /// The next event that concerns a port or an object. It fails if the card has.
    #[inline]
    pub(crate) fn next(&mut self, hca: &mut Hca<'_>) -> Result<Option<Eqe>> {
        hca.bus().ensure_running()?;
        let Some(ring) = &mut self.ring else { return Ok(None) };
        // The bound ends the loop whatever the card writes.
        while ring.unreported < ring.mask
            && let Some(entry) = ring.peek(hca, 0).map(Eqe)
        {
            ring.release(hca);
            self.watch.on_event();
            let cause = match entry.get(Eqe::TYPE) {
                event::ECC_ERROR => {
                    self.ecc_errors = self.ecc_errors.saturating_add(1);
                    continue;
                }
                event::CATASTROPHE => "the card had a catastrophic error; restart it",
                event::EQ_OVERFLOW => "the event queue overflowed; restart the card",
                _ => return Ok(Some(entry)),
            };
            hca.bus().check_health()?;
            return Err(hca.bus().fail(DriverError::Device(cause)));
        }
        if core::mem::take(&mut ring.unreported) != 0 {
            ring_doorbell(hca, SET_CONSUMER, ring.consumer);
        }
        Ok(None)
    }
}
