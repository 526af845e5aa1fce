//! The cases of UD.

use mad_core::driver::{CompletionStatus as Status, DriverError, Users};
use mad_core::qp::{Access, QpState, ud};
use mad_core::verbs::{Datagram, SendWork};
use mad_core::wire::{Gid, Grh, Guid, Lid, QKey, Qpn};
use mad_core::{GlobalRoute, Route};

use super::Rig;
use super::check::Outcome;
use super::lab::{Lab, QKEY, id, pattern};

cases![
    a_datagram_lands_after_the_place_of_its_grh,
    a_wrong_qkey_is_dropped,
    an_oversized_datagram_leads_to_sqe,
    multicast_reaches_those_attached,
];

fn destination(lab: &mut Lab<'_>, route: Route, qpn: Qpn, qkey: QKey) -> Outcome<Datagram> {
    let (pd, port) = (lab.pd, lab.port);
    Ok(Datagram::new(lab.verbs().create_ah(pd, port, &route)?, qpn, qkey))
}

fn a_datagram_lands_after_the_place_of_its_grh(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = (lab.datagram_end()?, lab.datagram_end()?);
    let source = lab.region(&pattern(101), Access::NONE)?;
    let global =
        GlobalRoute::new(lab.gid, lab.gid).with_flow_label(0x12345).with_traffic_class(0xa5);
    for route in [lab.route.with_service_level(5), lab.route.with_global(global)] {
        let to = destination(&mut lab, route, b.qp.number(), QKEY)?;
        let sink = lab.region(&[0; 141], Access::LOCAL_WRITE)?;
        lab.receive(b, 1, &[sink.all()])?;
        lab.post(a, &[SendWork::send(id(2), &[source.all()]).with_immediate(9).to(to)])?;
        expect_match!(lab.verbs().destroy_ah(to.address_handle()), Err(DriverError::InUse(..)));
        expect_eq!(lab.statuses(a)?, [(2, Status::SUCCESS)]);
        lab.verbs().destroy_ah(to.address_handle())?;

        let received = lab.completions(b)?;
        expect_eq!(
            received.iter().map(|done| (done.length(), done.immediate())).collect::<Vec<_>>(),
            [(141, Some(9))]
        );
        let info = received[0].source().unwrap_or_default();
        expect_eq!((info.source_lid(), info.source_qp()), (route.lid(), a.qp.number()));
        expect_eq!(
            (info.service_level(), info.has_grh()),
            (route.service_level(), route.global().is_some())
        );
        let bytes = lab.contents(sink)?;
        expect_eq!(bytes[Grh::LEN..], pattern(101)[..]);
        let grh = Grh::from_prefix(&bytes).filter(|_| info.has_grh());
        expect_eq!(grh.map(|grh| GlobalRoute::back_along(&grh)), route.global());
    }
    expect_match!(lab.verbs().post_send(a.qp, &[SendWork::send(id(3), &[source.all()])]), Err(_));
    Ok(())
}

fn a_wrong_qkey_is_dropped(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b, route) = (lab.datagram_end()?, lab.datagram_end()?, lab.route);
    let sink = lab.region(&[0; 64], Access::LOCAL_WRITE)?;
    lab.receive(b, 1, &[sink.all()])?;
    for (qkey, arrivals) in [(1, 0), (0x8000_0000, 1)] {
        let to = destination(&mut lab, route, b.qp.number(), QKey::new(qkey))?;
        lab.post(a, &[SendWork::send(id(2), &[]).to(to)])?;
        expect_eq!(lab.statuses(b)?.len(), arrivals);
    }
    Ok(())
}

fn an_oversized_datagram_leads_to_sqe(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b, route) = (lab.datagram_end()?, lab.datagram_end()?, lab.route);
    let (to_a, to_b) = (
        destination(&mut lab, route, a.qp.number(), QKEY)?,
        destination(&mut lab, route, b.qp.number(), QKEY)?,
    );
    let region = lab.region(&[0; 4097], Access::LOCAL_WRITE)?;
    lab.post(
        a,
        &[SendWork::send(id(1), &[region.all()]).to(to_b), SendWork::send(id(2), &[]).to(to_b)],
    )?;
    expect_eq!(lab.statuses(a)?, [(1, Status::LOCAL_LENGTH_ERROR), (2, Status::FLUSHED)]);

    // Receiving goes on.
    lab.receive(a, 3, &[region.all()])?;
    lab.post(b, &[SendWork::send(id(4), &[]).to(to_a)])?;
    expect_eq!(lab.statuses(a)?, [(3, Status::SUCCESS)]);
    expect_eq!(lab.verbs().query_qp(a.qp)?.state(), QpState::Sqe);
    lab.modify(a.qp, ud::SqeToRts::new())?;
    lab.post(a, &[SendWork::send(id(5), &[]).to(to_b)])?;
    expect_eq!(lab.statuses(a)?, [(5, Status::SUCCESS)]);
    Ok(())
}

fn multicast_reaches_those_attached(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (group, lid) = (Gid::new(0xff12_401b_ffff_0000, Guid::new(1)), Lid::new(0xc001));
    let (sender, members) = (lab.datagram_end()?, [lab.datagram_end()?, lab.datagram_end()?]);
    let route = Route::to(lid).with_global(GlobalRoute::new(lab.gid, group));
    let to = destination(&mut lab, route, Qpn::MULTICAST, QKEY)?;
    let sink = lab.region(&[0; 64], Access::LOCAL_WRITE)?;
    for end in [members[0], members[1], members[1]] {
        lab.verbs().attach_multicast(end.qp, group, lid)?;
    }
    let in_a_group = DriverError::InUse("QP", Users::NONE.with_multicast_groups(1));
    expect_eq!(
        lab.verbs().destroy_qp(members[1].qp).map_err(|error| error.errno()),
        Err(in_a_group.errno())
    );

    for expected in [[1, 1, 0], [1, 0, 0]] {
        let everyone = [members[0], members[1], sender];
        everyone.iter().try_for_each(|&end| lab.receive(end, 1, &[sink.all()]))?;
        lab.post(sender, &[SendWork::send(id(2), &[]).to(to).with_signaled(false)])?;
        for (end, arrivals) in everyone.into_iter().zip(expected) {
            expect_eq!(lab.statuses(end)?.len(), arrivals);
        }
        expect_eq!(
            lab.verbs().detach_multicast(members[1].qp, group, lid).is_ok(),
            expected[1] == 1
        );
    }
    Ok(lab.verbs().destroy_qp(members[1].qp)?)
}
