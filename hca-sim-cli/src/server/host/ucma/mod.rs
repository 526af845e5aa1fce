//! `/dev/infiniband/rdma_cm`, on the CMs and SA clients of a machine's adapters.

mod abi;
mod channel;
mod group;
mod id;
mod ports;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::cm::{CmEvent, CmEventKind, CmId, PortSpace};
use mad_core::qp::QpType;
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use self::abi::{
    Accept, Bind, Connect, CreateId, Event, Join, Kind, Query, Reject, Resolve, SetOption,
};
use self::channel::{Channel, Queued};
use self::group::Group;
use self::id::{Id, start_services};
use self::ports::{Ports, is_any};
use super::FileId;
use super::abi::read;
use super::socket::{Answer, Call, DeviceSocket, Operation};
use crate::address::ports_of;
use crate::address::{address_of, best_port, port_at};

const CREATE_ID: u32 = 0;
const DESTROY_ID: u32 = 1;
const BIND_IP: u32 = 2;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const QUERY_ROUTE: u32 = 5;
const CONNECT: u32 = 6;
const LISTEN: u32 = 7;
const ACCEPT: u32 = 8;
const REJECT: u32 = 9;
const DISCONNECT: u32 = 10;
const INIT_QP_ATTR: u32 = 11;
const GET_EVENT: u32 = 12;
const SET_OPTION: u32 = 14;
const NOTIFY: u32 = 15;
const JOIN_IP_MCAST: u32 = 16;
const LEAVE_MCAST: u32 = 17;
const MIGRATE_ID: u32 = 18;

#[derive(Default)]
pub(super) struct CmFiles {
    /// Each with the first ports of its machine's adapters.
    channels: BTreeMap<FileId, (Channel, Rc<[PortId]>)>,
    /// The two share one range of handles, which are the contexts at the CM and the SA client.
    ids: BTreeMap<u32, Id>,
    groups: BTreeMap<u32, Group>,
    last_handle: u32,
    /// The ids of requests that have not been accepted, which have their listener's context.
    requests: Vec<(usize, CmId, u32)>,
    ports: Ports,
    /// The nodes whose CM and SA client have events for us.
    nodes: BTreeSet<usize>,
}

fn answer(address: u64, value: &(impl IntoBytes + Immutable)) -> Answer {
    Answer { address, ..Answer::with(value) }
}

impl CmFiles {
    pub(super) fn open(&mut self, file: FileId, socket: Rc<DeviceSocket>, adapters: Rc<[PortId]>) {
        self.channels.insert(file, (Channel::new(socket), adapters));
    }

    pub(super) fn close(&mut self, fabric: &mut Fabric, file: FileId) {
        let handles: Vec<_> =
            self.ids.iter().filter(|it| it.1.channel == file).map(|it| *it.0).collect();
        self.channels.remove(&file);
        handles.into_iter().for_each(|handle| _ = self.destroy(fabric, handle));
    }

    /// The node has lost its device.
    pub(super) fn forget(&mut self, node: usize) {
        self.nodes.remove(&node);
        self.requests.retain(|it| it.0 != node);
        self.groups
            .values_mut()
            .for_each(|group| _ = group.request.take_if(|it| it.0.node() == node));
        let removed: Vec<_> = self
            .ids
            .iter_mut()
            .filter_map(|(&handle, id)| id.forget(node).then_some(handle))
            .collect();
        removed.into_iter().for_each(|handle| self.raise(handle, Event::new(Kind::DeviceRemoval)));
    }

    /// The channel, the node and the address of each. One on the wildcard address is on every adapter.
    pub(super) fn listeners(&self) -> impl Iterator<Item = (FileId, usize, SocketAddr)> {
        self.ids.values().flat_map(|id| {
            id.listening_nodes().filter_map(|node| Some((id.channel, node, id.source?)))
        })
    }

    fn new_handle(&mut self) -> u32 {
        loop {
            self.last_handle = self.last_handle.wrapping_add(1);
            if !self.ids.contains_key(&self.last_handle)
                && !self.groups.contains_key(&self.last_handle)
            {
                return self.last_handle;
            }
        }
    }

    fn add(&mut self, make: impl FnOnce(u32) -> Id) -> u32 {
        let handle = self.new_handle();
        // Any PSN would do. One that varies shows a program that ignores it.
        self.ids.insert(handle, make(handle.wrapping_mul(0x9e37_79b9) >> 8));
        handle
    }

    fn find(&mut self, file: FileId, handle: u32) -> Result<&mut Id> {
        self.ids.get_mut(&handle).filter(|id| id.channel == file).ok_or(Errno::NOENT)
    }

    fn channel(&mut self, file: FileId) -> Option<&mut Channel> {
        self.channels.get_mut(&file).map(|it| &mut it.0)
    }

    fn push(&mut self, file: FileId, queued: Queued) {
        if let Some(channel) = self.channel(file) {
            channel.push(queued);
        }
    }

    /// Linux drops the events of a request that has not been accepted.
    fn raise(&mut self, handle: u32, event: Event) {
        if let Some((file, uid)) =
            self.ids.get(&handle).map(|id| (id.channel, id.uid)).filter(|it| it.1 != 0)
        {
            let queued = Queued { owner: handle, event: Event { uid, id: handle, ..event } };
            self.push(file, queued);
        }
    }

    pub(super) fn call(
        &mut self,
        fabric: &mut Fabric,
        file: FileId,
        call: &Call,
    ) -> Result<Answer> {
        let descriptor = call
            .given
            .as_ref()
            .filter(|_| call.operation == Operation::Write)
            .ok_or(Errno::INVAL)?;
        let ([command, _], body) = (read::<[u32; 2]>(&call.bytes)?, &call.bytes[8..]);
        let mut emptied = file;
        let outcome = match command {
            MIGRATE_ID => read(body).and_then(|query: Query| {
                emptied = self.ids.get(&query.id).ok_or(Errno::NOENT)?.channel;
                Ok(answer(query.response, &self.migrate(query.id, file)?))
            }),
            _ => self.execute(fabric, file, command, body),
        };
        if let Some(channel) = self.channel(emptied) {
            channel.settle(descriptor);
        }
        outcome
    }

    fn execute(
        &mut self,
        fabric: &mut Fabric,
        file: FileId,
        command: u32,
        body: &[u8],
    ) -> Result<Answer> {
        let query = read::<Query>(body);
        match command {
            CREATE_ID => return self.create(file, &read(body)?),
            GET_EVENT => return Ok(answer(read(body)?, &self.next_event(file)?)),
            DESTROY_ID => {
                self.find(file, query?.id)?;
                return Ok(answer(query?.response, &self.destroy(fabric, query?.id)));
            }
            QUERY_ROUTE => {
                return Ok(answer(query?.response, &self.find(file, query?.id)?.route(fabric)));
            }
            INIT_QP_ATTR => {
                let attributes =
                    self.find(file, query?.id)?.qp_attributes(fabric, query?.operand)?;
                return Ok(answer(query?.response, &attributes));
            }
            JOIN_IP_MCAST => return self.join(fabric, file, &read(body)?),
            LEAVE_MCAST => {
                self.find(file, self.groups.get(&query?.id).ok_or(Errno::NOENT)?.id)?;
                return Ok(answer(query?.response, &self.leave(fabric, file, query?.id)));
            }
            BIND_IP => {
                let Bind { address, id, .. } = read(body)?;
                self.find(file, id)?;
                self.bind(fabric, id, address.get()?.ok_or(Errno::INVAL)?)?;
            }
            RESOLVE_IP => self.resolve(fabric, file, &read(body)?)?,
            RESOLVE_ROUTE => {
                let id = self.find(file, read(body)?)?;
                id.resolve_route(fabric, read(body)?)?;
                let node = id.port.map(PortId::node);
                self.nodes.extend(node);
            }
            LISTEN => {
                let [handle, backlog] = read(body)?;
                if self.find(file, handle)?.source.is_none() {
                    self.bind(fabric, handle, ([0; 4], 0).into())?;
                }
                let id = self.find(file, handle)?;
                id.listen(fabric, handle, backlog)?;
                let nodes: Vec<_> = id.listening_nodes().collect();
                self.nodes.extend(nodes);
            }
            CONNECT => {
                let Connect { terms, id } = read(body)?;
                self.find(file, id)?.connect(fabric, id, &terms)?;
            }
            ACCEPT => {
                let Accept { uid, terms, id: handle, .. } = read(body)?;
                let id = self.find(file, handle)?;
                id.accept(fabric, handle, &terms)?;
                id.uid = if terms.is_valid != 0 { uid } else { id.uid };
                self.requests.retain(|it| it.2 != handle);
            }
            REJECT => {
                let Reject { id, len, reason, data, .. } = read(body)?;
                self.find(file, id)?.reject(fabric, reason, &data[..len.into()])?;
            }
            DISCONNECT => self.find(file, read(body)?)?.disconnect(fabric)?,
            NOTIFY => {
                let event = self.find(file, read(body)?)?.notify_established(fabric)?;
                self.raise(read(body)?, event);
            }
            SET_OPTION => {
                let (option, value) = (read::<SetOption>(body)?, &body[size_of::<SetOption>()..]);
                let id = self.find(file, option.id)?;
                match (option.level, option.name) {
                    // The type of service matters only to a subnet with QoS, and no address is of both families.
                    (0, 0 | 2) => {}
                    (0, 1) => id.reuses_address = read::<u32>(value)? != 0,
                    (0, 3) => id.ack_timeout = Some(read(value)?),
                    _ => return Err(Errno::NOSYS),
                }
            }
            // With BIND refused, librdmacm keeps to IP addresses and the commands above.
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(Answer::default())
    }

    fn create(&mut self, file: FileId, command: &CreateId) -> Result<Answer> {
        let (space, qp_type) = match (command.space, command.qp_type) {
            (0x106, _) => (PortSpace::Tcp, QpType::Rc),
            (0x111, _) => (PortSpace::Udp, QpType::Ud),
            (0x002, _) => (PortSpace::Ipoib, QpType::Ud),
            (0x13f, 2) => (PortSpace::Ib, QpType::Rc),
            (0x13f, 3) => (PortSpace::Ib, QpType::Uc),
            (0x13f, 4) => (PortSpace::Ib, QpType::Ud),
            _ => return Err(Errno::INVAL),
        };
        let adapters = self.channels[&file].1.clone();
        let handle = self
            .add(|psn| Id::new(file, command.uid, adapters, (space, command.space), qp_type, psn));
        Ok(answer(command.response, &handle))
    }

    fn next_event(&mut self, file: FileId) -> Result<Event> {
        let Queued { owner, event } =
            self.channel(file).and_then(Channel::pop).ok_or(Errno::AGAIN)?;
        let of_id = self.ids.get_mut(&owner).map(|id| &mut id.reported);
        if let Some(count) = of_id.or(self.groups.get_mut(&owner).map(|group| &mut group.reported))
        {
            *count = count.wrapping_add(1);
        }
        Ok(event)
    }

    /// Gives the count of its events that have been read.
    fn destroy(&mut self, fabric: &mut Fabric, handle: u32) -> u32 {
        let Some(id) = self.ids.remove(&handle) else { return 0 };
        let (file, reported) = (id.channel, id.reported);
        self.ports.release(id.port_space(), id.source.map_or(0, |it| it.port()), handle);
        self.requests.retain(|it| it.2 != handle);
        id.destroy(fabric);
        let groups: Vec<_> =
            self.groups.iter().filter(|it| it.1.id == handle).map(|it| *it.0).collect();
        groups.into_iter().for_each(|group| _ = self.leave(fabric, file, group));
        // A request that the program has not seen goes with its listener.
        for unread in
            self.channel(file).map(|it| it.withdraw(|it| it.owner == handle)).unwrap_or_default()
        {
            self.destroy(fabric, unread.event.id);
        }
        reported
    }

    /// Moves an id and its unread events to another channel, and gives the count of those read.
    fn migrate(&mut self, handle: u32, to: FileId) -> Result<u32> {
        let (id, adapters) =
            (self.ids.get_mut(&handle).ok_or(Errno::NOENT)?, &self.channels[&to].1);
        if id.adapters != *adapters {
            return Err(Errno::NOENT);
        }
        let (from, reported) = (std::mem::replace(&mut id.channel, to), id.reported);
        let events = self
            .channel(from)
            .map(|it| it.withdraw(|it| it.owner == handle || it.event.id == handle));
        for queued in events.unwrap_or_default() {
            self.ids.entry(queued.event.id).and_modify(|id| id.channel = to);
            self.push(to, queued);
        }
        Ok(reported)
    }

    fn bind(&mut self, fabric: &Fabric, handle: u32, mut address: SocketAddr) -> Result<()> {
        let id = self.ids.get_mut(&handle).filter(|id| id.source.is_none()).ok_or(Errno::INVAL)?;
        let is_own = |port: &PortId| {
            id.adapters.iter().any(|it| it.node() == port.node())
                && ports_of(fabric.topology(), port.node()).contains(port)
        };
        let port = (!is_any(address.ip()))
            .then(|| port_at(address.ip()).filter(is_own).ok_or(Errno::ADDRNOTAVAIL));
        let port = port.transpose()?;
        address.set_port(self.ports.bind(id.port_space(), address, handle, id.reuses_address)?);
        id.source = Some(address);
        port.inspect(|&port| id.attach(fabric, port));
        Ok(())
    }

    /// The fabric stands in for IPoIB's neighbour discovery.
    fn resolve(&mut self, fabric: &mut Fabric, file: FileId, command: &Resolve) -> Result<()> {
        let mut destination = command.destination.get()?.ok_or(Errno::INVAL)?;
        let any: IpAddr = if destination.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
        if self.find(file, command.id)?.source.is_none() {
            self.bind(
                fabric,
                command.id,
                command.source.get()?.unwrap_or(SocketAddr::new(any, 0)),
            )?;
        }
        let id = self.find(file, command.id)?;
        let mut source = id
            .source
            .filter(|it| id.is_idle() && it.is_ipv4() == destination.is_ipv4())
            .ok_or(Errno::INVAL)?;
        let own = id.port.unwrap_or_else(|| best_port(fabric, id.adapters[0].node()));
        let exists = |port: &PortId| {
            port.node() < fabric.topology().nodes().len()
                && ports_of(fabric.topology(), port.node()).contains(port)
        };
        let far = match destination.ip() {
            ip if is_any(ip) || ip.is_multicast() => Some(own),
            ip => port_at(ip).filter(exists),
        };
        let Some(far) = far else {
            self.raise(command.id, Event::failed(Kind::AddressError, Errno::HOSTUNREACH));
            return Ok(());
        };
        if source.ip().is_unspecified() {
            source.set_ip(if source.is_ipv4() {
                address_of(own).into()
            } else {
                std::net::Ipv6Addr::LOCALHOST.into()
            });
        }
        if destination.ip().is_unspecified() {
            destination.set_ip(source.ip());
        }
        id.source = Some(source);
        id.attach(fabric, own);
        id.set_destination(destination, fabric.gid(far, 0).unwrap_or_default());
        // A Linux host has a CM from its boot on, and so rejects what nobody listens for.
        let _ = start_services(fabric, far);
        self.raise(command.id, Event::new(Kind::AddressResolved));
        Ok(())
    }

    fn join(&mut self, fabric: &mut Fabric, file: FileId, command: &Join) -> Result<Answer> {
        let (handle, ip) = (self.new_handle(), command.address.get()?.ok_or(Errno::INVAL)?.ip());
        let group = Group::join(
            fabric,
            (self.find(file, command.id)?, command.id),
            ip,
            command.uid,
            handle,
        )?;
        self.nodes.extend(group.request.map(|it| it.0.node()));
        self.groups.insert(handle, group);
        Ok(answer(command.response, &handle))
    }

    fn leave(&mut self, fabric: &mut Fabric, file: FileId, handle: u32) -> u32 {
        self.channel(file).map(|channel| channel.withdraw(|it| it.owner == handle));
        let Some(group) = self.groups.remove(&handle) else { return 0 };
        let reported = group.reported;
        group.leave(fabric);
        reported
    }

    pub(super) fn deliver(&mut self, fabric: &mut Fabric, node: usize) {
        let port = PortId::new(node, 1);
        if !self.nodes.contains(&node) {
            return;
        }
        while let Some(event) = fabric.sa(port).next_event() {
            let handle = event.context() as u32;
            if let Some(event) = self.ids.get_mut(&handle).and_then(|id| id.take_path(&event)) {
                self.raise(handle, event);
            } else if let Some(group) = self.groups.get_mut(&handle)
                && let Some(event) = group.take_event(fabric, &event)
            {
                let (file, event) =
                    (self.ids[&group.id].channel, Event { uid: group.uid, id: group.id, ..event });
                self.push(file, Queued { owner: handle, event });
            }
        }
        while let Some(event) = fabric.cm(port).next_event() {
            if matches!(event.kind(), CmEventKind::Request | CmEventKind::SidrRequest) {
                if self.take_request(fabric, node, &event).is_none() {
                    let _ = fabric.cm(port).destroy(event.id());
                }
                continue;
            }
            let request = self.requests.iter().find(|it| (it.0, it.1) == (node, event.id()));
            let handle = request.map_or(event.context() as u32, |it| it.2);
            if let Some(event) =
                self.ids.get_mut(&handle).and_then(|id| id.take_event(fabric, &event))
            {
                self.raise(handle, event);
            }
        }
    }

    fn take_request(&mut self, fabric: &mut Fabric, node: usize, request: &CmEvent) -> Option<()> {
        let owner = request.context() as u32;
        let &Id { channel, uid, ref adapters, space, qp_type, ack_timeout, .. } =
            self.ids.get(&owner)?;
        let adapters = adapters.clone();
        let handle = self.add(|psn| Id::new(channel, 0, adapters, space, qp_type, psn));
        let id = self.ids.get_mut(&handle)?;
        id.ack_timeout = ack_timeout;
        let Some(event) = id.take_request(fabric, node, request) else {
            return self.ids.remove(&handle).and(None);
        };
        self.requests.push((node, request.id(), handle));
        self.channel(channel)?.push(Queued { owner, event: Event { uid, id: handle, ..event } });
        Some(())
    }
}
