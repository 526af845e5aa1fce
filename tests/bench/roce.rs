//! Two RoCE endpoints on one core, against merely copying and CRC-ing the same bytes at both ends.

#[expect(dead_code, reason = "each benchmark uses a part")]
mod measure;

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;

use hca_soft::ethernet::smoltcp::phy::{self, Device, DeviceCapabilities};
use hca_soft::ethernet::smoltcp::time::Instant as Timestamp;
use hca_soft::ethernet::{Ethernet, IpAddress};
use hca_soft::packet::{Crc32, SoftCrc};
use hca_soft::{Hca, Tables};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::*;
use mad_core::verbs::*;
use mad_core::{Instant, Route};

use self::measure::Target;

const MTU: usize = 4096;
const FRAME_LEN: usize = MTU + 128;
const RING_LEN: usize = 64;
const MESSAGE_LEN: usize = 1 << 20;
const MESSAGES: usize = 200;
const ID: WorkId = WorkId::new(0);

/// A NIC's ring of buffers, which the sender fills and the receiver reads in place.
struct Ring {
    frames: Vec<([u8; FRAME_LEN], usize)>,
    written: usize,
    read: usize,
}

#[derive(Clone)]
struct Wire(Rc<RefCell<Ring>>);

impl Wire {
    fn new() -> Self {
        Self(Rc::new(
            Ring { frames: vec![([0; FRAME_LEN], 0); RING_LEN], written: 0, read: 0 }.into(),
        ))
    }

    fn len(&self) -> usize {
        self.0.borrow().written - self.0.borrow().read
    }
}

impl phy::RxToken for &Wire {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        let ring = &mut *self.0.borrow_mut();
        let (frame, len) = &ring.frames[ring.read % RING_LEN];
        ring.read += 1;
        take(&frame[..*len])
    }
}

impl phy::TxToken for &Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        let ring = &mut *self.0.borrow_mut();
        let (frame, used) = &mut ring.frames[ring.written % RING_LEN];
        (ring.written, *used) = (ring.written + 1, len);
        build(&mut frame[..len])
    }
}

struct Nic {
    incoming: Wire,
    outgoing: Wire,
}

impl Device for Nic {
    type RxToken<'a> = &'a Wire;
    type TxToken<'a> = &'a Wire;

    fn receive(&mut self, _: Timestamp) -> Option<(&Wire, &Wire)> {
        (self.incoming.len() != 0).then_some((&self.incoming, &self.outgoing))
    }

    fn transmit(&mut self, _: Timestamp) -> Option<&Wire> {
        (self.outgoing.len() < RING_LEN).then_some(&self.outgoing)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = FRAME_LEN;
        capabilities
    }
}

struct End {
    hca: Hca<Ethernet<Nic>, Box<Tables<1, 33, 1>>, Vec<u8>>,
    qp: Qp,
    cq: Cq,
    region: Region,
}

fn connect() -> [End; 2] {
    let (wires, address) = ([Wire::new(), Wire::new()], |side| [10, 0, 0, 1 + side as u8].into());
    let mut ends = [0, 1].map(|side: usize| {
        let nic = Nic { incoming: wires[side].clone(), outgoing: wires[1 - side].clone() };
        let mut link = Ethernet::new(nic, [2, 0, 0, 0, 0, side as u8]);
        link.set_addresses(&[IpAddress::new(address(side), 24)]).unwrap();
        let mut hca = Hca::new(link, Box::new(Tables::EMPTY), vec![0; MESSAGE_LEN + 8], 0);
        let (pd, cq) = (hca.alloc_pd().unwrap(), hca.create_cq(32).unwrap());
        let qp = hca.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
        End { region: hca.alloc_region(pd, MESSAGE_LEN, Access::all()).unwrap(), hca, qp, cq }
    });
    for side in [0, 1] {
        let path = mad_core::wire::PathRecord::ethernet(
            address(side),
            address(1 - side),
            ends[side].hca.limits().max_mtu(),
        );
        assert_eq!(path.mtu().bytes(), Some(MTU));
        let (psn, peer, end) = (Psn::new(0), ends[1 - side].qp.number(), &mut ends[side]);
        for step in [
            rc::ResetToInit::new(1, 0, Access::REMOTE_WRITE).into(),
            rc::InitToRtr::new(Route::along(&path, 0), path.mtu(), peer, psn, 0, RnrTimer::new(12))
                .into(),
            rc::RtrToRts::new(
                psn,
                AckTimeout::new(17),
                RetryCount::new(7),
                RnrRetryCount::new(7),
                0,
            )
            .into(),
        ] {
            end.hca.modify_qp(end.qp, &step).unwrap();
        }
    }
    ends
}

fn take_completion(end: &mut End) -> bool {
    let mut batch = [WorkCompletion::default()];
    let count = end.hca.poll_cq(end.cq, &mut batch).unwrap();
    assert_eq!(batch[0].status(), CompletionStatus::SUCCESS);
    count == 1
}

fn run([near, far]: &mut [End; 2], work: SendWork<'_>) {
    near.hca.post_send(near.qp, &[work]).unwrap();
    near.hca.poll(Instant::ZERO);
    loop {
        far.hca.poll(Instant::ZERO);
        near.hca.poll(Instant::ZERO);
        if take_completion(near) {
            return;
        }
    }
}

fn small_sends(count: usize) {
    let mut ends = connect();
    let [source, sink] = ends.each_ref().map(|end| [end.region.segment(0, 64)]);
    for _ in 0..count {
        ends[1].hca.post_recv(ends[1].qp, &[ReceiveWork::new(ID, &sink)]).unwrap();
        run(&mut ends, SendWork::send(ID, &source));
        assert!(take_completion(&mut ends[1]));
    }
}

/// Each piece is copied into the ring and CRC-ed, and then CRC-ed and copied out.
fn copy_and_crc(source: &[u8], wire: &Wire, sink: &mut [u8]) {
    let frames = &mut wire.0.borrow_mut().frames;
    for (from, into) in source.chunks(RING_LEN * MTU).zip(sink.chunks_mut(RING_LEN * MTU)) {
        for (piece, (frame, _)) in from.chunks(MTU).zip(frames.iter_mut()) {
            frame[..MTU].copy_from_slice(piece);
            black_box(SoftCrc.checksum(&[], &frame[..MTU]));
        }
        for (piece, (frame, _)) in into.chunks_mut(MTU).zip(frames.iter()) {
            black_box(SoftCrc.checksum(&[], &frame[..MTU]));
            piece.copy_from_slice(&frame[..MTU]);
        }
    }
    black_box(sink);
}

/// In GB/s.
fn rate(mut transfer: impl FnMut()) -> f64 {
    let start = measure::cpu_seconds(std::process::id());
    (0..MESSAGES).for_each(|_| transfer());
    (MESSAGES * MESSAGE_LEN) as f64 / (measure::cpu_seconds(std::process::id()) - start) / 1e9
}

fn main() {
    if let Some(count) = std::env::args().nth(1).and_then(|count| count.parse().ok()) {
        return small_sends(count);
    }
    let (mut ends, wire) = (connect(), Wire::new());
    let (source, mut sink): (Vec<_>, _) =
        ((0..MESSAGE_LEN).map(|at| (at % 251) as u8).collect(), vec![0; MESSAGE_LEN]);
    ends[0].hca.write_region(ends[0].region, 0, &source).unwrap();
    let (all, remote) = ([ends[0].region.all()], ends[1].region.remote());
    let mut round = || {
        [
            rate(|| run(&mut ends, SendWork::write(ID, &all, remote))),
            rate(|| copy_and_crc(&source, &wire, &mut sink)),
        ]
    };
    let rounds = [(); 7].map(|()| round());
    sink.fill(0);
    ends[1].hca.read_region(ends[1].region, 0, &mut sink).unwrap();
    assert!(sink == source);

    let median = |figure: fn(&[f64; 2]) -> f64| measure::median(rounds.iter().map(figure));
    println!("RDMA writes of 1 MiB at MTU 4096, GB/s  {:>7.2}", median(|it| it[0]));
    println!("Copy and CRC at both ends, GB/s         {:>7.2}", median(|it| it[1]));
    println!(
        "Their ratio                             {}",
        Target::AtLeast(0.5).judge(median(|it| it[0] / it[1]))
    );
    let instructions = measure::instructions(&["2000"]) - measure::instructions(&["1000"]);
    println!("Instructions at both ends for a 64-byte send and its ACK: {}", instructions / 1000);
}
