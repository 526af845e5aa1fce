//! Each form that ibnetdiscover prints.

use mad_core::wire::{Guid, Lid, NodeType};

use crate::*;

#[test]
fn a_plain_dump_is_kept_exactly() {
    let lab = read(PLAIN);
    assert_eq!((lab.nodes().len(), lab.links().count(), lab.warnings().len()), (5, 7, 0));
    let edge = node(&lab, "edge one");
    assert_eq!((edge.port_count(), edge.vendor_id(), edge.device_id()), (6, 0x2c9, 0xcb20));
    assert!(edge.enhanced_port0() && !node(&lab, "edge two").enhanced_port0());
    assert_eq!(node(&lab, "edge two").system_guid(), edge.guid());
    assert_eq!(node(&lab, "gate").kind(), NodeType::ROUTER);
    assert_eq!(port(&lab, "edge two", 3).lid(), Lid::new(2));
    assert_eq!(port(&lab, "alpha HCA-1", 2).lid(), Lid::new(4));
    assert_eq!(port(&lab, "alpha HCA-1", 2).guid(), Guid::new(0x0002_c900_0000_0102));
    assert_eq!(port(&lab, "edge one", 4).peer().unwrap().number(), 5);
    assert_eq!([1, 2, 3].map(|n| rate(&lab, "edge one", n)), ["4xEDR", "4xQDR", "12xDDR"]);
}

#[test]
fn dumps_give_the_fabric_that_ibsim_was_given() {
    for dump in [PLAIN, GROUPED] {
        assert_eq!(read(dump).differences(&read(LAB)), [""; 0]);
        assert_eq!(read(dump).warnings(), []);
    }
}

#[test]
fn routes_give_a_port_report_its_node_guids() {
    let without_chassis = read(LAB.replace("sysimgguid", "# sysimgguid"));
    let (routes, rows) = ROUTES_AND_PORTS.split_at(ROUTES_AND_PORTS.find("RT ").unwrap());
    let mut sorted: Vec<_> = rows.split_inclusive('\n').collect();
    sorted.sort_unstable();
    for report in [read(ROUTES_AND_PORTS), read(routes.to_owned() + &sorted.concat())] {
        assert_eq!(report.differences(&without_chassis), [""; 0]);
        assert_eq!(report.warnings(), []);
    }
}

#[test]
fn a_port_report_alone_groups_ports_that_look_like_one_card() {
    let report = read(PORTS);
    assert_eq!((report.nodes().len(), report.links().count()), (5, 7));
    assert_eq!(node(&report, "beta' - 'HCA #2").guid(), Guid::new(0x0002_c900_0000_0201));
    assert_holds(&only_warning(&report), "no node GUIDs");

    let unlike = PORTS.replace("0x0002c90000000202", "0x0002c90000000f02");
    assert_eq!(read(unlike).nodes().len(), 6);
}

#[test]
fn front_panel_numbers_and_xsigo_marks_are_passed_over() {
    let marked = PLAIN
        .replace("[3]\t\"S-0002c90000000b00\"[1]", "[3][ext 13]\t\"S-0002c90000000b00\"[1][ext 2]")
        .replace("lid 3 4xEDR", "lid 3 4xEDR slot 1")
        .replace("# \"gate\"\n", "# \"gate\" (scp)\n");
    assert_eq!(read(format!("Hostname: rack\n{marked}")), read(PLAIN));
}

#[test]
fn every_rate_is_read() {
    for width in ["1x", "2x", "4x", "8x", "12x"] {
        for speed in ["SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR", "XDR"] {
            let name = format!("{width}{speed}");
            let full = PLAIN.replace("4xEDR", &format!("{name} s=1 w=2 v=4"));
            for dump in [full, PORTS.replace("4x EDR", &format!("{width} {speed}"))] {
                assert_eq!(rate(&read(dump), "edge one", 1), name);
            }
        }
    }
}

#[test]
fn ends_that_differ_give_the_slower_rate() {
    for (first, second, slower) in [
        ("4xHDR", "4xEDR", "4xEDR"),
        ("4xFDR10", "4xFDR", "4xFDR10"),
        ("1xEDR", "4xQDR", "1xEDR"),
        ("1xQDR", "4xSDR", "4xSDR"),
    ] {
        for (a, b) in [(first, second), (second, first)] {
            let dump = PLAIN.replace("lid 3 4xEDR", "lid 3 A?").replace("4xEDR", b);
            let lab = read(dump.replace("A?", a));
            assert_eq!(rate(&lab, "alpha HCA-1", 1), slower);
            assert_holds(&only_warning(&lab), &format!("using {slower}"));
        }
    }
}

#[test]
fn an_unknown_speed_is_taken_from_the_other_end() {
    let lab = read(PLAIN.replacen("4xEDR", "4x???", 1));
    assert_eq!(lab, read(PLAIN));
    assert_holds(&only_warning(&lab), "did not know");
}

#[test]
fn descriptions_may_look_like_syntax() {
    let descriptions: [&[u8]; 7] = [
        b"",
        b" say \"hi\" ",
        b"# lid 4 lmc 2 w=2",
        b"x\" lid 9 1xSDR \"y",
        b"caf\xe9 \xa0\x94",
        "\u{201c}a\u{a0}b\u{201d}".as_bytes(),
        b"ibwarn: [1] enhanced port 0",
    ];
    for description in descriptions {
        for (dump, name) in [(PLAIN, "edge two"), (PLAIN, "alpha HCA-1"), (PORTS, "edge two")] {
            let (clean, parts) = (read(dump), dump.split(name).map(str::as_bytes));
            let lab = read(parts.collect::<Vec<_>>().join(description));
            let index = clean.find(name).unwrap();
            let (got, expected) = (&lab.nodes()[index], &clean.nodes()[index]);
            assert_eq!(got.description().text(), description);
            assert_eq!(&got.clone().with_description(*expected.description()), expected);
        }
    }
}

#[test]
fn a_port_may_have_its_own_nodes_guid() {
    let lab = read(PLAIN.replace("(2c90000000101)", "(2c90000000100)"));
    assert_eq!(port(&lab, "alpha HCA-1", 1).guid(), node(&lab, "alpha HCA-1").guid());
}

#[test]
fn a_missing_system_guid_is_zero() {
    let lab = read(PLAIN.replace("sysimgguid=0x2c90000000300\n", ""));
    assert_eq!(node(&lab, "gate").system_guid(), Guid::new(0));
}

#[test]
fn a_dump_cut_anywhere_is_refused_or_whole() {
    let ours = [written(&read(PLAIN), Format::Ibnetdiscover), {
        written(&read(BACK_TO_BACK), Format::Ibnetdiscover)
    }];
    let headless = &PLAIN[PLAIN.find("vendid").unwrap()..];
    for dump in DUMPS.into_iter().chain(ours.iter().map(String::as_str)).chain([headless]) {
        let whole = read(dump);
        for length in 0..dump.len() {
            if let Ok(part) = dump[..length].parse::<Topology>() {
                assert_eq!(part, whole, "{}", &dump[..length]);
            }
        }
    }
}
