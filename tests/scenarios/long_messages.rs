//! RMPP from one real port to another.

use hca_sim::topology::Topology;
use hca_sim::{DriverKind, Fabric, Fault};
use mad_core::wire::*;
use mad_core::*;
use proptest::prelude::*;

use crate::lab::*;

on_both_drivers![
    a_long_request_and_its_response_arrive_whole_under_faults,
    four_megabytes_take_each_segment_once
];

const VENDOR: Class = Class::new(0x30);
const HEADER_LEN: usize = 40;

fn read_all(port: &mut Port<hca_sim::Arena>, received: &Received) -> Vec<u8> {
    let mut message = vec![0; received.message_len()];
    port.read_message(received, 0, &mut message).unwrap();
    message
}

/// Answers with the request's data reversed.
struct Mirror;

impl Handler<hca_sim::Arena> for Mirror {
    fn on_receive(&mut self, port: &mut Port<hca_sim::Arena>, agent: AgentId, request: &Received) {
        let mut message = read_all(port, request);
        message[..HEADER_LEN]
            .copy_from_slice(&request.mad().response(Status::OK).as_bytes()[..HEADER_LEN]);
        message[HEADER_LEN..].reverse();
        port.send_long(agent, &message, request.source()).unwrap();
    }
}

/// Sends one message of each length at once, and checks what comes back.
fn exchange(lab: &mut Lab, lengths: &[usize]) {
    let limits = Limits::DEFAULT.with_long_bytes(2 * lengths.iter().sum::<usize>());
    let registration = Registration::gsi().class(VENDOR, 1).oui(1).rmpp(1);
    let server = lab
        .fabric
        .port_with(lab.server, limits)
        .register(registration.methods([Method::GET]))
        .unwrap();
    lab.fabric.attach(lab.server, server, Mirror);
    let client = lab.fabric.port_with(lab.client, limits).register(registration).unwrap();

    let header = *Mad::new(VENDOR, 1, Method::GET, AttributeId::new(1)).set_oui(1);
    let data = |len: usize| (0..len).map(move |index| (index * 7 + len + index / 256) as u8);
    for &len in lengths {
        let message: Vec<u8> =
            header.as_bytes()[..HEADER_LEN].iter().copied().chain(data(len)).collect();
        let options = lab.options().timeout(ms(1000)).context(len as u64);
        lab.fabric.port(lab.client).send_long(client, &message, options).unwrap();
    }
    let (mut answered, mut ended) = (0, 0);
    while ended < lengths.len() {
        match lab.fabric.next_event(lab.client, client, ms(100_000)).unwrap() {
            Event::Received(response) => {
                let message = read_all(lab.fabric.port(lab.client), &response);
                assert!(
                    message[HEADER_LEN..]
                        .iter()
                        .copied()
                        .eq(data(response.context().unwrap() as usize).rev())
                );
                answered += 1;
            }
            Event::SendDone(done) => {
                assert_eq!(done.result(), Ok(()));
                ended += 1;
            }
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(
        (answered, lab.fabric.total(Counter::TransfersReceived)),
        (lengths.len(), 2 * lengths.len() as u64)
    );
}

fn a_long_request_and_its_response_arrive_whole_under_faults(driver: DriverKind) {
    for_seeded_cases(
        30,
        &(any::<u64>(), prop::collection::vec(0..30_000usize, 1..6)),
        |(seed, lengths)| {
            let fabric = Fabric::new(Topology::fat_tree(3).unwrap(), seed).with_driver(driver);
            let mut lab = Lab::on(fabric, "host2", "host3");
            for fault in [
                Fault::Drop,
                Fault::Duplicate,
                Fault::Reorder,
                Fault::Delay(ms(3)),
                Fault::SendError,
            ] {
                lab.fabric.inject_everywhere(fault, 0.03);
            }
            exchange(&mut lab, &lengths);
        },
    );
}

fn four_megabytes_take_each_segment_once(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    exchange(&mut lab, &[4_000_000]);
    assert_eq!(
        [Counter::Retries, Counter::DroppedSegments].map(|counter| lab.fabric.total(counter)),
        [0, 0]
    );
}
