//! What the tests against other people's programs share, and the manual's examples.

#[cfg(feature = "guest")]
pub mod rig;

use std::ffi::OsStr;
use std::process::Command;

use hca_sim::{DriverKind, Fabric, SoftHca, Topology};

/// Makes two tests of each function, one for each driver.
#[macro_export]
macro_rules! on_both_drivers {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn sim() {
                super::$scenario(hca_sim::DriverKind::Sim);
            }

            #[test]
            fn mthca() {
                super::$scenario(hca_sim::DriverKind::Mthca);
            }
        }
    )*};
}

/// A fabric in which these hosts have the drivers that the seed chooses.
///
/// # Panics
///
/// If the text has no such hosts.
pub fn fabric_with_drivers(text: &str, hosts: &[&str], seed: u64) -> Fabric {
    let mut fabric = Fabric::new(text.parse::<Topology>().unwrap(), seed);
    for (index, name) in (seed / 4..).zip(hosts) {
        let host = fabric.find(name).unwrap();
        match if seed % 4 == 3 { index % 3 } else { seed % 4 } {
            0 => {}
            1 => fabric = fabric.with_driver_on(host, DriverKind::Mthca),
            _ => fabric.plug(host, SoftHca::new).unwrap(),
        }
    }
    fabric
}

/// Runs a program that must succeed, and gives what it printed.
///
/// # Panics
///
/// If it is missing or fails.
pub fn output_of(program: impl AsRef<OsStr>, arguments: &[&str]) -> String {
    let program = program.as_ref();
    let output = Command::new(program).args(arguments).output().unwrap_or_else(|error| {
        panic!(
            "cannot run {}: {error}; `make deps` installs what the tests need",
            program.display()
        )
    });
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{} {arguments:?} failed: {complaint}", program.display());
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Until rdma-core 59, `rping` may close its event channel before its other thread is back in the
/// wait. It then fails with these words, on any device, though it has done its work.
pub const RPINGS_EXIT_RACE: &str = "rdma_get_cm_event: Bad file descriptor";

/// A line of shell that runs `rping`, and succeeds unless that fails for another reason.
pub fn rping_line(options: &str) -> String {
    let excuse = format!("grep -q '{RPINGS_EXIT_RACE}' /tmp/rping");
    format!("{{ rping {options} 2>/tmp/rping; s=$?; cat /tmp/rping; [ $s = 0 ] || {excuse}; }}")
}

/// Runs the `hca-sim` program that `make interop` has built.
///
/// # Panics
///
/// As [`output_of`].
pub fn hca_sim(arguments: &[&str]) -> String {
    output_of(std::env::var_os("HCA_SIM").expect("`make interop` sets HCA_SIM"), arguments)
}

/// For each packet of a capture, the first value of each of these fields, as tshark decodes them.
///
/// # Panics
///
/// As [`output_of`].
pub fn tshark_fields(capture: &str, fields: &[&str]) -> Vec<Vec<String>> {
    let mut arguments = vec!["-n", "-r", capture, "-T", "fields", "-E", "occurrence=f"];
    arguments.extend(fields.iter().flat_map(|&field| ["-e", field]));
    let row = |line: &str| line.split('\t').map(String::from).collect();
    output_of("tshark", &arguments).lines().map(row).collect()
}

/// The packets of a capture of ERF records.
///
/// # Panics
///
/// If it is not one.
pub fn packets_in(capture: &[u8]) -> Vec<hca_sim::Packet> {
    const ERF_HEADER_LEN: usize = 16;
    let mut reader = pcap_file::pcap::PcapReader::new(capture).expect("it is a pcap file");
    let mut packets = Vec::new();
    while let Some(record) = reader.next_packet() {
        let record = record.expect("the record is whole");
        let (header, rest) = record.data().split_at(ERF_HEADER_LEN);
        let wire_len = usize::from(u16::from_be_bytes([header[14], header[15]]));
        packets.push(
            hca_sim::Packet::from_bytes(&rest[..wire_len]).expect("it is an InfiniBand packet"),
        );
    }
    packets
}

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/agents.md")]
    struct Agents;

    #[doc = include_str!("../../docs/bare-metal.md")]
    struct BareMetal;

    #[doc = include_str!("../../docs/connections.md")]
    struct Connections;

    #[doc = include_str!("../../docs/roce.md")]
    struct Roce;

    #[doc = include_str!("../../docs/umad.md")]
    struct Umad;

    #[doc = include_str!("../../docs/sa.md")]
    struct Sa;

    #[doc = include_str!("../../docs/drivers.md")]
    struct Drivers;

    #[doc = include_str!("../../docs/simulator.md")]
    struct Simulator;

    #[doc = include_str!("../../docs/verbs.md")]
    struct Verbs;
}
