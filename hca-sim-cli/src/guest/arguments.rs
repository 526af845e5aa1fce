//! Completes a QEMU command line with what the card needs.

use std::ffi::OsString;
use std::os::fd::RawFd;

use anyhow::{Result, bail, ensure};

const SLOT: u8 = 4;
const DEFAULT_MEMORY: &str = "512M";

#[derive(Clone, Copy, PartialEq)]
enum Board {
    Microvm,
    Pc,
    Q35,
}

pub(super) struct Machine<'a> {
    given: &'a [OsString],
    board: Board,
}

/// The positions of the values of an option with any of these names.
fn positions(given: &[OsString], names: &[&str]) -> Vec<usize> {
    let is_named = |word: &OsString| {
        let name = word.to_str().and_then(|word| word.strip_prefix('-'));
        name.is_some_and(|name| names.contains(&name.strip_prefix('-').unwrap_or(name)))
    };
    (1..given.len()).filter(|&at| is_named(&given[at - 1])).collect()
}

/// The last value that an option gives to `key`. Its first part is the value of `implied`.
fn setting<'a>(given: &'a [OsString], names: &[&str], implied: &str, key: &str) -> Option<&'a str> {
    let lists = positions(given, names).into_iter().filter_map(|at| given[at].to_str());
    let parts = lists.flat_map(|list| list.split(',').enumerate());
    let value = |(index, part): (usize, &'a str)| match part.split_once('=') {
        Some((name, value)) => (name == key).then_some(value),
        None => (index == 0 && key == implied).then_some(part),
    };
    parts.filter_map(value).last()
}

/// The rate of the time stamp counter, which an emulated CPU shares with the host's.
fn tsc_khz() -> Option<u32> {
    let cpus =
        std::fs::read_to_string("/proc/cpuinfo").ok().filter(|_| cfg!(target_arch = "x86_64"))?;
    let (_, bogomips) = cpus.lines().find(|line| line.starts_with("bogomips"))?.split_once(':')?;
    Some((bogomips.trim().parse::<f64>().ok()? * 500.0) as u32)
}

/// By default Linux restarts a microvm by a jump that resets no device, so the card's DMA goes on.
/// And on a loaded host it can hang as it measures its clock, or later give that clock up.
fn microvm_linux_options() -> String {
    tsc_khz().map_or("reboot=t".into(), |khz| format!("reboot=t tsc=reliable tsc_early_khz={khz}"))
}

impl<'a> Machine<'a> {
    pub(super) fn described_by(given: &'a [OsString]) -> Result<Self> {
        let mut machine = Self { given, board: Board::Microvm };
        machine.board = match machine.machine_setting("type") {
            None | Some("microvm") => Board::Microvm,
            Some(name) if name == "pc" || name.starts_with("pc-i440fx") => Board::Pc,
            Some(name) if name == "q35" || name.starts_with("pc-q35") => Board::Q35,
            Some(name) => bail!("the card cannot go in a {name} machine; use microvm, pc or q35"),
        };
        let thread = setting(given, &["accel"], "accel", "thread");
        let has_more_cpus = ["cpus", "maxcpus", "sockets", "dies", "clusters", "cores", "threads"]
            .iter()
            .any(|key| setting(given, &["smp"], "cpus", key).is_some_and(|count| count != "1"));
        ensure!(
            thread != Some("multi")
                && (thread == Some("single") || !has_more_cpus || !machine.names_accelerator()),
            "QEMU drops accesses to the card that two CPUs make at once; use -accel tcg,thread=single"
        );
        ensure!(
            machine.memory_is_shared(),
            "the card cannot reach that memory; use memory-backend-memfd or memory-backend-file, \
             with share=on and no huge pages"
        );
        Ok(machine)
    }

    fn names_accelerator(&self) -> bool {
        self.machine_setting("accel").is_some()
            || !positions(self.given, &["accel"]).is_empty()
            || self.given.iter().any(|word| word == "-enable-kvm" || word == "--enable-kvm")
    }

    /// False if the user's own memory backend is one that DMA would miss.
    fn memory_is_shared(&self) -> bool {
        let Some(id) = self.machine_setting("memory-backend") else { return true };
        positions(self.given, &["object"]).into_iter().all(|at| {
            let get = |key| setting(&self.given[at - 1..=at], &["object"], "qom-type", key);
            let is_on = |key| get(key).map(|value| matches!(value, "on" | "yes" | "true" | "y"));
            get("id") != Some(id)
                || (get("qom-type") != Some("memory-backend-ram")
                    && is_on("share").unwrap_or(get("qom-type") == Some("memory-backend-memfd"))
                    && is_on("hugetlb") != Some(true))
        })
    }

    fn machine_setting(&self, key: &str) -> Option<&'a str> {
        setting(self.given, &["M", "machine"], "type", key)
    }

    /// The I/O APIC, and its pin that the card's slot is wired to.
    pub(super) fn intx(&self) -> (&'static str, u8) {
        match self.board {
            Board::Microvm => ("/machine/ioapic", 12),
            Board::Pc => ("/machine/i440fx/ioapic", 11),
            Board::Q35 => ("/machine/q35/ioapic", 20),
        }
    }

    /// The given arguments, and then ours.
    pub(super) fn arguments(&self, proxy: RawFd, qtest: RawFd) -> Vec<OsString> {
        let mut all = self.given.to_vec();
        if let Some(&at) = positions(self.given, &["append"]).last()
            && self.board == Board::Microvm
        {
            all[at] = [microvm_linux_options().into(), all[at].clone()].join(" ".as_ref());
        }
        let mut add = |name: &str, value: &str| all.extend([name.into(), value.into()]);
        if self.board == Board::Microvm {
            add("-machine", "microvm,pcie=on,rtc=on,ioapic2=off");
        }
        if !self.names_accelerator() {
            add("-accel", "tcg,thread=single");
        }
        if self.machine_setting("memory-backend").is_none() {
            let size = setting(self.given, &["m"], "size", "size").unwrap_or(DEFAULT_MEMORY);
            let unit = if size.ends_with(|last: char| last.is_ascii_digit()) { "M" } else { "" };
            add(
                "-object",
                &format!("memory-backend-memfd,id=hca-sim-ram,size={size}{unit},share=on"),
            );
            add("-machine", "memory-backend=hca-sim-ram");
            if positions(self.given, &["m"]).is_empty() {
                add("-m", size);
            }
        }
        add("-device", &format!("x-pci-proxy-dev,id=hca-sim-card,fd={proxy},addr={SLOT}"));
        add("-chardev", &format!("socket,id=hca-sim-interrupts,fd={qtest}"));
        add("-object", "qtest,id=hca-sim-qtest,chardev=hca-sim-interrupts,log=none");
        all
    }
}
