//! The part of the umad tests that runs where the device files are: in a guest, or on a simulated host.

mod suite;

use std::time::Duration;

use hca_umad::{Umad, UmadError};
use mad_core::driver::{DriverError, Interface, PortTables};
use mad_core::sa::*;
use mad_core::wire::*;
use mad_core::*;
use rustix::event::{PollFd, PollFlags};

struct Ports([Umad; 2]);

impl suite::Pair for Ports {
    fn port(&mut self, side: usize) -> &mut dyn MadService {
        &mut self.0[side]
    }

    fn gid(&mut self, side: usize) -> Gid {
        self.0[side].tables().gid_at(0, 0).unwrap().unwrap()
    }

    fn now(&self) -> Instant {
        self.0[0].now()
    }

    fn turn(&mut self) {
        for port in &mut self.0 {
            port.wait(Some(port.now() + Duration::from_micros(500))).unwrap();
        }
    }
}

fn open(index: usize) -> Umad {
    Umad::open(&hca_umad::ports().unwrap()[index].to_string()).unwrap()
}

/// As a reactor would wait for it.
fn next_event(port: &mut Umad, agent: AgentId) -> Event {
    loop {
        if let Some(event) = port.next_event(agent) {
            return event;
        }
        let limit = port.next_deadline().since(port.now()).try_into().unwrap();
        rustix::event::poll(&mut [PollFd::new(port, PollFlags::IN)], Some(&limit)).unwrap();
        port.poll().unwrap();
    }
}

/// A program that was busy for longer than a request's timeout still gets the answer that came in time.
fn dawdle() {
    let mut port = open(0);
    let agent = port.register(Registration::smi()).unwrap();
    let get = Mad::directed_smp(Method::GET, NodeInfo::ID, 0, &DirectedPath::local());
    let timeout = Duration::from_secs(2);
    port.send(agent, &get, SendOptions::to(Address::DIRECTED).timeout(timeout)).unwrap();
    port.poll().unwrap();
    std::thread::sleep(timeout + timeout / 4);
    port.wait(None).unwrap();
    assert!(matches!(port.next_event(agent), Some(Event::Received(_))));
}

/// What two programs on one port meet.
fn sharing() {
    let [mut first, mut second] = [0, 0].map(open);
    let vendor = Registration::gsi().class(Class::new(0x39), 1).oui(1);
    first.register(vendor.methods([Method::SET])).unwrap();
    let refused = second.register(vendor.methods([Method::GET, Method::SET]));
    assert_eq!(refused, Err(RegistrationError::MethodTaken(Method::SET).into()));
    second.register(vendor.methods([Method::GET])).unwrap();
    let cm = Registration::gsi().class(Class::CONNECTION_MANAGEMENT, 2).methods([Method::SEND]);
    assert!(matches!(second.register(cm), Err(Error::Driver(DriverError::Unsupported(_)))));

    let agent = second.register(Registration::smi()).unwrap();
    let is_sm = |port: &mut Umad| {
        let get = Mad::directed_smp(
            Method::GET,
            PortInfo::ID,
            port.number().into(),
            &DirectedPath::local(),
        );
        port.send(agent, &get, SendOptions::to(Address::DIRECTED).timeout(Duration::from_secs(30)))
            .unwrap();
        loop {
            if let Event::Received(answer) = next_event(port, agent) {
                return answer
                    .mad()
                    .attribute::<PortInfo>()
                    .capabilities()
                    .contains(Capabilities::IS_SM);
            }
        }
    };
    first.set_is_sm(true).unwrap();
    assert!(matches!(second.set_is_sm(true), Err(UmadError::HasManager)));
    assert!(is_sm(&mut second));
    drop(first);
    assert!((0..10_000).any(|_| !is_sm(&mut second)), "IsSM goes with its holder");

    // It has two of its 30 agents already.
    let more = (0..100).map_while(|_| second.register(Registration::gsi()).ok());
    assert_eq!(more.count(), 28);
}

struct Sa(Umad, SaClient<Vec<SaSlot>>);

impl Sa {
    fn new() -> Self {
        let (mut port, mut client) = (open(0), SaClient::new(vec![SaSlot::EMPTY; 4]));
        client.attach(&mut port).unwrap();
        Self(port, client)
    }

    #[track_caller]
    fn expect(&mut self, kind: SaEventKind) -> SaEvent {
        let Self(port, client) = self;
        let mut tables = port.tables();
        loop {
            client.poll(port.now(), port, &mut tables, 16);
            match client.next_event() {
                Some(event) => {
                    assert_eq!(event.kind(), kind);
                    return event;
                }
                None => port.wait(client.next_deadline()).unwrap(),
            };
        }
    }

    fn table<R: Attribute>(&mut self, query: &Query<R>) -> Vec<R> {
        self.1.get_table(self.0.number(), query).unwrap();
        self.expect(SaEventKind::Answered).table(&mut self.0).unwrap().collect()
    }
}

/// Prints every node, and the path to each from this port.
fn tables() {
    let mut sa = Sa::new();
    for node in sa.table(&Query::<NodeRecord>::all()) {
        let text = String::from_utf8_lossy(node.description().text()).into_owned();
        println!("node {} {:#018x} {text}", node.lid(), node.info().port_guid().get());
    }
    const SOURCE_LID: u64 = 1 << 5;
    let from_here = *PathRecord::default().set_source_lid(sa.0.attributes().lid());
    for path in sa.table(&Query::new(from_here, SOURCE_LID)) {
        println!("path {} {}", path.destination_gid(), path.destination_lid());
    }
}

/// Joins a group and registers a service, with saquery as the witness.
fn hold() {
    let mut sa = Sa::new();
    let group = Query::group(Gid::new(0xff12_0042_ffff_0000, Guid::new(0x42)));
    let group = group.keys(PKey::DEFAULT, QKey::new(0x4242)).retries(100);
    let membership = sa.1.join(sa.0.number(), &group, JoinState::FULL_MEMBER).unwrap();
    sa.expect(SaEventKind::InForce);
    let service = ServiceRecord::new(ServiceId::new(0x42), "our-echo").unwrap();
    let service = sa.1.register_service(sa.0.number(), &service).unwrap();
    sa.expect(SaEventKind::InForce);
    let saquery = || {
        let ask = |what| stack_tests::output_of("saquery", &["-t", "20000", "--smkey", "1", what]);
        [ask("MCMR").contains("ff12:42:ffff::42"), ask("SR").contains("our-echo")]
    };
    assert_eq!(saquery(), [true; 2]);
    for request in [membership, service] {
        sa.1.cancel(request).unwrap();
        sa.expect(SaEventKind::Withdrawn);
    }
    assert_eq!(saquery(), [false; 2]);
}

/// Unloads the driver under requests that would be repeated for ever.
fn unload() {
    let mut port = open(0);
    let agent = port.register(Registration::gsi()).unwrap();
    let options = SendOptions::to(Address::gsi(Lid::new(999))).timeout(Duration::from_secs(600));
    let get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::new(1));
    let send = |port: &mut Umad| port.send(agent, &get, options.retry_until_cancelled());
    let mut open: Vec<_> = (0..50).map(|_| send(&mut port).unwrap()).collect();
    port.poll().unwrap();
    let mut rmmod = std::process::Command::new("rmmod").arg("ib_mthca").spawn().unwrap();
    while port.wait(None).is_ok() {}
    assert!(matches!(port.poll(), Err(UmadError::Gone)));
    while let Some(event) = port.next_event(agent) {
        if let Event::SendDone(done) = event {
            assert_eq!(done.result(), Err(SendFailure::QpLost));
            open.remove(open.iter().position(|id| *id == done.id()).expect("it ends once"));
        }
    }
    assert_eq!((open, send(&mut port)), (vec![], Err(Error::QpLost(Interface::Gsi))));
    assert!(rmmod.wait().unwrap().success());
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("suite") => suite::run(&mut Ports([0, 1].map(open)), |case| println!("{case}")),
        Some("dawdle") => dawdle(),
        Some("sharing") => sharing(),
        Some("tables") => tables(),
        Some("hold") => hold(),
        Some("unload") => unload(),
        other => panic!("there is no check {other:?}"),
    }
}
