//! The bounds in the libraries' reference, reached through a fabric.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use hca_sim::topology::Torus;
use hca_sim::{Aim, DriverKind, Fabric, Fault, PortId, Topology};
use mad_core::driver::DriverError;
use mad_core::qp::{Access, QpType};
use mad_core::sa::{Query, SaEventKind, SaFailure};
use mad_core::verbs::QpConfig;
use mad_core::wire::*;
use mad_core::{Address, Event, Limits, Registration, SendOptions};

capped_tests![
    each_count_of_a_port_works_at_its_bound_and_is_lowered_to_it,
    a_port_for_which_there_is_no_memory_is_a_panic_that_says_so,
    a_long_message_fits_the_ports_room_or_is_refused,
    the_longest_times_do_not_overflow,
    values_out_of_range_are_panics_that_name_the_range,
    the_sizes_of_queues,
    the_size_of_a_region,
    the_objects_of_a_tavor,
    the_services_and_subscriptions_of_the_built_in_sa,
    the_size_of_a_table_of_the_built_in_sa,
];

const DRIVERS: [DriverKind; 2] = [DriverKind::Sim, DriverKind::Mthca];

/// A subnet that is up, and a host that has no subnet manager.
fn subnet(driver: DriverKind) -> (Fabric, PortId) {
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1).with_driver(driver);
    fabric.bring_up().unwrap();
    let host = fabric.find("host2").unwrap();
    (fabric, host)
}

#[track_caller]
fn assert_panics<T>(words: &str, call: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(call)).err().expect(words);
    let message = payload.downcast_ref::<String>().map(String::as_str);
    let message = message.or(payload.downcast_ref::<&str>().copied()).expect(words);
    assert!(message.contains(words), "{message}");
}

fn each_count_of_a_port_works_at_its_bound_and_is_lowered_to_it() {
    for with in [
        Limits::with_agents,
        Limits::with_sends,
        Limits::with_receives,
        Limits::with_replies,
        Limits::with_transfers,
    ] {
        let limits = with(Limits::DEFAULT, 1 << 20);
        assert_ne!(with(Limits::DEFAULT, (1 << 20) - 1), limits);
        assert_eq!([(1 << 20) + 1, usize::MAX].map(|count| with(limits, count)), [limits; 2]);
        let (mut fabric, host) = subnet(DriverKind::Sim);
        assert_eq!(fabric.port_with(host, limits).limits(), limits);
        assert!(fabric.discover(host).unwrap().problems().is_empty());
    }
}

fn a_port_for_which_there_is_no_memory_is_a_panic_that_says_so() {
    let (mut fabric, host) = subnet(DriverKind::Sim);
    let limits = Limits::DEFAULT.with_long_bytes(usize::MAX);
    assert_eq!(limits.long_bytes(), 3 << 30);
    assert_panics("no memory for a port of", || fabric.port_with(host, limits).limits());
    assert!(fabric.discover(host).unwrap().problems().is_empty());
}

fn a_long_message_fits_the_ports_room_or_is_refused() {
    let (mut fabric, host) = subnet(DriverKind::Sim);
    let port = fabric.port(host);
    let (room, agent) =
        (port.limits().long_bytes(), port.register(Registration::gsi().rmpp(1)).unwrap());
    let header = Mad::new(Class::new(0x06), 1, Method::SEND, AttributeId::new(0x10));
    let mut send = |data: usize| {
        let mut message = vec![0; 64 + data];
        message[..64].copy_from_slice(&header.as_bytes()[..64]);
        port.send_long(agent, &message, Address::gsi(Lid::new(1)))
            .map_err(|error| error.to_string())
    };
    for data in [room + 1, 500 << 20] {
        let refusal = send(data).unwrap_err();
        assert!(refusal.contains("long_bytes"), "{refusal}");
    }
    send(room).unwrap();
}

fn the_longest_times_do_not_overflow() {
    for driver in DRIVERS {
        for fault in [Fault::Delay(Duration::MAX), Fault::Drop] {
            let (mut fabric, host) = subnet(driver);
            fabric.inject(host, fault, Aim::next());
            fabric.inject(host, Fault::Drop, Aim::after(u64::MAX));
            let agent = fabric.port(host).register(Registration::smi()).unwrap();
            let path = DirectedPath::from_ports(&[1]).unwrap();
            let get = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path);
            let options =
                SendOptions::to(Address::DIRECTED).timeout(Duration::MAX).retries(u16::MAX);
            fabric.port(host).send(agent, &get, options).unwrap();
            let century = Duration::from_secs(100 * 365 * 86_400);
            let is_of_send =
                |event: &Event| matches!(event, Event::Received(_) | Event::SendDone(_));
            assert_eq!(fabric.next_event(host, agent, century).filter(is_of_send), None);
            fabric.run_for(Duration::MAX);
            fabric.run_for(Duration::MAX);
            let now = Duration::from_nanos(fabric.now().as_nanos());
            assert!((century..2 * century).contains(&now), "{now:?}");
            assert_panics("after 500 years", || (0..5).for_each(|_| fabric.run_for(century)));
        }
    }
}

fn values_out_of_range_are_panics_that_name_the_range() {
    let (mut fabric, host) = subnet(DriverKind::Sim);
    for rate in [-0.001, 1.001, f64::INFINITY, f64::NAN] {
        assert_panics("from 0 to 1", || fabric.inject_everywhere(Fault::Drop, rate));
    }
    fabric.set_lid(host, Lid::new(128), 7);
    assert_panics("from 0 to 7", || fabric.set_lid(host, Lid::new(256), 8));
    assert_panics("has no port 2", || fabric.lid(host.with_number(2)));
    assert_panics("has no port 1", || fabric.lid(PortId::new(usize::MAX, 1)));
    assert_panics("at least one slot", || fabric.cm_with(host, 0).slots_in_use());
    assert_panics("no memory for a CM", || fabric.cm_with(host, 1 << 30).slots_in_use());

    let mut fabric = Fabric::new("Hca 4 \"four\"\nHca 5 \"five\"".parse().unwrap(), 1);
    assert_eq!(fabric.cm(fabric.find("four").unwrap()).slots_in_use(), 0);
    assert_panics("cannot be attached", || fabric.cm(fabric.find("five").unwrap()).slots_in_use());
}

fn the_sizes_of_queues() {
    for driver in DRIVERS {
        let (mut fabric, host) = subnet(driver);
        let verbs = fabric.verbs(host);
        let (limits, pd, cq) =
            (verbs.limits(), verbs.alloc_pd().unwrap(), verbs.create_cq(1).unwrap());
        // The Tavor's profile is smaller than the card.
        let is_allowed = |error| match driver {
            DriverKind::Mthca => matches!(error, None | Some(DriverError::Exhausted(_))),
            _ => error.is_none(),
        };
        let mut check = |bound: usize, make: &dyn Fn(usize) -> Option<QpConfig>| {
            let mut attempt = |size| match make(size) {
                Some(config) => verbs.create_qp(&config).and_then(|qp| verbs.destroy_qp(qp)).err(),
                None => verbs.create_cq(size).and_then(|cq| verbs.destroy_cq(cq)).err(),
            };
            assert!(is_allowed(attempt(bound)), "{driver:?} {bound}: {:?}", attempt(bound));
            for size in [bound + 1, u32::MAX as usize, usize::MAX] {
                let refusal = attempt(size);
                assert!(
                    matches!(refusal, Some(DriverError::Invalid(_))),
                    "{driver:?} {size}: {refusal:?}"
                );
            }
        };
        let config = QpConfig::new(QpType::Rc, pd, cq);
        check(limits.max_cq_entries(), &|_| None);
        check(limits.max_queue_depth(), &|depth| Some(config.with_send_depth(depth)));
        check(limits.max_queue_depth(), &|depth| Some(config.with_receive_depth(depth)));
        check(limits.max_segments(), &|count| Some(config.with_max_segments(count)));
        check(limits.max_inline(), &|bytes| Some(config.with_max_inline(bytes)));
    }
}

fn the_size_of_a_region() {
    for driver in DRIVERS {
        let (mut fabric, host) = subnet(driver);
        let verbs = fabric.verbs(host);
        let pd = verbs.alloc_pd().unwrap();
        // The first is within the simulated HCA's bound, and beyond the cap.
        for len in [1 << 31, (1 << 31) + 1, usize::MAX, 0] {
            let refusal = verbs.alloc_region(pd, len, Access::LOCAL_WRITE).unwrap_err();
            assert!(
                matches!(refusal, DriverError::Invalid(_) | DriverError::Exhausted(_)),
                "{refusal}"
            );
        }
        let region = verbs.alloc_region(pd, 32 << 20, Access::LOCAL_WRITE).unwrap();
        verbs.free_region(region).unwrap();
        verbs.dealloc_pd(pd).unwrap();
    }
}

fn the_objects_of_a_tavor() {
    fn count<T>(mut make: impl FnMut() -> Result<T, DriverError>) -> usize {
        let made = std::iter::from_fn(|| make().ok()).take(1000).count();
        assert!(matches!(make(), Err(DriverError::Exhausted(_))));
        made
    }
    let (mut fabric, host) = subnet(DriverKind::Mthca);
    let verbs = fabric.verbs(host);
    let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(1).unwrap());
    assert_eq!(count(|| verbs.alloc_pd()), 16 - 1);
    assert_eq!(count(|| verbs.create_cq(1)), 64 - 1);
    assert_eq!(count(|| verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq))), 64);
    assert_eq!(count(|| verbs.alloc_region(pd, 1, Access::LOCAL_WRITE)), 128);
}

fn the_services_and_subscriptions_of_the_built_in_sa() {
    const ID_GID_AND_LEASE: u64 = 0b1_0011;
    let (mut fabric, host) = subnet(DriverKind::Sim);
    let (gid, sa) = (fabric.gid(host, 0).unwrap(), fabric.port_info(host).sm_lid());
    let agent = fabric.port(host).register(Registration::gsi()).unwrap();
    for attribute in [AttributeId::SERVICE_RECORD, AttributeId::INFORM_INFO] {
        let mut set = |number: u32| {
            let mut mad = Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::SET, attribute);
            let mut service = ServiceRecord::new(ServiceId::new(number.into()), "").unwrap();
            match attribute {
                AttributeId::INFORM_INFO => {
                    let about = Gid::new(1, Guid::new(number.into()));
                    mad.set_attribute(InformInfo::default().set_subscribes(true).set_gid(about))
                }
                _ => mad.set_attribute(service.set_gid(gid).set_lease(3600)),
            };
            mad.sa_mut().unwrap().set_component_mask(ID_GID_AND_LEASE);
            let second = Duration::from_secs(1);
            let options = SendOptions::to(Address::gsi(sa)).timeout(second);
            fabric.port(host).send(agent, &mad, options).unwrap();
            match [(); 2].map(|()| fabric.next_event(host, agent, second)) {
                [Some(Event::Received(answer)), _] => answer.mad().status(),
                other => panic!("{other:?}"),
            }
        };
        assert!((0..1 << 17).all(|number| set(number) == Status::OK));
        assert_eq!([1 << 17, 0].map(set), [Status::SA_NO_RESOURCES, Status::OK]);
    }
}

/// The paths among 1,024 ports take 64 MiB.
fn the_size_of_a_table_of_the_built_in_sa() {
    let all_paths = |torus: Torus| {
        let mut fabric = Fabric::new(torus.build().unwrap(), 1);
        fabric.bring_up().unwrap();
        let host = fabric.find("host2").unwrap();
        fabric.port_with(host, Limits::DEFAULT.with_long_bytes(80 << 20));
        fabric.sa(host).get_table(1, &Query::<PathRecord>::all()).unwrap();
        let event = fabric.next_sa_event(host, Duration::from_secs(100)).unwrap();
        let count = event.table::<PathRecord, _>(fabric.port(host)).map_or(0, Iterator::count);
        (event.kind(), count)
    };
    assert_eq!(all_paths(Torus::new([4, 2, 1], 127)), (SaEventKind::Answered, 1 << 20));
    let refused = SaEventKind::Failed(SaFailure::Refused(Status::SA_NO_RESOURCES));
    assert_eq!(all_paths(Torus::new([5, 1, 1], 204)), (refused, 0));
}
