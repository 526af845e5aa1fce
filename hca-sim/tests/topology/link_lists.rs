//! iblinkinfo's two forms and OpenSM's list. The fixtures are what they printed for `lab.net`.

use hca_sim::Fabric;

use crate::*;

const HEADED: &str = include_str!("fixtures/lab-iblinkinfo.txt");
const LINES: &str = include_str!("fixtures/lab-iblinkinfo-line.txt");
const OPENSM: &str = include_str!("fixtures/lab-subnet.lst");
const TWO_HOSTS: &str = include_str!("fixtures/iblinkinfo-two-hosts.txt");

/// Each end of each link: its port's GUID, number and description, and the rate.
fn links(topology: &Topology) -> Vec<String> {
    let mut links = Vec::from_iter(topology.links().map(|link| {
        let mut ends = link.ends().map(|end| {
            let node = &topology.nodes()[end.node()];
            let guid = node.port(end.number()).unwrap().guid();
            format!("{guid} {} {}", end.number(), node.description())
        });
        ends.sort();
        format!("{ends:?} {}", link.rate())
    }));
    links.sort();
    links
}

#[test]
fn each_form_has_the_links_of_the_dump() {
    let expected = links(&read(LAB));
    for text in [HEADED, LINES, OPENSM] {
        let topology = read(text);
        assert_eq!(
            (links(&topology), topology.nodes().len()),
            (expected.clone(), read(LAB).nodes().len())
        );
        for saved in
            [text.replace('\n', "\r\n"), text.replace(' ', "\u{a0}"), text.replace('\n', "\n> ")]
        {
            assert_eq!(links(&read(saved)), expected);
        }
    }
    assert_eq!(read(OPENSM).differences(&read(LAB)), [""; 0]);
    assert!(read(OPENSM).origin().is_some());
    assert_holds(&only_warning(&read(HEADED)), "no node GUIDs");
}

#[test]
fn a_switch_has_its_unlinked_ports_too() {
    let topology = read(TWO_HOSTS);
    assert_eq!(
        (node(&topology, "edge").port_count(), rate(&topology, "two HCA-1", 1)),
        (3, "4xQDR".into())
    );
    assert_eq!(port(&topology, "two HCA-1", 1).lid().get(), 2);
}

#[test]
fn could_be_says_what_both_ends_support() {
    let text = TWO_HOSTS
        .replace("1[  ] \"one HCA-1\" ( )", "1[  ] \"one HCA-1\" ( Could be 25.78125 Gbps)");
    let text = text.replacen("\"edge\" ( )", "\"edge\" ( Could be 25.78125 Gbps)", 1);
    let fabric = Fabric::new(read(text), 1);
    let best =
        ["one HCA-1", "two HCA-1"].map(|it| fabric.best_rate(fabric.find(it).unwrap()).to_string());
    assert_eq!(best, ["4xEDR", "4xQDR"]);
}

#[test]
fn a_cut_is_refused_or_changes_no_link() {
    for text in [HEADED, LINES, OPENSM, TWO_HOSTS] {
        let whole = links(&read(text));
        for end in 0..text.len() {
            if let Ok(part) = Topology::read(&text.as_bytes()[..end], "test") {
                // What is left may be a whole fabric of its own, such as one switch.
                assert!(
                    links(&part).iter().all(|link| whole.contains(link)),
                    "cut at {end}:\n{text}"
                );
            }
        }
    }
}

#[test]
fn what_cannot_be_told_apart_is_refused() {
    let rows: Vec<_> = TWO_HOSTS.lines().collect();
    assert_refused(rows[1..].join("\n"), 1, "`Switch:` or `CA:` line is missing");
    assert_refused(rows[..6].join("\n"), 5, "does not list its end");
    assert_refused(format!("{TWO_HOSTS}Hca 1 \"a\"\n"), 9, "keep one form");
    let twin = TWO_HOSTS.replace("a01", "d01").replace("b01", "e01").replace("c00", "f00");
    assert_refused(TWO_HOSTS.to_owned() + &twin, 2, "use `iblinkinfo --line`");
}
