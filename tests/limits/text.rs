//! Text from the fabric stays text, in every format and on the terminal.

use hca_sim::topology::{Format, Node, PortId, Topology};
use mad_core::wire::{Guid, NodeDescription, NodeType};
use serde_json::Value;

use crate::cap::{Cap, Run};

/// Each description, and how it is shown, with `?` for U+FFFD.
const DESCRIPTIONS: [(&[u8], &str); 16] = [
    (b"\x1b[2J\x1b]0;title\x07\xe2\x80\xaeorigin", "?[2J?]0;title??origin"),
    (b"a\"b'c", "a\"b'c"),
    (b"ends in \\", "ends in \\"),
    (b"\\N\\G\\l\\n\\\"\\u0041", "\\N\\G\\l\\n\\\"\\u0041"),
    (b"\"]; \"x\" -- \"y\"; } //", "\"]; \"x\" -- \"y\"; } //"),
    (b"\"}, {\"id\": \"x", "\"}, {\"id\": \"x"),
    (b"<b>&amp;&#10;&#x1b;</b>", "<b>&amp;&#10;&#x1b;</b>"),
    (b"one\nHca 1 \"two\"\r\n\tinclude x", "one?Hca 1 \"two\"???include x"),
    (b"x\" enhanced port 0 lid 9 lmc 1 1xSDR # \"", "x\" enhanced port 0 lid 9 lmc 1 1xSDR # \""),
    (b"ibwarn: [1] mad_rpc", "ibwarn: [1] mad_rpc"),
    (b"\xc2\x9b2J\x9b2J\x7f\x08\xc2\x85", "?2J?2J???"),
    ("\u{2066}a\u{2069}\u{200f}\u{61c}\u{2028}b\u{2029}".as_bytes(), "?a????b?"),
    (b"\xff\xfe\xc0\xaf\xed\xa0\x80\xe2\x80", "?????????"),
    (
        "\u{201c}n\u{153}ud\u{a0}\u{8282}\u{70b9}\u{201d}".as_bytes(),
        "\u{201c}n\u{153}ud\u{a0}\u{8282}\u{70b9}\u{201d}",
    ),
    // All 64 bytes with no NUL, the second cut within a character.
    (
        &[b'"'; 64],
        "\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"\"",
    ),
    (
        b"0123456789012345678901234567890123456789012345678901234567890%s\xc3",
        "0123456789012345678901234567890123456789012345678901234567890%s?",
    ),
];

/// The first description, as a word of bash.
const ORIGIN: &str = r"$'\e[2J\e]0;title\a\xe2\x80\xaeorigin'";

/// A chain from a host through switches, one node for each description. With `has_twin`, a host that
/// has no cable is described as the first.
fn lab(has_twin: bool) -> (Cap, Topology) {
    let mut builder = Topology::builder();
    let twin = has_twin.then_some(&DESCRIPTIONS[0]);
    for (index, (bytes, _)) in DESCRIPTIONS.iter().chain(twin).enumerate() {
        let is_switch = (1..DESCRIPTIONS.len()).contains(&index);
        let kind = if is_switch { NodeType::SWITCH } else { NodeType::CHANNEL_ADAPTER };
        let node = Node::new(kind, Guid::new(0x100 * (index as u64 + 1)), 2);
        builder.add(node.with_description(NodeDescription::new(bytes).unwrap())).unwrap();
        if is_switch {
            let rate = "4xEDR".parse().unwrap();
            builder.link(PortId::new(index - 1, 2), PortId::new(index, 1), rate).unwrap();
        }
    }
    let (cap, topology, mut dump) = (Cap::new(), builder.build().unwrap(), Vec::new());
    topology.write(Format::Ibnetdiscover, &mut dump).unwrap();
    cap.write("fabric", dump);
    (cap, topology)
}

fn shown(index: usize) -> String {
    DESCRIPTIONS[index].1.replace('?', "\u{fffd}")
}

/// Checks that neither output could act on a terminal, or reorder a line.
#[track_caller]
fn plain(run: Run) -> Run {
    let is_direction = |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let acts = |c: char| is_direction(c) || (c.is_control() && !matches!(c, '\n' | '\t'));
    for output in [&run.out, &run.err] {
        assert!(!output.contains(acts), "{output:?}");
    }
    run
}

#[test]
fn a_dump_reads_back_as_the_same_bytes() {
    let (cap, topology) = lab(false);
    for driver in ["sim", "mthca"] {
        let run = plain(cap.run(&format!("hca-sim discover fabric --driver {driver}")).succeeded());
        let found: Topology = run.out.parse().unwrap();
        assert_eq!(
            (found.differences(&topology), found.warnings(), &*run.err),
            (vec![], &[][..], "")
        );
    }
}

#[test]
fn jq_finds_each_description_in_the_json() {
    let (cap, _) = lab(false);
    plain(cap.run("hca-sim discover fabric --format json | tee found").succeeded());
    let fields =
        cap.run("jq -r '.nodes[] | .description, .description_hex // \"\"' found").succeeded();
    let expected = DESCRIPTIONS.iter().enumerate().flat_map(|(index, (bytes, _))| {
        let digits = bytes.iter().map(|byte| format!("{byte:02x}"));
        [shown(index), digits.filter(|_| shown(index).as_bytes() != *bytes).collect()]
    });
    assert_eq!(fields.out.lines().collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

#[test]
fn graphviz_draws_each_description_as_it_is() {
    let (cap, topology) = lab(false);
    plain(cap.run("hca-sim discover fabric --format dot | tee found").succeeded());
    let drawn = cap.run("dot -Tjson found").succeeded();
    assert_eq!(drawn.err, "");
    let graph: Value = serde_json::from_str(&drawn.out).unwrap();
    let lines_of = |node: &Value| -> Vec<String> {
        let strokes = node["_ldraw_"].as_array().unwrap().iter();
        strokes.filter_map(|stroke| Some(stroke["text"].as_str()?.into())).collect()
    };
    let labels: Vec<_> = graph["objects"].as_array().unwrap().iter().map(lines_of).collect();
    let expected =
        topology.nodes().iter().enumerate().map(|(index, node)| [shown(index), node.id()]);
    assert_eq!(labels, expected.collect::<Vec<_>>());
    assert_eq!(graph["edges"].as_array().unwrap().len(), DESCRIPTIONS.len() - 1);
}

#[test]
fn each_verbose_line_is_one_mad() {
    let (cap, _) = lab(false);
    let lines = plain(cap.run("hca-sim discover fabric -v").succeeded()).err;
    assert!(lines.lines().all(|line| line.contains(" ms  ") && line.contains(" tid ")), "{lines}");
    for index in 0..DESCRIPTIONS.len() {
        assert!(lines.contains(&format!("  {}[", shown(index))), "{index}: {lines}");
    }
}

#[test]
fn messages_and_candidates_show_names_as_text() {
    let (cap, _) = lab(false);
    let origin = shown(0);
    let refusal = |line: &str, cause: &str| plain(cap.run(line)).refused(cause);
    let served = |line: &str, cause: &str| refusal(&format!("hca-sim run fabric -- {line}"), cause);
    refusal("hca-sim run fabric --node origi -- true", &origin);
    served("hca-sim ctl link-down Hca 1", &shown(7));
    served(&format!("hca-sim ctl link-down {ORIGIN} 9"), &format!("\"{origin}\" has no port 9"));
    served(&format!("hca-sim ctl link-down {ORIGIN} 1"), &format!("\"{origin}\" has no cable"));
    served(&format!("hca-sim ctl card {ORIGIN}"), &format!("\"{origin}\" has no Tavor"));
    served(&format!("hca-sim guest --node {ORIGIN} -- true"), &format!("\"{origin}\" cannot be"));
    served(r"hca-sim ctl link-down $'a\n\e[2J' 1", "has a tab or a line break");
    refusal(&format!("hca-sim discover {ORIGIN}"), &format!("{origin}: cannot be read"));
    refusal(&format!("hca-sim discover fabric --stats {ORIGIN}/x"), &format!("create {origin}"));
    let command = r#"(cat fabric; echo $'do Unlink "\xe2\x80\xae\a\x9b"') | hca-sim discover -"#;
    refusal(command, "no node is called");

    let (cap, _) = lab(true);
    plain(cap.run("hca-sim discover fabric")).ended(0, &format!("no route from \"{origin}\""));
    let ambiguous = plain(cap.run(&format!("hca-sim run fabric --node {ORIGIN} -- true")));
    ambiguous.refused(&format!("2 nodes are called \"{origin}\"; use an id"));
}

#[test]
fn the_preloaded_library_shows_names_as_text() {
    let (cap, _) = lab(true);
    cap.write("client.c", include_str!("client.c"));
    cap.run("cc client.c -libumad -o client").succeeded();
    let line = format!("hca-sim run fabric -- env SIM_HOST={ORIGIN} client port 1");
    plain(cap.run(&line)).ended(0, &format!("2 nodes are called \"{}\"", shown(0)));
}
