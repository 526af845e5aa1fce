//! The server of infiniband-diags' `ibping`.

use mad_core::wire::{Class, Method, Status};
use mad_core::{AgentId, Error, Event, MadService, Registration};

const CLASS: Class = Class::new(0x32);
const OPENIB_OUI: u32 = 0x00_1405;
/// Where the data of a vendor's MAD starts, in the classes that have an OUI.
const DATA_OFFSET: usize = 40;

/// Answers each ping on one port with the node's name. It ends when the port is closed.
#[derive(Debug)]
pub struct Ping {
    agent: AgentId,
    name: &'static str,
}

impl Ping {
    /// Takes one of the port's agents.
    pub fn attach(port: &mut dyn MadService, name: &'static str) -> Result<Self, Error> {
        let claim = Registration::gsi().class(CLASS, 1).oui(OPENIB_OUI).methods([Method::GET]);
        Ok(Self { agent: port.register(claim)?, name })
    }

    /// Answers the pings that wait. The agent's quota bounds them.
    pub fn poll(&mut self, port: &mut dyn MadService) {
        while let Some(event) = port.next_event(self.agent) {
            let Event::Received(request) = event else { continue };
            let mut reply = request.mad().response(Status::OK);
            let data = &mut reply.as_bytes_mut()[DATA_OFFSET..];
            data.fill(0);
            // The client prints it as a C string, so the last byte stays zero.
            let name = self.name.bytes().take(data.len() - 1);
            data.iter_mut().zip(name).for_each(|(place, byte)| *place = byte);
            // If there is no room for the reply, the client counts the ping as lost.
            port.send_unsignaled(self.agent, &reply, request.source());
        }
    }
}
