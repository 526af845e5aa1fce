//! Answers the requests that [`crate::ipc`] lists.

use std::fmt::Display;
use std::io::{Seek, Write};
use std::os::fd::OwnedFd;
use std::str::FromStr;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use hca_sim::Fabric;
use hca_sim::card::{CardConfig, Ddr};
use hca_sim::topology::PortId;
use mad_core::wire::NodeType;
use rustix::io::Errno;

use super::client::{ClientId, Clients};
use super::guests::Guests;
use super::host::{Hosts, Refusal, require_stack};
use super::poller::Poller;
use super::wire::Wire;
use crate::address::{address_of, main_port};
use crate::control::{self, Control, Request, Target, find_node};
use crate::ipc::PROTOCOL;

fn refusal<E: Display>(errno: Errno) -> impl Fn(E) -> Refusal {
    move |cause| Refusal(errno, format!("{cause:#}"))
}

fn malformed() -> Refusal {
    Refusal(Errno::PROTO, "the server does not understand the request".into())
}

fn number<T: FromStr>(field: &str) -> Result<T, Refusal> {
    field.parse().map_err(|_| malformed())
}

/// A node that runs our MAD layer.
fn simulated_node(fabric: &Fabric, name: &str) -> Result<usize, Refusal> {
    let node = find_node(fabric, name).map_err(refusal(Errno::NODEV))?;
    require_stack(fabric, node).map(|()| node)
}

/// The parts of the server that a request can reach.
pub(super) struct Context<'a> {
    pub(super) fabric: &'a mut Fabric,
    pub(super) poller: &'a Poller,
    pub(super) hosts: &'a mut Hosts,
    pub(super) clients: &'a mut Clients,
    pub(super) guests: &'a mut Guests,
}

impl Context<'_> {
    /// Checks that the node may lose its device, and that no wire is on a port that `is_wanted`.
    fn ensure_unused(&self, is_wanted: impl Fn(PortId) -> bool, node: usize) -> Result<()> {
        ensure!(!self.hosts.has_files_on(node), "a program is attached to it");
        for client in self.clients.values() {
            ensure!(!client.wire.as_ref().is_some_and(|it| is_wanted(it.port)), "it is on a wire");
        }
        Ok(())
    }

    /// Gives a file with what there is to print.
    fn control(&mut self, Request { control, .. }: &Request) -> Result<Option<OwnedFd>> {
        let text = match *control {
            Control::Clients => Ok(control::clients(self.fabric, self.hosts.open_files())),
            Control::Listeners => Ok(control::listeners(self.fabric, self.hosts.listeners())),
            Control::Disconnect { process } => {
                self.hosts.disconnect(self.fabric, process).map(|()| String::new())
            }
            _ => control.apply(self.fabric),
        };
        self.hosts.note_control(self.fabric);
        let text = text?;
        if text.is_empty() {
            return Ok(None);
        }
        let mut file =
            std::fs::File::from(rustix::fs::memfd_create("ctl", rustix::fs::MemfdFlags::CLOEXEC)?);
        writeln!(file, "{text}").and_then(|()| file.rewind())?;
        Ok(Some(file.into()))
    }

    fn open_wire(
        &mut self,
        client: ClientId,
        name: &str,
        port: Option<u8>,
        listener: OwnedFd,
    ) -> Result<String> {
        let port = port.map_or_else(|| self.fabric.find(name).map(PortId::number), Ok)?;
        let node = find_node(self.fabric, name)?;
        let mut open = || {
            let is_switch = self.fabric.topology().nodes()[node].kind() == NodeType::SWITCH;
            ensure!(!is_switch, "it is a switch");
            let port = Target { node: name.into(), port }.cabled_port(self.fabric)?;
            ensure!(!self.guests.has(self.fabric, node), "a guest has it");
            self.ensure_unused(|other| other == port, node)?;
            Ok(port)
        };
        let wire = open()
            .and_then(|port| Wire::new(self.fabric, self.poller, port, listener.into(), client))
            .with_context(|| format!("\"{name}\" cannot go on the wire"))?;
        Ok(self.clients[client].wire.insert(wire).name(self.fabric))
    }

    /// Descriptors that go with the answer are added to `passed`.
    pub(super) fn handle(
        &mut self,
        client: ClientId,
        request: &str,
        passed: &mut Vec<OwnedFd>,
    ) -> Result<String, Refusal> {
        let fields: Vec<&str> = request.split('\t').collect();
        let [PROTOCOL, fields @ ..] = &fields[..] else {
            return Err(Refusal(
                Errno::PROTO,
                format!(
                    "the server speaks {PROTOCOL}; use the same hca-sim for it and its clients"
                ),
            ));
        };
        if let ["guest", ddr, controller, pin, name] = fields {
            let ddr = if number::<u8>(ddr)? == 0 { Ddr::Hidden } else { Ddr::Visible };
            let intx = format!("{controller} unnamed-gpio-in {}", number::<u8>(pin)?);
            let node = find_node(self.fabric, name).map_err(refusal(Errno::NODEV))?;
            let config = CardConfig::new().with_ddr(ddr);
            let attached = self
                .ensure_unused(|port| port.node() == node, node)
                .and_then(|()| self.guests.attach(self.fabric, self.poller, node, config, intx));
            let attached = attached.with_context(|| format!("\"{name}\" cannot be a guest's card"));
            passed.extend(attached.map_err(refusal(Errno::NODEV))?);
            return Ok(String::new());
        }
        if let ["wire", port, name] = fields {
            let port = (!port.is_empty()).then(|| number(port)).transpose()?;
            let listener = self.clients.get_mut(client).filter(|client| client.wire.is_none());
            let listener = listener.and_then(|client| client.given.take()).ok_or_else(malformed)?;
            let opened = self.open_wire(client, name, port, listener);
            return opened.map_err(refusal(Errno::NODEV));
        }
        if let ["ctl", words @ ..] = fields {
            let request = Request::try_parse_from(words).map_err(|_| malformed())?;
            passed.extend(self.control(&request).map_err(refusal(Errno::INVAL))?);
            return Ok(String::new());
        }
        let fabric = &mut *self.fabric;
        let node = |name| simulated_node(fabric, name);
        Ok(match fields {
            ["node", name] => fabric.topology().nodes()[node(name)?].id(),
            ["address", _, name] => {
                let port = main_port(fabric, node(name)?);
                let address = fabric.takes_foreign_memory(port).then(|| address_of(port));
                address.ok_or(Refusal(Errno::NODEV, String::new()))?.to_string()
            }
            ["host", _, name] => {
                let node = node(name)?;
                self.hosts.root(fabric, node).map_err(refusal(Errno::IO))?.display().to_string()
            }
            [verb @ ("open" | "try-open"), file, name] => {
                let (file, opener) = ((node(name)?, *file), self.clients[client].process());
                passed.push(self.hosts.open(
                    (fabric, self.poller),
                    file,
                    *verb == "open",
                    opener,
                )?);
                String::new()
            }
            _ => return Err(malformed()),
        })
    }
}
