//! Files as people save and paste them.

use crate::*;

#[track_caller]
fn assert_harmless<T: AsRef<[u8]>>(change: impl Fn(&str) -> T) {
    for clean in DUMPS.into_iter().chain([LAB]) {
        assert_eq!(read(change(clean)), read(clean));
    }
}

fn each_line(text: &str, before: &str, after: &str) -> String {
    text.lines().map(|line| format!("{before}{line}{after}\n")).collect()
}

#[test]
fn line_ends_and_their_numbers() {
    for end in ["\r\n", "\r", "\r\r\n"] {
        assert_harmless(|text| text.replace('\n', end));
        assert_refused(["Hca 1 \"a\"", "", "Hca", ""].join(end), 3, "port count");
    }
    assert_harmless(|text| text.replace('\n', "\n\n"));
    assert_harmless(|text| text.trim_end().to_owned());
}

#[test]
fn encodings() {
    assert_harmless(|text| format!("\u{feff}{text}\u{1a}"));
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = |text: &str| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
        assert_harmless(|text| utf16(&format!("\u{feff}{text}")));
        let unmarked = Topology::read(&utf16(PLAIN)[..], "test").unwrap_err();
        assert_holds(&unmarked, "UTF-16 with a byte-order mark");
    }
}

#[test]
fn bytes_that_are_not_utf8_survive_a_mark_and_colour_codes() {
    let host = read(b"\xef\xbb\xbf\x1b[1mHca 1 \x93a\x94 # \"caf\xe9 \xb5\"\x1b[m\n");
    assert_eq!(node(&host, "a").description().text(), b"caf\xe9 \xb5");
}

#[test]
fn spacing_and_mail_quoting() {
    assert_harmless(|text| text.replace('\t', " "));
    assert_harmless(|text| text.replace('\t', "\u{a0} \u{a0} "));
    assert_harmless(|text| text.replace([' ', '\t'], "\u{a0}"));
    assert_harmless(|text| each_line(text, "    ", " \t"));
    assert_harmless(|text| format!("On Monday, Kim wrote:\n{}", each_line(text, "> > ", "")));
}

#[test]
fn curly_quotes() {
    let curl = |text: &str, open: &[u8], close: &[u8]| -> Vec<u8> {
        let mut parts = text.split('"').map(str::as_bytes);
        let first = parts.next().unwrap();
        let rest = parts.zip([open, close].into_iter().cycle());
        rest.fold(first.to_vec(), |done, (part, quote)| [&done, quote, part].concat())
    };
    assert_harmless(|text| curl(text, "\u{201c}".as_bytes(), "\u{201d}".as_bytes()));
    assert_harmless(|text| curl(text, b"\x93", b"\x94"));
    let typeset = PORTS.replace(" '", " \u{2018}").replace('\'', "\u{2019}");
    assert_eq!(read(typeset.replace(" - ", " \u{2013} ")), read(PORTS));
}

#[test]
fn colour_codes() {
    assert_harmless(|text| each_line(text, "\x1b[1;32m", "\x1b(B\x1b[m"));
    assert_harmless(|text| text.replace("edge", "\x1b[01;31m\x1b[Kedge\x1b[m\x1b[K"));
}

#[test]
fn prompts_and_fences_are_skipped_in_silence() {
    for prompt in [
        "[root@head ~]# ibnetdiscover",
        "\x1b]0;title\x07kim@head:~$ sudo ibnetdiscover | tee \"out\"",
        "$ cat fabric.topo",
        "head:~ # ibnetdiscover",
        "```text",
    ] {
        let lab = read(format!("{prompt}\n{PLAIN}{prompt}"));
        assert_eq!((&lab, lab.warnings()), (&read(PLAIN), &[][..]));
    }
}

#[test]
fn other_text_is_skipped_with_a_warning() {
    for stray in [
        "ibwarn: [4242] mad_rpc: _do_madrpc failed; dport (DR path slid 0; dlid 0; 0,1,7)",
        "Switch ports are all 4xEDR, I think.",
        "Can you have a look?",
        "[1]+  Done  opensm",
    ] {
        let lab = read(PLAIN.replacen("[2]\t", &format!("{stray}\n[2]\t"), 1));
        assert_eq!(lab, read(PLAIN));
        assert_holds(&only_warning(&lab), "skipped");
    }
}

#[test]
fn standard_error_may_break_into_a_line() {
    let message = "src/query_smp.c:195; umad (DR path slid 0; dlid 0; 0,1,6) bad status 110\n";
    let broken = format!("0,1,3,3 -> new Ro{message}{message}uter");
    let lab = read(ROUTES_AND_PORTS.replace("0,1,3,3 -> new Router", &broken));
    assert_eq!((&lab, lab.warnings().len()), (&read(ROUTES_AND_PORTS), 2));
}
