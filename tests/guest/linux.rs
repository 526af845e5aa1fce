//! Debian's Linux in a guest, and the shell on its console.

use std::sync::LazyLock;

use hca_sim::card::Ddr;
use hca_sim::topology::PortId;
use mad_core::wire::PortState;
use stack_tests::output_of;
use stack_tests::rig::{Lab, Process};

/// A real card sits behind a PCI bridge of its own, which QEMU's proxy cannot present.
const NO_BRIDGE: &str = "No bridge found for";
/// Linux says this once if the host has kept its CPU waiting.
const SLOW_HOST: &str = "sched: DL replenish lagged too much";
/// The last three keep Linux from other complaints about a slow host.
const OPTIONS: &str =
    "console=ttyS0 loglevel=1 panic=-1 oops=panic highres=off no_timer_check nowatchdog";
/// The kernel's level for a warning. Lower ones are worse.
const WARNING: u8 = 4;
/// Comes between a command's output and its exit status.
const END: &str = "@@end";

static IMAGE: LazyLock<String> = LazyLock::new(|| {
    output_of(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/guest-image"), &[]).trim().into()
});

pub(crate) struct Linux {
    lab: Lab,
    pub(crate) node: &'static str,
    pub(crate) console: Process,
}

impl Linux {
    /// Boots as far as a shell, with the driver loaded.
    pub(crate) fn boot(lab: &Lab, node: &'static str, ddr: Ddr, options: &str) -> Self {
        Self::boot_with(lab, node, ddr, options, &[])
    }

    /// [`boot`](Self::boot), with the files of another cpio archive.
    pub(crate) fn boot_with(
        lab: &Lab,
        node: &'static str,
        ddr: Ddr,
        options: &str,
        more: &[u8],
    ) -> Self {
        let (kernel, mut initramfs) =
            (format!("{}/kernel", *IMAGE), format!("{}/initramfs", *IMAGE));
        if !more.is_empty() {
            let both = [&std::fs::read(initramfs).unwrap(), more].concat();
            initramfs = lab.path("initramfs").display().to_string();
            std::fs::write(&initramfs, both).unwrap();
        }
        let options = format!("{OPTIONS} {options}");
        let arguments = ["-kernel", &kernel, "-initrd", &initramfs, "-append", &options];
        let mut linux =
            Self { lab: lab.clone(), node, console: lab.start_guest(node, ddr, &arguments) };
        linux.with_cables_out(|linux| linux.console.read_until("guest# "));
        // No prompts, no echo and no editing of lines.
        let serve = format!("while read -r line; do eval \"$line\"; echo {END}$?; done");
        linux.console.send(&format!("stty -echo; echo pla''in; {serve}"));
        linux.console.read_until("plain\n");
        linux
    }

    pub(crate) fn ports(&self) -> Vec<PortId> {
        let node = self.lab.port(self.node).node();
        let count = self.lab.fabric().topology().nodes()[node].port_count();
        (1..=count).map(|number| PortId::new(node, number)).collect()
    }

    /// For loading and unloading the driver. Linux logs an error for an SMP that comes while it opens
    /// or closes a port, and on a loaded machine those moments are long.
    pub(crate) fn with_cables_out<T>(&mut self, work: impl FnOnce(&mut Self) -> T) {
        self.ports().into_iter().for_each(|port| self.lab.fabric().link_down(port));
        work(self);
        self.ports().into_iter().for_each(|port| self.lab.fabric().link_up(port));
    }

    /// Waits until a subnet manager has made the ports Active, and Linux has heard.
    #[track_caller]
    pub(crate) fn await_active(&mut self) {
        for port in self.ports() {
            self.lab.await_state(port, PortState::ACTIVE);
            self.retry(&format!("ibv_devinfo -i {} | grep PORT_ACTIVE", port.number()));
        }
    }

    /// Starts a command, which [`finish`](Self::finish) waits for.
    pub(crate) fn start(&mut self, command: &str) {
        self.console.send(command);
    }

    #[track_caller]
    fn outcome(&mut self) -> Result<String, String> {
        let output = self.console.read_until(END);
        if self.console.read_until("\n") == "0" { Ok(output) } else { Err(output) }
    }

    /// The output of the command that was started, which must succeed.
    #[track_caller]
    pub(crate) fn finish(&mut self) -> String {
        match self.outcome() {
            Ok(output) => output,
            Err(output) => panic!("a command failed on {}:\n{output}", self.node),
        }
    }

    #[track_caller]
    pub(crate) fn run(&mut self, command: &str) -> String {
        self.start(command);
        self.finish()
    }

    /// Repeats a command until it succeeds, and gives the output of that try.
    #[track_caller]
    pub(crate) fn retry(&mut self, command: &str) -> String {
        self.run(&format!(
            "until {{ {command}; }} >/tmp/try 2>&1; do sleep 0.2; done; cat /tmp/try"
        ))
    }

    /// Checks the card's contract and Linux's log, and ends the guest. The log must have each of
    /// `expected` once, and no other warning or error since the kernel started `init`.
    #[track_caller]
    pub(crate) fn shut_down(mut self, expected: &[&str]) {
        assert_eq!(self.run("cat /proc/sys/kernel/tainted"), "0\n", "{}", self.run("dmesg"));
        let log = self.run("dmesg -r");
        let (_, since_init) = log.split_once("Run /init").expect("the log goes back to the boot");
        let level = |line: &str| line.strip_prefix('<')?.split_once('>')?.0.parse::<u8>().ok();
        let is_complaint = |line: &&str| level(line).is_some_and(|level| level % 8 <= WARNING);
        let complaints = since_init
            .lines()
            .filter(is_complaint)
            .filter(|line| !line.contains(NO_BRIDGE) && !line.contains(SLOW_HOST));
        let complaints: Vec<_> = complaints.collect();
        assert!(
            complaints.len() == expected.len()
                && complaints.iter().zip(expected).all(|(line, text)| line.contains(text)),
            "the log of {} has {complaints:#?}",
            self.node
        );
        self.lab.assert_no_breaches(self.node);
        self.console.send("reboot -f");
        self.console.succeed();
    }
}
