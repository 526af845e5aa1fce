//! Programs that were built against the real libibumad, and the way a newcomer starts one.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use hca_sim::topology::{Format, Topology};
use tempfile::TempDir;

use crate::fat_tree;
use crate::lab::Lab;
use crate::process::{Process, hca_sim, tool};

const NOBODY: u32 = 65534;

fn compile(lab: &Lab, source: &str, program: &str) {
    assert!(Path::new("/usr/include/infiniband/umad.h").exists(), "apt-get install libibumad-dev");
    let mut cc = Command::new(tool("cc"));
    cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source))
        .arg("-o")
        .arg(lab.directory.path().join(program));
    Process::start(cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-libumad"]))
        .succeed();
}

#[test]
fn a_hundred_clients_are_attached_while_one_keeps_2000_requests_open() {
    let lab = fat_tree(72, "");
    compile(&lab, "../hca-sim-cli/tests/server/client.c", "client");
    let mut idlers: Vec<_> = (0..99)
        .map(|index| lab.start(&format!("host{}", index % 50 + 1), "./client stay"))
        .collect();
    idlers.iter_mut().for_each(|idler| idler.await_output("1 answered"));

    let busy = lab.start("host1", "./client trips 2000 100000 1 19");
    for idler in &mut idlers {
        idler.child.stdin.as_mut().unwrap().write_all(b"more").unwrap();
    }
    assert!(busy.succeed().starts_with("100000 answered"));
    for idler in idlers {
        assert_eq!(idler.succeed().matches("1 answered").count(), 5);
    }
    assert_eq!(lab.statistic("retries"), 0);
}

#[test]
fn a_program_built_with_address_sanitizer_runs() {
    let lab = fat_tree(1, "");
    lab.write("main.c", "int main(void) { return 0; }");
    let mut cc = Command::new(tool("cc"));
    Process::start(cc.args(["-fsanitize=address", "main.c"]).current_dir(&lab.directory)).succeed();
    lab.run("", "./a.out");
}

#[test]
fn an_opensm_that_outlives_its_server_logs_little() {
    let lab = fat_tree(4, "");
    let opensm = lab.bring_up("", "");
    let _files = lab.end_server();
    let before = opensm.log().len();
    // Two of its sweeps.
    for _ in 0..240 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert!(opensm.log().len() - before < 40_000);
    }
}

#[test]
fn the_real_library_passes_the_clients_checks() {
    let topology = "Hca 2 \"a\"\n[1] \"s\"[1]\n[2] \"s\"[2]\nSwitch 8 \"s\"\n";
    let lab = Lab::serve(topology.parse().unwrap(), "");
    let _opensm = lab.bring_up("", "");
    compile(&lab, "../hca-sim-cli/tests/server/client.c", "client");
    for check in
        ["time-out", "mistakes", "threads", "cancel", "poll", "share", "segments", "transfer 5000"]
    {
        lab.run("", &format!("./client {check}"));
    }
}

#[test]
fn a_tool_that_is_given_no_device_uses_the_adapter_that_was_asked_for() {
    let hosts =
        (0..8).map(|index| format!("Hca 1 \"head mlx5_{index}\"\n[1] \"s\"[{}]\n", index + 1));
    let lab =
        Lab::serve(format!("{}Switch 8 \"s\"\n", hosts.collect::<String>()).parse().unwrap(), "");
    let on_third = |line: &str| {
        let mut exec = lab.hca_sim();
        Process::start(exec.args(["exec", "--node", "head mlx5_3", "--"]).args(line.split(' ')))
            .succeed()
    };
    assert!(on_third("smpquery -D nodedesc 0").contains("head mlx5_3"));
    assert!(on_third("smpquery -C mlx5_6 -D nodedesc 0").contains("head mlx5_6"));
    assert_eq!(on_third("ibstat -l").lines().count(), 9);
    assert_eq!(on_third("ibstatus").matches("2: INIT").count(), 9);
}

#[test]
fn run_works_for_a_plain_user_in_a_read_only_directory() {
    let topology = Topology::fat_tree(40).unwrap();
    let [home, temporary] = [(); 2].map(|()| TempDir::new().unwrap());
    // A plain user may not be able to reach the build directory.
    fs::copy(hca_sim(), home.path().join("hca-sim")).unwrap();
    topology
        .write(Format::Ibnetdiscover, fs::File::create(home.path().join("fabric")).unwrap())
        .unwrap();
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    set_mode(&home.path().join("fabric"), 0o444);
    set_mode(home.path(), 0o555);
    set_mode(temporary.path(), 0o1777);

    let mut command = Command::new(home.path().join("hca-sim"));
    command.args(["run", "fabric", "--", "ibnetdiscover"]).current_dir(&home).env_clear();
    command.env("PATH", "/usr/bin:/bin").env("TMPDIR", temporary.path());
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    tool("ibnetdiscover");
    let found: Topology = Process::start(&mut command).succeed().parse().unwrap();
    set_mode(home.path(), 0o700);
    assert_eq!(topology.differences(&found), Vec::<String>::new());
    assert_eq!(
        [&home, &temporary].map(|directory| fs::read_dir(directory).unwrap().count()),
        [2, 0]
    );
}
