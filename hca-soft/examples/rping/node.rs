//! An endpoint with one RC connection: the HCA, the CM, and the loop that polls them.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use hca_soft::ethernet::Ethernet;
use hca_soft::{Hca, Tables};
use mad_core::cm::{Cm, CmEvent, CmEventKind, CmId, CmSlot, Listen, Parameters, Request};
use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::*;
use mad_core::{Instant, Limits, Port, PortConfig};

use crate::interface::Nic;

pub(crate) const MESSAGE_LEN: usize = 16;
const LIMITS: Limits = Limits::SMALL.with_receives(8);
const ALL_ACCESS: Access =
    Access::LOCAL_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);
const SEND: WorkId = WorkId::new(0);
const RECEIVE: WorkId = WorkId::new(1);

type Arena = [u8; LIMITS.arena_len()];

pub(crate) struct Node<N> {
    hca: Hca<Ethernet<N>, Box<Tables<1, 33, 3>>, Vec<u8>>,
    port: Port<Arena>,
    cm: Cm<[CmSlot; 2]>,
    started: std::time::Instant,
    pd: Pd,
    cq: Cq,
    qp: Qp,
    inbox: Region,
    connection: Option<CmId>,
    /// A message that came while a send was awaited.
    has_message: bool,
}

impl<N: Nic> Node<N> {
    pub(crate) fn start(link: Ethernet<N>) -> Result<Self> {
        let seed = RandomState::new().hash_one(());
        let mut hca = Hca::new(link, Box::new(Tables::EMPTY), vec![0; 256 << 10], seed as u32);
        let (config, arena) = (PortConfig::new(1, LIMITS), [0; LIMITS.arena_len()]);
        let mut port = Port::open(Instant::ZERO, &mut hca, config, arena)?;
        let mut cm = Cm::without_failover([CmSlot::EMPTY; 2], seed);
        cm.attach(&mut port, &mut hca)?;

        let (pd, cq) = (hca.alloc_pd()?, hca.create_cq(32)?);
        let qp = hca.create_qp(&QpConfig::new(QpType::Rc, pd, cq).with_max_inline(MESSAGE_LEN))?;
        let inbox = hca.alloc_region(pd, MESSAGE_LEN, Access::LOCAL_WRITE)?;
        let started = std::time::Instant::now();
        Ok(Self { hca, port, cm, started, pd, cq, qp, inbox, connection: None, has_message: false })
    }

    /// Polls until `probe` has an answer, and sleeps while there is nothing to do.
    fn wait<T>(&mut self, mut probe: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        loop {
            let now = Instant::ZERO + self.started.elapsed();
            let work = self.hca.poll(now)
                + self.port.poll(now, &mut self.hca, 16)
                + self.cm.poll(now, &mut self.port, &mut self.hca, 16);
            if let Some(answer) = probe(self)? {
                return Ok(answer);
            }
            if work == 0 {
                let deadlines =
                    [self.hca.next_deadline(), self.port.next_deadline(), self.cm.next_deadline()];
                let pause = deadlines.into_iter().flatten().min().map(|at| at.since(now));
                self.hca.link().device().wait(pause)?;
            }
        }
    }

    fn event(&mut self, wanted: CmEventKind) -> Result<CmEvent> {
        self.wait(|node| match node.cm.next_event() {
            Some(event) if event.kind() == wanted => Ok(Some(event)),
            Some(event) if event.kind() != CmEventKind::Delayed => bail!("{}", event.kind()),
            _ => Ok(None),
        })
    }

    pub(crate) fn connect(&mut self, server: SocketAddr) -> Result<()> {
        let (own, path) = self.wait(|node| match node.hca.link_mut().resolve(server.ip()) {
            Err(DriverError::Again) => Ok(None),
            found => Ok(Some(found?)),
        })?;
        let request = Request::ip(SocketAddr::new(own, 49152), server, &path);
        self.connection = Some(self.cm.connect(&mut self.hca, self.qp, &request)?);
        self.post_receive()?;
        self.event(CmEventKind::Established).map(drop)
    }

    pub(crate) fn accept(&mut self, own: SocketAddr) -> Result<()> {
        let listener = self.cm.listen(Listen::ip(own))?;
        let id = self.event(CmEventKind::Request)?.id();
        self.cm.accept(&mut self.hca, id, self.qp, &Parameters::new())?;
        self.cm.destroy(listener)?;
        self.connection = Some(id);
        self.post_receive()?;
        self.event(CmEventKind::Established).map(drop)
    }

    pub(crate) fn disconnect(&mut self) -> Result<()> {
        let Some(id) = self.connection.take() else { return Ok(()) };
        self.cm.disconnect(id)?;
        self.event(CmEventKind::Disconnected).map(drop)
    }

    pub(crate) fn verbs(&mut self) -> &mut dyn Verbs {
        &mut self.hca
    }

    /// Memory that the peer may read and write.
    pub(crate) fn region(&mut self, len: usize) -> Result<Region> {
        Ok(self.hca.alloc_region(self.pd, len, ALL_ACCESS)?)
    }

    pub(crate) fn contents(&mut self, region: Region) -> Result<Vec<u8>> {
        let mut bytes = vec![0; region.size()];
        self.hca.read_region(region, 0, &mut bytes)?;
        Ok(bytes)
    }

    fn post_receive(&mut self) -> Result<()> {
        self.hca.post_recv(self.qp, &[ReceiveWork::new(RECEIVE, &[self.inbox.all()])])?;
        Ok(())
    }

    /// The id of the next completion; `None` if it was flushed because the peer has disconnected.
    fn complete(&mut self) -> Result<Option<WorkId>> {
        let mut batch = [WorkCompletion::default()];
        self.wait(|node| Ok((node.hca.poll_cq(node.cq, &mut batch)? == 1).then_some(())))?;
        let [done] = batch;
        if done.status() == CompletionStatus::FLUSHED {
            if self.connection.take().is_some() {
                self.event(CmEventKind::Disconnected)?;
            }
            return Ok(None);
        }
        ensure!(done.status() == CompletionStatus::SUCCESS, "{}", done.status());
        self.has_message |= done.id() == RECEIVE;
        Ok(Some(done.id()))
    }

    /// Posts a work request, and waits for its end or the connection's.
    pub(crate) fn run(&mut self, work: SendWork<'_>) -> Result<()> {
        self.hca.post_send(self.qp, &[work])?;
        while self.complete()? == Some(RECEIVE) {}
        Ok(())
    }

    pub(crate) fn send(&mut self, message: &[u8]) -> Result<()> {
        self.run(SendWork::send(SEND, Payload::Inline(message)))
    }

    /// `None` once the peer has disconnected.
    pub(crate) fn receive(&mut self) -> Result<Option<[u8; MESSAGE_LEN]>> {
        while !std::mem::take(&mut self.has_message) {
            if self.connection.is_none() || self.complete()?.is_none() {
                return Ok(None);
            }
        }
        let message = self.hca.region_bytes(self.inbox)?.try_into()?;
        self.post_receive().map(|()| Some(message))
    }
}
