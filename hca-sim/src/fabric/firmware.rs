//! Runs a user's main loop on a node.

use mad_core::cm::CmSlot;
use mad_core::driver::Driver;
use mad_core::sa::SaSlot;
use mad_core::{Instant, Stack, StackPort};

use super::Fabric;
use crate::arena::Arena;
use crate::topology::PortId;

/// The [`Stack`] that the fabric runs on a node.
pub type NodeStack = Stack<Arena, Vec<StackPort<Arena>>, Vec<SaSlot>, Vec<CmSlot>>;

type Call<T> = Box<dyn FnMut(Instant, &mut NodeStack, &mut dyn Driver) -> T>;
pub(super) type MainLoop = Call<Option<Instant>>;

pub(super) struct Firmware {
    boot: Call<MainLoop>,
    /// Only while the node runs.
    pub(super) main_loop: Option<MainLoop>,
    cm_slots: usize,
}

impl Fabric {
    /// Runs firmware on the node that has this port, while time passes. It replaces any other.
    ///
    /// `boot` is called now and at each power-on, with a stack that has an SA client and a CM, and
    /// gives the body of the main loop. The fabric calls that after each poll of the stack, which
    /// follows each packet and each deadline. The body does all that it can, and says when to call
    /// it next if nothing else happens.
    ///
    /// ```
    /// use std::{cell::Cell, rc::Rc, time::Duration};
    /// use hca_sim::{Fabric, Topology};
    ///
    /// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
    /// let ticks = Rc::new(Cell::new(0));
    /// let shared = ticks.clone();
    /// fabric.run_firmware(fabric.find("host2")?, move |now, _stack, _driver| {
    ///     let (ticks, mut next) = (shared.clone(), now + Duration::from_secs(1));
    ///     move |now, _stack, _driver| {
    ///         if now >= next {
    ///             ticks.set(ticks.get() + 1);
    ///             next += Duration::from_secs(1);
    ///         }
    ///         Some(next)
    ///     }
    /// });
    /// fabric.run_for(Duration::from_secs(60));
    /// assert_eq!(ticks.get(), 60);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// As [`cm`](Self::cm).
    #[track_caller]
    pub fn run_firmware<F>(
        &mut self,
        port: PortId,
        mut boot: impl FnMut(Instant, &mut NodeStack, &mut dyn Driver) -> F + 'static,
    ) where
        F: FnMut(Instant, &mut NodeStack, &mut dyn Driver) -> Option<Instant> + 'static,
    {
        let firmware = Firmware {
            boot: Box::new(move |now, stack, driver| Box::new(boot(now, stack, driver))),
            main_loop: None,
            cm_slots: self.cm(port).capacity(),
        };
        self.nodes[port.node()].custom.get_or_insert_default().firmware = Some(firmware);
        self.start_firmware(port.node());
    }

    pub(super) fn start_firmware(&mut self, node: usize) {
        let (port, now) = (self.end_port_of(node), self.now);
        let has_stack = self.has_stack(port);
        let custom = self.nodes[node].custom.as_mut().filter(|_| has_stack);
        let Some(mut firmware) = custom.and_then(|custom| custom.firmware.take()) else { return };
        self.cm_with(port, firmware.cm_slots);
        let running = self.touch(port);
        firmware.main_loop = Some((firmware.boot)(now, running.layer.stack(), &mut running.driver));
        self.nodes[node].custom.get_or_insert_default().firmware = Some(firmware);
    }
}
