//! Files that are refused, each with its line and its cause.

use crate::*;

fn line_of(text: &str, part: &str) -> usize {
    text.lines().position(|line| line.contains(part)).unwrap() + 1
}

#[test]
fn lines_that_cannot_be_read() {
    for (line, cause) in [
        ("Swich 8 \"t\"", "looks like topology"),
        ("Switch eight \"t\"", "port count"),
        ("Switch 300 \"t\"", "port count"),
        ("Switch 0 \"t\"", "1 to 254"),
        ("Switch 8 \"t", "no closing quote"),
        ("Switch 8 \"t\" # \"edge", "no closing quote"),
        ("Switch 8 \"t\" # \"t\" base port 0 lid 70000 lmc 0", "a LID"),
        ("Switch 8 \"t\" # \"t\" base port 0 lid 1 lmc 8", "an LMC"),
        ("Switch\t : 0x0002c90000000a00 ports 6", "has no links"),
        ("1] \"s\"[2]", "looks like topology"),
        ("[x] \"s\"[2]", "port number"),
        ("[1]", "the peer's name"),
        ("[1] \"s\"[2] fast", "expected w="),
        ("[1] \"s\"[2] w=64", "not a sum of widths"),
        ("[1] \"s\"[2] # \"s\" lid 1 4xZDR", "not a link rate"),
        ("lid 4 4xEDR", "looks like topology"),
        ("cagiud=0x5", "looks like topology"),
        ("caguid=0x10000000000000000", "64-bit GUID"),
        ("vendid=0x1000000", "24 bits"),
    ] {
        assert_refused(format!("Switch 4 \"s\"\n{line}\n"), 2, cause);
    }
}

#[test]
fn contradictions_in_a_hand_written_file() {
    for (lines, line, cause) in [
        ("Hca 1 \"s\"", 2, "duplicate node \"s\", first declared at test: line 1"),
        ("caguid=0x200000\nHca 1 \"h\"", 3, "duplicate GUID"),
        ("[5] \"s\"[1]", 2, "no port 5"),
        ("[1] \"s\"[5]", 2, "no port 5"),
        ("[0] \"s\"[1]", 2, "takes no cable"),
        ("[1] \"s\"[1]", 2, "linked to itself"),
        ("[1] \"t\"[1]", 2, "\"t\" is not declared"),
        ("[1] \"s\"[2]\n[1] \"s\"[3]", 3, "listed twice"),
        ("[1] \"s\"[2]\n[2] \"s\"[3]", 3, "linked both to"),
        ("[1] \"s\"[2]\n[3] \"s\"[2]", 3, "linked both to"),
        ("@[1] \"x\"\n@[2] \"x\"", 3, "duplicate alias"),
        ("devid=1\n[1] \"s\"[2]", 3, "no Switch, Ca, Hca or Rt line"),
        ("Ca 1 \"S-0000000000000001\"", 2, "names a switch"),
        ("caguid=0x2\nCa 1 \"H-0000000000000001\"", 3, "the GUID line states"),
    ] {
        assert_refused(format!("Switch 4 \"s\"\n{lines}\n"), line, cause);
    }
}

#[test]
fn contradictions_in_a_dump() {
    let at = line_of(PLAIN, "[2](2c90000000102) \t\"S");
    let at_switch = line_of(PLAIN, "\"[2](2c90000000102)");
    for taken in ["2c90000000101", "2c90000000201", "2c90000000a00"] {
        assert_refused(PLAIN.replace("2c90000000102", taken), at, "duplicate GUID");
    }
    assert_refused(PLAIN.replacen("2c90000000102", "777", 1), at_switch, "two GUIDs");
    assert_refused(PORTS.replacen("SW     2  3", "SW     2  4", 1), 1, "contradicts");
    assert_refused(PORTS.replacen("'gate'", "'door'", 1), 1, "descriptions differ");
    assert_refused(format!("{PLAIN}{PORTS}"), PLAIN.lines().count() + 1, "keep one form");
}

#[test]
fn a_dump_must_list_both_ends_of_a_link() {
    let lost = PLAIN.lines().filter(|line| !line.starts_with("[2](2c90000000102)"));
    let at = line_of(PLAIN, "\"[2](2c90000000102)");
    assert_refused(lost.collect::<Vec<_>>().join("\n"), at, "does not list its end");
}

#[test]
fn a_cut_that_leaves_only_whole_links_is_found() {
    let switch = "switchguid=0xa\nSwitch 4 \"S-000000000000000a\" # \"s\"\n";
    let looped = format!("{switch}[1] \"S-000000000000000a\"[2]\n[2] \"S-000000000000000a\"[1]\n");
    let from = |guid| format!("# Initiated from node {guid:016x} port {guid:016x}\n");
    assert_refused(from(0xb) + &looped, 5, "lacks node 0x000000000000000b");
    assert_refused(&looped, 4, "before any host");
    assert_refused(from(0xa) + switch, 3, "before the switch's links");
    assert_holds(&only_warning(&read(from(0xa) + &looped)), "ends with a switch");
    assert_refused(
        format!("{PLAIN}\nvendid=0x2c9\n"),
        PLAIN.lines().count() + 2,
        "no node follows",
    );
    assert_refused("SW 1 6 0x000000000000000a 4x SDR 's'\n", 1, "cut off after port 6");
}

#[test]
fn files_of_other_kinds() {
    for (bytes, cause) in [
        (&b""[..], "test: no nodes"),
        (b"ibnetdiscover: iberror: failed: discover failed\n", "test: no nodes"),
        (b"\x1f\x8b\x08\0", "compressed"),
    ] {
        assert_holds(&Topology::read(bytes, "test").unwrap_err(), cause);
    }
    assert_holds(&Topology::load("no/such").unwrap_err(), "no/such: cannot be read");
}

#[test]
fn messages_hold_no_terminal_codes() {
    let text = "Hca 1 \"a\" # \"\x07\u{9b}2J\u{202e}\"\n[2] \"a\"\n";
    let error = Topology::read(text.as_bytes(), "\x1b[2J").unwrap_err().to_string();
    assert!(error.chars().all(|c| c == '\u{fffd}' || (' '..='~').contains(&c)), "{error:?}");
}
