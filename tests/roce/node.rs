//! RoCE nodes on a simulated Ethernet, and the loop that runs them.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use hca_sim::ethernet::{Lan, Nic};
use hca_soft::ethernet::{Ethernet, IpAddress};
use hca_soft::{Hca, Tables};
use mad_core::cm::{Cm, CmEvent, CmEventKind, CmId, CmSlot, Parameters, Request};
use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::sa::SaSlot;
use mad_core::verbs::*;
use mad_core::wire::PathRecord;
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};

pub(crate) const ID: WorkId = WorkId::new(0);
const ALL_ACCESS: Access = Access::all();
const PATIENCE: Duration = Duration::from_secs(240);

pub(crate) type Link = Ethernet<Nic, Vec<u8>>;
type NodeStack = Stack<Vec<u8>, [StackPort<Vec<u8>>; 1], [SaSlot; 0], Vec<CmSlot>>;

pub(crate) struct Node {
    pub(crate) hca: Hca<Link, Box<Tables<64, 2200, 128>>, Vec<u8>>,
    pub(crate) stack: NodeStack,
    pub(crate) pd: Pd,
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn mac(number: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, number]
}

/// Host `number` is 10.0.0.N and fd00::N, and 10.0.7.N on VLAN 7.
pub(crate) fn link(lan: &Lan, number: u8, mtu: usize) -> Link {
    let mut link = Ethernet::new(lan.nic(mac(number), mtu), mac(number)).sharing(Vec::new());
    let address = |prefix, len| IpAddress::new(ip(&format!("{prefix}{number}")), len);
    let addresses = [address("10.0.0.", 24), address("fd00::", 64), address("10.0.7.", 24).vlan(7)];
    link.set_addresses(&addresses).unwrap();
    link
}

/// What runs beside the nodes. It gives its next deadline.
pub(crate) type Task = Box<dyn FnMut(Instant) -> Option<Instant>>;

pub(crate) struct Net {
    pub(crate) lan: Lan,
    pub(crate) now: Instant,
    pub(crate) tasks: Vec<Task>,
    /// If time is the wall's, when it began.
    pub(crate) started: Option<std::time::Instant>,
    nodes: Vec<Rc<RefCell<Node>>>,
}

/// A queue pair with a completion queue and memory of its own.
#[derive(Clone)]
pub(crate) struct End {
    pub(crate) node: Rc<RefCell<Node>>,
    pub(crate) qp: Qp,
    pub(crate) cq: Cq,
    pub(crate) region: Region,
}

impl Net {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            lan: Lan::new(seed),
            now: Instant::ZERO,
            tasks: Vec::new(),
            started: None,
            nodes: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, link: Link) -> Rc<RefCell<Node>> {
        let seed = self.nodes.len() as u64 + self.now.as_nanos();
        let mut hca = Hca::new(link, Box::new(Tables::EMPTY), vec![0; 4 << 20], seed as u32);
        let limits = Limits::SMALL.with_receives(8);
        let port = StackPort::ethernet(PortConfig::new(1, limits), vec![0; limits.arena_len()]);
        let slots = std::iter::repeat_with(|| CmSlot::EMPTY).take(128).collect();
        let mut stack = Stack::new([port]).with_cm(Cm::without_failover(slots, seed));
        stack.open(self.now, &mut hca).unwrap();
        let node = Rc::new(RefCell::new(Node { pd: hca.alloc_pd().unwrap(), hca, stack }));
        self.nodes.push(node.clone());
        self.turn();
        node
    }

    /// Polls everything once, and says when to do so again.
    fn turn(&mut self) -> Option<Instant> {
        let (now, mut deadlines) = (self.now, Vec::new());
        for node in &self.nodes {
            let Node { hca, stack, .. } = &mut *node.borrow_mut();
            let work = hca.poll(now) + stack.poll(now, hca, 16);
            deadlines.extend([
                hca.next_deadline(),
                stack.next_deadline(),
                (work != 0).then_some(now),
            ]);
        }
        deadlines.extend(self.tasks.iter_mut().map(|task| task(now)));
        deadlines.into_iter().flatten().min()
    }

    /// Runs until `probe` has an answer. Simulated time moves only to a deadline that was asked for.
    #[track_caller]
    pub(crate) fn wait<T>(&mut self, mut probe: impl FnMut() -> Option<T>) -> T {
        let end = self.now + PATIENCE;
        while self.now < end {
            self.turn();
            if let Some(answer) = probe() {
                return answer;
            }
            let asked = self.turn().into_iter().chain(self.lan.next_deadline()).min();
            if let Some(answer) = probe() {
                return answer;
            }
            self.now = match self.started {
                Some(started) => {
                    let pause = asked.map_or(Duration::MAX, |at| at.since(self.now));
                    std::thread::sleep(pause.min(Duration::from_millis(1)));
                    Instant::ZERO + started.elapsed()
                }
                // A NIC's clock has whole microseconds.
                None => {
                    let at = asked.expect("nothing more will happen").max(self.now);
                    Instant::from_nanos(at.as_nanos().next_multiple_of(1000))
                }
            };
        }
        panic!("gave up waiting");
    }

    #[track_caller]
    pub(crate) fn event(&mut self, node: &RefCell<Node>) -> CmEvent {
        let is_news = |event: &CmEvent| {
            !matches!(event.kind(), CmEventKind::Delayed | CmEventKind::TimewaitEnded)
        };
        self.wait(|| std::iter::from_fn(|| node.borrow_mut().stack.cm().next_event()).find(is_news))
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, node: &RefCell<Node>, kind: CmEventKind) -> CmEvent {
        let event = self.event(node);
        assert_eq!(event.kind(), kind);
        event
    }

    #[track_caller]
    pub(crate) fn resolve(
        &mut self,
        node: &RefCell<Node>,
        host: IpAddr,
    ) -> Result<(SocketAddr, PathRecord), DriverError> {
        let resolve = || node.borrow_mut().hca.link_mut().resolve(host);
        let (own, path) =
            self.wait(|| Some(resolve()).filter(|found| *found != Err(DriverError::Again)))?;
        Ok((SocketAddr::new(own, 50_000), path))
    }

    /// Sends the REQ.
    #[track_caller]
    pub(crate) fn call(&mut self, end: &End, server: SocketAddr, data: &[u8]) -> CmId {
        let (own, path) = self.resolve(&end.node, server.ip()).unwrap();
        let request =
            Request::ip(own, server, &path).parameters(Parameters::new().private_data(data));
        let Node { hca, stack, .. } = &mut *end.node.borrow_mut();
        stack.cm().connect(hca, end.qp, &request).unwrap()
    }

    #[track_caller]
    pub(crate) fn completion(&mut self, end: &End) -> WorkCompletion {
        let mut batch = [WorkCompletion::default()];
        self.wait(|| {
            (end.node.borrow_mut().hca.poll_cq(end.cq, &mut batch).unwrap() == 1).then_some(())
        });
        batch[0]
    }

    #[track_caller]
    pub(crate) fn succeed(&mut self, end: &End) -> WorkCompletion {
        let done = self.completion(end);
        assert_eq!(done.status(), CompletionStatus::SUCCESS);
        done
    }
}

impl End {
    pub(crate) fn new(node: &Rc<RefCell<Node>>, qp_type: QpType, len: usize) -> Self {
        let Node { hca, pd, .. } = &mut *node.borrow_mut();
        let (cq, region) =
            (hca.create_cq(32).unwrap(), hca.alloc_region(*pd, len, ALL_ACCESS).unwrap());
        Self {
            node: node.clone(),
            qp: hca.create_qp(&QpConfig::new(qp_type, *pd, cq)).unwrap(),
            cq,
            region,
        }
    }

    pub(crate) fn accept(&self, request: CmId) {
        let Node { hca, stack, .. } = &mut *self.node.borrow_mut();
        stack.cm().accept(hca, request, self.qp, &Parameters::new()).unwrap();
    }

    /// Brings a UD QP to RTS.
    pub(crate) fn ready(&self, qkey: mad_core::wire::QKey) {
        use mad_core::qp::{Psn, ud};
        for step in [
            ud::ResetToInit::new(1, 0, qkey).into(),
            ud::InitToRtr::new().into(),
            ud::RtrToRts::new(Psn::new(0)).into(),
        ] {
            self.node.borrow_mut().hca.modify_qp(self.qp, &step).unwrap();
        }
    }

    #[track_caller]
    pub(crate) fn post(&self, work: SendWork<'_>) {
        self.node.borrow_mut().hca.post_send(self.qp, &[work]).unwrap();
    }

    #[track_caller]
    pub(crate) fn post_receive(&self) {
        self.node
            .borrow_mut()
            .hca
            .post_recv(self.qp, &[ReceiveWork::new(ID, &[self.region.all()])])
            .unwrap();
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        self.node.borrow_mut().hca.write_region(self.region, 0, bytes).unwrap();
    }

    pub(crate) fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.region.size()];
        self.node.borrow_mut().hca.read_region(self.region, 0, &mut bytes).unwrap();
        bytes
    }
}

/// The frames of a capture.
pub(crate) fn frames(capture: &std::path::Path) -> Vec<Vec<u8>> {
    let mut reader =
        pcap_file::pcap::PcapReader::new(std::fs::File::open(capture).unwrap()).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data().to_vec())).collect()
}
