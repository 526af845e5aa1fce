//! `ib_mthca` itself.

use hca_sim::card::Ddr;
use mad_core::wire::PortState;
use stack_tests::rig::Lab;

use crate::field;
use crate::linux::Linux;

/// `interrupts` is the controller that `/proc/interrupts` is to name.
pub(crate) fn has_probed(lab: &Lab, linux: &mut Linux, ddr: Ddr, interrupts: &str) {
    linux.await_active();
    let bars = linux.run("grep -vc '^0x0* 0x0* ' /sys/class/infiniband/mthca0/device/resource");
    assert_eq!(bars, if ddr == Ddr::Hidden { "2\n" } else { "3\n" });
    let lines = linux.run("grep mthca /proc/interrupts");
    assert!(lines.lines().all(|line| line.contains(interrupts)), "{lines}");

    let port_count = linux.ports().len().to_string();
    for port in linux.ports() {
        let info = linux.run(&format!("ibv_devinfo -v -i {}", port.number()));
        let manager = lab.lid("alpha");
        let fabric = lab.fabric();
        let guid = fabric.topology().nodes()[port.node()].guid().get();
        assert_eq!(field(&info, "node_guid").replace(':', ""), format!("{guid:016x}"));
        let gid = fabric.gid(port, 0).unwrap().guid().get();
        assert_eq!(
            field(&info, "GID[  0]").replace(':', ""),
            format!("fe80000000000000{gid:016x}")
        );
        for (name, value) in [
            ("hca_id", "mthca0"),
            ("fw_ver", "3.5.0"),
            ("vendor_id", "0x02c9"),
            ("vendor_part_id", "23108"),
            ("hw_ver", "0xA1"),
            ("phys_port_cnt", &port_count),
            ("max_qp_wr", "65535"),
            ("max_cqe", "131071"),
            ("max_srq", "960"),
            ("atomic_cap", "ATOMIC_HCA (1)"),
            ("state", "PORT_ACTIVE (4)"),
            ("max_mtu", "2048 (4)"),
            ("active_mtu", "2048 (4)"),
            ("active_width", "4X (2)"),
            ("sm_lid", &manager.to_string()),
            ("port_lid", &fabric.lid(port).get().to_string()),
            ("pkey_tbl_len", "64"),
            ("gid_tbl_len", "32"),
        ] {
            assert_eq!(field(&info, name), value, "{name} in {info}");
        }
    }
}

pub(crate) fn unloads_and_loads_again(lab: &Lab, linux: &mut Linux) {
    let uses_msix = linux.run("cat /sys/module/ib_mthca/parameters/msi_x");
    linux.with_cables_out(|linux| linux.run("rmmod ib_mthca"));
    // With the cables in for longer than a link takes to train, the closed ports stay down.
    assert_eq!(linux.run("sleep 2; ls /sys/class/infiniband"), "");
    for port in linux.ports() {
        assert_eq!(lab.fabric().port_info(port).state(), PortState::DOWN);
    }
    linux.with_cables_out(|linux| {
        linux.run(&format!("modprobe ib_mthca msi_x={}", uses_msix.trim()))
    });
}
