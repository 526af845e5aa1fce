//! Two software HCAs that do any work, on a cable that changes, loses and repeats their packets.
//!
//! A changed packet gets right CRCs again, so that it reaches the transport.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_soft::ethernet::smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use hca_soft::ethernet::smoltcp::time::Instant as Timestamp;
use hca_soft::ethernet::{Ethernet, IpAddress};
use hca_soft::packet::{Crc32, Packet};
use hca_soft::{Hca, InfiniBand, Link, Phy, Tables};
use mad_core::driver::{Management, WorkId};
use mad_core::qp::*;
use mad_core::verbs::*;
use mad_core::wire::*;
use mad_core::{Instant, Route};

use crate::Edits;

const REGION_LEN: usize = 1024;
const SECRET: u8 = 0x5e;
const QKEY: QKey = QKey::new(7);

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    Post { side: bool, qp: u8, kind: u8, len: u16, flags: u8 },
    Receive { side: bool, qp: u8, len: u16 },
    Carry { side: bool, edits: Edits, cut: Option<u8>, copies: u8 },
    Frame { side: bool, bytes: Vec<u8> },
    Modify { side: bool, qp: u8, state: u8 },
    Room { side: bool, frames: u8 },
    Settle,
    Wait(u16),
}

/// Every ICRC is right.
struct Lenient;

impl Crc32 for Lenient {
    fn checksum(&mut self, _: &[u8], _: &[u8]) -> u32 {
        0
    }
}

#[derive(Default)]
struct Queues {
    sent: VecDeque<Vec<u8>>,
    arrived: VecDeque<Vec<u8>>,
    /// How many fewer frames than 255 fit in `sent`.
    shortage: u8,
}

#[derive(Clone, Default)]
struct Nic(Rc<RefCell<Queues>>, Vec<u8>);

impl Nic {
    fn has_room(&self) -> bool {
        self.0.borrow().sent.len() < usize::from(!self.0.borrow().shortage)
    }
}

impl Phy for Nic {
    fn is_up(&self) -> bool {
        true
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.1.resize(len, 0);
        self.has_room().then_some(&mut self.1)
    }

    fn transmit(&mut self, _: usize) -> bool {
        self.0.borrow_mut().sent.push_back(self.1.clone());
        true
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.1 = self.0.borrow_mut().arrived.pop_front()?;
        if let Ok(mut packet) = Packet::parse(&mut self.1) {
            packet.seal(&mut Lenient);
        }
        Some(&self.1)
    }
}

impl Device for Nic {
    type RxToken<'a> = &'a Self;
    type TxToken<'a> = &'a Self;

    fn receive(&mut self, _: Timestamp) -> Option<(&Self, &Self)> {
        self.1 = self.0.borrow_mut().arrived.pop_front()?;
        Some((self, self))
    }

    fn transmit(&mut self, _: Timestamp) -> Option<&Self> {
        self.has_room().then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

impl RxToken for &Nic {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(&self.1)
    }
}

impl TxToken for &Nic {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        let mut frame = vec![0; len];
        let result = build(&mut frame);
        self.0.borrow_mut().sent.push_back(frame);
        result
    }
}

pub(crate) fn run_infiniband(steps: Vec<Step>) {
    run(steps, |nic, side| {
        let mut link = InfiniBand::new(nic, Guid::new(u64::from(side + 1) << 8)).with_crc(Lenient);
        link.poll(Instant::ZERO);
        let mut info = link.port_info(1);
        link.set_port_info(
            1,
            info.set_lid(Lid::new(u16::from(side) + 1)).set_state(PortState::ACTIVE),
        );
        (link, Route::to(Lid::new(2 - u16::from(side))))
    });
}

pub(crate) fn run_roce(steps: Vec<Step>) {
    let is_ipv6 = steps.len().is_multiple_of(2);
    let ip = |side: u8| match is_ipv6 {
        true => IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, u16::from(side) + 1]),
        false => IpAddr::from([10, 0, 0, side + 1]),
    };
    run(steps, |nic, side| {
        let mut link = Ethernet::new(nic, [2, 0, 0, 0, 0, side]).with_crc(Lenient);
        link.set_addresses(&[IpAddress::new(ip(side), 24)]).unwrap();
        (link, Route::along(&PathRecord::ethernet(ip(side), ip(1 - side), Mtu::BYTES_256), 0))
    });
}

struct Node<L> {
    hca: Hca<L, Box<Tables<3, 100, 2>>, [u8; 2 * REGION_LEN + 8]>,
    nic: Nic,
    cq: Cq,
    qps: [Qp; 3],
    handle: AddressHandle,
    open: Region,
    /// It lies beside the other, and nothing may reach it.
    closed: Region,
    /// The work requests that have not been polled.
    posted: Vec<WorkId>,
}

impl<L: Link> Node<L> {
    /// Both nodes have the same seed, and so the same QP numbers and keys.
    fn new(link: L, nic: Nic, route: Route) -> Self {
        let mut hca = Hca::new(link, Box::new(Tables::EMPTY), [0; 2 * REGION_LEN + 8], 0);
        let (pd, cq) = (hca.alloc_pd().unwrap(), hca.create_cq(100).unwrap());
        let [open, closed] = [Access::all(), Access::NONE]
            .map(|access| hca.alloc_region(pd, REGION_LEN, access).unwrap());
        hca.write_region(closed, 0, &[SECRET; REGION_LEN]).unwrap();
        let qps = [QpType::Rc, QpType::Uc, QpType::Ud]
            .map(|kind| hca.create_qp(&QpConfig::new(kind, pd, cq)).unwrap());
        let ([reliable, unreliable, datagram], psn, mtu) =
            (qps, Psn::new(0xff_fffc), Mtu::BYTES_256);
        let (init, retries) =
            (rc::ResetToInit::new(1, 0, Access::all()).into(), RetryCount::new(3));
        for (qp, step) in [
            (reliable, init),
            (
                reliable,
                rc::InitToRtr::new(route, mtu, reliable.number(), psn, 2, RnrTimer::new(1)).into(),
            ),
            (
                reliable,
                rc::RtrToRts::new(psn, AckTimeout::new(8), retries, RnrRetryCount::new(3), 2)
                    .into(),
            ),
            (unreliable, init),
            (unreliable, uc::InitToRtr::new(route, mtu, unreliable.number(), psn).into()),
            (unreliable, uc::RtrToRts::new(psn).into()),
            (datagram, ud::ResetToInit::new(1, 0, QKEY).into()),
            (datagram, ud::InitToRtr::new().into()),
            (datagram, ud::RtrToRts::new(psn).into()),
        ] {
            hca.modify_qp(qp, &step).unwrap();
        }
        let handle = hca.create_ah(pd, 1, &route).unwrap();
        Self { hca, nic, cq, qps, handle, open, closed, posted: Vec::new() }
    }

    fn post(&mut self, id: WorkId, qp: Qp, kind: u8, len: u16, flags: u8) {
        let (part, old) = ([self.open.segment(0, u32::from(len) % 1025)], self.open.segment(8, 8));
        let remote = if flags & 0xf0 == 0xf0 { self.closed } else { self.open }.remote();
        let work = match kind % 7 {
            _ if qp.qp_type() == QpType::Ud => {
                SendWork::send(id, &part).to(Datagram::new(self.handle, qp.number(), QKEY))
            }
            0 => SendWork::send(id, &part),
            1 => SendWork::send(id, &part).with_immediate(1),
            2 => SendWork::write(id, &part, remote),
            3 => SendWork::write(id, &part, remote).with_immediate(1),
            4 => SendWork::read(id, &part, remote),
            5 => SendWork::fetch_add(id, &old, remote, 1),
            _ => SendWork::compare_swap(id, &old, remote, 0, 1),
        };
        self.posted.extend(self.hca.post_send(qp, &[work.with_fenced(flags & 1 != 0)]).map(|_| id));
    }

    fn poll(&mut self, now: Instant) {
        assert!((0..1000).any(|_| self.hca.poll(now) == 0), "it is never idle");
        let mut batch = [WorkCompletion::default(); 100];
        let count = self.hca.poll_cq(self.cq, &mut batch).unwrap();
        for done in &batch[..count] {
            let place = self.posted.iter().position(|&id| id == done.id());
            self.posted.swap_remove(place.expect("a work request ends once"));
        }
    }
}

fn carry<L>(
    nodes: &[Node<L>; 2],
    side: bool,
    copies: u8,
    edit: impl FnOnce(&mut Vec<u8>),
) -> Option<()> {
    let mut frame = nodes[usize::from(side)].nic.0.borrow_mut().sent.pop_front()?;
    edit(&mut frame);
    let arrived = &mut nodes[usize::from(!side)].nic.0.borrow_mut().arrived;
    arrived.extend(std::iter::repeat_n(frame, copies.into()));
    Some(())
}

fn run<L: Link>(steps: Vec<Step>, make: impl Fn(Nic, u8) -> (L, Route)) {
    let mut nodes = [0, 1].map(|side| {
        let nic = Nic::default();
        let (link, route) = make(nic.clone(), side);
        Node::new(link, nic, route)
    });
    let (mut now, qps) = (Instant::ZERO, nodes[0].qps);
    let qp_of = |number: u8| qps[usize::from(number % 5).saturating_sub(2)];
    for (id, step) in (0..).map(WorkId::new).zip(steps) {
        match step {
            Step::Post { side, qp, kind, len, flags } => {
                nodes[usize::from(side)].post(id, qp_of(qp), kind, len, flags);
            }
            Step::Receive { side, qp, len } => {
                let node = &mut nodes[usize::from(side)];
                let part = [node.open.segment(0, u32::from(len).min(1024))];
                node.posted.extend(
                    node.hca.post_recv(qp_of(qp), &[ReceiveWork::new(id, &part)]).map(|_| id),
                );
            }
            Step::Carry { side, edits, cut, copies } => {
                carry(&nodes, side, copies % 3, |frame| {
                    edits.apply(frame);
                    frame.truncate(cut.map_or(usize::MAX, usize::from));
                });
            }
            Step::Frame { side, bytes } => {
                nodes[usize::from(side)].nic.0.borrow_mut().arrived.push_back(bytes);
            }
            Step::Modify { side, qp, state } => {
                let (hca, states) = (
                    &mut nodes[usize::from(side)].hca,
                    [QpState::Sqd, QpState::Rts, QpState::Error],
                );
                hca.query_qp(qp_of(qp)).unwrap();
                let _ = hca.modify_qp(
                    qp_of(qp),
                    &QpAttributes::new().state(states[usize::from(state % 3)]),
                );
            }
            Step::Room { side, frames } => {
                nodes[usize::from(side)].nic.0.borrow_mut().shortage = !(frames % 8);
            }
            Step::Settle => [false, true]
                .into_iter()
                .for_each(|side| while carry(&nodes, side, 1, |_| {}).is_some() {}),
            Step::Wait(micros) => now += Duration::from_micros(micros.into()),
        }
        nodes.iter_mut().for_each(|node| node.poll(now));
    }
    for node in &mut nodes {
        qps.iter().for_each(|&qp| node.hca.modify_qp(qp, &ToError::new().into()).unwrap());
        node.poll(now);
        assert_eq!(node.posted, [], "each work request ends");
        assert!(node.hca.region_bytes(node.closed).unwrap().iter().all(|&byte| byte == SECRET));
        node.hca.free_region(node.open).unwrap();
    }
}
