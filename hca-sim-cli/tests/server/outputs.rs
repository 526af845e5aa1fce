//! `--pcap` and `--stats` destroy nothing, and are whole however the program ends.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;

use crate::rig::{FABRIC, Process, Rig, packets_in, wait_for};

fn text(rig: &Rig, name: &str) -> String {
    fs::read_to_string(rig.path(name)).unwrap()
}

#[test]
fn a_file_that_was_read_is_never_written() {
    let rig = Rig::new();
    let shared_memory = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    fs::write(&shared_memory, FABRIC).unwrap();
    fs::write(rig.path("outer"), "include \"fabric\"\n").unwrap();
    fs::hard_link(rig.path("fabric"), rig.path("hard")).unwrap();
    symlink("fabric", rig.path("soft")).unwrap();
    let shm = shared_memory.path().to_str().unwrap();
    for (input, output) in [
        (shm, shm),
        ("outer", "fabric"),
        ("fabric", "hard"),
        ("fabric", "soft"),
        ("- <fabric", "fabric"),
        ("/dev/stdin <fabric", "/dev/stdin"),
    ] {
        for option in ["--pcap", "--stats"] {
            for (verb, end) in [("discover", ""), ("run", "-- true")] {
                let line = format!("hca-sim {verb} {input} {option} {output} {end}");
                let message = rig.shell(&line).exit_with(1);
                assert!(message.contains(&format!("{option} would overwrite")), "{message}");
                assert_eq!([text(&rig, "fabric"), text(&rig, shm)], [FABRIC; 2], "{line}");
            }
        }
    }
}

#[test]
fn outputs_do_not_overwrite_each_other() {
    let rig = Rig::new();
    symlink("new", rig.path("dangling")).unwrap();
    let message = rig.start("demo --pcap new --stats dangling").exit_with(1);
    assert!(message.contains("would overwrite") && !rig.path("new").exists(), "{message}");
    rig.start("demo --pcap /dev/null --stats /dev/null").succeed();

    rig.shell("echo earlier >log; hca-sim discover fabric --stats /dev/stdout >>log").succeed();
    let log = text(&rig, "log");
    assert!(log.starts_with("earlier") && log.contains("retries") && log.contains("Switch"));

    let _server = rig.serve("--pcap capture");
    assert!(rig.start("demo --pcap capture").exit_with(1).contains("another process"));
}

#[test]
fn a_command_that_cannot_start_changes_no_file() {
    let rig = Rig::new();
    fs::write(rig.path("script"), "#!/no/such/shell\n").unwrap();
    fs::set_permissions(rig.path("script"), Permissions::from_mode(0o755)).unwrap();
    for name in ["old", "older"] {
        fs::write(rig.path(name), "precious").unwrap();
    }
    for line in [
        "discover fabric --stats old --pcap /nonexistent/x",
        "discover fabric --pcap old --stats /nonexistent/x",
        "demo --stats new --pcap /nonexistent/x",
        "demo --pcap new --stats /nonexistent/x",
        "run fabric --pcap old --stats older -- no-such-program",
        "run fabric --pcap old --stats new -- ./script",
        "run fabric --pcap new --stats old -- ./fabric",
    ] {
        rig.start(line).exit_with(1);
        assert_eq!([text(&rig, "old"), text(&rig, "older")], ["precious"; 2], "{line}");
        assert!(!rig.path("new").exists(), "{line}");
    }
}

#[test]
fn a_command_that_starts_replaces_longer_files() {
    let rig = Rig::new();
    for name in ["capture", "counts"] {
        fs::write(rig.path(name), vec![b'x'; 1 << 20]).unwrap();
    }
    let mut run = rig.command("run fabric --pcap capture --stats counts --");
    Process::start(run.arg(&*crate::rig::CLIENT).args(["trips", "1", "5", "1"])).succeed();
    assert_eq!(packets_in(&rig.path("capture")), Some(rig.recorded("counts", "packets_sent")));
}

#[test]
fn an_idle_server_has_written_every_packet() {
    let rig = Rig::new();
    let _server = rig.serve("--pcap capture");
    rig.client("trips 1 1 1").succeed();
    let sent = rig.statistic("packets_sent");
    wait_for("the last packet", || (packets_in(&rig.path("capture")) == Some(sent)).then_some(()));
}

#[test]
fn a_failed_write_is_told_at_once() {
    let rig = Rig::new();
    let servers = [
        "exec hca-sim serve fabric --pcap /dev/full",
        "ulimit -f 600; exec hca-sim serve fabric --pcap capture",
    ];
    for line in servers {
        let server = rig.shell(line).await_output("ready");
        rig.client("trips 8 2000 1").succeed();
        let server = server.await_output("cannot write");
        rig.client("trips 1 1 1").succeed();
        server.signal(Signal::TERM);
        server.exit_with(1);
    }
}

#[test]
fn a_reader_that_pauses_loses_nothing() {
    let rig = Rig::with(&crate::rig::fat_tree(40));
    rig.fifo("fifo");
    let discover = rig.start("discover fabric --pcap fifo --stats counts");
    let mut reader = File::open(rig.path("fifo")).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(2));
    std::io::copy(&mut reader, &mut File::create(rig.path("capture")).unwrap()).unwrap();
    discover.succeed();
    assert_eq!(packets_in(&rig.path("capture")), Some(rig.recorded("counts", "packets_sent")));
}
