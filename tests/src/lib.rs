//! What the tests against other people's programs share, and the manual's examples.

#[cfg(feature = "guest")]
pub mod rig;

use std::ffi::OsStr;
use std::process::Command;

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

    #[doc = include_str!("../../docs/connections.md")]
    struct Connections;

    #[doc = include_str!("../../docs/sa.md")]
    struct Sa;

    #[doc = include_str!("../../docs/drivers.md")]
    struct Drivers;

    #[doc = include_str!("../../docs/simulator.md")]
    struct Simulator;

    #[doc = include_str!("../../docs/verbs.md")]
    struct Verbs;
}
