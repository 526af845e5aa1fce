//! Programs that were built against the real libibumad, and the way a newcomer starts one.

use std::collections::BTreeSet;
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

/// The functions that a library defines, each with its version.
fn exports(library: &str) -> BTreeSet<String> {
    let table =
        Process::start(Command::new(tool("nm")).args(["-D", "--defined-only", library])).succeed();
    table.split_whitespace().filter(|word| word.starts_with("umad_")).map(String::from).collect()
}

#[test]
fn the_stand_in_has_the_real_librarys_symbols_and_names() {
    let lab = fat_tree(1, "");
    let real =
        Process::start(Command::new(tool("cc")).arg("-print-file-name=libibumad.so")).succeed();
    let path = lab.run("", "printenv LD_LIBRARY_PATH");
    let ours = exports(&format!("{}/libibumad.so.3", path.trim().split(':').next().unwrap()));
    let real = exports(real.trim());
    assert!(real.contains("umad_recv@@IBUMAD_1.0"), "{real:?}");
    assert!(real.is_subset(&ours), "{:?}", real.difference(&ours));
    assert!(
        ours.contains("umad_open_smi_port@@IBUMAD_1.3")
            && ours.contains("umad_get_smi_gsi_pairs@@IBUMAD_1.4")
    );

    // This program asks only for names, so it touches no device under the real library.
    compile(&lab, "tools/names.c", "names");
    let real = Process::start(&mut Command::new(lab.directory.path().join("names"))).succeed();
    let ours = lab.run("", "./names");
    assert!(real.contains("PathRecord") && real.lines().count() == ours.lines().count());
    for (real, ours) in real.lines().zip(ours.lines()) {
        // We know some codes that an older library does not.
        assert!(
            real == ours || real.contains("<unknown") || real.contains("Undefined"),
            "{real}, {ours}"
        );
    }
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
