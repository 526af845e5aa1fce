//! ibsim's hand-written form.

use mad_core::wire::Guid;

use crate::*;

fn pair(near: &str, far: &str) -> Topology {
    read(format!("Hca 1 \"a\"\n[1] \"b\"[1] {near}\n\nHca 1 \"b\"\n[1] \"a\" {far}\n"))
}

#[test]
fn guids_count_up_from_their_bases() {
    let net = read(
        r#"
        Switch 8 "s1"
        Switch 8 "s2"
        Hca 2 "h1"
        Hca 1 "h2"
        hcaguids=0x5000
        Hca 1 "h3"
        hcaguids+0x20
        Hca 1 "h4"
        Rt 1 "r"
        Ca 1 "H-00000000000000aa"
        "#,
    );
    let guids: Vec<_> = net.nodes().iter().map(|node| node.guid().get()).collect();
    assert_eq!(guids, [0x200000, 0x200001, 0x100000, 0x100003, 0x5000, 0x5020, 0x300000, 0xaa]);
    assert_eq!(port(&net, "h1", 2).guid(), Guid::new(0x100002));
}

#[test]
fn the_vendor_holds_for_one_node_and_the_device_for_all() {
    let net = read("vendid=0x2c9\ndevid=4099\nHca 1 \"a\"\nHca 1 \"b\"\n");
    let ids: Vec<_> = net.nodes().iter().map(|n| (n.vendor_id(), n.device_id())).collect();
    assert_eq!(ids, [(0x2c9, 4099), (0, 4099)]);
}

#[test]
fn a_link_may_be_stated_from_one_end() {
    let net = read("Switch 8 \"s\" # top of rack\n[3] \"h\"[2] # the \"old cable\n\nHca 2 \"h\"\n");
    assert_eq!(port(&net, "h", 2).peer().unwrap().number(), 3);
    assert_eq!(rate(&net, "top of rack", 3), "4xSDR");
    assert_eq!(net.find("s"), Ok(0));
}

#[test]
fn options_are_masks_and_the_best_common_bit_wins() {
    for (near, far, expected, warnings) in [
        ("w=12", "w=12", "12xSDR", 0),
        ("w=3 s=7", "w=2 s=4", "4xQDR", 0),
        ("w=16 e=7", "", "2xHDR", 0),
        ("# e=32", "", "4xXDR", 0),
        ("w=3 s=1", "w=1 s=7", "1xSDR", 1),
        ("w=1", "w=2", "1xSDR", 1),
        ("e=1", "e=2", "4xFDR", 1),
        ("s=4", "s=4 e=2", "4xQDR", 1),
        ("4xNDR", "", "4xNDR", 0),
    ] {
        let net = pair(near, far);
        assert_eq!((&*rate(&net, "a", 1), net.warnings().len()), (expected, warnings), "{near}");
    }
}

#[test]
fn rate_settings_hold_for_the_nodes_after_them() {
    let net = read(
        "width=8\nspeed=2\nSwitch 4 \"s\"\n[1] \"a\"\n[2] \"b\" e=3\n[3] \"c\" s=1\n\
         Hca 1 \"a\"\nextspeed=2\nHca 1 \"b\"\nextspeed=0\nspeed=3\nHca 1 \"c\"\n",
    );
    assert_eq!([1, 2, 3].map(|number| rate(&net, "s", number)), ["12xDDR", "12xEDR", "12xSDR"]);
}

#[test]
fn modules_keep_names_apart_and_aliases_name_ports() {
    let net = read(
        r#"
        module="left"
        Switch 4 "chip"
        [1] "host"[1]
        @[4] "uplink" w=8
        Hca 1 "host"
        module="right"
        Switch 4 "chip"
        [2] "left@uplink"
        [3] "left#chip"[3]
        "#,
    );
    assert_eq!(port(&net, "right#chip", 2).peer().unwrap().number(), 4);
    assert_eq!(rate(&net, "left#chip", 4), "12xSDR");
    assert_eq!(net.links().count(), 3);
}

#[test]
fn a_do_line_is_kept_with_its_place() {
    let net = read("Hca 1 \"a\"\ndo Unlink \"a\"\n");
    let [command] = net.commands() else { panic!("{:?}", net.commands()) };
    assert_eq!(command.text(), "Unlink \"a\"");
    assert_eq!(command.location().to_string(), "test: line 2");
}

#[test]
fn a_long_description_is_cut_between_characters() {
    let net = read(format!("Hca 1 \"a\" # \"x{}\"\n", "é".repeat(40)));
    assert_eq!(net.nodes()[0].description().text(), format!("x{}", "é".repeat(31)).as_bytes());
    assert_holds(&only_warning(&net), "cut to 64 bytes");
}
