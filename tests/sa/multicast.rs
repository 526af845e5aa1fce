//! Groups, and the datagrams that are sent to them.

use hca_sim::{Aim, Fault, Packet};
use mad_core::driver::WorkId;
use mad_core::qp::{Access, Psn, QpAttributes, QpType, ud};
use mad_core::sa::SaEventKind::{Failed, InForce};
use mad_core::verbs::*;
use mad_core::{GlobalRoute, Route};

use super::*;

with_each_manager!(
    a_group_lasts_while_it_has_a_full_member,
    a_join_that_does_not_fit_is_refused,
    a_group_with_no_name_is_made_once_and_left,
    the_broadcast_group_is_always_there,
    datagrams_reach_the_members_as_the_subnet_changes,
);

const FULL: JoinState = JoinState::FULL_MEMBER;

fn a_group_lasts_while_it_has_a_full_member(site: &Site) {
    let [made, deleted] = [66, 67].map(|number| site.subscribe(TrapNumber::new(number)));
    let (host, guest) = (site.peer, site.find("second"));
    let members = [site.join(host, FULL), site.join(host, FULL)];
    for member in members {
        let group: McMemberRecord = site.expect(host, member, InForce).record().unwrap();
        assert!(group.lid().is_multicast() && group.qkey() == QKEY);
    }
    assert_eq!(site.notice(made).gid(), Some(GROUP));
    site.expect(guest, site.join(guest, JoinState::NON_MEMBER), InForce);
    for (member, is_held) in members.into_iter().zip([true, false]) {
        site.withdraw(host, member);
        assert_eq!([host, guest].map(|host| site.is_member(host)), [is_held; 2]);
    }
    assert_eq!(site.notice(deleted).gid(), Some(GROUP));

    site.expect(host, site.join(host, FULL), InForce);
    site.notice(made);
    site.fabric().link_down(host);
    assert_eq!(site.notice(deleted).gid(), Some(GROUP));
}

fn a_join_that_does_not_fit_is_refused(site: &Site) {
    let refuses = |query: Query<McMemberRecord>, state, status| {
        let asked = site.ask(site.client, |sa| sa.join(1, &query, state));
        site.expect(site.client, asked, refused(status));
    };
    let (group, invalid) = (Query::group(GROUP), Status::SA_INVALID_REQUEST);
    refuses(group, FULL, Status::SA_INSUFFICIENT_COMPONENTS);
    refuses(group.keys(PKey::DEFAULT, QKEY), JoinState::NON_MEMBER, invalid);
    refuses(group.keys(PKey::new(0x8001), QKEY), FULL, invalid);
    refuses(Query::group(site.gid(site.peer)).keys(PKey::DEFAULT, QKEY), FULL, invalid);

    site.expect(site.peer, site.join(site.peer, FULL), InForce);
    refuses(group.keys(PKey::DEFAULT, QKey::new(1)), FULL, invalid);
    refuses(group.mtu(Mtu::BYTES_1024), FULL, invalid);

    // A group has the rate of the port that made it, which is too much for the client's.
    let (host, fast) = (site.find("second"), Query::group(Gid::new(GROUP.prefix(), Guid::new(1))));
    let asked =
        site.ask(host, |sa| sa.join(1, &fast.keys(PKey::DEFAULT, QKEY).mtu(Mtu::BYTES_2048), FULL));
    let made: McMemberRecord = site.expect(host, asked, InForce).record().unwrap();
    assert_eq!(made.rate(), Rate::GBPS_56);
    refuses(fast, FULL, invalid);
}

fn a_group_with_no_name_is_made_once_and_left(site: &Site) {
    let groups = || site.table(site.peer, Query::<McMemberRecord>::all()).len();
    let before = groups();
    let unnamed = Query::group(Gid::default()).keys(PKey::DEFAULT, QKEY);
    let is_joins = |packet: &Packet| {
        packet.mad().is_some_and(|mad| mad.attribute_id() == AttributeId::MC_MEMBER_RECORD)
    };
    let manager = site.find("first");
    (0..2).for_each(|_| site.fabric().inject(manager, Fault::Drop, Aim::matching(is_joins)));
    let member = site.ask(site.client, |sa| sa.join(1, &unnamed, FULL));
    site.expect(site.client, member, InForce);
    assert_eq!(groups(), before + 1);
    site.withdraw(site.client, member);
    assert_eq!(groups(), before);
}

fn the_broadcast_group_is_always_there(site: &Site) {
    let broadcast = Query::group(Gid::new(0xff12_401b_ffff_0000, Guid::new(0xffff_ffff)));
    for _ in 0..2 {
        let member = site.ask(site.client, |sa| sa.join(1, &broadcast, FULL));
        let group: McMemberRecord = site.expect(site.client, member, InForce).record().unwrap();
        assert_eq!((group.qkey(), group.mtu()), (QKey::new(0xb1b), Mtu::BYTES_2048));
        site.withdraw(site.client, member);
    }
}

/// A UD queue pair that is attached to the group, whether or not its port has joined.
pub(crate) struct Listener {
    host: PortId,
    pd: Pd,
    cq: Cq,
    qp: Qp,
    region: Region,
    lid: Lid,
}

impl Listener {
    pub(crate) fn new(site: &Site, host: PortId, lid: Lid) -> Self {
        let mut fabric = site.fabric();
        let verbs = fabric.verbs(host);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(16).unwrap());
        let qp = verbs.create_qp(&QpConfig::new(QpType::Ud, pd, cq)).unwrap();
        let steps: [QpAttributes; 3] = [
            ud::ResetToInit::new(1, 0, QKEY).into(),
            ud::InitToRtr::new().into(),
            ud::RtrToRts::new(Psn::new(0)).into(),
        ];
        steps.iter().for_each(|step| verbs.modify_qp(qp, step).unwrap());
        verbs.attach_multicast(qp, GROUP, lid).unwrap();
        let region = verbs.alloc_region(pd, 64, Access::LOCAL_WRITE).unwrap();
        // A second would be a copy too many.
        verbs.post_recv(qp, &[ReceiveWork::new(WorkId::new(0), &[region.all()]); 2]).unwrap();
        Self { host, pd, cq, qp, region, lid }
    }

    /// Sends a datagram, and waits until one reaches these listeners as often as `expected` says.
    pub(crate) fn reaches<const N: usize>(
        &self,
        site: &Site,
        all: &[Self; N],
        expected: [usize; N],
    ) {
        let route = Route::to(self.lid).with_global(GlobalRoute::new(site.gid(self.host), GROUP));
        let handle = site.fabric().verbs(self.host).create_ah(self.pd, 1, &route).unwrap();
        let send =
            SendWork::send(WorkId::new(1), &[]).to(Datagram::new(handle, Qpn::MULTICAST, QKEY));
        site.subnet.wait(&format!("a datagram to arrive {expected:?} times"), &mut || {
            site.fabric().verbs(self.host).post_send(self.qp, &[send]).unwrap();
            site.pause(Duration::from_millis(10));
            all.each_ref().map(|listener| listener.take(site)) == expected
        });
    }

    /// The number of datagrams that have come.
    fn take(&self, site: &Site) -> usize {
        let (mut fabric, mut done) = (site.fabric(), [WorkCompletion::default(); 4]);
        let verbs = fabric.verbs(self.host);
        let count = verbs.poll_cq(self.cq, &mut done).unwrap();
        let received = done[..count].iter().filter(|done| done.kind() == Some(WorkKind::Receive));
        let segments = [self.region.all()];
        received
            .map(|done| {
                verbs.post_recv(self.qp, &[ReceiveWork::new(done.id(), &segments)]).unwrap()
            })
            .sum()
    }
}

fn datagrams_reach_the_members_as_the_subnet_changes(site: &Site) {
    let hosts @ [client, peer, second, _] =
        ["client", "peer", "second", "first"].map(|name| site.find(name));
    let joined = site.expect(client, site.join(client, FULL), InForce);
    let lid = joined.record::<McMemberRecord>().unwrap().lid();
    // A sender's own adapter gives it a copy.
    let all = hosts.map(|host| Listener::new(site, host, lid));
    all[0].reaches(site, &all, [1, 0, 0, 0]);

    let member = site.expect(peer, site.join(peer, FULL), InForce).id();
    site.expect(second, site.join(second, JoinState::SEND_ONLY_NON_MEMBER), InForce);
    all[2].reaches(site, &all, [1, 1, 1, 0]);

    // Each side of the triangle goes in turn.
    for (switch, number) in [("near", 36), ("near", 35), ("far", 4)] {
        let cable = site.find(switch).with_number(number);
        site.fabric().link_down(cable);
        all[2].reaches(site, &all, [1, 1, 1, 0]);
        site.fabric().link_up(cable);
        site.await_active(cable);
    }

    site.fabric().link_down(peer);
    site.expect(peer, member, Failed(SaFailure::Reset));
    site.subnet.wait("the member to go", &mut || !site.is_member(peer));
    site.fabric().link_up(peer);
    let member = site.expect(peer, site.join(peer, FULL), InForce).id();
    all[2].reaches(site, &all, [1, 1, 1, 0]);
    site.withdraw(peer, member);
    all[2].reaches(site, &all, [1, 0, 1, 0]);
}
