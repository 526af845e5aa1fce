//! Which sends may share a transaction id.

use mad_core::wire::{Class, Mad, Method, Status};
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

fn keeping_tid() -> SendOptions {
    to_peer().tid(TidPolicy::Keep).timeout(ms(10))
}

#[test]
fn only_a_mad_that_can_be_answered_holds_its_tid() {
    let cm = Class::CONNECTION_MANAGEMENT;
    for (mut mad, holds) in [
        (mad(VENDOR, Method::SEND), true),
        (mad(cm, Method::GET), true),
        (mad(cm, Method::SEND), false),
    ] {
        let mut rig = Rig::new();
        let agent = rig.client();
        rig.port.send(agent, mad.set_tid(5), keeping_tid()).unwrap();
        let again = rig.port.send(agent, &mad, keeping_tid());
        assert_eq!(again.err(), holds.then_some(Error::DuplicateTid(5)), "{mad:?}");
    }
}

#[test]
fn a_response_that_is_repeated_does_not_take_the_answer_to_a_request() {
    let mut rig = Rig::new();
    let (agent, request) = (rig.client(), *get().set_tid(5));
    rig.port.send(agent, &request, keeping_tid().context(77)).unwrap();
    rig.port.send(agent, &request.response(Status::OK), keeping_tid().context(88)).unwrap();
    rig.run();
    rig.answer(&request);
    assert_eq!(rig.received(agent).iter().map(Received::context).collect::<Vec<_>>(), [Some(77)]);
}

#[test]
fn a_transfer_holds_its_tid_only_against_its_own_method() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    let mut send = |method| {
        let header: Mad = *mad(Class::SUBNET_ADMINISTRATION, method).set_tid(5);
        rig.port.send_long(agent, header.as_bytes(), to_peer().tid(TidPolicy::Keep)).err()
    };
    let refusals = [Method::SET, Method::SEND, Method::SET].map(&mut send);
    assert_eq!(refusals, [None, None, Some(Error::DuplicateTid(5))]);
}

#[test]
fn every_agent_of_every_seed_starts_at_a_tid_of_its_own() {
    let mut firsts = std::collections::BTreeSet::new();
    for seed in 0..4 {
        let config = PortConfig::new(1, Limits::DEFAULT).with_seed(seed);
        let mut rig = Rig::with(Mock::default(), config);
        for _ in 0..16 {
            let agent = rig.client();
            rig.send(agent, 0, to_peer());
            rig.run();
            firsts.insert(rig.last_sent().tid() as u32);
        }
    }
    assert_eq!(firsts.len(), 64);
}
