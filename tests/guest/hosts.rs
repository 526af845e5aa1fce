//! `hca-sim` on a machine that has a real `/dev/infiniband`, which the guest is.

use std::process::Command;

use hca_sim::card::Ddr;
use stack_tests::rig::{Lab, Process};

use crate::linux::Linux;

/// Boots with `hca-sim` and its libraries in a second archive.
pub(crate) fn boot_with_hca_sim(lab: &Lab, node: &'static str) -> Linux {
    let pack = "mkdir -p root/bin && strip \"$HCA_SIM\" -o root/bin/hca-sim && \
                cp -L --parents $(ldd \"$HCA_SIM\" | grep -o '/[^ ]*') root && \
                cd root && find . | cpio --quiet -o -H newc -R 0:0 >../more";
    Process::start(lab, Command::new("sh").args(["-c", pack]).current_dir(lab.path(""))).succeed();
    Linux::boot_with(lab, node, Ddr::Visible, "", &std::fs::read(lab.path("more")).unwrap())
}

pub(crate) fn a_rehearsal_cannot_reach_the_real_card(linux: &mut Linux) {
    let query = "/usr/sbin/smpquery -D nodedesc 0";
    linux.run("hca-sim generate fat-tree --hosts 2 >/tmp/fabric");
    linux.run("hca-sim serve /tmp/fabric >/tmp/log 2>&1 &");
    linux.retry("grep ready /tmp/log");
    assert!(linux.run(query).contains(linux.node));
    for command in ["hca-sim run /tmp/fabric --", "hca-sim exec --"] {
        assert!(linux.run(&format!("{command} {query}")).contains("host1"));
        // With no library, the tool finds the real card in sysfs. busybox is linked statically.
        let escaped = linux.run(&format!("! {command} env -i {query} 2>&1"));
        assert!(escaped.contains("can't open UMAD port"), "{escaped}");
        for device in ["umad0", "issm0", "uverbs0", "rdma_cm"] {
            let refusal =
                linux.run(&format!("! {command} busybox head -c 0 /dev/infiniband/{device} 2>&1"));
            assert!(refusal.contains("Permission denied"), "{refusal}");
        }
        linux.run(&format!(
            "{command} sh -c 'echo >/tmp/a && ln /tmp/a /run/b && rm /tmp/a /run/b </dev/null'"
        ));
    }
    // Landlock takes 16 rulesets, so the next cannot be applied.
    let refusal = linux.run(&format!("! {} touch /tmp/ran 2>&1", "hca-sim exec -- ".repeat(17)));
    assert!(refusal.contains("cannot be shut out"), "{refusal}");
    linux.run("test ! -e /tmp/ran && kill $!");
}
