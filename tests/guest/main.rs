//! Linux's unmodified InfiniBand stack on the card model. Boots are slow, so each serves many checks.

mod administration;
mod connections;
mod data;
mod driver;
mod hosts;
mod ip;
mod linux;
mod management;
mod ours;
mod soft;
mod wired;

use std::process::Command;

use hca_sim::card::Ddr;
use hca_sim::{DriverKind, Fabric, Fault};
use stack_tests::rig::{Lab, Process};

use crate::linux::Linux;

/// The first has the simulated HCA, and the second our driver on the card model.
const OURS: [&str; 2] = ["alpha", "delta"];

const FABRIC: &str = r#"
Hca 1 "alpha"
[1] "edge"[1]

Hca 2 "bravo"
[1] "edge"[2]
[2] "edge"[3]

Hca 1 "charlie"
[1] "edge"[4]

Hca 2 "delta"
[1] "edge"[5]
[2] "edge"[6]

Switch 8 "edge"
"#;

fn lab() -> Lab {
    let fabric = Fabric::new(FABRIC.parse().unwrap(), 1);
    let delta = fabric.find("delta").unwrap();
    Lab::serve(fabric.with_driver_on(delta, DriverKind::Mthca))
}

/// The value of `name: value` or `name:....value`, as the tools print them.
#[track_caller]
fn field<'a>(output: &'a str, name: &str) -> &'a str {
    let value =
        output.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix([':', '.']));
    value.unwrap_or_else(|| panic!("no {name} in:\n{output}")).trim_start_matches('.').trim()
}

#[test]
fn two_guests_under_opensm_on_our_stack() {
    let lab = lab();
    let _opensm = lab.start_opensm("alpha");
    let mut bravo = Linux::boot(&lab, "bravo", Ddr::Visible, "");
    let mut charlie = Linux::boot(&lab, "charlie", Ddr::Hidden, "ib_mthca.msi_x=0");
    // The SA's tables must not change while they are compared.
    charlie.await_active();
    for (linux, ddr, interrupts) in
        [(&mut bravo, Ddr::Visible, "PCI-MSIX"), (&mut charlie, Ddr::Hidden, "IO-APIC")]
    {
        driver::has_probed(&lab, linux, ddr, interrupts);
        driver::unloads_and_loads_again(&lab, linux);
        driver::has_probed(&lab, linux, ddr, interrupts);
        management::exchanges_smps(&lab, linux);
        management::pings_both_ways(&lab, linux);
        management::reads_a_long_table(&lab, linux);
        management::recovers_from_a_send_error(&lab, linux);
    }
    data::ipoib_carries_pings(&mut bravo, &mut charlie);
    data::pingpongs_pass(&mut bravo, &mut charlie);
    bravo.shut_down(&[]);
    charlie.shut_down(&[]);
}

#[test]
fn our_sa_client_and_cm_under_opensm_in_a_guest() {
    let lab = lab();
    let mut linux = Linux::boot(&lab, "bravo", Ddr::Visible, "");
    administration::opensm_in_the_guest_brings_the_subnet_up(&lab, &mut linux);
    for node in OURS {
        administration::our_client_reads_a_table_and_a_path(&lab, &linux, node);
        connections::we_connect_and_disconnect(&lab, &mut linux, node);
        connections::linux_connects_and_disconnects(&lab, &mut linux, node);
        connections::each_rejects_the_other(&lab, &mut linux, node);
    }
    connections::linux_parses_our_lap(&lab, &mut linux, "delta");
    for node in OURS {
        ip::we_call_rping(&lab, &mut linux, node);
        ip::rping_calls_us(&lab, &mut linux, node);
        ip::we_call_ucmatose(&lab, &mut linux, node);
        ip::ucmatose_calls_us(&lab, &mut linux, node);
    }
    linux.shut_down(&[connections::LAP_COMPLAINT]);
}

#[test]
fn hca_soft_on_a_wire_at_one_percent_loss() {
    let lab = lab();
    let _opensm = lab.start_opensm("alpha");
    let mut linux = Linux::boot(&lab, "charlie", Ddr::Visible, "");
    linux.await_active();
    let soft = wired::WiredHost::start(&lab, "bravo");
    lab.fabric().inject_everywhere(Fault::Drop, 0.01);
    soft::moves_data_with_linux(&lab, &soft, &mut linux);
    soft::fails_over_with_a_tavor(&lab, &soft, "delta");
    lab.fabric().clear_faults();
    linux.shut_down(&[]);
}

#[test]
fn simulated_hosts_beside_linux() {
    let lab = lab();
    let _opensm = lab.start_opensm("alpha");
    let mut linux = hosts::boot_with_hca_sim(&lab, "bravo");
    linux.await_active();
    ip::rping_calls_a_hosts_rping(&lab, &mut linux, "charlie");
    hosts::a_rehearsal_cannot_reach_the_real_card(&mut linux);
    linux.shut_down(&[]);
}

#[test]
fn one_command_gives_a_shell() {
    // The script serves a fabric of its own. This one is only to wait with.
    let lab = lab();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/guest-shell");
    let mut shell = Process::start(&lab, &mut Command::new(script));
    shell.read_until("guest# ");
    shell.send("until ibstat | grep -q Active; do sleep 0.2; done; saquery -t 20000 NR; exit");
    let output = shell.succeed();
    assert!(output.contains("...host4\n"), "{output}");
}
