//! Any text is refused or read, and what is read is written and read back the same.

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
    serde_json::from_slice::<serde_json::Value>(&written(&topology, Format::Json)).unwrap();
    for output in [text, written(&topology, Format::Dot)] {
        assert_is_text(&String::from_utf8_lossy(&output));
    }
}

/// Nothing in it can drive a terminal.
fn assert_is_text(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'), "{text:?}");
}
