//! What every `MadService` must do, between two ports on one switch of a subnet that is up.

use std::time::Duration;

use mad_core::driver::PortEvent;
use mad_core::wire::*;
use mad_core::*;

const CLASS: Class = Class::new(0x39);
const OUI: u32 = 0x00_1405;
/// Far more than an answer takes, even under emulation on a loaded machine.
const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(300);
const NEAR: usize = 0;
const FAR: usize = 1;

pub(crate) trait Pair {
    fn port(&mut self, side: usize) -> &mut dyn MadService;
    fn gid(&mut self, side: usize) -> Gid;
    fn now(&self) -> Instant;
    /// Lets about a millisecond pass.
    fn turn(&mut self);
}

/// Runs every case, and names each to `tell` first.
pub(crate) fn run(pair: &mut dyn Pair, tell: fn(&str)) {
    macro_rules! cases {
        ($($case:ident,)*) => {$(
            tell(stringify!($case));
            let mut rig = Rig { pair, agents: Vec::new() };
            $case(&mut rig);
            rig.agents.clone().into_iter().for_each(|agent| rig.close(agent));
        )*};
    }
    cases! {
        a_response_comes_before_the_end_of_its_request,
        an_unanswered_request_is_repeated_unchanged_and_times_out,
        an_answer_to_a_retry_counts,
        a_cancelled_request_is_not_repeated_and_its_tid_is_free,
        agents_may_share_the_low_half_of_a_tid,
        a_method_has_one_owner_until_that_leaves,
        an_unclaimed_get_is_refused,
        an_agent_may_ask_in_any_class,
        many_requests_may_be_open,
        smps_reach_the_own_node_a_neighbour_and_an_agent,
        long_responses_arrive_whole,
        a_long_request_may_have_a_short_response,
        a_long_send_ends_with_its_delivery,
        a_response_that_cannot_be_taken_ends_its_request,
        the_source_has_the_grh_and_the_service_level,
        the_source_has_the_partition,
        agents_hear_of_their_link,
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Agent(usize, AgentId);

struct Rig<'a> {
    pair: &'a mut dyn Pair,
    agents: Vec<Agent>,
}

fn vendor() -> Registration {
    Registration::gsi().class(CLASS, 1).oui(OUI)
}

fn request(method: Method) -> Mad {
    *Mad::new(CLASS, 1, method, AttributeId::new(0x10)).set_oui(OUI)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

impl Rig<'_> {
    fn register(&mut self, side: usize, registration: Registration) -> Agent {
        let agent = Agent(side, self.pair.port(side).register(registration).unwrap());
        self.agents.push(agent);
        agent
    }

    /// A client on the near port, and a server on the far one.
    fn both(&mut self, registration: Registration) -> (Agent, Agent) {
        let server = registration.methods([Method::GET, Method::SET, Method::SEND]);
        (self.register(NEAR, registration), self.register(FAR, server))
    }

    fn close(&mut self, agent: Agent) {
        self.agents.retain(|it| *it != agent);
        self.pair.port(agent.0).unregister(agent.1).unwrap();
        while self.next(agent, LONG).expect("it closes") != Event::Closed {}
    }

    fn for_far(&mut self) -> SendOptions {
        SendOptions::to(Address::gsi(self.pair.port(FAR).attributes().lid())).timeout(LONG)
    }

    fn send(&mut self, from: Agent, mad: &Mad, options: SendOptions) -> SendId {
        self.pair.port(from.0).send(from.1, mad, options).unwrap()
    }

    fn reply(&mut self, from: Agent, to: &Received) {
        let reply = to.mad().response(Status::OK);
        self.pair.port(from.0).send_unsignaled(from.1, &reply, to.source());
    }

    fn next(&mut self, agent: Agent, limit: Duration) -> Option<Event> {
        let end = self.pair.now() + limit;
        loop {
            match self.pair.port(agent.0).next_event(agent.1) {
                None if self.pair.now() < end => self.pair.turn(),
                event => return event,
            }
        }
    }

    fn next_but_port_events(&mut self, agent: Agent) -> Option<Event> {
        std::iter::from_fn(|| self.next(agent, LONG)).find(|event| !matches!(event, Event::Port(_)))
    }

    #[track_caller]
    fn received(&mut self, agent: Agent) -> Received {
        match self.next_but_port_events(agent) {
            Some(Event::Received(received)) => received,
            other => panic!("{other:?} came in place of a MAD"),
        }
    }

    #[track_caller]
    fn done(&mut self, agent: Agent) -> SendDone {
        match self.next_but_port_events(agent) {
            Some(Event::SendDone(done)) => done,
            other => panic!("{other:?} came in place of a send's end"),
        }
    }

    #[track_caller]
    fn answer(&mut self, agent: Agent) -> Received {
        let answer = self.received(agent);
        let done = self.done(agent);
        assert_eq!((Some(done.id()), done.result()), (answer.request(), Ok(())));
        answer
    }

    fn data_of(&mut self, agent: Agent, message: &Received) -> Vec<u8> {
        let start = message.mad().headers().len();
        let mut data = vec![0; message.message_len() - start];
        assert_eq!(self.pair.port(agent.0).read_message(message, start, &mut data), Ok(data.len()));
        data
    }

    #[track_caller]
    fn smp<A: Attribute>(
        &mut self,
        agent: Agent,
        path: &DirectedPath,
        modifier: u32,
        set: Option<A>,
    ) -> A {
        let mut smp = Mad::directed_smp(
            set.as_ref().map_or(Method::GET, |_| Method::SET),
            A::ID,
            modifier,
            path,
        );
        set.inspect(|value| _ = smp.set_attribute(value));
        self.send(agent, &smp, SendOptions::to(Address::DIRECTED).timeout(LONG));
        let answer = self.answer(agent);
        assert_eq!(answer.mad().status(), Status::OK);
        answer.mad().attribute()
    }

    /// The way to the switch, and its port that leads to the far side.
    fn find_far(&mut self, agent: Agent) -> (DirectedPath, u8) {
        let switch = DirectedPath::local().then(self.pair.port(NEAR).number()).unwrap();
        let info: NodeInfo = self.smp(agent, &switch, 0, None);
        assert_eq!(info.node_type(), NodeType::SWITCH);
        let guid = self.pair.gid(FAR).guid();
        let leads_there = |&port: &u8| {
            self.smp::<PortInfo>(agent, &switch, port.into(), None).state() != PortState::DOWN
                && self.smp::<NodeInfo>(agent, &switch.then(port).unwrap(), 0, None).port_guid()
                    == guid
        };
        let port = (1..=info.port_count()).find(leads_there).unwrap();
        (switch, port)
    }
}

fn a_response_comes_before_the_end_of_its_request(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor()), rig.for_far());
    let id = rig.send(client, &request(Method::GET), options.context(7));
    let asked = rig.received(server);
    let near = rig.pair.port(NEAR).attributes().lid();
    assert_eq!((asked.request(), asked.source().lid()), (None, near));

    let mut reply = asked.mad().response(Status::OK);
    reply.data_mut()[0] = 0x5a;
    let replied = rig.send(server, &reply, asked.source().into());
    let answer = rig.answer(client);
    assert_eq!(
        (answer.request(), answer.context(), answer.mad().data()[0]),
        (Some(id), Some(7), 0x5a)
    );
    let done = rig.done(server);
    assert_eq!((done.id(), done.result()), (replied, Ok(())));
}

fn an_unanswered_request_is_repeated_unchanged_and_times_out(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor()), rig.for_far());
    let start = rig.pair.now();
    rig.send(client, &request(Method::GET), options.timeout(SHORT).retries(3).context(9));
    let done = rig.done(client);
    assert_eq!((done.result(), done.retries(), done.context()), (Err(SendFailure::TimedOut), 3, 9));
    assert!(rig.pair.now().since(start) >= 4 * SHORT);
    let copies = [(); 4].map(|()| rig.received(server));
    assert!(copies.iter().all(|copy| copy.mad() == copies[0].mad()));

    rig.reply(server, &copies[0]);
    assert_eq!([server, client].map(|agent| rig.next(agent, SHORT)), [None, None]);
}

fn an_answer_to_a_retry_counts(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor()), rig.for_far());
    rig.send(client, &request(Method::GET), options.timeout(SHORT).retry_until_cancelled());
    let [.., third] = [(); 3].map(|()| rig.received(server));
    rig.reply(server, &third);
    rig.received(client);
    let done = rig.done(client);
    assert!(done.result().is_ok() && done.retries() >= 2, "{done:?}");
}

fn a_cancelled_request_is_not_repeated_and_its_tid_is_free(rig: &mut Rig<'_>) {
    let ((client, server), options) =
        (rig.both(vendor()), rig.for_far().tid(TidPolicy::KeepLowHalf));
    let get = *request(Method::GET).set_tid(0x77);
    let id = rig.send(client, &get, options.timeout(4 * SHORT).retries(5));
    rig.received(server);
    assert_eq!(rig.pair.port(NEAR).cancel(id), Ok(()));
    assert_eq!(rig.pair.port(NEAR).cancel(id), Err(Error::SendEnded));
    assert_eq!(rig.done(client).result(), Err(SendFailure::Cancelled));

    for _ in 0..3 {
        rig.send(client, &get, options);
        let asked = rig.received(server);
        rig.reply(server, &asked);
        rig.answer(client);
    }
    assert_eq!(rig.next(server, 5 * SHORT), None);
}

fn agents_may_share_the_low_half_of_a_tid(rig: &mut Rig<'_>) {
    let ((first, server), options) =
        (rig.both(vendor()), rig.for_far().tid(TidPolicy::KeepLowHalf));
    let second = rig.register(NEAR, Registration::gsi());
    let mut get = *request(Method::GET).set_tid(0x1234);
    for (mark, client) in [(1, first), (2, second)] {
        get.data_mut()[0] = mark;
        rig.send(client, &get, options);
    }
    assert!(matches!(
        rig.pair.port(NEAR).send(first.1, &get, options),
        Err(Error::DuplicateTid(_))
    ));
    for asked in [(); 2].map(|()| rig.received(server)).iter().rev() {
        assert_eq!(asked.mad().tid() as u32, 0x1234);
        let mut reply = asked.mad().response(Status::OK);
        reply.data_mut()[0] = asked.mad().data()[0];
        rig.send(server, &reply, asked.source().into());
    }
    assert_eq!([first, second].map(|client| rig.answer(client).mad().data()[0]), [1, 2]);
}

fn a_method_has_one_owner_until_that_leaves(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor()), rig.for_far());
    let rival = vendor().methods([Method::SET, Method::TRAP]);
    assert_eq!(
        rig.pair.port(FAR).register(rival),
        Err(RegistrationError::MethodTaken(Method::SET).into())
    );

    rig.send(client, &request(Method::GET), options);
    rig.received(server);
    rig.close(server);
    rig.register(FAR, rival);
    rig.agents.retain(|agent| *agent != client);
    assert_eq!(rig.pair.port(NEAR).unregister(client.1), Ok(()));
    assert_eq!(rig.done(client).result(), Err(SendFailure::Cancelled));
    assert_eq!(rig.next(client, LONG), Some(Event::Closed));
    assert_eq!(
        rig.pair.port(NEAR).send(client.1, &request(Method::GET), options),
        Err(Error::StaleAgent)
    );
}

fn an_unclaimed_get_is_refused(rig: &mut Rig<'_>) {
    let (client, options) = (rig.register(NEAR, Registration::gsi()), rig.for_far());
    rig.send(client, &request(Method::GET), options);
    assert_eq!(rig.answer(client).mad().status(), Status::UNSUPPORTED_ATTRIBUTE);
}

fn an_agent_may_ask_in_any_class(rig: &mut Rig<'_>) {
    let get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::new(1));
    for registration in [Registration::gsi(), vendor().rmpp(1)] {
        let (client, options) = (rig.register(NEAR, registration), rig.for_far());
        rig.send(client, &get, options);
        assert_eq!(rig.answer(client).mad().class(), Class::PERFORMANCE);
    }
}

fn many_requests_may_be_open(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor().receive_quota(100)), rig.for_far());
    (0..100)
        .for_each(|context| _ = rig.send(client, &request(Method::GET), options.context(context)));
    let asked: Vec<_> = (0..100).map(|_| rig.received(server)).collect();
    asked.iter().rev().for_each(|asked| rig.reply(server, asked));
    assert!((0..100).rev().all(|context| rig.answer(client).context() == Some(context)));
}

fn smps_reach_the_own_node_a_neighbour_and_an_agent(rig: &mut Rig<'_>) {
    let client = rig.register(NEAR, Registration::smi());
    let own: NodeInfo = rig.smp(client, &DirectedPath::local(), 0, None);
    assert_eq!(own.port_guid(), rig.pair.gid(NEAR).guid());
    let far = SendOptions::to(Address::smi(rig.pair.port(FAR).attributes().lid())).timeout(LONG);
    rig.send(client, &Mad::lid_routed_smp(Method::GET, NodeInfo::ID, 0), far);
    assert_eq!(
        rig.answer(client).mad().attribute::<NodeInfo>().port_guid(),
        rig.pair.gid(FAR).guid()
    );

    let (switch, port) = rig.find_far(client);
    let server = rig.register(
        FAR,
        Registration::smi().class(Class::SUBNET_DIRECTED_ROUTE, 1).methods([Method::GET]),
    );
    let get = Mad::directed_smp(Method::GET, SmInfo::ID, 0, &switch.then(port).unwrap());
    rig.send(client, &get, SendOptions::to(Address::DIRECTED).timeout(LONG));
    let asked = rig.received(server);
    let mut reply = asked.mad().response(Status::OK);
    rig.send(
        server,
        reply.set_attribute(SmInfo::default().set_activity(42)),
        asked.source().into(),
    );
    assert_eq!(rig.answer(client).mad().attribute::<SmInfo>().activity(), 42);
}

fn long_responses_arrive_whole(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor().rmpp(1)), rig.for_far());
    for data in [0, 216, 217, 100_000].map(pattern) {
        rig.send(client, &request(Method::GET), options);
        let asked = rig.received(server);
        rig.pair.port(FAR).reply_long(server.1, &asked, &[&data]).unwrap();
        let answer = rig.received(client);
        assert!(rig.data_of(client, &answer) == data, "{} bytes", data.len());
        assert_eq!([client, server].map(|agent| rig.done(agent).result()), [Ok(()); 2]);
    }
}

fn a_long_request_may_have_a_short_response(rig: &mut Rig<'_>) {
    let ((client, server), options) = (rig.both(vendor().rmpp(1)), rig.for_far());
    for data in [10, 300, 30_000].map(pattern) {
        rig.pair
            .port(NEAR)
            .send_vectored(client.1, &request(Method::SET), &[&data], options)
            .unwrap();
        let asked = rig.received(server);
        assert!(rig.data_of(server, &asked) == data, "{} bytes", data.len());
        let mut reply = *request(Method::GET_RESPONSE).set_tid(asked.mad().tid());
        reply.data_mut()[0] = 0x5a;
        rig.send(server, &reply, asked.source().into());
        // The response leaves right behind the last ACK, before the client has seen that.
        rig.done(server);
        assert_eq!(rig.answer(client).mad().data()[0], 0x5a);
    }
}

fn a_long_send_ends_with_its_delivery(rig: &mut Rig<'_>) {
    let client = rig.register(NEAR, vendor().rmpp(1));
    let server =
        rig.register(FAR, vendor().rmpp(1).methods([Method::SEND]).reassembly_limit(10_000));
    let options = rig.for_far().timeout(Duration::ZERO);
    let mut send = |data: &[u8]| {
        rig.pair
            .port(NEAR)
            .send_vectored(client.1, &request(Method::SEND), &[data], options)
            .unwrap();
        (rig.done(client).result(), rig.next(server, LONG))
    };
    assert!(
        matches!(send(&pattern(5000)), (Ok(()), Some(Event::Received(it))) if it.message_len() == 5040)
    );
    assert!(matches!(
        send(&pattern(50_000)),
        (Err(SendFailure::Aborted(_)), Some(Event::Refused(_)))
    ));
}

fn a_response_that_cannot_be_taken_ends_its_request(rig: &mut Rig<'_>) {
    let (server, options) =
        (rig.register(FAR, vendor().rmpp(1).methods([Method::GET])), rig.for_far());
    for (registration, failure) in [
        (Registration::gsi(), SendFailure::ResponseNeedsRmpp),
        (vendor().rmpp(1).reassembly_limit(1000), SendFailure::ResponseTooLong),
    ] {
        let client = rig.register(NEAR, registration);
        rig.send(client, &request(Method::GET), options);
        let asked = rig.received(server);
        rig.pair.port(FAR).reply_long(server.1, &asked, &[&pattern(5000)]).unwrap();
        assert_eq!(rig.done(client).result(), Err(failure));
        assert!(matches!(rig.done(server).result(), Err(SendFailure::Aborted(_))));
    }
}

fn the_source_has_the_grh_and_the_service_level(rig: &mut Rig<'_>) {
    let ((client, server), [near, far]) =
        (rig.both(vendor()), [NEAR, FAR].map(|side| rig.pair.gid(side)));
    let global = GlobalRoute::new(near, far).with_flow_label(0x12345).with_traffic_class(0x20);
    let route = rig.for_far().get_address().route().with_service_level(3).with_global(global);
    rig.send(client, &request(Method::GET), SendOptions::to(Address::gsi(route)).timeout(LONG));
    let asked = rig.received(server);
    let back = GlobalRoute::new(far, near).with_flow_label(0x12345).with_traffic_class(0x20);
    assert_eq!(
        (asked.source().route().service_level(), asked.source().route().global()),
        (3, Some(back))
    );
    rig.reply(server, &asked);
    assert_eq!(rig.answer(client).source().route().global(), Some(global));
}

fn the_source_has_the_partition(rig: &mut Rig<'_>) {
    let operators = [NEAR, FAR].map(|side| rig.register(side, Registration::smi()));
    let ((client, server), far) = (rig.both(vendor()), rig.for_far().get_address());
    let options = SendOptions::to(far.with_pkey_index(1)).timeout(LONG);
    let soon_received = |rig: &mut Rig<'_>, agent| {
        std::iter::from_fn(|| rig.next(agent, SHORT)).find_map(|event| match event {
            Event::Received(received) => Some(received),
            _ => None,
        })
    };
    // A driver takes a moment to read its table again, and a manager's sweep writes it back.
    let indexes = (0..20).find_map(|_| {
        for (operator, index) in operators.into_iter().zip([1, 2]) {
            let mut keys = [PKey::DEFAULT, PKey::new(0), PKey::new(0)];
            keys[index] = PKey::new(0x8042);
            rig.smp(operator, &DirectedPath::local(), 0, Some(PKeyTable::from_iter(keys)));
        }
        rig.send(client, &request(Method::GET), options);
        let asked = soon_received(rig, server)?;
        rig.reply(server, &asked);
        Some([asked, soon_received(rig, client)?].map(|it| it.source().pkey_index()))
    });
    assert_eq!(indexes, Some([2, 1]));
}

fn agents_hear_of_their_link(rig: &mut Rig<'_>) {
    let (operator, watcher) =
        (rig.register(NEAR, Registration::smi()), rig.register(FAR, Registration::gsi()));
    let (switch, port) = rig.find_far(operator);
    for (physical, event) in
        [(PhysicalState::DISABLED, PortEvent::Down), (PhysicalState::POLLING, PortEvent::Active)]
    {
        let mut info: PortInfo = rig.smp(operator, &switch, port.into(), None);
        info.set_state(PortState::new(0)).set_physical_state(physical);
        rig.smp(operator, &switch, port.into(), Some(info));
        while rig.next(watcher, LONG).expect("the event comes") != Event::Port(event) {}
        let is_active = rig.pair.port(FAR).attributes().state() == PortState::ACTIVE;
        assert_eq!(is_active, event == PortEvent::Active);
    }
}
