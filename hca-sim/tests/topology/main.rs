//! Topologies, through the public API.

mod builder;
mod dumps;
mod fat_tree;
mod hand_written;
mod includes;
mod json;
mod link_lists;
mod output;
mod pasted;
mod properties;
mod refusals;
mod shapes;
mod support;

use hca_sim::topology::{Format, Node, NodePort, Topology};

const LAB: &str = include_str!("fixtures/lab.net");
const PLAIN: &str = include_str!("fixtures/lab-plain.txt");
const GROUPED: &str = include_str!("fixtures/lab-g-full-s-m.txt");
const PORTS: &str = include_str!("fixtures/lab-p.txt");
const ROUTES_AND_PORTS: &str = include_str!("fixtures/lab-s-p.txt");
const BACK_TO_BACK: &str = include_str!("fixtures/back-to-back.txt");
const DUMPS: [&str; 5] = [PLAIN, GROUPED, PORTS, ROUTES_AND_PORTS, BACK_TO_BACK];

#[track_caller]
fn read(text: impl AsRef<[u8]>) -> Topology {
    match Topology::read(text.as_ref(), "test") {
        Ok(topology) => topology,
        Err(error) => panic!("{error}\n{}", String::from_utf8_lossy(text.as_ref())),
    }
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, line: usize, cause: &str) {
    let error = Topology::read(text.as_ref(), "test").expect_err(cause);
    assert_holds(&error, cause);
    assert_eq!(error.line(), Some(line), "{error}");
}

#[track_caller]
fn assert_holds(message: &impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "`{message}` lacks `{part}`");
}

#[track_caller]
fn only_warning(topology: &Topology) -> String {
    let [warning] = topology.warnings() else { panic!("{:?}", topology.warnings()) };
    warning.to_string()
}

fn node<'a>(topology: &'a Topology, name: &str) -> &'a Node {
    &topology.nodes()[topology.find(name).unwrap()]
}

fn port<'a>(topology: &'a Topology, name: &str, number: u8) -> &'a NodePort {
    node(topology, name).port(number).unwrap()
}

fn rate(topology: &Topology, name: &str, number: u8) -> String {
    port(topology, name, number).rate().unwrap().to_string()
}

fn written(topology: &Topology, format: Format) -> String {
    let mut bytes = Vec::new();
    topology.write(format, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
