//! However a membership, a service or a subscription ends, the SA holds nothing of it.

use std::collections::BTreeSet;

use mad_core::sa::SaEventKind::{Failed, InForce, Withdrawn};

use super::*;

on_both_drivers!(
    a_request_whose_answers_are_all_lost_is_withdrawn,
    a_refusal_after_a_lost_answer_is_withdrawn,
    retries_of_a_join_with_no_mgid_make_one_group,
    a_withdrawal_goes_on_after_the_sa_has_been_away,
    a_withdrawal_that_goes_on_does_not_undo_a_new_request,
    a_membership_that_a_change_ends_is_left,
    what_a_closed_port_held_is_withdrawn_when_it_is_attached_again,
);

type Call = fn(&mut SaClient<Vec<SaSlot>>) -> Result<SaId, SaError>;

const JOIN: Call = |sa| sa.join(1, &Query::group(GROUP), JoinState::FULL_MEMBER);
const CREATE: Call = |sa| sa.join(1, &Query::group(Gid::default()), JoinState::FULL_MEMBER);
const REGISTER: Call =
    |sa| sa.register_service(1, &ServiceRecord::new(ServiceId::new(1), "disk").unwrap());
const SUBSCRIBE: Call = |sa| sa.subscribe(1, TrapNumber::PORT_IN_SERVICE);
const CALLS: [Call; 4] = [JOIN, CREATE, REGISTER, SUBSCRIBE];

/// An SA that keeps records. As OpenSM does, it makes a new group for each join with no MGID.
struct Records {
    mock: MockSa,
    held: BTreeSet<[u8; 16]>,
    made: u64,
}

impl Records {
    fn new(driver: DriverKind) -> Self {
        Self { mock: MockSa::new(driver), held: BTreeSet::new(), made: 0 }
    }

    fn apply(&mut self, request: &mut Mad) {
        let mut is_held = request.method() == Method::SET;
        let mut name = Gid::default();
        if request.attribute_id() == AttributeId::INFORM_INFO {
            is_held = request.attribute::<InformInfo>().subscribes();
        } else if request.attribute_id() == AttributeId::MC_MEMBER_RECORD {
            let mut record: McMemberRecord = request.attribute();
            if record.group() == Gid::default() {
                self.made += 1;
                let mgid = Gid::new(0xff12_a01b << 32, Guid::new(self.made));
                request.set_attribute(record.set_group(mgid));
            }
            name = record.group();
        }
        _ = if is_held {
            self.held.insert(name.octets())
        } else {
            self.held.remove(&name.octets())
        };
    }

    /// Carries out what comes in this time. With no status, its answers are lost.
    fn serve(&mut self, millis: u64, status: Option<Status>) {
        for _ in 0..millis / 10 {
            for mut asked in self.mock.requests_in(10) {
                self.apply(&mut asked.mad);
                if let Some(status) = status {
                    self.mock.answer(&asked, status);
                }
            }
        }
    }

    fn in_force(&mut self, call: Call) -> SaId {
        let id = call(self.mock.sa()).unwrap();
        self.serve(2000, Some(Status::OK));
        assert_eq!((self.mock.events_in(1), self.held.len()), (vec![(id, InForce)], 1));
        id
    }

    #[track_caller]
    fn assert_nothing_is_left(&mut self) {
        self.serve(5000, Some(Status::OK));
        assert_eq!((self.held.len(), self.mock.events_in(1)), (0, vec![]));
        assert_eq!((self.mock.sa().slots_in_use(), self.mock.sa().next_deadline()), (0, None));
    }
}

fn a_request_whose_answers_are_all_lost_is_withdrawn(driver: DriverKind) {
    for call in CALLS {
        let mut sa = Records::new(driver);
        let id = call(sa.mock.sa()).unwrap();
        let event = loop {
            sa.serve(10, None);
            if let Some(event) = sa.mock.sa().next_event() {
                break event;
            }
        };
        assert_eq!((event.id(), event.kind(), sa.held.len()), (id, Failed(SaFailure::TimedOut), 0));
        sa.assert_nothing_is_left();
    }
}

fn a_refusal_after_a_lost_answer_is_withdrawn(driver: DriverKind) {
    for call in CALLS {
        let mut sa = Records::new(driver);
        let id = call(sa.mock.sa()).unwrap();
        sa.serve(290, None);
        let retry = sa.mock.requests_in(11).remove(0);
        sa.mock.answer(&retry, Status::SA_NO_RESOURCES);
        sa.serve(100, Some(Status::OK));
        let refused = Failed(SaFailure::Refused(Status::SA_NO_RESOURCES));
        assert_eq!((sa.mock.events_in(1), sa.held.len()), (vec![(id, refused)], 0));
    }
}

fn retries_of_a_join_with_no_mgid_make_one_group(driver: DriverKind) {
    let mut sa = Records::new(driver);
    let ids = [CREATE, CREATE].map(|call| call(sa.mock.sa()).unwrap());
    sa.serve(700, None);
    sa.serve(1000, Some(Status::OK));
    let groups = ids.map(|_| sa.mock.next().record::<McMemberRecord>().unwrap().group().octets());
    assert_eq!((sa.held.len(), &sa.held), (2, &groups.into()));
    ids.into_iter().for_each(|id| sa.mock.sa().cancel(id).unwrap());
    sa.serve(100, Some(Status::OK));
    assert_eq!(sa.mock.events_in(1), ids.map(|id| (id, Withdrawn)));
    sa.assert_nothing_is_left();
}

/// Cancels what is in force while the SA hears nothing.
fn cancelled_unheard(driver: DriverKind, call: Call) -> Records {
    let mut sa = Records::new(driver);
    let id = sa.in_force(call);
    sa.mock.sa().cancel(id).unwrap();
    sa.mock.requests_in(8000);
    assert_eq!(sa.mock.events_in(1), [(id, Failed(SaFailure::TimedOut))]);
    assert_eq!(sa.mock.sa().cancel(id), Err(SaError::Ended));
    sa
}

fn a_withdrawal_goes_on_after_the_sa_has_been_away(driver: DriverKind) {
    for call in CALLS {
        cancelled_unheard(driver, call).assert_nothing_is_left();
    }
}

fn a_withdrawal_that_goes_on_does_not_undo_a_new_request(driver: DriverKind) {
    for call in [JOIN, REGISTER, SUBSCRIBE] {
        let mut sa = cancelled_unheard(driver, call);
        sa.in_force(call);
        sa.serve(10_000, Some(Status::OK));
        assert_eq!((sa.held.len(), sa.mock.sa().slots_in_use()), (1, 1));

        // Nor does it keep one waiting for ever.
        let mut sa = cancelled_unheard(driver, call);
        let id = call(sa.mock.sa()).unwrap();
        sa.mock.requests_in(20_000);
        assert_eq!(sa.mock.events_in(1), [(id, Failed(SaFailure::TimedOut))]);
        sa.assert_nothing_is_left();
    }
}

fn a_membership_that_a_change_ends_is_left(driver: DriverKind) {
    let mut sa = Records::new(driver);
    let id = sa.in_force(JOIN);
    sa.mock.change_port(|info| info.set_client_reregister(true));
    assert_eq!(sa.mock.events_in(1), [(id, Failed(SaFailure::Reset))]);
    sa.assert_nothing_is_left();
}

fn what_a_closed_port_held_is_withdrawn_when_it_is_attached_again(driver: DriverKind) {
    let mut sa = Records::new(driver);
    let id = sa.in_force(REGISTER);
    let agent = sa.mock.sa().agent(1).unwrap();
    sa.mock.sa().detach(1);
    assert_eq!(sa.mock.events_in(1), [(id, Failed(SaFailure::Cancelled))]);
    let mut client = std::mem::replace(sa.mock.sa(), SaClient::new(vec![SaSlot::EMPTY]));
    sa.mock.fabric.port(sa.mock.client).unregister(agent).unwrap();
    client.attach(sa.mock.fabric.port(sa.mock.client)).unwrap();
    *sa.mock.sa() = client;
    sa.assert_nothing_is_left();
}
