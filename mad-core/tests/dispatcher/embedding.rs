//! Growing, handlers, locks and the mailbox.

use std::cell::Cell;

use mad_core::wire::{Method, Status};
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

thread_local!(static MASKED: Cell<u32> = const { Cell::new(0) });

struct Masking;

impl CriticalSection for Masking {
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        MASKED.set(MASKED.get() + 1);
        let result = body();
        MASKED.set(MASKED.get() - 1);
        result
    }
}

#[test]
fn a_port_grows_with_its_handles_timers_and_events_intact() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL));
    let agent = rig.port.register(server(VENDOR, &[Method::GET])).unwrap();
    let ids = [0, 1, 2].map(|number| rig.send(agent, number, to_peer().timeout(ms(10))));
    rig.run();
    rig.send(agent, 3, to_peer());
    rig.arrive(&get());

    let larger = Limits::DEFAULT;
    assert_eq!(
        rig.port.grow(larger.with_replies(1), arena(larger)).unwrap_err().error(),
        Error::CannotShrink
    );
    assert!(matches!(
        rig.port.grow(larger, vec![0; 9]).unwrap_err().error(),
        Error::ArenaTooSmall { .. }
    ));
    assert_eq!(rig.port.grow(larger, arena(larger)).unwrap().len(), Limits::SMALL.arena_len());

    assert_eq!(rig.received(agent).len(), 1);
    rig.port.cancel(ids[0]).unwrap();
    rig.answer(&rig.mock.wire[1].mad.clone());
    rig.run_for(ms(10));
    let expected = [
        (0, Err(SendFailure::Cancelled)),
        (1, Ok(())),
        (3, Ok(())),
        (2, Err(SendFailure::TimedOut)),
    ];
    assert_eq!(rig.ends(agent), expected);
    (0..256).for_each(|number| _ = rig.send(agent, number, to_peer()));
    assert_eq!(rig.port.counter(Counter::SendsAccepted), 260);
}

#[test]
fn storage_needs_no_alignment() {
    let mut bytes = vec![0xa5; Limits::SMALL.arena_len() + 8];
    for offset in 0..8 {
        let mut mock = Mock::default();
        let mut port = Port::open(
            Instant::ZERO,
            &mut mock,
            PortConfig::new(1, Limits::SMALL),
            &mut bytes[offset..],
        )
        .unwrap();
        let agent = port.register(Registration::gsi()).unwrap();
        port.send(agent, &get(), to_peer()).unwrap();
        port.poll(Instant::ZERO, &mut mock, 1);
        assert!(mock.transmit(Gsi));
    }
}

#[test]
fn a_handler_may_reply_and_unregister_itself() {
    #[derive(Default)]
    struct Once(Vec<&'static str>);
    impl<S: Storage> Handler<S> for Once {
        fn on_receive(&mut self, port: &mut Port<S>, agent: AgentId, request: &Received) {
            self.0.push("receive");
            port.send(agent, &request.mad().response(Status::OK), request.source()).unwrap();
        }

        fn on_send_done(&mut self, port: &mut Port<S>, agent: AgentId, _: &SendDone) {
            self.0.push("done");
            port.unregister(agent).unwrap();
        }

        fn on_closed(&mut self, _: &mut Port<S>, _: AgentId) {
            self.0.push("closed");
        }
    }

    let (mut rig, mut handler) = (Rig::new(), Once::default());
    let agent = rig.port.register(server(VENDOR, &[Method::GET])).unwrap();
    rig.arrive(&get());
    for events in [1, 2, 0] {
        assert_eq!(rig.port.dispatch(agent, &mut handler, 10), events);
        rig.run();
    }
    assert_eq!(
        (handler.0, rig.last_sent()),
        (vec!["receive", "done", "closed"], get().response(Status::OK))
    );
}

#[test]
fn the_lock_is_held_only_inside_the_critical_section() {
    let shared = Shared::<u32, Masking>::new(0);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..1000).for_each(|_| shared.with(|count| *count += MASKED.get())));
        }
    });
    assert_eq!(shared.with(|_| shared.try_with(|_| ())), None);
    assert_eq!((shared.try_with(|count| *count), MASKED.get()), (Some(4000), 0));
}

#[test]
fn the_mailbox_is_bounded_and_loses_nothing() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL.with_sends(2)));
    let (agent, gone) = (rig.client(), rig.client());
    rig.port.unregister(gone).unwrap();
    let mailbox = Mailbox::<Masking, 4>::new();
    let submit = |agent, number: u32| {
        mailbox.submit(agent, get().set_modifier(number), to_peer().context(number.into()))
    };
    for (number, owner) in (0..).zip([agent, gone, agent, agent]) {
        submit(owner, number).unwrap();
    }
    assert_eq!(submit(agent, 4).map_err(|full| full.errno()), Err(Errno::ENOBUFS));

    let mut results = Vec::new();
    for delivered in [3, 1] {
        let record =
            |context, result: Result<_, _>| results.push((context, result.err(), MASKED.get()));
        assert_eq!(mailbox.deliver(&mut rig.port, record), delivered);
        rig.run();
        rig.events(agent);
    }
    assert_eq!(
        results,
        [(0, None, 0), (1, Some(Error::StaleAgent), 0), (2, None, 0), (3, None, 0)]
    );
    assert_eq!((mailbox.is_empty(), rig.wire()), (true, vec![0, 2, 3]));
}
