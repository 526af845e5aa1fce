//! What the node does for the fabric. Put your own agents here; they may sleep.

use core::fmt;

use embed_services::{describe_path, EchoServer, Ping};
use kernel::prelude::*;
use mad_core::cm::CmSlot;
use mad_core::driver::{Driver, DriverError};
use mad_core::sa::{Query, SaEventKind, SaSlot};
use mad_core::wire::{Lid, PortState};
use mad_core::{Errno, Instant, Stack, StackPort};

use crate::os::pci;
use crate::table::Table;

pub(crate) type NodeStack =
    Stack<Table<u8>, Table<StackPort<Table<u8>>>, Table<SaSlot>, Table<CmSlot>>;

/// Logs the cause, which an error number cannot carry.
pub(crate) fn fail(device: &pci::Device, cause: impl fmt::Display, errno: Errno) -> Error {
    device.error(format_args!("{cause}"));
    Error::from_errno(-errno.get())
}

pub(crate) struct Services {
    ports: KVec<PortServices>,
    echo: EchoServer,
    paths_found: u64,
}

struct PortServices {
    number: u8,
    ping: Ping,
    /// The port's LID and the SM's, while it is Active.
    lids: Option<(Lid, Lid)>,
}

impl Services {
    /// Closing the stack undoes what a failed start has done.
    pub(crate) fn start(device: &pci::Device, stack: &mut NodeStack) -> Result<KBox<Self>> {
        let mut ports = KVec::new();
        for number in 1..=u8::MAX {
            let Some(port) = stack.port(number) else { break };
            let ping = Ping::attach(port, "mthca_echo").map_err(|e| fail(device, e, e.errno()))?;
            ports.push(PortServices { number, ping, lids: None }, GFP_KERNEL)?;
        }
        // The listener outlives the stack's closing, so nothing may fail after it.
        let place = KBox::new_uninit(GFP_KERNEL)?;
        let echo = EchoServer::listen(stack.cm()).map_err(|e| fail(device, e, e.errno()))?;
        Ok(place.write(Self { ports, echo, paths_found: 0 }))
    }

    pub(crate) fn poll(
        &mut self,
        now: Instant,
        device: &pci::Device,
        stack: &mut NodeStack,
        card: &mut dyn Driver,
    ) {
        self.ports.iter_mut().for_each(|port| port.poll(device, stack, card));
        self.echo.poll(now, stack.cm(), card);
        while let Some(answer) = stack.sa().next_event() {
            let number = answer.port();
            if let Some(path) = answer.record() {
                self.paths_found += 1;
                device.info(format_args!("port {number}: path to the SM {}", describe_path(&path)));
            } else if let SaEventKind::Failed(failure) = answer.kind() {
                device.info(format_args!("port {number}: no path to the SM: {failure}"));
            }
        }
    }

    pub(crate) fn arm(&self, card: &mut dyn Driver) -> Result<(), DriverError> {
        self.echo.arm(card)
    }

    /// The agents and the queries end when the stack is closed.
    pub(crate) fn stop(this: KBox<Self>, stack: &mut NodeStack, card: &mut dyn Driver) {
        KBox::into_inner(this).echo.close(stack.cm(), card);
    }

    pub(crate) fn write_counters(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        writeln!(out, "sa.paths_found {}", self.paths_found)?;
        self.echo.write_counters(out)
    }
}

impl PortServices {
    /// Answers pings, and asks for the path to the SM whenever that may have changed.
    fn poll(&mut self, device: &pci::Device, stack: &mut NodeStack, card: &mut dyn Driver) {
        let number = self.number;
        let Some(port) = stack.port(number) else { return };
        self.ping.poll(port);

        let attributes = port.attributes();
        let (state, lid) = (attributes.state(), attributes.lid());
        let lids = (state == PortState::ACTIVE).then_some((lid, attributes.sm_lid()));
        if core::mem::replace(&mut self.lids, lids) == lids {
            return;
        }
        let guid = card.gid(number, 0).ok().flatten().unwrap_or_default().guid();
        device.info(format_args!("port {number}: {state}, LID {lid}, GUID {guid}"));
        let Some((_, sm)) = lids else { return };
        if let Err(error) = stack.sa().get(number, &Query::path_to_lid(sm).retry_on_send_error()) {
            device.info(format_args!("port {number}: no path to the SM: {error}"));
        }
    }
}
