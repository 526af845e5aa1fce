//! `embed/linux-module`, in a kernel with lockdep, sleep-in-atomic and DMA debugging.

use hca_sim::card::{CardFault, Ddr};
use mad_core::wire::{Class, PortState};
use stack_tests::rig::{Lab, Process};

use crate::bare_metal::Metal;
use crate::checks::{self, Counters};
use crate::{built, lab, start_opensm};

const NODE: &str = "linux";
const CARD: &str = "0000:00:04.0";
const COUNTERS: &str = "/sys/kernel/debug/mthca_echo/0000:00:04.0";
/// The last three keep Linux from complaining of a slow host.
const OPTIONS: &str = "console=ttyS0 loglevel=1 log_buf_len=1M panic=-1 oops=panic \
    highres=off no_timer_check nowatchdog";
/// Warnings that say nothing of the module's conduct. The second is of a slow host.
const EXCUSED: [&str; 2] = ["loading out-of-tree module taints kernel", "DL replenish lagged"];
/// Ends the output of a command.
const END: &str = "@@end";
/// The kernel's level for a warning. Lower ones are worse.
const WARNING: u8 = 4;

/// The test kernel, and the shell on its console.
struct Linux {
    lab: Lab,
    console: Process,
    /// Warnings that the log may have any number of times.
    excused: Vec<&'static str>,
}

impl Linux {
    fn boot(lab: &Lab, options: &str) -> Self {
        let [kernel, initramfs] =
            ["kernel", "initramfs"].map(|file| format!("{}/{file}", built("LINUX_GUEST")));
        let options = format!("{OPTIONS} {options}");
        let arguments =
            ["-smp", "2", "-kernel", &kernel, "-initrd", &initramfs, "-append", &options];
        let mut console = lab.start_guest(NODE, Ddr::Visible, &arguments);
        console.read_until("guest# ");
        // No prompts, no echo and no editing of lines.
        let serve = format!("while read -r line; do eval \"$line\" </dev/null; echo {END}$?; done");
        console.send(&format!("stty -echo; echo pla''in; {serve}"));
        console.read_until("plain\n");
        Self { lab: lab.clone(), console, excused: EXCUSED.into() }
    }

    /// The output of a command, or of one that failed.
    fn try_run(&mut self, command: &str) -> Result<String, String> {
        self.console.send(command);
        let output = self.console.read_until(END);
        if self.console.read_until("\n") == "0" { Ok(output) } else { Err(output) }
    }

    #[track_caller]
    fn run(&mut self, command: &str) -> String {
        self.try_run(command).unwrap_or_else(|output| panic!("`{command}` failed:\n{output}"))
    }

    fn counters(&mut self) -> Counters {
        Counters::parse(&self.run(&format!("cat {COUNTERS}")))
    }

    /// A counter is missing while the services are stopped.
    #[track_caller]
    fn await_counter(&mut self, name: &str, least: u64) {
        let is_there = format!("awk '$1 == \"{name}\" && $2 >= {least}' {COUNTERS} | grep -q .");
        let tries = format!("for _ in $(seq 300); do {is_there} && exit; sleep 0.2; done");
        self.run(&format!("({tries}; grep -v ' 0$' {COUNTERS}; dmesg | tail -20; false)"));
    }

    fn inject(&self, fault: CardFault) {
        let port = self.lab.port(NODE);
        self.lab.fabric().card_mut(port).unwrap().inject(fault);
    }

    fn dma_blocks(&mut self) -> usize {
        self.run("wc -l </sys/kernel/debug/dma-api/dump").trim().parse().unwrap()
    }

    /// The device is disabled last, so that also shows that no reference to it has leaked.
    #[track_caller]
    fn assert_card_is_released(&mut self) {
        assert_eq!(self.dma_blocks(), 0);
        assert_eq!(self.run("cat /proc/interrupts /proc/iomem | grep -c mthca_echo; true"), "0\n");
        assert_eq!(self.run(&format!("cat /sys/bus/pci/devices/{CARD}/enable")), "0\n");
    }

    #[track_caller]
    fn unload(&mut self) {
        assert_ne!(self.dma_blocks(), 0, "the DMA checker sees nothing");
        self.run("rmmod mthca_echo");
        self.assert_card_is_released();
    }

    /// Checks that the kernel's checkers are still on, and that its log since `init` has no
    /// warning or error but one with each of `expected`.
    #[track_caller]
    fn shut_down(mut self, expected: &[&str]) {
        let log = self.run("dmesg -r");
        let (_, since_init) = log.split_once("Run /init").expect("the log goes back to the boot");
        let level = |line: &str| line.strip_prefix('<')?.split_once('>')?.0.parse::<u8>().ok();
        let complaints: Vec<_> = since_init
            .lines()
            .filter(|line| level(line).is_some_and(|level| level % 8 <= WARNING))
            .filter(|line| !self.excused.iter().any(|text| line.contains(text)))
            .collect();
        let is_expected = complaints.len() == expected.len()
            && complaints.iter().zip(expected).all(|(line, text)| line.contains(text));
        assert!(is_expected, "the log has {complaints:#?}");

        const OUT_OF_TREE: &str = "4096\n";
        assert_eq!(self.run("cat /proc/sys/kernel/tainted"), OUT_OF_TREE, "{log}");
        self.run("grep -q 'debug_locks: *1$' /proc/lockdep_stats");
        assert_eq!(self.run("cd /sys/kernel/debug/dma-api; cat disabled error_count"), "N\n0\n");
        let stack = log.lines().rfind(|line| line.contains("greatest stack depth")).unwrap();
        println!("{stack}");
    }
}

#[test]
fn it_answers_echoes_and_recovers() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut linux = Linux::boot(&lab, "");
    linux.run("insmod mthca_echo.ko");
    checks::answers_the_tools(&lab, NODE, "mthca_echo");
    linux.run("grep -q 'PCI-MSIX.*mthca_echo' /proc/interrupts");
    println!("{} blocks of DMA memory with no connection", linux.dma_blocks());

    linux.await_counter("sa.paths_found", 2);
    let (log, manager) = (linux.run("dmesg | grep mthca_echo"), lab.lid("admin"));
    let ports = checks::ports(&lab, NODE);
    for port in ports {
        let (number, lid) = (port.number(), lab.fabric().lid(port));
        let line = format!("port {number}: path to the SM from LID {lid} to LID {manager},");
        assert!(log.contains(&line), "{log}");
    }
    checks::recovers_from_send_errors(&lab, NODE, || linux.counters());

    // The first REP fails in the send queue.
    let recoveries = linux.counters()["port2.sqe_recoveries"];
    checks::fail_next_send(&lab, ports[1], Class::CONNECTION_MANAGEMENT);
    let mut metal = Metal::boot(&lab, ports[1], 100);
    metal.console.read_until("echoed 100 messages");
    let counters = linux.counters();
    assert!(counters["echo.messages"] >= 100);
    assert_eq!(counters["port2.sqe_recoveries"], recoveries + 1);

    linux.inject(CardFault::CatastrophicError);
    linux.await_counter("card.restarts", 1);
    checks::answers_the_tools(&lab, NODE, "mthca_echo");
    linux.await_counter("echo.messages", 100);

    linux.unload();
    lab.assert_no_breaches(NODE);
    linux.shut_down(&["restarting the card: the card had a catastrophic"]);
}

#[test]
fn it_survives_20_unloads_under_traffic() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut linux = Linux::boot(&lab, "");
    let [data_port, ping_port] = checks::ports(&lab, NODE);
    linux.run("insmod mthca_echo.ko");
    checks::await_ports(&lab, NODE, PortState::ACTIVE);

    let metal = Metal::boot(&lab, data_port, u64::MAX);
    let lid = lab.fabric().lid(ping_port);
    let mut flood = lab.start("admin", &format!("ibping --flood -t 100 {lid}"));

    for _ in 0..20 {
        checks::await_ports(&lab, NODE, PortState::ACTIVE);
        linux.await_counter("echo.messages", 10);
        linux.await_counter("port2.requests_delivered", 10);
        linux.unload();
        checks::await_ports(&lab, NODE, PortState::DOWN);
        linux.run("insmod mthca_echo.ko");
    }
    linux.await_counter("echo.messages", 10);
    flood.assert_running();
    drop(flood);
    checks::answers_the_tools(&lab, NODE, "mthca_echo");
    linux.unload();

    let calls = metal.console.output();
    assert!(calls.contains(": disconnected"), "no unload told the peer:\n{calls}");
    assert!(!calls.contains("differs"), "{calls}");
    metal.quit();
    lab.assert_no_breaches(NODE);
    linux.shut_down(&[]);
}

#[test]
fn it_polls_where_there_is_no_msix() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut linux = Linux::boot(&lab, "pci=nomsi");
    linux.run("insmod mthca_echo.ko && dmesg | grep -q 'no MSI-X'");
    checks::answers_the_tools(&lab, NODE, "mthca_echo");
    let mut metal = Metal::boot(&lab, lab.port(NODE), 100);
    metal.console.read_until("echoed 100 messages");
    linux.unload();
    lab.assert_no_breaches(NODE);
    linux.shut_down(&[]);
}

#[test]
fn it_polls_and_says_so_where_msix_never_arrives() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut linux = Linux::boot(&lab, "");
    linux.inject(CardFault::LoseInterrupts);
    linux.run("insmod mthca_echo.ko");
    checks::answers_the_tools(&lab, NODE, "mthca_echo");
    linux.await_counter("card.interrupts_missing", 1);
    linux.unload();
    lab.assert_no_breaches(NODE);
    linux.shut_down(&["MSI-X interrupts do not arrive"]);
}

#[test]
fn a_card_that_fails_leaves_nothing_behind() {
    let lab = lab();
    let mut linux = Linux::boot(&lab, "");
    let port = lab.port(NODE);
    let commands = || lab.fabric().card(port).unwrap().counts().commands();
    linux.run("insmod mthca_echo.ko");
    let of_a_probe = commands() as u32;
    let driver = "/sys/bus/pci/drivers/mthca_echo";
    // The counters are open while their card goes away.
    let read_late = format!("(echo {CARD} >{driver}/unbind && cat) <{COUNTERS}");
    assert!(linux.try_run(&read_late).unwrap_err().contains("Input/output error"));
    linux.assert_card_is_released();

    // Before the interrupt is requested, after that, and while the second port is opened.
    let mut expected = Vec::new();
    for nth in [1, of_a_probe / 3, of_a_probe * 3 / 4] {
        linux.inject(CardFault::fail_command(nth, 1));
        linux.try_run(&format!("echo {CARD} >{driver}/bind")).expect_err("the probe fails");
        linux.assert_card_is_released();
        expected.extend(["the firmware ended", "failed with error -5"]);
    }

    linux.run(&format!("echo {CARD} >{driver}/bind"));
    linux.inject(CardFault::Vanish);
    linux.await_counter("card.restarts", 1);
    linux.run("rmmod mthca_echo");
    linux.assert_card_is_released();
    expected.push("the card reads as all ones");
    // On a slow host there is time for further tries.
    linux.excused.push("the card did not come back");
    linux.shut_down(&expected);
}
