//! Any text is refused or read, and what is read is written and read back the same.

use hca_sim::Fabric;
use hca_sim::discovery::Explorer;
use hca_sim::topology::{Format, Topology};

fn written(topology: &Topology, format: Format) -> Vec<u8> {
    let mut text = Vec::new();
    topology.write(format, &mut text).unwrap();
    text
}

pub(crate) fn run(input: &[u8]) {
    // An include would have the fuzzer read any file of the machine.
    if input.to_ascii_lowercase().windows(7).any(|word| word == b"include") {
        return;
    }
    let topology = match Topology::read(input, "input") {
        Ok(topology) => topology,
        Err(refusal) => return assert_is_text(&refusal.to_string()),
    };
    topology.warnings().iter().for_each(|warning| assert_is_text(&warning.to_string()));
    let text = written(&topology, Format::Ibnetdiscover);
    let again = Topology::read(&text[..], "output").unwrap_or_else(|refusal| panic!("{refusal}"));
    assert_eq!(again.differences(&topology), [""; 0]);
    let json = written(&topology, Format::Json);
    let again = Topology::read(&json[..], "JSON").unwrap_or_else(|refusal| panic!("{refusal}"));
    assert_eq!(again.differences(&topology), [""; 0]);
    for output in [text, written(&topology, Format::Dot)] {
        assert_is_text(&String::from_utf8_lossy(&output));
    }
    // Whatever the registers and tables hold, a fabric runs on them.
    if topology.has_state() {
        let mut fabric = Fabric::new(topology, 1);
        let from = fabric.first_host();
        let explorer = Explorer::with_state(fabric.port(from)).unwrap();
        let _ = (fabric.explore(from, explorer), fabric.bring_up());
    }
}

/// A copy of a fabric with other digits in its registers, tables and numbers, which random text seldom is.
pub(crate) fn run_state(edits: Vec<(u16, u8)>) {
    let mut text = *include_bytes!("../../../hca-sim/tests/topology/fixtures/lab-state.json");
    let places: Vec<_> = (0..text.len()).filter(|&at| text[at].is_ascii_digit()).collect();
    for (place, digit) in edits {
        let at = places[usize::from(place) % places.len()];
        text[at] = b"0123456789abcdef"[usize::from(digit % 16)];
    }
    run(&text);
}

/// Nothing in it can drive a terminal.
pub(crate) fn assert_is_text(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'), "{text:?}");
}
