//! Compares two topologies by GUID.

use std::collections::HashMap;
use std::fmt::Display;

use mad_core::wire::Guid;

use super::{Node, NodePort, Topology};

impl Topology {
    /// One line for each way in which `other` differs, with `self` called the first.
    ///
    /// It compares the nodes, their kinds, port counts, descriptions and system GUIDs, the links
    /// and their rates, and the GUIDs of the ports that a discovery can reach: linked ones, and a
    /// switch's port 0. The order of the nodes, their LIDs and their device ids do not count.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let mut unmatched: HashMap<Guid, &Node> =
            other.nodes.iter().map(|node| (node.guid(), node)).collect();
        let mut lines = Vec::new();
        for node in &self.nodes {
            match unmatched.remove(&node.guid()) {
                Some(twin) => Comparison { node, lines: &mut lines }.run(self, other, twin),
                None => lines.push(format!("{} is only in the first", node.label())),
            }
        }
        let extra = other.nodes.iter().filter(|node| unmatched.contains_key(&node.guid()));
        lines.extend(extra.map(|node| format!("{} is only in the second", node.label())));
        lines
    }

    fn far_end(&self, port: &NodePort) -> Option<(Guid, u8)> {
        port.peer().map(|peer| (self.nodes[peer.node()].guid(), peer.number()))
    }

    fn far_end_label(&self, port: &NodePort) -> String {
        port.peer().map_or("nothing".into(), |peer| {
            format!("port {} of {}", peer.number(), self.nodes[peer.node()].label())
        })
    }
}

struct Comparison<'a> {
    node: &'a Node,
    lines: &'a mut Vec<String>,
}

impl Comparison<'_> {
    fn run(&mut self, first: &Topology, second: &Topology, twin: &Node) {
        let node = self.node;
        self.check("the kind", node.kind(), twin.kind());
        self.check("the port count", node.port_count(), twin.port_count());
        self.check("the system GUID", node.system_guid(), twin.system_guid());
        let (ours, theirs) = (node.description().text(), twin.description().text());
        if ours != theirs {
            // Escaped, since two that differ might otherwise print alike.
            let quoted = |text: &[u8]| format!("\"{}\"", text.escape_ascii());
            self.report("the description", quoted(ours), quoted(theirs));
        }

        for (number, ours) in node.numbered_ports() {
            let Some(theirs) = twin.port(number) else { continue };
            if first.far_end(ours) != second.far_end(theirs) {
                let (ours, theirs) = (first.far_end_label(ours), second.far_end_label(theirs));
                self.report(format_args!("the peer of port {number}"), ours, theirs);
            } else if let (Some(rate), Some(their_rate)) = (ours.rate(), theirs.rate())
                && Some((node.guid(), number)) < first.far_end(ours)
            {
                self.check(format_args!("the rate of port {number}"), rate, their_rate);
            }
            let linked = ours.peer().is_some() && theirs.peer().is_some();
            if number == 0 || (linked && !node.is_switch()) {
                self.check(format_args!("the GUID of port {number}"), ours.guid(), theirs.guid());
            }
        }
    }

    fn check<T: PartialEq + Display>(&mut self, what: impl Display, first: T, second: T) {
        if first != second {
            self.report(what, first, second);
        }
    }

    fn report<T: Display>(&mut self, what: impl Display, first: T, second: T) {
        let node = self.node.label();
        self.lines.push(format!("{node}: {what} is {first} in the first, {second} in the second"));
    }
}
