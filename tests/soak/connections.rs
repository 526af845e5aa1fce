//! Protected connections that come and go, and stream numbered messages both ways.

use std::collections::BTreeMap;

use hca_sim::topology::PortId;
use mad_core::cm::{CmEventKind, CmId, ConnectionState, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, MigrationState, QpState, QpType};
use mad_core::verbs::{
    Cq, Pd, Qp, QpConfig, ReceiveWork, Region, Segment, SendWork, WorkCompletion, WorkKind,
};
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{Mtu, PKey, PathRecord, ServiceId};

use crate::world::{World, ms};

const SERVICE: ServiceId = ServiceId::new(0x50a4);
const MAX_ENDS_ON_A_HOST: usize = 12;
const WINDOW: u64 = 4;
const MESSAGE_LEN: usize = 2500;

/// The bytes of a connection's message.
fn text(name: u64, number: u64) -> Vec<u8> {
    let len = 1 + (name * 31 + number * 617) as usize % MESSAGE_LEN;
    (0..len).map(|index| (name + 3 * number + index as u64) as u8).collect()
}

struct End {
    /// The same at both ends, and at no other.
    name: u64,
    qp: Qp,
    cq: Cq,
    /// The buffers of the sends, and then those of the receives.
    buffers: Region,
    is_established: bool,
    sent: u64,
    acknowledged: u64,
    received: u64,
}

#[derive(Default)]
pub(crate) struct Connections {
    pds: BTreeMap<PortId, Pd>,
    ends: BTreeMap<(PortId, CmId), End>,
    listeners: BTreeMap<PortId, CmId>,
    last_name: u64,
    /// The connections that must carry data in the final round, and how much each end had by then.
    survivors: BTreeMap<(PortId, CmId), u64>,
}

/// What the SA would say if it were up to date. In a storm it may be wrong by the time it is used.
fn path_between(world: &World, from: PortId, to: PortId) -> PathRecord {
    let fabric = &world.fabric;
    *PathRecord::default()
        .set_source_gid(fabric.gid(from, 0).unwrap())
        .set_destination_gid(fabric.gid(to, 0).unwrap())
        .set_source_lid(fabric.lid(from))
        .set_destination_lid(fabric.lid(to))
        .set_pkey(PKey::DEFAULT)
        .set_mtu(Mtu::BYTES_1024)
        .set_packet_life(12)
}

fn other_port(port: PortId) -> PortId {
    PortId::new(port.node(), 3 - port.number())
}

impl End {
    fn new(world: &mut World, host: PortId, pd: Pd, name: u64) -> Self {
        let verbs = world.fabric.verbs(host);
        let cq = verbs.create_cq(2 * WINDOW as usize).unwrap();
        let config = QpConfig::new(QpType::Rc, pd, cq).with_send_depth(4).with_receive_depth(4);
        let qp = verbs.create_qp(&config).unwrap();
        let buffers =
            verbs.alloc_region(pd, 2 * WINDOW as usize * MESSAGE_LEN, Access::LOCAL_WRITE).unwrap();
        Self { name, qp, cq, buffers, is_established: false, sent: 0, acknowledged: 0, received: 0 }
    }

    fn free(self, world: &mut World, host: PortId) {
        let verbs = world.fabric.verbs(host);
        verbs.destroy_qp(self.qp).unwrap();
        verbs.destroy_cq(self.cq).unwrap();
        verbs.free_region(self.buffers).unwrap();
    }

    fn receive_buffer(&self, number: u64) -> Segment {
        self.buffers.segment((WINDOW + number % WINDOW) as usize * MESSAGE_LEN, MESSAGE_LEN as u32)
    }

    fn post_receive(&self, world: &mut World, host: PortId, number: u64) {
        let buffer = [self.receive_buffer(number)];
        world
            .fabric
            .verbs(host)
            .post_recv(self.qp, &[ReceiveWork::new(WorkId::new(number), &buffer)])
            .unwrap();
    }

    fn send(&mut self, world: &mut World, host: PortId) {
        if self.is_established && self.sent - self.acknowledged < WINDOW {
            let (text, offset) =
                (text(self.name, self.sent), (self.sent % WINDOW) as usize * MESSAGE_LEN);
            let (verbs, buffer) =
                (world.fabric.verbs(host), [self.buffers.segment(offset, text.len() as u32)]);
            verbs.write_region(self.buffers, offset, &text).unwrap();
            verbs.post_send(self.qp, &[SendWork::send(WorkId::new(self.sent), &buffer)]).unwrap();
            self.sent += 1;
        }
    }

    /// Checks what has completed, and says whether the QP still works.
    fn collect(&mut self, world: &mut World, host: PortId) -> bool {
        let mut done = [WorkCompletion::default()];
        while world.fabric.verbs(host).poll_cq(self.cq, &mut done).unwrap() == 1 {
            match (done[0].kind(), done[0].status()) {
                (Some(WorkKind::Receive), _) => {
                    let (mut got, offset) = (
                        vec![0; done[0].length() as usize],
                        self.receive_buffer(self.received).offset(),
                    );
                    world.fabric.verbs(host).read_region(self.buffers, offset, &mut got).unwrap();
                    assert!(
                        got == text(self.name, self.received),
                        "message {} is not whole or in turn",
                        self.received
                    );
                    self.post_receive(world, host, self.received + WINDOW);
                    self.received += 1;
                    world.count("messages");
                }
                (Some(_), _) => self.acknowledged += 1,
                (None, status) => {
                    assert!(
                        matches!(
                            status,
                            CompletionStatus::FLUSHED | CompletionStatus::RETRIES_EXCEEDED
                        ),
                        "{status}"
                    );
                    return false;
                }
            }
        }
        true
    }
}

impl Connections {
    pub(crate) fn new(world: &mut World) -> Self {
        let mut all = Self::default();
        world.hosts.into_iter().for_each(|host| all.start_on(world, host));
        all
    }

    /// For a host that has just been powered on.
    pub(crate) fn start_on(&mut self, world: &mut World, host: PortId) {
        self.ends.retain(|(other, _), _| *other != host);
        self.pds.insert(host, world.fabric.verbs(host).alloc_pd().unwrap());
        self.listeners.insert(host, world.fabric.cm(host).listen(SERVICE).unwrap());
    }

    fn new_end(&mut self, world: &mut World, host: PortId, name: u64) -> Option<End> {
        let count = self.ends.keys().filter(|(other, _)| *other == host).count();
        (count < MAX_ENDS_ON_A_HOST || world.faults_cleared)
            .then(|| End::new(world, host, self.pds[&host], name))
    }

    fn keep(&mut self, world: &mut World, host: PortId, id: CmId, end: End) {
        (0..WINDOW).for_each(|number| end.post_receive(world, host, number));
        assert!(self.ends.insert((host, id), end).is_none(), "an id came again");
    }

    fn connect(&mut self, world: &mut World, from: PortId, to: PortId) -> Option<(PortId, CmId)> {
        self.last_name += 1;
        let (host, name) = (PortId::new(from.node(), 1), self.last_name.to_be_bytes());
        let end = self.new_end(world, host, self.last_name)?;
        let paths =
            [path_between(world, from, to), path_between(world, other_port(from), other_port(to))];
        let request = Request::new(SERVICE, &paths[0])
            .alternate(&paths[1])
            .protected_every(ms(400))
            .response_timeout(14)
            .parameters(Parameters::new().private_data(&name));
        let (cm, driver) = world.fabric.cm_and_driver(host);
        match cm.connect(driver, end.qp, &request) {
            Ok(id) => {
                self.keep(world, host, id, end);
                Some((host, id))
            }
            Err(error) => {
                assert!(!world.faults_cleared, "{error}");
                end.free(world, host);
                None
            }
        }
    }

    pub(crate) fn act(&mut self, world: &mut World) {
        if world.one_in(15) {
            let (from, to) = (world.any_port(), world.any_port());
            self.connect(world, from, to);
        }
        for _ in 0..3 {
            let Some(key @ (host, id)) = world.pick(self.ends.keys().copied()) else { return };
            let choice = world.below(300);
            let (cm, driver) = world.fabric.cm_and_driver(host);
            match choice {
                0 => _ = cm.disconnect(id),
                1 => {
                    cm.destroy(id).unwrap();
                    self.ends.remove(&key).unwrap().free(world, host);
                }
                2..8 => {
                    let result = cm.migrate(driver, id);
                    world.trace(format_args!(
                        "connection {} at {host:?} is told to migrate: {result:?}",
                        self.ends[&key].name
                    ));
                }
                _ => self.ends.get_mut(&key).unwrap().send(world, host),
            }
        }
    }

    fn answer(&mut self, world: &mut World, host: PortId, id: CmId, name: u64) {
        let Some(end) = self.new_end(world, host, name) else {
            let cm = world.fabric.cm(host);
            // The peer may have given up already.
            return cm.reject(id, RejectReason::NO_QP, &[]).or_else(|_| cm.destroy(id)).unwrap();
        };
        let (cm, driver) = world.fabric.cm_and_driver(host);
        match cm.accept(driver, id, end.qp, &Parameters::new()) {
            Ok(()) => self.keep(world, host, id, end),
            Err(_) => {
                assert_eq!(cm.connection(id).unwrap().state(), ConnectionState::Idle);
                cm.destroy(id).unwrap();
                end.free(world, host);
            }
        }
    }

    pub(crate) fn take_events(&mut self, world: &mut World) {
        for host in world.hosts {
            while let Some(event) = world.fabric.cm(host).next_event() {
                let key = (host, event.id());
                if event.kind() == CmEventKind::Request {
                    let name = u64::from_be_bytes(*event.private_data().first_chunk().unwrap());
                    self.answer(world, host, event.id(), name);
                    continue;
                }
                let end = self.ends.get_mut(&key).expect("no event follows the last");
                world.trace(format_args!(
                    "connection {} at {host:?} {}: {}",
                    end.name,
                    end.qp.number(),
                    event.kind()
                ));
                match event.kind() {
                    CmEventKind::Established => {
                        assert!(!std::mem::replace(&mut end.is_established, true));
                        world.count("ends_established");
                    }
                    CmEventKind::Migrated => world.count("ends_migrated"),
                    CmEventKind::AlternateLoaded => world.count("ends_rearmed"),
                    _ => {}
                }
                if event.is_last() {
                    self.ends.remove(&key).unwrap().free(world, host);
                }
            }
            while world.fabric.verbs(host).poll_event().is_some() {}
        }
        for (&(host, id), end) in &mut self.ends {
            if !end.collect(world, host) && std::mem::take(&mut end.is_established) {
                world.trace(format_args!("connection {} at {host:?} has failed work", end.name));
                world.fabric.cm(host).disconnect(id).unwrap();
            }
        }
    }

    /// Picks out the connections that both ends still have, and adds a new one for each port.
    pub(crate) fn start_final_round(&mut self, world: &mut World) {
        let mut by_name = BTreeMap::<u64, Vec<_>>::new();
        for (&key @ (host, id), end) in &self.ends {
            let state = world.fabric.cm(host).connection(id).unwrap().state();
            assert_eq!(
                state,
                ConnectionState::Established,
                "connection {} never settled",
                end.name
            );
            by_name.entry(end.name).or_default().push((key, end.received));
        }
        self.survivors = by_name.into_values().filter(|ends| ends.len() == 2).flatten().collect();
        self.survivors.iter().for_each(|_| world.count("ends_that_outlived_a_storm"));
        self.end_half_open(world);
        for (from, to) in world.ports().into_iter().zip(world.ports().into_iter().rev()) {
            let key = self.connect(world, from, to).unwrap();
            self.survivors.insert(key, 0);
        }
        for _ in 0..2 {
            world.fabric.run_for(ms(1));
            self.take_events(world);
        }
        self.ends.iter_mut().for_each(|(&(host, _), end)| end.send(world, host));
    }

    /// A send ends a connection whose peer has forgotten it. Until then a REQ for a new QP with that
    /// peer's old number is rightly rejected as stale.
    fn end_half_open(&mut self, world: &mut World) {
        let half_open = self.ends.iter_mut().filter(|(key, _)| !self.survivors.contains_key(key));
        half_open.for_each(|(&(host, _), end)| end.send(world, host));
        for _ in 0..200 {
            if self.ends.keys().all(|key| self.survivors.contains_key(key)) {
                return;
            }
            world.fabric.run_for(ms(50));
            self.take_events(world);
        }
        panic!("a connection has outlived its peer");
    }

    pub(crate) fn check_final_round(&mut self, world: &mut World) {
        for (key @ (host, _), before) in &self.survivors {
            let end = self.ends.get(key).unwrap_or_else(|| panic!("{key:?} died in the calm"));
            assert!(
                end.received > *before && end.acknowledged == end.sent,
                "connection {} is stuck",
                end.name
            );
            let qp = world.fabric.verbs(*host).query_qp(end.qp).unwrap();
            assert_eq!(qp.state(), QpState::Rts);
            assert_ne!(
                qp.migration_state(),
                MigrationState::Migrated,
                "connection {} is unprotected",
                end.name
            );
        }
    }

    pub(crate) fn leave(&mut self, world: &mut World) {
        self.ends.keys().for_each(|&(host, id)| world.fabric.cm(host).disconnect(id).unwrap());
        self.listeners.iter().for_each(|(&host, &id)| world.fabric.cm(host).destroy(id).unwrap());
    }

    pub(crate) fn assert_gone(&self, world: &mut World) {
        assert!(self.ends.is_empty(), "a connection never ended");
        for (&host, &pd) in &self.pds {
            assert_eq!(world.fabric.cm(host).slots_in_use(), 0);
            world.fabric.verbs(host).dealloc_pd(pd).unwrap();
        }
    }
}
