//! What both embeddings must do.

use std::collections::BTreeMap;
use std::ops::Index;

use hca_sim::topology::PortId;
use hca_sim::{Aim, Fault};
use mad_core::wire::{Class, PortState};
use stack_tests::rig::Lab;

/// The lines of a name and a number in which an embedding reports.
#[derive(Debug)]
pub(crate) struct Counters(BTreeMap<String, u64>);

impl Counters {
    pub(crate) fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Self(pairs.filter_map(|(name, count)| Some((name.into(), count.parse().ok()?))).collect())
    }
}

impl Index<&str> for Counters {
    type Output = u64;

    #[track_caller]
    fn index(&self, name: &str) -> &u64 {
        self.0.get(name).unwrap_or_else(|| panic!("there is no {name} in {self:?}"))
    }
}

pub(crate) fn ports(lab: &Lab, node: &str) -> [PortId; 2] {
    [1, 2].map(|number| PortId::new(lab.port(node).node(), number))
}

#[track_caller]
pub(crate) fn await_ports(lab: &Lab, node: &str, state: PortState) {
    ports(lab, node).into_iter().for_each(|port| lab.await_state(port, state));
}

/// The value of `name:....value`, as the tools print them.
#[track_caller]
fn field<'a>(output: &'a str, name: &str) -> &'a str {
    let value = output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in:\n{output}")).trim_start_matches('.').trim()
}

/// Runs a tool on `admin`, with a timeout that an emulated CPU meets on a loaded machine.
#[track_caller]
fn tool(lab: &Lab, name: &str, arguments: &str) -> String {
    lab.run("admin", &format!("{name} -t 5000 {arguments}"))
}

/// `name` is what its ibping server calls itself.
pub(crate) fn answers_the_tools(lab: &Lab, node: &str, name: &str) {
    await_ports(lab, node, PortState::ACTIVE);
    for port in ports(lab, node) {
        let (lid, number) = (lab.fabric().lid(port).get(), port.number());
        let guid = lab.fabric().gid(port, 0).unwrap().guid().get();
        let info = tool(lab, "smpquery", &format!("nodeinfo {lid}"));
        assert_eq!(field(&info, "PortGuid"), format!("{guid:#018x}"));
        let info = tool(lab, "smpquery", &format!("portinfo {lid} {number}"));
        assert_eq!(field(&info, "LinkState"), "Active");

        let received = || {
            let counters = tool(lab, "perfquery", &format!("{lid} {number}"));
            field(&counters, "PortRcvPkts").parse::<u64>().unwrap()
        };
        let before = received();
        let pong = tool(lab, "ibping", &format!("-c 1 {lid}"));
        assert!(pong.contains(&format!("Pong from {name} (Lid {lid})")), "{pong}");
        let flood = tool(lab, "ibping", &format!("--flood -c 200 {lid}"));
        assert!(flood.contains("200 packets transmitted, 200 received"), "{flood}");
        assert!(received() >= before + 200);
    }
}

/// Fails the next MAD of this class that the port sends.
pub(crate) fn fail_next_send(lab: &Lab, port: PortId, class: Class) {
    let aim = Aim::matching(move |packet| packet.mad().is_some_and(|mad| mad.class() == class));
    lab.fabric().inject(port, Fault::SendError, aim);
}

/// Fails one answer on QP0 and one on QP1 of each port. Only a QP that has left SQE can answer the
/// tool's next try.
pub(crate) fn recovers_from_send_errors(lab: &Lab, node: &str, mut read: impl FnMut() -> Counters) {
    for port in ports(lab, node) {
        let (lid, number) = (lab.fabric().lid(port).get(), port.number());
        let count = |counters: &Counters, name| counters[&format!("port{number}.{name}")];
        let before = read();
        for (class, line) in [
            (Class::SUBNET_LID_ROUTED, format!("smpquery -t 1000 nodedesc {lid}")),
            (Class::PERFORMANCE, format!("perfquery -t 1000 {lid} {number}")),
        ] {
            fail_next_send(lab, port, class);
            lab.wait_for(&line, || lab.start("admin", &line).wait().success().then_some(()));
        }
        let after = read();
        for (name, more) in [("send_errors", 2), ("sqe_recoveries", 2), ("qp_rebuilds", 0)] {
            assert_eq!(count(&after, name), count(&before, name) + more, "{name} of {port:?}");
        }
    }
}
