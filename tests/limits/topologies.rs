//! What a topology file may hold.

use serde_json::Value;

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
fn lists_of_links_and_json_have_the_same_limits() {
    let row = |index: usize| format!("{:#x} \"\" 1 1[] ==()==> ( )\n", index + 1);
    discover(repeated(2_097_153, row))
        .refused("line 2097153: more than the limit of 2097152 ports");
    discover(repeated(65_537, row)).refused("line 65537: more than the limit of 65536 nodes");
    let long = format!(
        "{{ CA Ports:01 SystemGUID:1 NodeGUID:1 PortGUID:2 VenID:0 DevID:0 Rev:0 {{{}}} LID:1 PN:1 }}\n",
        "d".repeat(256)
    );
    discover(long).refused("longer than the limit of 255 bytes");
    discover(repeated(65_536, row)).ended(0, "of the file's 65536 nodes");
    let headed = |index: usize| format!("CA: h:\n{:#x} 1 1[] ==()==> ( )\n", index + 1);
    discover(repeated(65_536, headed)).ended(0, "of the file's 65536 nodes");
    discover(repeated(65_537, headed)).refused("more than the limit of 65536 nodes");
    let end = |number: usize| {
        let guids = ["System", "Node", "Port"].map(|of| format!("{of}GUID:{:x}", number + 1));
        format!("{{ CA Ports:01 {} VenID:0 DevID:0 Rev:0 {{h}} LID:1 PN:1 }}", guids.join(" "))
    };
    let listed = |index| format!("{} {} PHY=4x LOG=ACT SPD=25\n", end(index), end(index ^ 1));
    discover(repeated(65_536, listed)).ended(0, "of the file's 65536 nodes");
    discover(repeated(65_538, listed)).refused("line 65537: more than the limit of 65536 nodes");

    let json = |count| {
        let nodes = repeated(count, |index| {
            let ids =
                format!(r#""id":"{index}","guid":"{:#x}","system_guid":"0x0""#, 2 * index + 2);
            format!(
                r#",{{{ids},"kind":"ca","vendor_id":0,"device_id":0,"description":"","port_count":1,"ports":[]}}"#
            )
        });
        discover(format!(r#"{{"version":1,"links":[],"nodes":[{}]}}"#, &nodes[1..]))
    };
    json(65_536).ended(0, "of the file's 65536 nodes");
    for count in [65_537, 1_500_000] {
        json(count).refused("more than the limit of 65536 nodes");
    }
    discover(format!("{{\"nodes\":[{{\"state\":{{\"x\":{}", "[".repeat(10_000_000)))
        .refused("cut off");
}

#[test]
fn the_tables_of_a_copy() {
    let cap = Cap::new();
    let copy = "hca-sim generate fat-tree --hosts 2 | hca-sim discover - --state";
    let copy: Value = serde_json::from_str(&cap.run(copy).succeeded().out).unwrap();
    let nodes = copy["nodes"].as_array().unwrap();
    let switch = nodes.iter().position(|node| node["kind"] == "switch").unwrap();
    let serve = |table: &str, entries: usize| {
        let mut copy = copy.clone();
        let state = &mut copy["nodes"][switch]["state"];
        match table {
            "pkeys" => state["ports"][0][table] = vec!["ffff"; entries].into(),
            "guids" => state["ports"][0][table] = vec!["0000000000000077"; entries].into(),
            _ => state["switch"][table] = "01".repeat(entries).into(),
        }
        cap.write("copy", copy.to_string());
        cap.run("hca-sim run copy -- true")
    };
    for (table, most) in [("pkeys", 65_535), ("guids", 254), ("linear_forwarding", 49_152)] {
        serve(table, most).succeeded();
        serve(table, most + 1).refused(table);
        serve(table, 1_000_000).refused(table);
    }
}

#[test]
fn the_size_and_depth_of_files_of_ibsims_commands() {
    let cap = Cap::new();
    let apply = |lines: &str| {
        cap.write("fabric", HOST.to_owned() + lines);
        cap.run("hca-sim discover fabric")
    };
    cap.write("half", "Start\r\n\n".repeat(1 << 16));
    cap.write("byte", "\n");
    apply("do !half\ndo !half\n").succeeded();
    apply("do !half\ndo !half\ndo !byte\n").refused("limit of 1 MiB");
    apply(&"do !half\n".repeat(60_000)).refused("limit of 1 MiB");
    apply("do !/dev/zero\n").refused("not a regular file");
    (1..=16).for_each(|level| cap.write(&format!("f{level}"), format!("!f{}", level - 1)));
    cap.write("f0", "");
    cap.write("cycle", "!cycle\n!cycle");
    apply("do !f15\n").succeeded();
    for name in ["f16", "cycle"] {
        apply(&format!("do !{name}\n")).refused("deeper than the limit of 16");
    }
}

#[test]
fn the_size_of_a_scenario() {
    let play = |text: String| {
        let cap = Cap::new();
        cap.write("fabric", HOST);
        cap.write("scenario", text);
        cap.run("hca-sim run fabric --sm none --scenario scenario -- true")
    };
    play("1h clear\n".repeat(10_000)).succeeded();
    play("1h clear\n".repeat(10_001)).refused("line 10001: more than the limit of 10000 commands");
    play("#".repeat(2048)).succeeded();
    play("#".repeat(2049)).refused("limit of 2048 bytes");
    play("\n".repeat(1 << 20)).succeeded();
    play("\n".repeat((1 << 20) + 1)).refused("limit of 1 MiB");
    Cap::new()
        .run(&format!("echo '{HOST}' | hca-sim serve - --scenario /dev/zero"))
        .refused("limit of 1 MiB");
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
