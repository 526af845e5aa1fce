//! sysfs and the device files, as a shell sees them.

use std::fs;

use crate::rig::{Rig, wait_for};

const PORT: &str = "/sys/class/infiniband/hcasim0/ports";

#[test]
fn sysfs_follows_the_fabric() {
    let rig = Rig::new();
    let _server = rig.serve("");
    let read = |files: &str| rig.on("bravo", &format!("cd {PORT}/1 && cat {files}")).succeed();
    assert_eq!(
        read("state phys_state rate pkeys/0"),
        "4: ACTIVE\n5: LinkUp\n10 Gb/sec (4X SDR)\n0xffff\n"
    );
    assert!(read("gids/0").starts_with("fe80:0000:0000:0000:") && read("lid") != "0x0\n");
    rig.start("ctl counter bravo 1 SymbolErrorCounter 70000").succeed();
    rig.start("ctl link-down bravo 1").succeed();
    let counters = "counters/symbol_error counters/link_downed";
    assert_eq!(read(&format!("state phys_state {counters}")), "1: DOWN\n2: Polling\n65535\n1\n");
    assert!(!rig.on("bravo", &format!("ls -lR {PORT} /dev/infiniband")).succeed().contains("ls:"));
    rig.on("bravo", &format!("test -c /dev/infiniband/umad0 && ! echo 1 > {PORT}/1/lid")).succeed();
}

#[test]
fn a_program_without_the_library_sees_sysfs_change() {
    let rig = Rig::new();
    let _server = rig.serve("");
    let folder = rig.on("bravo", "printf %s $HCA_SIM_SYSFS").succeed();
    let read = |file| {
        fs::read_to_string(format!("{folder}/class/infiniband/hcasim0/ports/1/{file}")).unwrap()
    };
    let before: u64 = read("counters/port_rcv_packets").trim().parse().unwrap();
    rig.client("trips 1 50 1 3").succeed();
    let after = format!("{}\n", before + 50);
    wait_for("the counter", || (read("counters/port_rcv_packets") == after).then_some(()));
    rig.start("ctl link-down edge 3").succeed();
    wait_for("the state", || (read("state") == "1: DOWN\n").then_some(()));
}

#[test]
fn a_machine_shows_all_its_adapters_and_the_chosen_one_first() {
    let hosts = [
        "head mlx5_0",
        "head mlx5_3",
        "head mlx5_10",
        "tail mlx5_1",
        "tail HCA-2",
        "head of sales",
    ];
    let record = |(index, name)| format!("Hca 1 \"{name}\"\n[1] \"edge\"[{}]\n", index + 1);
    let rig = Rig::with(&format!(
        "{}Switch 8 \"edge\"\n",
        hosts.iter().enumerate().map(record).collect::<String>()
    ));
    let _server = rig.serve("");
    let on = |node, line| rig.on(node, line).succeed();
    let (list, first) = ("ls /sys/class/infiniband", "ls -U /sys/class/infiniband | head -1");
    assert_eq!(on("head mlx5_3", list), "hcasim0\nmlx5_0\nmlx5_10\nmlx5_3\n");
    assert_eq!(on("tail HCA-2", list), "hca2\nhcasim0\nmlx5_1\n");
    assert_eq!(on("head of sales", list), "hcasim0\n");
    assert_eq!([on("head mlx5_3", first), on("tail HCA-2", first)], ["hcasim0\n"; 2]);
    assert_eq!(
        on("head mlx5_3", "cat /sys/class/infiniband/*/node_desc"),
        "head mlx5_3\nhead mlx5_0\nhead mlx5_10\nhead mlx5_3\n"
    );
}

#[test]
fn a_port_has_is_sm_while_its_file_is_open_and_a_second_opener_waits() {
    let rig = Rig::new();
    let _server = rig.serve("--sm none");
    let has_is_sm = |port| {
        let mask = rig.on("alpha", &format!("cat {PORT}/{port}/cap_mask")).succeed();
        u32::from_str_radix(mask[2..].trim(), 16).unwrap() & 2 != 0
    };
    let hold =
        || rig.on("alpha", "echo opening; exec 3</dev/infiniband/issm1; echo held; exec sleep 100");
    assert!(!has_is_sm(2));
    let first = hold().await_output("held");
    assert!(has_is_sm(2) && !has_is_sm(1));

    let refused = rig.on("alpha", "LC_ALL=C dd if=/dev/infiniband/issm1 iflag=nonblock count=0");
    assert!(refused.exit_with(1).contains("temporarily unavailable"));
    let (second, quitter) = (hold().await_output("opening"), hold().await_output("opening"));
    assert!(has_is_sm(2));
    assert!(!quitter.output().contains("held"));
    drop(quitter);
    assert!(has_is_sm(2) && !second.output().contains("held"));

    drop(first);
    let second = second.await_output("held");
    assert!(has_is_sm(2));
    drop(second);
    assert!(!has_is_sm(2));
}

#[test]
fn ibsims_variable_sets_is_sm_and_a_client_can_be_listed_and_disconnected() {
    let rig = Rig::new();
    let _server = rig.serve("--sm none");
    let has_is_sm = || {
        let mask = rig.on("alpha", &format!("cat {PORT}/1/cap_mask")).succeed();
        u32::from_str_radix(mask[2..].trim(), 16).unwrap() & 2 != 0
    };
    let hold = |more: &str| {
        let open = format!("exec 3</dev/infiniband/umad0 {more}; echo held; sleep 30");
        rig.on("alpha", &format!("SIM_SET_ISSM=1 exec sh -c '{open}; :'")).await_output("held")
    };
    // The second is a manager, which opens the file itself.
    for more in ["", "4</dev/infiniband/issm0"] {
        let holder = hold(more);
        assert!(has_is_sm());
        let listed: serde_json::Value =
            serde_json::from_str(&rig.start("ctl clients").succeed()).unwrap();
        let files = listed.as_array().unwrap();
        let is_its = |file: &serde_json::Value| file["process"] == holder.child.id();
        assert!(files.len() == 2 && files.iter().all(is_its), "{listed}");
        let disconnect = format!("ctl disconnect {}", holder.child.id());
        rig.start(&disconnect).succeed();
        assert!(!has_is_sm());
        assert!(rig.start(&disconnect).exit_with(1).contains("has no device open"));
    }
}

#[test]
fn the_library_is_found_in_a_folder_with_a_space() {
    let rig = Rig::new();
    let line = format!("mkdir 'a b'; TMPDIR=\"$PWD/a b\" hca-sim run fabric -- cat {PORT}/1/state");
    assert_eq!(rig.shell(&line).succeed(), "4: ACTIVE\n");
}
