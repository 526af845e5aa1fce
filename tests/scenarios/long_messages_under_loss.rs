//! What RMPP does with no setting changed.

use std::cell::Cell;
use std::rc::Rc;

use hca_sim::topology::Topology;
use hca_sim::{Aim, Arena, DriverKind, Fabric, Fault, Packet};
use mad_core::sa::Query;
use mad_core::wire::*;
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    a_megabyte_arrives_with_every_seed,
    a_lost_segment_costs_a_round_trip,
    a_response_that_moves_outlasts_its_requests_timeout,
    a_one_way_message_that_is_delivered_has_not_timed_out,
    a_repeated_request_does_not_run_the_handler_during_its_answer,
    a_sender_whose_receiver_gave_up_does_not_hear_of_room,
    a_client_without_rmpp_gets_no_part_of_a_long_answer,
    a_server_without_rmpp_gets_no_part_of_a_long_request,
    an_agents_oui_goes_on_its_sends,
];

const VENDOR: Class = Class::new(0x32);
const OUI: u32 = 0x00_1405;
const PLAIN: Registration = Registration::gsi().class(VENDOR, 1).oui(OUI);

fn mad(method: Method) -> Mad {
    *Mad::new(VENDOR, 1, method, AttributeId::new(1)).set_oui(OUI)
}

fn message(header: &Mad, len: usize) -> Vec<u8> {
    header.headers().iter().copied().chain((0..len).map(|index| (index % 251) as u8)).collect()
}

#[derive(Default)]
struct Record {
    runs: Cell<u32>,
    result: Cell<Option<Result<(), SendFailure>>>,
}

/// Answers each request with this many bytes.
struct Server(usize, Rc<Record>);

impl Handler<Arena> for Server {
    fn on_receive(&mut self, port: &mut Port<Arena>, agent: AgentId, request: &Received) {
        self.1.runs.set(self.1.runs.get() + 1);
        let response = message(&request.mad().response(Status::OK), self.0);
        let _ = port.send_long(agent, &response, request.source());
    }

    fn on_send_done(&mut self, _: &mut Port<Arena>, _: AgentId, done: &SendDone) {
        self.1.result.set(Some(done.result()));
    }
}

/// Starts a server of `len` bytes, and sends it a Get with a timeout of 100 ms and 3 retries.
fn ask(lab: &mut Lab, client: Registration, len: usize) -> (SendId, Rc<Record>) {
    let record = Rc::<Record>::default();
    let server = lab.fabric.port(lab.server).register(PLAIN.rmpp(1).methods([Method::GET]));
    lab.fabric.attach(lab.server, server.unwrap(), Server(len, Rc::clone(&record)));
    lab.agent = lab.fabric.port(lab.client).register(client).unwrap();
    let options = lab.options().timeout(ms(100)).retries(3);
    (lab.fabric.port(lab.client).send(lab.agent, &mad(Method::GET), options).unwrap(), record)
}

#[track_caller]
fn assert_answered(lab: &mut Lab, len: usize) {
    let event = lab.fabric.next_event(lab.client, lab.agent, ms(100_000));
    let Some(Event::Received(response)) = event else { panic!("{event:?}") };
    let mut whole = vec![0; response.message_len()];
    lab.fabric.port(lab.client).read_message(&response, 0, &mut whole).unwrap();
    assert!(whole == message(response.mad(), len));
}

fn segment(number: u32) -> Aim {
    let is_it = move |packet: &Packet| {
        packet.mad().is_some_and(|mad| mad.rmpp().is_some_and(|rmpp| rmpp.segment() == number))
    };
    Aim::matching(is_it)
}

fn a_megabyte_arrives_with_every_seed(driver: DriverKind) {
    for seed in 1..=20 {
        let fabric = Fabric::new(Topology::fat_tree(3).unwrap(), seed).with_driver(driver);
        let mut lab = Lab::on(fabric, "host2", "host3");
        lab.fabric.inject_everywhere(Fault::Drop, 0.01);
        let (_, record) = ask(&mut lab, PLAIN.rmpp(1), 1 << 20);
        assert_answered(&mut lab, 1 << 20);
        lab.fabric.run_for(ms(1000));
        assert_eq!((record.runs.get(), record.result.get()), (1, Some(Ok(()))), "seed {seed}");
        assert!(lab.fabric.statistics()["packets_dropped"] > 20);
    }
}

#[test]
fn the_node_table_of_two_thousand_hosts_arrives_with_every_seed() {
    let topology = Topology::fat_tree(2000).unwrap();
    for seed in 1..=20 {
        let mut fabric = Fabric::new(topology.clone(), seed);
        fabric.bring_up().unwrap();
        fabric.inject_everywhere(Fault::Drop, 0.01);
        let host = fabric.find("host2000").unwrap();
        fabric.sa(host).get_table(1, &Query::<NodeRecord>::all()).unwrap();
        let event = fabric.next_sa_event(host, ms(100_000)).unwrap();
        let count = event.table::<NodeRecord, _>(fabric.port(host)).map(Iterator::count);
        assert_eq!(count, Ok(topology.nodes().len()), "seed {seed}: {:?}", event.kind());
    }
}

fn a_lost_segment_costs_a_round_trip(driver: DriverKind) {
    let time_with = |lost: Option<u32>| {
        let mut lab = Lab::new(driver);
        if let Some(number) = lost {
            lab.fabric.inject(lab.server, Fault::Drop, segment(number));
        }
        let start = lab.fabric.now();
        ask(&mut lab, PLAIN.rmpp(1), 200 * 216);
        assert_answered(&mut lab, 200 * 216);
        lab.fabric.now().since(start)
    };
    let whole = time_with(None);
    assert!(time_with(Some(50)) < whole + whole / 10);
    // Nothing follows the last one to show the gap, so it waits for the least timeout.
    assert!(time_with(Some(200)) < whole + ms(2));
    assert!(time_with(Some(1)) < whole + ms(20));
}

fn a_response_that_moves_outlasts_its_requests_timeout(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    // Each window takes 80 ms, and all of them several times the request's four timeouts.
    lab.fabric.inject_everywhere(Fault::Delay(ms(40)), 1.0);
    let (_, record) = ask(&mut lab, PLAIN.rmpp(1), 300_000);
    assert_answered(&mut lab, 300_000);
    assert_eq!((record.runs.get(), lab.counter(Counter::Retries)), (1, 0));
}

fn a_one_way_message_that_is_delivered_has_not_timed_out(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.port(lab.server).register(PLAIN.rmpp(1).methods([Method::SEND])).unwrap();
    lab.agent = lab.fabric.port(lab.client).register(PLAIN.rmpp(1)).unwrap();
    let (long, options) = (message(&mad(Method::SEND), 5000), lab.options());
    lab.fabric.port(lab.client).send_long(lab.agent, &long, options).unwrap();
    assert_eq!(lab.ends(), [(0, true, 0)]);
}

fn a_repeated_request_does_not_run_the_handler_during_its_answer(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    // One repeat waits beside the request, and the client's own comes while the answer is held up.
    lab.fabric.inject(lab.client, Fault::Duplicate, Aim::next());
    lab.fabric.inject(lab.server, Fault::Delay(ms(150)), Aim::rate(1.0));
    let (_, record) = ask(&mut lab, PLAIN.rmpp(1), 5000);
    assert_answered(&mut lab, 5000);
    assert_eq!((record.runs.get(), lab.counter(Counter::Retries)), (1, 1));
}

fn a_sender_whose_receiver_gave_up_does_not_hear_of_room(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject_everywhere(Fault::Delay(ms(1)), 1.0);
    let (request, record) = ask(&mut lab, PLAIN.rmpp(1), 300_000);
    lab.fabric.run_for(ms(10));
    lab.fabric.port(lab.client).cancel(request).unwrap();
    lab.fabric.run_for(ms(10));
    assert_eq!(record.result.get(), Some(Err(SendFailure::Aborted(RmppStatus::UNSPECIFIED))));
}

fn a_client_without_rmpp_gets_no_part_of_a_long_answer(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let (_, record) = ask(&mut lab, PLAIN, 217);
    let [Event::SendDone(done)] = lab.events()[..] else { panic!("a part has come") };
    assert!(done.result().unwrap_err().to_string().contains("Registration::rmpp"));
    assert!(matches!(record.result.get(), Some(Err(SendFailure::Aborted(_)))));

    // An answer of one segment is whole, and its sender hears so.
    let mut lab = Lab::new(driver);
    let (_, record) = ask(&mut lab, PLAIN, 216);
    assert_answered(&mut lab, 216);
    assert_eq!((lab.ends(), record.result.get()), (vec![(0, true, 0)], Some(Ok(()))));
}

fn a_server_without_rmpp_gets_no_part_of_a_long_request(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let server = lab.fabric.port(lab.server).register(PLAIN.methods([Method::SEND])).unwrap();
    lab.agent = lab.fabric.port(lab.client).register(PLAIN.rmpp(1)).unwrap();
    let (long, to) = (message(&mad(Method::SEND), 5000), Address::gsi(lab.fabric.lid(lab.server)));
    lab.fabric.port(lab.client).send_long(lab.agent, &long, to).unwrap();
    assert_eq!(lab.ends(), [(0, false, 0)]);
    let port = lab.fabric.port(lab.server);
    assert!(matches!(port.next_event(server), Some(Event::Refused(_))));
    assert_eq!(port.next_event(server), None);
}

fn an_agents_oui_goes_on_its_sends(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let claim = PLAIN.rmpp(1).methods([Method::SEND]);
    let server = lab.fabric.port(lab.server).register(claim).unwrap();
    let client = lab.fabric.port(lab.client).register(PLAIN.rmpp(1)).unwrap();
    let (bare, to) = (*mad(Method::SEND).set_oui(0), Address::gsi(lab.fabric.lid(lab.server)));
    lab.fabric.port(lab.client).send(client, &bare, to).unwrap();
    lab.fabric.port(lab.client).send_long(client, &message(&bare, 1000), to).unwrap();
    for _ in 0..2 {
        let event = lab.fabric.next_event(lab.server, server, ms(1000));
        assert!(matches!(event, Some(Event::Received(got)) if got.mad().oui() == Some(OUI)));
    }
}
