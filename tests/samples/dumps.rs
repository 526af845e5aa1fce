//! `hca-sim discover` gives back each dump. The text is compared by a reader of its own, so that a
//! mistake in the product's reader cannot hide.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use stack_tests::hca_sim;

/// A port's GUID and number.
type End = (u64, u8);

#[derive(Debug, Default, PartialEq)]
struct Facts {
    node_guids: BTreeSet<u64>,
    /// The description of the node that has each port GUID.
    descriptions: BTreeMap<u64, String>,
    /// The rates that either end states for each link.
    links: BTreeMap<[End; 2], BTreeSet<String>>,
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

fn between<'a>(text: &'a str, open: &str, close: &str) -> Option<&'a str> {
    Some(text.split_once(open)?.1.split_once(close)?.0)
}

impl Facts {
    fn link(&mut self, mut ends: [End; 2], rate: &str) {
        ends.sort_unstable();
        self.links.entry(ends).or_default().insert(rate.into());
    }

    fn of(text: &str) -> Self {
        let (mut facts, mut node) = (Self::default(), (0, ""));
        for line in text.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                ["Switch" | "Ca", ..] => {
                    node = (
                        hex(&between(line, "\"", "\"").unwrap()[2..]),
                        between(line, "# \"", "\"").unwrap(),
                    );
                    facts.node_guids.insert(node.0);
                }
                _ if line.starts_with('[') => {
                    let [near, far_node, far] = line.splitn(4, '"').take(3).collect::<Vec<_>>()[..]
                    else {
                        panic!("{line}")
                    };
                    let end = |text: &str, node| {
                        (
                            between(text, "(", ")").map_or(node, hex),
                            between(text, "[", "]").unwrap().parse().unwrap(),
                        )
                    };
                    let ends = [end(near, node.0), end(far, hex(&far_node[2..]))];
                    facts.descriptions.insert(ends[0].0, node.1.into());
                    facts.link(ends, words.last().unwrap());
                }
                ["DR", "path", ..] => {
                    facts.node_guids.insert(hex(between(line, "{", "}").unwrap()));
                }
                ["CA" | "SW", _, port, guid, width, speed, "-", _, _, far_port, far_guid, ..] => {
                    facts
                        .descriptions
                        .insert(hex(guid), between(line, "( '", "' - '").unwrap().into());
                    let ends = [(guid, port), (far_guid, far_port)]
                        .map(|(guid, port)| (hex(guid), port.parse().unwrap()));
                    facts.link(ends, &format!("{width}{speed}"));
                }
                _ => {}
            }
        }
        facts
    }
}

#[test]
fn every_dump_comes_back_with_the_same_nodes_guids_links_and_rates() {
    let dumps: Vec<_> = fs::read_dir(crate::sample("topologies"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!dumps.is_empty());
    for dump in dumps {
        let mut stated = Facts::of(&fs::read_to_string(&dump).unwrap());
        assert!(stated.links.len() >= stated.node_guids.len() - 1 && stated.node_guids.len() > 1);
        // Where the ends disagree, as 1xSDR and 4xSDR do in one dump, the slower sorts first.
        stated
            .links
            .values_mut()
            .for_each(|rates| *rates = rates.pop_first().into_iter().collect());
        for driver in ["sim", "mthca"] {
            let found =
                Facts::of(&hca_sim(&["discover", dump.to_str().unwrap(), "--driver", driver]));
            assert_eq!(found, stated, "{} on {driver}", dump.display());
        }
        println!(
            "{}: {} nodes, {} links",
            dump.display(),
            stated.node_guids.len(),
            stated.links.len()
        );
    }
}
