//! One open `/dev/infiniband/uverbsN`: it decodes the commands, and encodes their responses.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::verbs::Notify;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{
    CreateAh, CreateCq, CreateExtendedSrq, CreateQp, CreateSrq, ExtendedHeader, Header, ModifyQp,
    ModifySrq, QueriedQp,
};
use super::attributes::port_of;
use super::device::{query_device, query_port};
use super::domains::Domains;
use super::events::{Pipe, identity};
use super::memory::Process;
use super::queues::Queues;
use crate::server::host::abi::read;
use crate::server::host::socket::Answer;

const GET_CONTEXT: u32 = 0;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;
const REG_MR: u32 = 9;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const RESIZE_CQ: u32 = 19;
const DESTROY_CQ: u32 = 20;
const REQ_NOTIFY_CQ: u32 = 23;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const POST_SEND: u32 = 28;
const ATTACH_MCAST: u32 = 30;
const DETACH_MCAST: u32 = 31;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const QUERY_SRQ: u32 = 34;
const DESTROY_SRQ: u32 = 35;
const CREATE_XSRQ: u32 = 39;
const EXTENDED: u32 = 1 << 31;

/// In the mask of `MODIFY_SRQ`. The other bit asks for another size.
const SRQ_LIMIT: u32 = 2;

struct Command<'a> {
    number: u32,
    body: &'a [u8],
    /// Where the response goes, and its room.
    address: u64,
    room: usize,
    /// For an extended command, the room before the provider's part.
    core_room: Option<usize>,
}

impl<'a> Command<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = Header::read_from_prefix(bytes).ok()?;
        let (number, words) = (header.command & !EXTENDED, usize::from(header.out_words));
        if header.command & EXTENDED != 0 {
            let (extension, body) = ExtendedHeader::read_from_prefix(body).ok()?;
            let room = 8 * (words + usize::from(extension.provider_out_words));
            return Some(Self {
                number,
                body,
                address: extension.response,
                room,
                core_room: Some(8 * words),
            });
        }
        let (address, body) =
            if words == 0 { (0, body) } else { u64::read_from_prefix(body).ok()? };
        Some(Self { number, body, address, room: 4 * words, core_room: None })
    }

    /// Refuses an extended command that asks for more than the plain one has.
    fn plain<T: FromBytes>(&self) -> Result<T> {
        let (command, tail) = T::read_from_prefix(self.body).map_err(|_| Errno::INVAL)?;
        let is_plain = self.core_room.is_none() || tail.iter().all(|&byte| byte == 0);
        is_plain.then_some(command).ok_or(Errno::OPNOTSUPP)
    }

    fn respond(&self, core: &(impl IntoBytes + Immutable + ?Sized), provider: &[u8]) -> Answer {
        let mut bytes = core.as_bytes().to_vec();
        if let Some(room) = self.core_room {
            bytes.extend([0, bytes.len() as u32 + 8].as_bytes());
            bytes.resize(room.min(512), 0);
        }
        bytes.extend(provider);
        bytes.truncate(self.room);
        Answer { address: self.address, bytes, ..Answer::default() }
    }
}

pub(super) struct Context {
    /// Any of the adapter's.
    port: PortId,
    pub(super) events: Rc<Pipe>,
    /// The program's end of those, until it asks for its context.
    events_reader: Option<OwnedFd>,
    channels: BTreeMap<u64, Rc<Pipe>>,
    pub(super) domains: Domains,
    pub(super) queues: Queues,
}

impl Context {
    pub(super) fn new(port: PortId) -> Result<Self> {
        let (events, reader) = Pipe::new(Pipe::ASYNCHRONOUS)?;
        let (queues, domains) = (Queues::new(events.clone())?, Domains::default());
        Ok(Self {
            port,
            events,
            events_reader: Some(reader),
            channels: BTreeMap::new(),
            domains,
            queues,
        })
    }

    /// Says whether events still wait for room in their pipes.
    pub(super) fn flush_events(&self) -> bool {
        self.channels.values().chain([&self.events]).filter(|pipe| pipe.flush()).count() != 0
    }

    /// `given` is a completion channel, or the program's memory, which `process` shares out.
    pub(super) fn execute(
        &mut self,
        fabric: &mut Fabric,
        (bytes, given): (&[u8], Option<OwnedFd>),
        process: impl FnOnce(OwnedFd) -> Rc<Process>,
    ) -> Result<Answer> {
        let command = Command::parse(bytes).ok_or(Errno::INVAL)?;
        let (node, body) = (self.port.node(), command.body);
        let Self { domains, queues, port, .. } = self;
        let words = |values: &[u32]| command.respond(values, &[]);
        if command.core_room.is_some()
            && !matches!(command.number, QUERY_DEVICE | CREATE_CQ | CREATE_QP)
        {
            return Err(Errno::OPNOTSUPP);
        }
        Ok(match command.number {
            // The library puts the descriptor's number in the first word.
            GET_CONTEXT => Answer {
                descriptor: Some(self.events_reader.take().ok_or(Errno::INVAL)?),
                ..words(&[0, 1])
            },
            CREATE_COMP_CHANNEL => {
                self.channels.retain(|_, pipe| !pipe.is_closed());
                let (pipe, reader) = Pipe::new(Pipe::COMPLETIONS)?;
                self.channels.insert(identity(&reader)?, pipe);
                Answer { descriptor: Some(reader), ..words(&[0]) }
            }
            QUERY_DEVICE => command.respond(&query_device(fabric, *port), &[]),
            QUERY_PORT => {
                command.respond(&query_port(fabric, port_of(fabric, node, read(body)?)?), &[])
            }
            ALLOC_PD => words(&[domains.allocate(fabric, *port)?]),
            REG_MR => words(
                &[domains.register(
                    (fabric, *port),
                    &read(body)?,
                    process(given.ok_or(Errno::NFILE)?),
                )?; 3],
            ),
            CREATE_AH => {
                let CreateAh { pd, attributes, .. } = read(body)?;
                let route = attributes.route(fabric, node)?;
                let handle = domains.create_ah(fabric.verbs(*port), pd, attributes.port, &route)?;
                words(&[handle, handle, 0])
            }
            CREATE_CQ => {
                let create: CreateCq = command.plain()?;
                let channel = || self.channels.get(&identity(given.as_ref()?).ok()?);
                let channel =
                    (create.channel >= 0).then(|| channel().ok_or(Errno::BADF)).transpose()?;
                let (made, mapping) = queues.create_cq(fabric.verbs(*port), &create, channel)?;
                command.respond(&made, mapping.as_bytes())
            }
            MODIFY_QP => {
                let modify: ModifyQp = read(body)?;
                let attributes = modify.attributes(fabric, node)?;
                // There is no response. The preloaded library mends the provider's QP at that address.
                let address = queues.modify_qp(fabric.verbs(*port), modify.qp, &attributes)?;
                Answer { address, ..Answer::default() }
            }
            QUERY_QP => {
                let (status, capacities, signals_all) =
                    queues.query_qp(fabric.verbs(*port), read(body)?)?;
                let mut queried = QueriedQp { capacities, ..QueriedQp::of(fabric, node, &status) };
                queried.values.signals_all = signals_all.into();
                command.respond(&queried, &[])
            }
            _ => self.execute_on_verbs(fabric, &command)?,
        })
    }

    /// The commands that need only the adapter's verbs.
    fn execute_on_verbs(&mut self, fabric: &mut Fabric, command: &Command<'_>) -> Result<Answer> {
        let (Self { domains, queues, port, .. }, body) = (self, command.body);
        let verbs = fabric.verbs(*port);
        let words = |values: &[u32]| command.respond(values, &[]);
        let nothing = |()| Answer::default();
        match command.number {
            POST_SEND => queues.post_sends(verbs, domains, read(body)?).map(nothing),
            REQ_NOTIFY_CQ => {
                let [cq, solicited_only] = read::<[u32; 2]>(body)?;
                let notify = if solicited_only != 0 { Notify::Solicited } else { Notify::Any };
                queues.arm_cq(verbs, cq, notify).map(nothing)
            }
            DEALLOC_PD if queues.uses(domains.get(read(body)?)?.pd) => Err(Errno::BUSY),
            DEALLOC_PD => domains.deallocate(verbs, read(body)?).map(nothing),
            DEREG_MR => domains.deregister(verbs, read(body)?).map(nothing),
            DESTROY_AH => domains.destroy_ah(verbs, read(body)?).map(nothing),
            RESIZE_CQ => {
                let [cq, entries] = read(body)?;
                let (entries, mapping) = queues.resize_cq(cq, entries)?;
                Ok(command.respond(&[entries, 0], mapping.as_bytes()))
            }
            DESTROY_CQ => Ok(words(&queues.destroy_cq(verbs, read(body)?)?)),
            CREATE_QP => {
                let (qpn, sizes, mappings) =
                    queues.create_qp(verbs, domains, &command.plain::<CreateQp>()?)?;
                let core = [[qpn, qpn].as_bytes(), sizes.as_bytes(), &[0; 4]].concat();
                Ok(command.respond(&core[..], mappings.as_bytes()))
            }
            DESTROY_QP => Ok(words(&[queues.destroy_qp(verbs, read(body)?)?])),
            ATTACH_MCAST | DETACH_MCAST => queues
                .set_membership(verbs, &read(body)?, command.number == ATTACH_MCAST)
                .map(nothing),
            CREATE_SRQ | CREATE_XSRQ => {
                let create = match read(body)? {
                    _ if command.number == CREATE_SRQ => read(body)?,
                    CreateExtendedSrq { user_handle, kind: 0, pd, depth, max_segments } => {
                        CreateSrq { user_handle, pd, depth, max_segments, limit: 0 }
                    }
                    _ => return Err(Errno::OPNOTSUPP),
                };
                let ([srq, depth, segments], mapping) =
                    queues.create_srq(verbs, domains, &create)?;
                Ok(command.respond(
                    &[srq, depth, segments, srq],
                    &[mapping.as_bytes(), [srq, 0].as_bytes()].concat(),
                ))
            }
            MODIFY_SRQ => match read(body)? {
                ModifySrq { srq, mask: SRQ_LIMIT, limit, .. } => {
                    queues.arm_srq(verbs, srq, limit).map(nothing)
                }
                _ => Err(Errno::INVAL),
            },
            QUERY_SRQ => Ok(words(&queues.query_srq(read(body)?)?)),
            DESTROY_SRQ => Ok(words(&[queues.destroy_srq(verbs, read(body)?)?])),
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
