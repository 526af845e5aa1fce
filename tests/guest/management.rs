//! Linux's MAD layer against ours.

use std::cell::Cell;
use std::rc::Rc;

use hca_sim::{Aim, Fault};
use mad_core::wire::{Class, Qpn};
use stack_tests::rig::Lab;

use crate::linux::Linux;
use crate::{OURS, field};

/// An emulated guest on a loaded machine is slow to answer.
const SLOW: &str = "-t 20000";

pub(crate) fn exchanges_smps(lab: &Lab, linux: &mut Linux) {
    // The firmware does not know this name, so only Linux can answer with it.
    let name = format!("linux-on-{}", linux.node);
    linux.run(&format!("printf {name} >/sys/class/infiniband/mthca0/node_desc"));
    let lid = lab.lid(linux.node);
    for (node, switch_port) in OURS.into_iter().zip([1, 5]) {
        let answer = lab.run(node, &format!("smpquery {SLOW} nodedesc {lid}"));
        assert_eq!(field(&answer, "Node Description"), name);
        for address in [lab.lid(node).to_string(), format!("-D 0,1,{switch_port}")] {
            let answer = linux.run(&format!("smpquery {SLOW} nodedesc {address}"));
            assert_eq!(field(&answer, "Node Description"), node);
        }
        let counters = linux.run(&format!("perfquery {SLOW} {} 1", lab.lid(node)));
        assert_ne!(field(&counters, "PortRcvPkts"), "0");
    }
    assert!(lab.run("delta", &format!("ibnetdiscover {SLOW}")).contains(&name));
    let counters = lab.run("delta", &format!("perfquery {SLOW} {lid} 1"));
    assert_ne!(field(&counters, "PortRcvPkts"), "0");
}

#[track_caller]
fn assert_no_loss(output: &str) {
    assert!(output.contains("20 packets transmitted, 20 received"), "{output}");
}

/// It leaves a server running in the guest.
pub(crate) fn pings_both_ways(lab: &Lab, linux: &mut Linux) {
    linux.run("ibping -S >/dev/null &");
    let lid = lab.lid(linux.node);
    for node in OURS {
        let ping = || lab.run(node, &format!("ibping -f -c 1 {lid}"));
        lab.wait_for("the guest's ibping server", || ping().find("1 received"));
        assert_no_loss(&lab.run(node, &format!("ibping {SLOW} -f -c 20 {lid}")));

        let (_server, lid) = (lab.start(node, "ibping -S"), lab.lid(node));
        linux.retry(&format!("ibping -f -c 1 {lid} | grep '1 received'"));
        assert_no_loss(&linux.run(&format!("ibping {SLOW} -f -c 20 {lid}")));
    }
}

/// The highest number of an RMPP segment of the SA that leaves one node for another from now on.
pub(crate) fn watch_segments(lab: &Lab, from: &str, to: &str) -> Rc<Cell<u32>> {
    const DATA: u8 = 1;
    let (from, to, highest) = (lab.port(from), lab.lid(to), Rc::new(Cell::new(0)));
    let seen = Rc::clone(&highest);
    lab.fabric().on_packet(move |_, source, packet| {
        if let Some(mad) = packet.mad().filter(|mad| mad.class() == Class::SUBNET_ADMINISTRATION)
            && (source, packet.lrh().destination().get(), mad.as_bytes()[25]) == (from, to, DATA)
        {
            seen.set(
                seen.get().max(u32::from_be_bytes(*mad.as_bytes()[28..].first_chunk().unwrap())),
            );
        }
    });
    highest
}

/// Our RMPP sends OpenSM's answer, and Linux's takes it.
pub(crate) fn reads_a_long_table(lab: &Lab, linux: &mut Linux) {
    let highest = watch_segments(lab, "alpha", linux.node);
    let tables = linux.run(&format!("saquery {SLOW} SL2VL | md5sum"));
    assert!(highest.get() > 4, "{} segments", highest.get());
    std::fs::write(lab.path("tables"), lab.run("delta", &format!("saquery {SLOW} SL2VL"))).unwrap();
    assert_eq!(tables[..32], lab.run("delta", "md5sum tables")[..32]);
}

pub(crate) fn recovers_from_a_send_error(lab: &Lab, linux: &mut Linux) {
    // The transitions that Linux asks of the card, and who asks. In its numbers 5 is SQE, and 3 RTS.
    linux.run(concat!(
        "mount -t tracefs none /sys/kernel/tracing && cd /sys/kernel/tracing && ",
        "echo 'p:modify ib_mthca:mthca_MODIFY_QP from=$arg2:u32 to=$arg3:u32' >kprobe_events && ",
        "echo 1 >options/stacktrace && echo 1 >events/kprobes/modify/enable"
    ));
    let (port, lid) = (lab.port(linux.node), lab.lid(linux.node));
    let struck = || lab.fabric().statistics()["faults_struck"];
    let before = struck();
    for _ in 0..3 {
        let is_on_qp1 = |packet: &hca_sim::Packet| packet.bth().destination_qp() == Qpn::GSI;
        lab.fabric().inject(port, Fault::SendError, Aim::matching(is_on_qp1));
    }
    // The first replies fail, and ibping asks again.
    lab.wait_for("three send errors", || {
        lab.run("delta", &format!("ibping -t 200 -f -c 1 {lid}"));
        (struck() == before + 3).then_some(())
    });
    assert_no_loss(&lab.run("delta", &format!("ibping {SLOW} -f -c 20 {lid}")));

    let trace = linux.run("cat trace && echo 0 >events/kprobes/modify/enable && cd /");
    let counts =
        ["modify: (", "from=5 to=3", "=> ib_mad_send_"].map(|text| trace.matches(text).count());
    assert_eq!(counts, [3; 3], "{trace}");
}
