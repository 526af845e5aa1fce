//! The dispatcher's cost for one request and its response, with many others open.
//!
//! Each trip sends a request, polls to post it, has the device complete it and answer a random open
//! request, polls again and takes the events. Timeouts are mixed, and one trip in sixteen cancels
//! instead of answering. The count includes this loop and a device that only copies.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
mod measure;

use std::hint::black_box;
use std::time::Duration;

use mad_core::driver::*;
use mad_core::qp::QpAttributes;
use mad_core::wire::*;
use mad_core::*;

const OPEN_REQUESTS: [usize; 3] = [16, 1024, 65_536];
const MOST_INSTRUCTIONS: u64 = 1500;
const COUNTED_TRIPS: u64 = 100_000;
const TIMED_TRIPS: u64 = 2_000_000;

/// Completes each send at the next poll.
struct Copier {
    receive_id: WorkId,
    sent: Option<WorkId>,
    ring: [u8; Mad::LEN],
    /// The TID of the request to answer at the next poll.
    answer: Option<u64>,
    response: Mad,
}

impl Driver for Copier {
    fn open_port(&mut self, _: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        Ok(OpenedPort::new(depths))
    }

    fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
        Ok(PortAttributes::new(PortState::ACTIVE))
    }

    fn close_port(&mut self, _: u8) {}

    fn modify_qp(&mut self, _: MadQp, _: &QpAttributes) -> Result<(), DriverError> {
        Ok(())
    }

    fn post_send(&mut self, _: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        self.ring.copy_from_slice(sends[0].payload());
        self.sent = Some(sends[0].id());
        Ok(1)
    }

    fn post_recv(&mut self, _: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.receive_id = ids[0];
        Ok(ids.len())
    }

    fn poll_cq(&mut self, _: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        if let Some(id) = self.sent.take() {
            batch.push(Completion::sent(id));
        }
        if let Some(tid) = self.answer.take() {
            let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, Lid::new(2), Qpn::GSI);
            let buffer = batch.push(Completion::received(self.receive_id, info)).unwrap();
            buffer[Grh::LEN..].copy_from_slice(self.response.set_tid(tid).as_bytes());
        }
        Ok(())
    }
}

/// Runs the trips, and gives the time that they took.
fn run(open_requests: usize, trips: u64) -> Duration {
    let request = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    let response = request.response(Status::OK);
    let device = &mut Copier {
        receive_id: WorkId::default(),
        sent: None,
        ring: [0; _],
        answer: None,
        response,
    };
    let limits = Limits::DEFAULT.with_sends(open_requests + 1);
    let mut port =
        Port::open(Instant::ZERO, device, PortConfig::new(1, limits), vec![0; limits.arena_len()])
            .unwrap();
    let agent = port.register(Registration::gsi()).unwrap();
    let options = [1, 2, 5, 10, 20, 50, 100, 200].map(|minutes| {
        SendOptions::to(Address::gsi(Lid::new(2))).timeout(Duration::from_secs(60 * minutes))
    });

    let (mut open, mut random, mut answered) = (Vec::new(), 1u64, 0);
    let mut start = std::time::Instant::now();
    for trip in 0..open_requests as u64 + trips {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let now = Instant::from_nanos(trip * 100);
        let id = port.send(agent, &request, options[(random >> 61) as usize]).unwrap();
        port.poll(now, device, 16);
        let newest = (id, u64::from_be_bytes(device.ring[8..16].try_into().unwrap()));
        if open.len() < open_requests {
            open.push(newest);
            start = std::time::Instant::now();
        } else {
            let (id, tid) =
                std::mem::replace(&mut open[(random >> 32) as usize & (open_requests - 1)], newest);
            match trip % 16 {
                0 => port.cancel(id).unwrap(),
                _ => device.answer = Some(tid),
            }
        }
        port.poll(now, device, 16);
        while let Some(event) = &port.next_event(agent) {
            answered += u64::from(matches!(black_box(event), Event::Received(_)));
        }
    }
    assert_eq!((answered, port.open_sends()), (trips - trips / 16, open_requests));
    start.elapsed()
}

fn instructions(open_requests: usize, trips: u64) -> u64 {
    measure::instructions(&["run", &open_requests.to_string(), &trips.to_string()])
}

fn main() {
    if let [_, mode, open_requests, trips] = &std::env::args().collect::<Vec<_>>()[..]
        && mode == "run"
    {
        run(open_requests.parse().unwrap(), trips.parse().unwrap());
        return;
    }
    println!("One request and its response\n");
    println!("open requests  instructions  ratio  nanoseconds  ratio");
    let mut first = None;
    for open in OPEN_REQUESTS {
        // The difference of two runs leaves out starting up and opening the requests.
        let counted = (instructions(open, 2 * COUNTED_TRIPS) - instructions(open, COUNTED_TRIPS))
            / COUNTED_TRIPS;
        let nanos = run(open, TIMED_TRIPS).as_nanos() as f64 / TIMED_TRIPS as f64;
        let (base_count, base_nanos) = *first.get_or_insert((counted, nanos));
        let (by_count, by_time) = (counted as f64 / base_count as f64, nanos / base_nanos);
        println!("{open:>13}  {counted:>12}  {by_count:>5.2}  {nanos:>11.0}  {by_time:>5.2}");
        assert!(counted <= MOST_INSTRUCTIONS, "a trip may take {MOST_INSTRUCTIONS} instructions");
    }
}
