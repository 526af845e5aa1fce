//! Linux's CM against ours. `image/cm-peer.c` is Linux's user.

use std::net::Ipv6Addr;

use hca_sim::topology::PortId;
use mad_core::cm::{CmEvent, CmEventKind, CmId, ConnectionState, Parameters, Request};
use mad_core::qp::{MigrationState, QpState, RetryCount};
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{Rate, ServiceId};
use stack_tests::rig::Lab;

use crate::linux::Linux;
use crate::ours::{Endpoint, path};

/// In the range of RDMA_PS_IB, the only ids at which a Linux program can listen by GID.
pub(crate) const SERVICE: u64 = 0x013f_4321;
const MOVE_DATA: &str = "read send receive";
/// IB_CM_LAP_RECEIVED, which `rdma_cm` has no use for.
pub(crate) const LAP_COMPLAINT: &str = "RDMA CMA: unexpected IB CM event: 13";

fn gid(lab: &Lab, port: PortId) -> Ipv6Addr {
    lab.fabric().gid(port, 0).unwrap().octets().into()
}

pub(crate) fn start_peer(lab: &Lab, linux: &mut Linux, steps: &str) {
    linux.start(&format!("cm-peer {} {SERVICE:#x} {steps}", gid(lab, lab.port(linux.node))));
}

/// Linux listens, and our node asks it for a connection.
fn ask_linux(lab: &Lab, linux: &mut Linux, ours: &Endpoint<'_>, steps: &str, retries: u8) -> CmId {
    start_peer(lab, linux, &format!("listen {steps}"));
    linux.console.read_until("listen\n");
    let (path, offer) = (path(lab, ours.port, lab.port(linux.node)), ours.offer());
    let terms = Parameters::new().private_data(&offer);
    let request = Request::new(ServiceId::new(SERVICE), &path).retry_count(RetryCount::new(6));
    let mut fabric = lab.fabric();
    let (cm, driver) = fabric.cm_and_driver(ours.port);
    cm.connect(driver, ours.qp, &request.parameters(terms).max_retries(retries)).unwrap()
}

/// Our node listens, and Linux asks it for a connection.
fn be_asked(lab: &Lab, linux: &mut Linux, ours: &Endpoint<'_>, steps: &str) -> CmEvent {
    let listener = lab.fabric().cm(ours.port).listen(ServiceId::new(SERVICE)).unwrap();
    start_peer(lab, linux, &format!("connect={} {steps}", gid(lab, ours.port)));
    let request = ours.expect(CmEventKind::Request);
    lab.fabric().cm(ours.port).destroy(listener).unwrap();
    request
}

/// What `cm-peer` is to say of its QP, going by ours.
fn established(lab: &Lab, ours: &Endpoint<'_>, retries: u8) -> String {
    let status = lab.fabric().verbs(ours.port).query_qp(ours.qp).unwrap();
    assert_eq!((status.state(), status.retry_count().get()), (QpState::Rts, retries));
    let (linux, own) = (status.destination_qp().get(), ours.qp.number().get());
    let lid = lab.fabric().lid(ours.port).get();
    format!(
        "established qpn={linux} peer={own} lid={lid} mtu=2048 retries={retries} rnr_retries=7\n"
    )
}

#[track_caller]
fn assert_peer_said(linux: &mut Linux, lines: &[&str]) {
    let output = linux.finish();
    assert!(lines.iter().all(|line| output.contains(line)), "no {lines:#?} in:\n{output}");
}

pub(crate) fn we_connect_and_disconnect(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Endpoint::new(lab, node);
    let steps = format!("accept established {MOVE_DATA} disconnected disconnect");
    let id = ask_linux(lab, linux, &ours, &steps, 15);
    let reply = ours.expect(CmEventKind::Established);
    let established = established(lab, &ours, 6);
    ours.move_data(reply.private_data());
    ours.disconnect(id);
    assert!(ours.expect(CmEventKind::Disconnected).message().is_some(), "a DREP came");
    assert_peer_said(linux, &[&established, "disconnected status=0\n"]);
}

pub(crate) fn linux_connects_and_disconnects(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Endpoint::new(lab, node);
    let request = be_asked(
        lab,
        linux,
        &ours,
        &format!("established {MOVE_DATA} pause disconnect disconnected"),
    );
    {
        let mut fabric = lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(ours.port);
        cm.accept(driver, request.id(), ours.qp, &Parameters::new().private_data(&ours.offer()))
            .unwrap();
    }
    ours.expect(CmEventKind::Established);
    let established = established(lab, &ours, 7);
    ours.move_data(request.private_data());
    linux.console.send("go on");
    ours.expect(CmEventKind::Disconnected);
    // The status would be that of a timeout if our DREP had not come.
    assert_peer_said(linux, &[&established, "disconnected status=0\n"]);
}

pub(crate) fn each_rejects_the_other(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Endpoint::new(lab, node);
    ask_linux(lab, linux, &ours, "reject", 15);
    let rejection = ours.expect(CmEventKind::Rejected(RejectReason::CONSUMER));
    assert!(rejection.private_data().starts_with(b"not now\0"));
    linux.finish();

    let request = be_asked(lab, linux, &ours, "rejected");
    lab.fabric().cm(ours.port).reject(request.id(), RejectReason::CONSUMER, b"nor I").unwrap();
    assert_peer_said(linux, &["rejected reason=28 data=nor I\n"]);

    // Now nobody listens, and the CMs answer by themselves.
    start_peer(lab, linux, &format!("connect={} rejected", gid(lab, ours.port)));
    assert_peer_said(linux, &["rejected reason=8 "]);
    let path = path(lab, ours.port, lab.port(linux.node));
    {
        let mut fabric = lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(ours.port);
        cm.connect(driver, ours.qp, &Request::new(ServiceId::new(SERVICE + 1), &path)).unwrap();
    }
    ours.expect(CmEventKind::Rejected(RejectReason::new(8)));
}

/// Both nodes must have two ports.
pub(crate) fn linux_parses_our_lap(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Endpoint::new(lab, node);
    let steps = format!("accept established alternate {MOVE_DATA} disconnected disconnect");
    let id = ask_linux(lab, linux, &ours, &steps, 2);
    let reply = ours.expect(CmEventKind::Established);
    // Linux drops a LAP that overtakes the RTU, yet keeps its path.
    linux.console.read_until("rnr_retries");

    let [near, far] = [ours.port, lab.port(linux.node)].map(|port| PortId::new(port.node(), 2));
    let mut alternate = path(lab, near, far);
    // Each field has a value of its own, so that one in the wrong place shows.
    alternate
        .set_service_level(5)
        .set_flow_label(0x1_2345)
        .set_traffic_class(0x5a)
        .set_hop_limit(9);
    alternate.set_rate(Rate::GBPS_20).set_packet_life(20);
    {
        let mut fabric = lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(ours.port);
        cm.send_lap(driver, id, &alternate, &[]).unwrap();
    }
    ours.expect(CmEventKind::AlternateTimedOut);
    {
        let mut fabric = lab.fabric();
        let connection = fabric.cm(ours.port).connection(id).unwrap();
        assert_eq!(
            (connection.state(), connection.alternate_path()),
            (ConnectionState::Established, None)
        );
        let status = fabric.verbs(ours.port).query_qp(ours.qp).unwrap();
        assert_eq!(status.migration_state(), MigrationState::Migrated);
    }
    ours.move_data(reply.private_data());
    ours.disconnect(id);
    ours.expect(CmEventKind::Disconnected);

    let (gid, lid) = (gid(lab, near), lab.fabric().lid(near).get());
    let parsed = format!(
        "alternate mask=0x44000 port=2 lid={lid} sl=5 rate=6 timeout=21 gid={gid} flow=0x12345 \
         class=0x5a hops=9\n"
    );
    assert_peer_said(linux, &[&parsed, "disconnected status=0\n"]);
}
