//! The instructions that RMPP and the CM take at one size and at ten times it.
//!
//! Both ends and the fabric between them are counted. A run of size zero is taken off, which
//! leaves out starting up.

#[expect(dead_code, reason = "each benchmark uses a part")]
mod measure;

use std::time::Duration;

use hca_sim::Fabric;
use hca_sim::topology::{PortId, Topology};
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::qp::QpType;
use mad_core::verbs::QpConfig;
use mad_core::wire::{AttributeId, Class, Mad, Method, ServiceId};
use mad_core::{Address, Event, Limits, Registration, SendOptions};

use self::measure::Target;

/// Linear, with a tenth to spare for trees that get deeper.
const LINEAR: Target = Target::AtMost(11.0);
const PATIENCE: Duration = Duration::from_secs(10);

struct Workload {
    name: &'static str,
    size: usize,
    run: fn(usize),
}

const WORKLOADS: [Workload; 3] = [
    Workload { name: "RMPP, bytes in a message", size: 400_000, run: |bytes| transfer(1, bytes) },
    Workload { name: "RMPP, messages at once", size: 100, run: |count| transfer(count, 2000) },
    Workload { name: "CM, connections at once", size: 1000, run: connect },
];

fn two_hosts() -> (Fabric, [PortId; 2]) {
    let mut fabric = Fabric::new(Topology::fat_tree(3).unwrap(), 1);
    fabric.bring_up().unwrap();
    let hosts = ["host2", "host3"].map(|name| fabric.find(name).unwrap());
    (fabric, hosts)
}

/// Sends all the messages before any time passes, and reads each at the other end.
fn transfer(count: usize, data_len: usize) {
    const VENDOR: Class = Class::new(0x30);
    const HEADER_LEN: usize = 40;
    let (mut fabric, [from, to]) = two_hosts();
    let mut message = vec![0x5a; HEADER_LEN + data_len];
    let header = *Mad::new(VENDOR, 1, Method::SEND, AttributeId::new(1)).set_oui(1);
    message[..HEADER_LEN].copy_from_slice(&header.as_bytes()[..HEADER_LEN]);

    let limits = Limits::DEFAULT
        .with_sends(count + 1)
        .with_transfers(count + 1)
        .with_receives(Limits::DEFAULT.receives() + count)
        .with_long_bytes(2 * (count + 1) * message.len());
    let class = Registration::gsi().class(VENDOR, 1).oui(1).rmpp(1);
    let sender = fabric.port_with(from, limits).register(class).unwrap();
    let receiver = class.methods([Method::SEND]).receive_quota(count + 1);
    let receiver = fabric.port_with(to, limits).register(receiver).unwrap();
    let options = SendOptions::to(Address::gsi(fabric.lid(to))).retries(3);
    for _ in 0..count {
        fabric.port(from).send_long(sender, &message, options).unwrap();
    }
    let mut copy = vec![0; message.len()];
    for _ in 0..count {
        let Some(Event::Received(received)) = fabric.next_event(to, receiver, PATIENCE) else {
            panic!("a message did not arrive");
        };
        assert_eq!(fabric.port(to).read_message(&received, 0, &mut copy), Ok(message.len()));
        assert!(copy[HEADER_LEN..] == message[HEADER_LEN..]);
    }
    for _ in 0..count {
        let event = fabric.next_event(from, sender, PATIENCE);
        assert!(matches!(event, Some(Event::SendDone(done)) if done.result().is_ok()));
    }
}

/// Asks for all the connections before any time passes, and has the CM take their QPs to RTS.
fn connect(count: usize) {
    const SERVICE: ServiceId = ServiceId::new(0x1234);
    let (mut fabric, hosts @ [active, passive]) = two_hosts();
    let configs = hosts.map(|host| {
        fabric.cm_with(host, count + 1);
        let verbs = fabric.verbs(host);
        QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), verbs.create_cq(1).unwrap())
    });
    fabric.cm(passive).listen(SERVICE).unwrap();
    let path = fabric.path(active, passive).unwrap();
    for _ in 0..count {
        let qp = fabric.verbs(active).create_qp(&configs[0]).unwrap();
        let (cm, driver) = fabric.cm_and_driver(active);
        cm.connect(driver, qp, &Request::new(SERVICE, &path)).unwrap();
    }
    for _ in 0..2 * count {
        let event = fabric.next_cm_event(passive, PATIENCE).unwrap();
        if event.kind() == CmEventKind::Request {
            let qp = fabric.verbs(passive).create_qp(&configs[1]).unwrap();
            let (cm, driver) = fabric.cm_and_driver(passive);
            cm.accept(driver, event.id(), qp, &Parameters::new()).unwrap();
        } else {
            assert_eq!(event.kind(), CmEventKind::Established);
        }
    }
    for _ in 0..count {
        let event = fabric.next_cm_event(active, PATIENCE).unwrap();
        assert_eq!(event.kind(), CmEventKind::Established);
    }
}

fn main() {
    if let [_, mode, workload, size] = &std::env::args().collect::<Vec<_>>()[..]
        && mode == "run"
    {
        return (WORKLOADS[workload.parse::<usize>().unwrap()].run)(size.parse().unwrap());
    }
    println!("{:<24}  {:>6}  instructions  at ten times   growth", "Ten times the size", "size");
    for (index, Workload { name, size, .. }) in WORKLOADS.into_iter().enumerate() {
        let [none, small, large] = [0, size, 10 * size]
            .map(|size| measure::instructions(&["run", &index.to_string(), &size.to_string()]));
        let (small, large) = (small - none, large - none);
        let verdict = LINEAR.judge(large as f64 / small as f64);
        println!("{name:<24}  {size:>6}  {small:>12}  {large:>12}  {verdict}");
    }
}
