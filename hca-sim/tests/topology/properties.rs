//! Properties of random fabrics and randomly damaged files. `TOPOLOGY_SEED` picks other cases.

use hca_sim::topology::PortId;
use mad_core::wire::{Guid, Lid, NodeDescription, NodeType};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use crate::*;

fn check<S: Strategy>(cases: u32, strategy: &S, property: impl Fn(S::Value) -> TestCaseResult) {
    let seed = std::env::var("TOPOLOGY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let rng_seed = RngSeed::Fixed(seed);
    let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
    if let Err(failure) = TestRunner::new(config).run(strategy, property) {
        panic!("TOPOLOGY_SEED={seed}: {failure}");
    }
}

fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![any::<u8>(), select(&b"\"'#[]()@=-x0159 \n\x1b\xa0\xe2\x80\x9d"[..])]
}

fn fabric() -> impl Strategy<Value = Topology> {
    let kind = select(&[NodeType::SWITCH, NodeType::CHANNEL_ADAPTER, NodeType::ROUTER][..]);
    let rate = select(&["1xSDR", "4xFDR10", "4xFDR", "2xNDR", "12xXDR"][..]);
    let end = || (any::<Index>(), 1..=4u8);
    let nodes = vec((kind, vec(byte(), 0..=64), any::<u16>()), 1..8);
    (nodes, vec((end(), end(), rate), 0..16)).prop_map(|(nodes, links)| {
        let mut builder = Topology::builder();
        let count = nodes.len();
        for (guid, (kind, description, lid)) in (1..).map(|n| Guid::new(n * 2)).zip(nodes) {
            let description = NodeDescription::new(description).unwrap();
            let index = builder.add(Node::new(kind, guid, 4).with_description(description));
            builder.set_port(PortId::new(index.unwrap(), 1), guid, Lid::new(lid), 0).unwrap();
        }
        for (a, b, rate) in links {
            let [a, b] = [a, b].map(|(node, number)| PortId::new(node.index(count), number));
            // A port that is taken stays as it is.
            builder.link(a, b, rate.parse().unwrap()).ok();
        }
        builder.build().unwrap()
    })
}

fn is_text(text: &str) -> bool {
    text.chars().all(|c| !c.is_control() || c == '\n' || c == '\t')
}

#[test]
fn what_is_written_is_text_and_reads_back() {
    check(500, &fabric(), |fabric| {
        let [dump, json, dot] =
            [Format::Ibnetdiscover, Format::Json, Format::Dot].map(|f| written(&fabric, f));
        prop_assert!(is_text(&dump) && is_text(&json) && is_text(&dot));
        prop_assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok());
        let again = read(&dump);
        prop_assert_eq!(again.differences(&fabric), [""; 0]);
        prop_assert_eq!(written(&again, Format::Ibnetdiscover), dump);
        Ok(())
    });
}

#[test]
fn a_damaged_file_gives_a_sound_fabric_or_a_printable_error() {
    let files = select([&DUMPS[..], &[LAB]].concat());
    let edits = vec((any::<Index>(), 0..6usize, vec(byte(), 0..3)), 1..4);
    check(5000, &(files, edits), |(file, edits)| {
        let mut bytes = file.as_bytes().to_vec();
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), inserted);
        }
        match Topology::read(&bytes[..], "test") {
            Ok(net) => {
                let again = read(written(&net, Format::Ibnetdiscover));
                prop_assert_eq!(again.differences(&net), [""; 0]);
                prop_assert!(net.warnings().iter().all(|warning| is_text(&warning.to_string())));
            }
            Err(error) => prop_assert!(is_text(&error.to_string()) && error.line().is_some()),
        }
        Ok(())
    });
}
