//! Whole lives of connections while their messages go astray.

use std::collections::BTreeMap;

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::Armed;
use mad_core::qp::QpState;
use proptest::prelude::*;

use super::*;
use crate::lab::for_seeded_cases;

on_both_drivers!(
    each_message_in_turn_is_lost_doubled_or_overtaken,
    under_all_faults_both_sides_agree_and_nothing_leaks,
    no_message_from_a_stranger_panics_or_leaks,
);

fn each_message_in_turn_is_lost_doubled_or_overtaken(driver: DriverKind) {
    use AttributeId as Id;
    let messages =
        [Id::CM_REQ, Id::CM_REP, Id::CM_RTU, Id::CM_LAP, Id::CM_APR, Id::CM_DREQ, Id::CM_DREP];
    // The last delay is so long that the message comes after its own retry has been answered.
    let faults =
        [Fault::Drop, Fault::Duplicate, Fault::Reorder, Fault::Delay(ms(4140)), Fault::SendError];
    for (message, fault) in messages.into_iter().flat_map(|id| faults.map(|fault| (id, fault))) {
        let case = format!("{fault:?} of {:?}", message.name(Class::CONNECTION_MANAGEMENT));
        let mut rig = Rig::new(driver);
        let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
        let is_answer = matches!(message, Id::CM_REP | Id::CM_APR | Id::CM_DREP);
        rig.fabric.inject(if is_answer { p.host } else { a.host }, fault, next_of(message));

        let a_id = rig.connect(a, &Request::new(SERVICE, &primary)).unwrap();
        let p_id = rig.expect(p.host, Kind::Request).id();
        rig.accept(p, p_id, &Parameters::new()).unwrap();
        rig.expect(a.host, Kind::Established);
        rig.send_lap(a.host, a_id, &spare).unwrap();
        rig.expect(a.host, Kind::AlternateLoaded);
        assert!(rig.carries(a, p, 1), "{case}");
        assert_eq!(rig.migration(Link { a, p, a_id, p_id }), [(Armed, 1); 2], "{case}");
        rig.cm(a.host).disconnect(a_id).unwrap();

        let ending = [Kind::Disconnected, Kind::TimewaitEnded];
        assert_eq!(rig.kinds_after(a.host, ms(100_000)), ending, "{case}");
        let heard = rig.kinds_after(p.host, ms(1));
        assert_eq!(heard, [[Kind::Established, Kind::AlternateLoaded], ending].concat(), "{case}");
        assert_eq!([a, p].map(|end| rig.status(end).state()), [QpState::Error; 2], "{case}");
        assert_eq!(rig.fabric.statistics()["faults_struck"], 1, "{case}");
        rig.assert_nothing_leaks();
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Connect,
    Lap,
    Disconnect,
    Destroy,
    Pause(u64),
}

/// Both users of a seeded run. They accept every request, and check each id's events.
#[derive(Default)]
struct Users {
    live: BTreeMap<(PortId, CmId), (End, Vec<Kind>)>,
    established: usize,
}

impl Users {
    fn pick(&self, choice: usize) -> Option<(PortId, CmId)> {
        self.live.keys().nth(choice % self.live.len().max(1)).copied()
    }

    fn release(&mut self, rig: &mut Rig, key: (PortId, CmId)) {
        let (end, _) = self.live.remove(&key).unwrap();
        rig.fabric.verbs(end.host).destroy_qp(end.qp).unwrap();
    }

    fn take_events(&mut self, rig: &mut Rig, template: [End; 2], pds: [mad_core::verbs::Pd; 2]) {
        for side in 0..2 {
            let host = template[side].host;
            while let Some(event) = rig.cm(host).next_event() {
                let key = (host, event.id());
                if event.kind() == Kind::Request {
                    let end = new_qp(rig, template[side], pds[side]);
                    assert!(self.live.insert(key, (end, Vec::new())).is_none());
                    // The peer may have given up already.
                    let _ = rig.accept(end, event.id(), &Parameters::new());
                }
                let (_, history) = self.live.get_mut(&key).expect("no event follows the end");
                let may_repeat =
                    matches!(event.kind(), Kind::AlternateLoaded | Kind::AlternateTimedOut);
                assert!(may_repeat || !history.contains(&event.kind()), "{history:?} {event:?}");
                assert!(
                    !matches!(event.kind(), Kind::Failed(_) | Kind::AlternateFailed(_)),
                    "{event:?}"
                );
                history.push(event.kind());
                self.established += usize::from(event.kind() == Kind::Established);
                if event.is_last() {
                    self.release(rig, key);
                }
            }
        }
    }
}

fn new_qp(rig: &mut Rig, like: End, pd: mad_core::verbs::Pd) -> End {
    let config = QpConfig::new(QpType::Rc, pd, like.cq).with_send_depth(1).with_receive_depth(1);
    End { qp: rig.fabric.verbs(like.host).create_qp(&config).unwrap(), ..like }
}

fn under_all_faults_both_sides_agree_and_nothing_leaks(driver: DriverKind) {
    let action = prop_oneof![
        3 => Just(Action::Connect),
        2 => Just(Action::Lap),
        1 => Just(Action::Disconnect),
        1 => Just(Action::Destroy),
        4 => prop_oneof![0..3u64, 0..300u64].prop_map(Action::Pause),
    ];
    let script = proptest::collection::vec((action, any::<usize>()), 20..50);
    let established = std::cell::Cell::new(0);
    for_seeded_cases(40, &(any::<u64>(), script), |(seed, script)| {
        let mut rig = Rig::with(driver, seed, 128);
        let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
        let crossed = rig.fabric.path(a.host, second(p.host)).unwrap();
        let pds = [a, p].map(|end| rig.fabric.verbs(end.host).alloc_pd().unwrap());
        for (fault, rate) in [
            (Fault::Drop, 0.1),
            (Fault::Duplicate, 0.1),
            (Fault::Reorder, 0.1),
            (Fault::Delay(ms(150)), 0.1),
            (Fault::Corrupt, 0.03),
            (Fault::SendError, 0.05),
            (Fault::ReceiveError, 0.01),
            (Fault::RefusedPost, 0.03),
            (Fault::SlowModify(ms(5)), 0.2),
        ] {
            rig.fabric.inject_everywhere(fault, rate);
        }
        let mut users = Users::default();
        for (action, choice) in script {
            match (action, users.pick(choice)) {
                (Action::Connect, _) => {
                    let end = new_qp(&mut rig, a, pds[0]);
                    let id =
                        rig.connect(end, &Request::new(SERVICE, &primary).response_timeout(13));
                    users.live.insert((a.host, id.unwrap()), (end, Vec::new()));
                }
                (Action::Lap, Some((host, id))) => {
                    let _ =
                        rig.send_lap(host, id, if choice & 64 == 0 { &spare } else { &crossed });
                }
                (Action::Disconnect, Some((host, id))) => _ = rig.cm(host).disconnect(id),
                // Nothing acknowledges a REJ, so losing that one leaves the active side half open.
                (Action::Destroy, Some((host, id)))
                    if rig.connection(host, id).state() != ConnectionState::RepSent =>
                {
                    rig.cm(host).destroy(id).unwrap();
                    users.release(&mut rig, (host, id));
                }
                (Action::Pause(millis), _) => rig.fabric.run_for(ms(millis)),
                _ => {}
            }
            users.take_events(&mut rig, [a, p], pds);
        }
        let settle = |rig: &mut Rig, users: &mut Users| {
            for _ in 0..100 {
                rig.fabric.run_for(ms(50));
                users.take_events(rig, [a, p], pds);
            }
        };
        settle(&mut rig, &mut users);
        rig.fabric.clear_faults();
        settle(&mut rig, &mut users);

        // What is left is established in pairs, on the same paths.
        let mut views = [BTreeMap::new(), BTreeMap::new()];
        for (&(host, id), (end, history)) in &users.live {
            let (qp, is_active) = (rig.status(*end), host == a.host);
            let connection = rig.connection(host, id);
            assert_eq!(
                (connection.state(), qp.state()),
                (ConnectionState::Established, QpState::Rts),
                "{history:?}"
            );
            let mut numbers = [end.qp.number(), qp.destination_qp()];
            let mut lids =
                connection.alternate_path().map(|path| [path.source_lid(), path.destination_lid()]);
            if !is_active {
                numbers.reverse();
                lids.iter_mut().for_each(|lids| lids.reverse());
            }
            views[usize::from(is_active)].insert(numbers, lids);
        }
        assert_eq!(views[0], views[1]);

        for (host, id) in users.live.keys().filter(|(host, _)| *host == a.host) {
            rig.cm(*host).disconnect(*id).unwrap();
        }
        settle(&mut rig, &mut users);
        assert!(users.live.is_empty());
        rig.assert_nothing_leaks();
        established.set(established.get() + users.established);
    });
    assert!(established.get() > 100);
}

fn no_message_from_a_stranger_panics_or_leaks(driver: DriverKind) {
    let edits = proptest::collection::vec((16..170usize, any::<u8>()), 0..4);
    let forgeries =
        proptest::collection::vec((any::<usize>(), 0x10..0x1cu16, any::<bool>(), edits), 30);
    for_seeded_cases(30, &forgeries, |forgeries| {
        let mut rig = Rig::with(driver, 1, 8);
        let (primary, spare) = (rig.primary, rig.spare);
        let link = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
        rig.send_lap(link.a.host, link.a_id, &spare).unwrap();
        let mut ids = vec![(link.a.host, link.a_id), (link.p.host, link.p_id)];
        // Real messages, so that the ids are right, with their kind or a few bytes changed.
        for (choice, kind, keeps_kind, edits) in forgeries {
            let messages = rig.messages();
            let (_, from, mut mad) = messages[choice % messages.len()];
            if !keeps_kind {
                mad.set_attribute_id(AttributeId::new(kind));
            }
            edits.iter().for_each(|&(place, byte)| mad.as_bytes_mut()[place] = byte);
            let to = if from.node() == link.p.host.node() { link.a.host } else { link.p.host };
            rig.forge(to, &mad);
            ids.extend(
                std::iter::from_fn(|| rig.cm(to).next_event()).map(|event| (to, event.id())),
            );
        }
        ids.into_iter().for_each(|(host, id)| _ = rig.cm(host).destroy(id));
        // A forged time can be hours.
        rig.fabric.run_for(Duration::from_secs(500_000));
        rig.assert_nothing_leaks();
    });
}
