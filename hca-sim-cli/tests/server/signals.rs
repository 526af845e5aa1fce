//! SIGINT and SIGTERM end the program tidily at any moment, and reach `run`'s command once.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::rig::{CLIENT, Process, Rig, fat_tree, packets_in, wait_for};

fn await_full(fifo: &File) {
    let unread = || rustix::io::ioctl_fionread(fifo).unwrap();
    wait_for("a full pipe", || {
        let before = unread();
        std::thread::sleep(std::time::Duration::from_millis(500));
        (before > 40_000 && unread() == before).then_some(())
    });
}

#[test]
fn a_signal_during_a_sweep_leaves_whole_files_and_no_socket() {
    let rig = Rig::with(&fat_tree(5000));
    for (verb, end) in [("serve", "--socket here"), ("discover", ""), ("run", "-- touch here")] {
        let mut process = rig.start(&format!("{verb} fabric --pcap capture --stats counts {end}"));
        wait_for("packets", || fs::metadata(rig.path("capture")).ok().filter(|it| it.len() > 0));
        process.signal(Signal::INT);
        assert_eq!(process.wait().signal(), Some(Signal::INT.as_raw()), "{}", process.output());
        assert_eq!(process.output(), "");
        assert_eq!(packets_in(&rig.path("capture")), Some(rig.recorded("counts", "packets_sent")));
        for name in ["capture", "counts"] {
            fs::remove_file(rig.path(name)).unwrap();
        }
        assert_eq!(fs::read_dir(rig.path("")).unwrap().count(), 1, "{verb}");
    }
}

#[test]
fn a_signal_ends_a_server_whose_reader_has_stopped() {
    for (output, signal) in [("--pcap fifo", Signal::INT), ("-v 2>fifo", Signal::TERM)] {
        let rig = Rig::new();
        rig.fifo("fifo");
        let server = rig.shell(&format!("exec hca-sim serve fabric --stats counts {output}"));
        let mut reader = File::open(rig.path("fifo")).unwrap();
        let mut server = server.await_output("ready");
        let _client = rig.client("trips 64 100000 1");
        await_full(&reader);
        server.signal(signal);
        assert!(server.wait().code().is_some() && !rig.socket().exists());
        assert!(rig.recorded("counts", "packets_sent") > 0);
        if output.contains("pcap") {
            assert!(server.exit_with(1).contains("cannot write fifo"));
            std::io::copy(&mut reader, &mut File::create(rig.path("capture")).unwrap()).unwrap();
            assert!(packets_in(&rig.path("capture")).is_some());
        }
    }
}

#[test]
fn a_signal_reaches_the_command_of_a_run_whose_reader_has_stopped() {
    let rig = Rig::new();
    rig.fifo("fifo");
    let mut run = rig.command("run fabric --pcap fifo --");
    let mut run = Process::start(run.arg(&*CLIENT).args(["trips", "64", "100000000", "1"]));
    let reader = File::open(rig.path("fifo")).unwrap();
    await_full(&reader);
    run.signal(Signal::TERM);
    assert!(run.wait().code().is_some());
}

#[test]
fn a_signal_ends_the_wait_for_a_reader() {
    let rig = Rig::new();
    rig.fifo("fifo");
    let mut server = rig.start("serve fabric --socket here --stats counts --pcap fifo");
    wait_for("the socket", || rig.path("here").exists().then_some(()));
    server.signal(Signal::TERM);
    server.wait();
    assert_eq!(fs::read_dir(rig.path("")).unwrap().count(), 2);
}

#[test]
fn each_signal_reaches_the_command_once() {
    let rig = Rig::new();
    let mut run = rig.command("run fabric --");
    let mut run = Process::start(run.arg(&*CLIENT).arg("count-signals").process_group(0));
    for count in 0..6 {
        run = run.await_output(&format!("{count} signals"));
        match count % 3 {
            2 => run.signal(Signal::INT),
            // As Ctrl-C does. The server is held back, or the kernel might merge the two signals.
            _ => {
                run.signal(Signal::STOP);
                kill_process_group(Pid::from_child(&run.child), Signal::INT).unwrap();
                run = run.await_output(&format!("signal {}", count + 1));
                run.signal(Signal::CONT);
            }
        }
    }
    run = run.await_output("6 signals");
    run.signal(Signal::TERM);
    assert!(!run.exit_with(143).contains("signal 7"));
}
