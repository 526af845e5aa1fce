//! Our SA client against OpenSM in a guest.

use hca_sim::topology::PortId;
use mad_core::Limits;
use mad_core::sa::Query;
use mad_core::wire::{NodeRecord, PortState};
use stack_tests::rig::Lab;

use crate::linux::Linux;
use crate::management::watch_segments;
use crate::ours::{SA_TIMEOUT, next_sa_event, path};

pub(crate) fn opensm_in_the_guest_brings_the_subnet_up(lab: &Lab, linux: &mut Linux) {
    linux.ports().into_iter().for_each(|port| lab.await_state(port, PortState::INITIALIZE));
    // With no syslog it writes to the console, and without -d2 it does not flush its log.
    linux.run("syslogd -O /tmp/syslog; opensm -d2 --timeout 10000 -f /tmp/opensm.log >/dev/null &");
    linux.await_active();
    let ends: Vec<PortId> = lab.fabric().topology().links().flat_map(|link| link.ends()).collect();
    ends.into_iter().for_each(|port| lab.await_state(port, PortState::ACTIVE));
    linux.retry("grep 'SUBNET UP' /tmp/opensm.log");
}

/// Linux's RMPP sends OpenSM's answer, and ours takes it.
pub(crate) fn our_client_reads_a_table_and_a_path(lab: &Lab, linux: &Linux, node: &str) {
    let (port, highest) = (lab.port(node), watch_segments(lab, linux.node, node));
    lab.fabric().port_with(port, Limits::DEFAULT.with_long_bytes(1 << 16));
    lab.fabric().sa(port).get_table(1, &Query::<NodeRecord>::all().timeout(SA_TIMEOUT)).unwrap();
    let event = next_sa_event(lab, port);
    let name = |record: NodeRecord| record.description().to_string();
    let mut names: Vec<_> = event.table(lab.fabric().port(port)).unwrap().map(name).collect();
    names.sort();
    assert_eq!(names, ["alpha", "bravo", "bravo", "charlie", "delta", "delta", "edge"]);
    assert_eq!(highest.get(), 4);

    let path = path(lab, port, lab.port(linux.node));
    let lids = [path.source_lid(), path.destination_lid()].map(|lid| lid.get());
    assert_eq!(lids, [lab.lid(node), lab.lid(linux.node)]);
}
