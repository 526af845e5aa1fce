//! What a topology file may hold.

use crate::cap::{Cap, Run};

const HOST: &str = "Hca 1 \"a\"\n";
const DISCOVER: &str = "hca-sim discover - --format dot";

fn discover(text: impl AsRef<[u8]>) -> Run {
    let cap = Cap::new();
    cap.write("fabric", text);
    cap.run("hca-sim discover fabric --format dot")
}

fn repeated(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

#[test]
fn endless_input_is_refused_within_little_more_memory_than_the_limit() {
    let cap = Cap::with_memory(384);
    cap.run("hca-sim discover /dev/zero").refused("not a text file");
    cap.run("hca-sim serve - </dev/zero").refused("not a text file");
    cap.run("echo 'include /dev/zero' | hca-sim discover -").refused("not a regular file");
    cap.run("mkfifo pipe; echo 'include pipe' | hca-sim discover -").refused("not a regular file");
    for source in [
        "yes",
        "yes 'Hca 1 \"a\"'",
        "tr '\\0' a </dev/zero",
        "printf '\\377\\376'; yes | tr '\\n' '\\0'",
        "echo '# noise'; cat /dev/urandom",
    ] {
        let line = format!("({source}) 2>/dev/null | {DISCOVER}");
        cap.run(&line).refused("larger than the limit of 256 MiB");
    }
}

#[test]
fn the_size_of_the_input() {
    let cap = Cap::with_memory(384);
    let comments =
        |bytes: usize| format!("yes '#{}' 2>/dev/null | head -c {bytes}", "-".repeat(999));
    let piped = |bytes: usize| {
        cap.run(&format!("(echo -n '{HOST}'; {}) | {DISCOVER}", comments(bytes - HOST.len())))
    };
    piped(256 << 20).succeeded();
    piped((256 << 20) + 1).refused("limit of 256 MiB");
    for size in ["268435457", "1T"] {
        cap.run(&format!("truncate -s {size} big; hca-sim discover big"))
            .refused("limit of 256 MiB");
    }
    let parts =
        format!("{} >part; yes 'include part' 2>/dev/null | head -n 300", comments(1 << 20));
    cap.run(&format!("{parts} | {DISCOVER}"))
        .refused("line 256: include \"part\": the input is larger");
}

#[test]
fn the_length_of_a_line() {
    let with_line = |bytes: usize| discover(format!("{HOST}{}\n", "#".repeat(bytes)));
    with_line(65_536).succeeded();
    for bytes in [65_537, 100 << 20] {
        with_line(bytes).refused("line 2: the line is longer than the limit of 65536 bytes");
    }
}

#[test]
fn the_length_of_a_name_and_of_a_description() {
    let named = |bytes: usize| {
        let name = "n".repeat(bytes);
        discover(format!("module=\"{name}\"\nHca 1 \"{name}\" # \"short\"\n"))
    };
    named(255).succeeded();
    for bytes in [256, 60_000] {
        named(bytes).refused("longer than the limit of 255 bytes");
    }
    let described = |bytes: usize| discover(format!("Hca 1 \"a\" # \"{}\"\n", "d".repeat(bytes)));
    assert_eq!(described(64).succeeded().err, "");
    for bytes in [65, 60_000] {
        let run = described(bytes).ended(0, "is cut to 64 bytes");
        assert!(run.out.contains(&format!("\"{}\\n", "d".repeat(64))) && run.err.len() < 300);
    }
}

#[test]
fn the_number_of_nodes() {
    let hosts = |count| discover(repeated(count, |index| format!("Hca 1 \"h{index}\"\n")));
    hosts(65_536).ended(0, "of the file's 65536 nodes");
    for count in [65_537, 2_000_000] {
        hosts(count).refused("line 65537: more than the limit of 65536 nodes");
    }
}

#[test]
fn the_ports_of_a_node() {
    discover("Switch 254 \"s\"\n[254] \"a\"[254]\nHca 254 \"a\"\n").succeeded();
    for count in ["0", "255", "256", "99999999999999999999999"] {
        discover(format!("Switch {count} \"s\"\n")).refused("1 to 254");
    }
    discover("Switch 254 \"s\"\n[255] \"s\"[1]\n").refused("its ports are 1 to 254");
    discover("Switch 254 \"s\"\n[1] \"s\"[4294967297]\n").refused("a port number up to 254");
}

#[test]
fn the_ports_of_all_nodes() {
    let switches = |count| repeated(count, |index| format!("Switch 128 \"s{index}\"\n"));
    discover(switches(16_384)).ended(0, "of the file's 16384 nodes");
    for text in [switches(16_384) + HOST, switches(60_000)] {
        discover(text).refused("line 16385: more than the limit of 2097152 ports");
    }
}

#[test]
fn aliases_and_the_rows_of_a_report_count_as_ports() {
    let aliases = repeated(2_097_153, |index| format!("@[1] \"{index}\"\n"));
    discover(HOST.to_owned() + &aliases).refused("line 2097154: more than the limit of 2097152");
    let rows = repeated(2_097_153, |index| format!("CA 1 1 {index:#x} 4x SDR 'a'\n"));
    discover(rows).refused("line 2097153: more than the limit of 2097152 ports");
}

#[test]
fn the_depth_and_number_of_includes() {
    let nested = |depth: usize, fan: usize| {
        let cap = Cap::new();
        for level in 0..depth {
            cap.write(&format!("f{level}"), format!("include f{}\n", level + 1).repeat(fan));
        }
        cap.write(&format!("f{depth}"), "");
        cap.run(&format!("(echo -n '{HOST}'; cat f0) | {DISCOVER}"))
    };
    nested(16, 1).succeeded();
    nested(17, 1).refused("deeper than the limit of 16");
    nested(1000, 1).refused("deeper than the limit of 16");
    nested(1, 4096).succeeded();
    nested(1, 4097).refused("limit of 4096 includes");
    nested(16, 100).refused("limit of 4096 includes");
}

#[test]
fn the_number_and_length_of_do_lines() {
    // Each looks its node up, among as many as there can be.
    let nodes = repeated(65_536, |index| format!("Hca 1 \"h{index}\"\n"));
    let commands = |count| {
        let line = |index| format!("do Baselid \"h{}\" 1\n", 65_535 - index % 8);
        discover(nodes.clone() + &repeated(count, line))
    };
    commands(65_536).succeeded();
    for count in [65_537, 1_000_000] {
        commands(count).refused("more than the limit of 65536 `do` lines");
    }
    let long = |bytes: usize| discover(format!("{HOST}do Help {}\n", "x".repeat(bytes - 5)));
    long(1024).succeeded();
    for bytes in [1025, 60_000] {
        long(bytes).refused("line 2: the command is longer than the limit of 1024 bytes");
    }
}

#[test]
fn the_number_of_warnings() {
    let warnings = |count| discover(HOST.to_owned() + &"chatter\n".repeat(count)).succeeded().err;
    assert_eq!(warnings(1000).lines().count(), 1000);
    for count in [1001, 1_000_000] {
        let rest = format!("hca-sim: warning: {} more warnings are not shown", count - 1000);
        assert_eq!(warnings(count).lines().skip(1000).collect::<Vec<_>>(), [rest]);
    }
}

#[test]
fn lids_and_lmcs() {
    let switch =
        |address: &str| discover(format!("Switch 1 \"s\" # \"s\" base port 0 {address}\n"));
    switch("lid 65535 lmc 7").succeeded();
    switch("lid 65536 lmc 0").refused("a LID up to 65535");
    switch("lid 1 lmc 8").refused("an LMC up to 7");
    switch("lid 1 lmc 99999999999999999999999").refused("an LMC up to 7");
    let base = |operands: &str| discover(format!("{HOST}do Baselid \"a\" {operands}\n"));
    base("49151").succeeded();
    base("49024 7").succeeded();
    base("49152").refused("a LID from 1 to 49151");
    base("256 8").refused("an LMC from 0 to 7");
}
