//! What a port says of trouble: its counters, the driver's last error, and its messages.

use mad_core::driver::{DeviceEvent, DriverError, PortEvent};
use mad_core::wire::Method;
use mad_core::*;

use crate::mock::{BROKEN, Mock};
use crate::rig::*;

#[test]
fn a_drivers_error_is_kept_and_counted_but_a_busy_moment_is_not() {
    type Provoke = fn(&mut Rig, DriverError);
    let query: Provoke = |rig, error| {
        rig.mock.query_script.push_back(Some(error));
        rig.mock.events.push_back(DeviceEvent::Port(PortEvent::LidChanged));
    };
    let modify: Provoke = |rig, error| {
        rig.mock.modify_script.push_back(Some(error));
        rig.mock.events.push_back(DeviceEvent::QpFailed(Gsi));
    };
    let post_recv: Provoke = |rig, error| {
        rig.mock.recv_script.push_back(Some(error));
        (0..17).for_each(|_| rig.arrive(&mad(VENDOR, Method::SEND)));
    };
    for (provoke, counter) in [
        (query, Counter::DriverErrors),
        (modify, Counter::DriverErrors),
        (post_recv, Counter::PostsRefused),
    ] {
        let mut rig = Rig::new();
        for (error, expected) in [(DriverError::Again, (None, 0)), (BROKEN, (Some(BROKEN), 1))] {
            provoke(&mut rig, error);
            rig.run_for(ms(10));
            assert_eq!((rig.port.last_driver_error(), rig.port.counter(counter)), expected);
        }
    }
}

#[test]
fn only_a_reply_that_failed_counts_as_dropped() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 0, to_peer().timeout(ms(1)));
    rig.arrive(&get());
    rig.run_for(ms(1));
    assert_eq!((rig.mock.wire.len(), rig.port.counter(Counter::DroppedReplies)), (2, 0));
    rig.arrive(&get());
    rig.mock.send_error(Gsi);
    rig.run();
    assert_eq!(rig.port.counter(Counter::DroppedReplies), 1);
}

#[test]
fn failures_name_their_cause() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 0, to_peer());
    rig.poll();
    rig.mock.send_error(Gsi);
    rig.run();
    assert!(rig.ends(agent)[0].1.unwrap_err().to_string().ends_with("vendor code 0x77"));

    // `unwrap` prints Debug, which must give the error and not the storage.
    let refusal = rig.port.grow(Limits::SMALL, vec![0; 1000]).unwrap_err();
    assert_eq!(format!("{refusal:?}"), "CannotShrink");

    let mock = Mock { has_smi: false, ..Mock::default() };
    let mut rig = Rig::with(mock, PortConfig::new(1, Limits::SMALL));
    assert_eq!(rig.port.register(Registration::smi()).unwrap_err().errno(), Errno::EOPNOTSUPP);
}
