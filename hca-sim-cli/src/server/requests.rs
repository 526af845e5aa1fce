//! Answers the requests that [`crate::ipc`] lists.

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use anyhow::{Context as _, anyhow};
use clap::Parser;
use hca_sim::Fabric;
use hca_sim::card::{CardConfig, Ddr};
use hca_sim::topology::PortId;
use mad_core::wire::{Class, NodeType};
use mad_core::{Error, RegistrationError};
use rustix::io::Errno;

use super::agents::{Agents, RegRequest};
use super::channel::Channel;
use super::client::{ClientId, Clients, OpenPort};
use super::guests::Guests;
use super::issm::IsSmFiles;
use super::poller::{Poller, Source};
use crate::control::{Control, Target, find_node};
use crate::ipc::PROTOCOL;

const OWN_RMPP_FLAG: u32 = 1;

/// The stand-in prints the message, so it is empty where the error number says enough.
pub(super) struct ErrorReply(pub(super) Errno, pub(super) String);

fn error_reply<E: Display>(errno: Errno) -> impl Fn(E) -> ErrorReply {
    move |cause| ErrorReply(errno, format!("{cause:#}"))
}

fn malformed() -> ErrorReply {
    ErrorReply(Errno::PROTO, "the server does not understand the request".into())
}

fn number<T: FromStr>(field: &str) -> Result<T, ErrorReply> {
    field.parse().map_err(|_| malformed())
}

/// A node that is not a guest's card, and so runs our MAD layer.
fn simulated_node(fabric: &Fabric, name: &str) -> Result<usize, ErrorReply> {
    let node = find_node(fabric, name).map_err(error_reply(Errno::NODEV))?;
    if fabric.card(PortId::new(node, 1)).is_some() {
        let name = fabric.topology().nodes()[node].description();
        let message = format!("\"{name}\" is a guest's card; run the program on another node");
        return Err(ErrorReply(Errno::NODEV, message));
    }
    Ok(node)
}

fn end_port(fabric: &Fabric, node: &str, port: &str) -> Result<PortId, ErrorReply> {
    simulated_node(fabric, node)?;
    Target { node: node.into(), port: number(port)? }
        .end_port(fabric)
        .map_err(error_reply(Errno::NODEV))
}

fn describe_device(fabric: &Fabric, node: usize) -> String {
    let node = &fabric.topology().nodes()[node];
    let last_port = if node.kind() == NodeType::SWITCH { 0 } else { node.port_count() };
    let (kind, guid, system) = (node.kind().get(), node.guid().get(), node.system_guid().get());
    format!("{kind} {last_port} {guid} {system} {} {}", node.device_id(), env!("CARGO_PKG_VERSION"))
}

fn describe_port(fabric: &Fabric, port: PortId) -> String {
    let info = fabric.port_info(port);
    let pkeys: Vec<u64> =
        (0..).map_while(|index| fabric.pkey(port, index)).map(|key| key.get().into()).collect();
    let values = [
        info.lid().get().into(),
        info.lmc().into(),
        info.sm_lid().get().into(),
        info.sm_service_level().into(),
        info.state().get().into(),
        info.physical_state().get().into(),
        fabric.link_rate(port).nominal_gigabits().into(),
        info.capabilities().bits().into(),
        info.gid_prefix(),
        fabric.gid(port, 0).map_or(0, |gid| gid.guid().get()),
        pkeys.len() as u64,
    ];
    values.iter().chain(&pkeys).map(u64::to_string).collect::<Vec<_>>().join(" ")
}

/// The parts of the server that a request can reach.
pub(super) struct Context<'a> {
    pub(super) fabric: &'a mut Fabric,
    /// Where the built-in subnet manager runs.
    pub(super) manager: Option<PortId>,
    pub(super) poller: &'a Poller,
    pub(super) issm: &'a mut IsSmFiles,
    pub(super) clients: &'a mut Clients,
    pub(super) guests: &'a mut Guests,
}

impl Context<'_> {
    /// Descriptors that go with the answer are added to `passed`.
    pub(super) fn handle(
        &mut self,
        client: ClientId,
        request: &str,
        passed: &mut Vec<OwnedFd>,
    ) -> Result<String, ErrorReply> {
        let fields: Vec<&str> = request.split('\t').collect();
        let [PROTOCOL, fields @ ..] = &fields[..] else {
            return Err(ErrorReply(
                Errno::PROTO,
                format!(
                    "the server speaks {PROTOCOL}; use the same hca-sim for it and its clients"
                ),
            ));
        };
        if let ["guest", ddr, controller, pin, name] = fields {
            let ddr = if number::<u8>(ddr)? == 0 { Ddr::Hidden } else { Ddr::Visible };
            let intx = format!("{controller} unnamed-gpio-in {}", number::<u8>(pin)?);
            let node = find_node(self.fabric, name).map_err(error_reply(Errno::NODEV))?;
            let mut ports = self.clients.values().filter_map(|client| client.port.as_ref());
            let config = CardConfig::new().with_ddr(ddr);
            let attached = match ports.any(|port| port.agents.port().node() == node) {
                true => Err(anyhow!("a program is attached to it")),
                false => self.guests.attach(self.fabric, self.poller, node, config, intx),
            };
            let attached = attached.with_context(|| format!("\"{name}\" cannot be a guest's card"));
            passed.extend(attached.map_err(error_reply(Errno::NODEV))?);
            return Ok(String::new());
        }
        let fabric = &mut *self.fabric;
        let slot = &mut self.clients.get_mut(client).ok_or_else(malformed)?.port;
        let node = |name| simulated_node(fabric, name);
        Ok(match (fields, slot.as_mut()) {
            (["node", name], _) => fabric.topology().nodes()[node(name)?].id(),
            (["device", _, name], _) => describe_device(fabric, node(name)?),
            (["port", port, name], _) => {
                self.issm.update(fabric);
                describe_port(fabric, end_port(fabric, name, port)?)
            }
            (["issm", port, name], _) => {
                let path = self.issm.path(end_port(fabric, name, port)?);
                path.map_err(error_reply(Errno::IO))?.display().to_string()
            }
            (["ctl", words @ ..], _) => {
                let control = Control::try_parse_from(words).map_err(|_| malformed())?;
                control.apply(fabric).map_err(error_reply(Errno::INVAL))?
            }
            (["open", port, name], None) => {
                let agents = Agents::new(end_port(fabric, name, port)?);
                let no_room = |error| {
                    ErrorReply(
                        Errno::NFILE,
                        format!("the server cannot open another port: {error}"),
                    )
                };
                let (channel, descriptors) = Channel::new().map_err(no_room)?;
                self.poller.watch(&channel, Source::Doorbell(client)).map_err(no_room)?;
                *slot = Some(OpenPort { channel, agents });
                passed.extend(descriptors);
                String::new()
            }
            (["register", class, version, oui, rmpp, flags, low, high], Some(port)) => {
                let request = RegRequest {
                    class: Class::new(number(class)?),
                    class_version: number(version)?,
                    oui: number(oui)?,
                    rmpp_version: number(rmpp)?,
                    runs_own_rmpp: number::<u32>(flags)? & OWN_RMPP_FLAG != 0,
                    methods: u128::from(number::<u64>(high)?) << 64
                        | u128::from(number::<u64>(low)?),
                };
                let is_sm_port = self.manager == Some(port.agents.port())
                    && request.class.is_subnet_management();
                let registered = port.agents.register(fabric, &request);
                registered.map_err(|error| registration_error(error, is_sm_port))?.to_string()
            }
            (["unregister", agent], Some(port)) => {
                match port.agents.unregister(fabric, number(agent)?) {
                    true => String::new(),
                    false => return Err(ErrorReply(Errno::INVAL, String::new())),
                }
            }
            (["flush"], Some(_)) => String::new(),
            _ => return Err(malformed()),
        })
    }
}

fn registration_error(error: Error, is_sm_port: bool) -> ErrorReply {
    let is_taken = matches!(error, Error::Registration(RegistrationError::MethodTaken(_)));
    let message = match is_taken && is_sm_port {
        true => "the built-in subnet manager runs on this port; serve the fabric with --sm none",
        false => "",
    };
    ErrorReply(Errno::from_raw_os_error(error.errno().get()), message.into())
}
