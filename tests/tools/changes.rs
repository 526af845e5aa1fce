//! Links and managers that come and go.

use crate::lab::{Lab, field};
use crate::process::wait_for;
use crate::{DRIVERS, SMALL, small_subnet};

/// The spine between `alpha` and `delta`, if there is a way.
fn spine_in_use(lab: &Lab) -> Option<String> {
    let mut trace =
        lab.start("alpha", &format!("ibtracert -t 50 {} {}", lab.lid("alpha"), lab.lid("delta")));
    trace.wait().success().then(|| {
        trace.output().split('"').find(|name| name.starts_with("spine")).map(String::from)
    })?
}

#[test]
fn a_pulled_link_is_routed_around() {
    for driver in DRIVERS {
        let (lab, mut opensm) = small_subnet(driver);
        let (links, spine) = (lab.topology.links().count(), spine_in_use(&lab).unwrap());
        lab.ctl(&format!("link-down {spine} 2"));
        opensm.await_log("num:128");
        wait_for("another route", || spine_in_use(&lab).filter(|other| *other != spine));
        lab.await_active(links - 1, "");
        assert_eq!(
            field(
                &lab.run("alpha", &format!("perfquery {} 1", lab.lid("delta"))),
                "LinkDownedCounter"
            ),
            "0"
        );
        assert_eq!(
            field(
                &lab.run("alpha", &format!("perfquery {} 2", lab.lid(&spine))),
                "LinkDownedCounter"
            ),
            "1"
        );

        lab.ctl(&format!("link-up {spine} 2"));
        lab.await_active(links, "");
    }
}

/// Waits until both ends of `delta`'s link show these fields.
#[track_caller]
fn await_link(lab: &Lab, near: &[(&str, &str)], far: &[(&str, &str)]) {
    let shows = |node, port, fields: &[(&str, &str)]| {
        let info = lab.run(node, &format!("smpquery -D portinfo 0 {port}"));
        fields.iter().all(|&(name, value)| field(&info, name) == value)
    };
    wait_for(&format!("{near:?}"), || {
        (shows("leaf2", 3, near) && shows("delta", 1, far)).then_some(())
    });
}

#[test]
fn ibportstate_changes_both_ends_of_a_link() {
    for driver in DRIVERS {
        let lab = Lab::serve(SMALL.parse().unwrap(), driver);
        // By default OpenSM enables every speed and width again.
        let settings = "force_link_speed 0\nforce_link_speed_ext 0\nforce_link_width 0";
        // It ignores a trap that comes too often, so the last resets are found by a sweep.
        let _opensm = lab.bring_up(settings, "--sweep 1");
        let leaf2 = lab.lid("leaf2");
        let change = |what: &str| lab.run("alpha", &format!("ibportstate {leaf2} 3 {what}"));

        change("disable");
        await_link(
            &lab,
            &[("PhysLinkState", "Disabled")],
            &[("LinkState", "Down"), ("PhysLinkState", "Polling")],
        );
        change("enable");
        let active = |width, speed| {
            [("LinkState", "Active"), ("LinkWidthActive", width), ("LinkSpeedActive", speed)]
        };
        await_link(&lab, &active("4X", "10.0 Gbps"), &active("4X", "10.0 Gbps"));

        for (what, width, speed, rate) in [
            ("speed 3", "4X", "5.0 Gbps", "20"),
            ("width 1", "1X", "5.0 Gbps", "5"),
            ("speed 7 width 3", "4X", "10.0 Gbps", "40"),
        ] {
            change(what);
            change("reset");
            await_link(&lab, &active(width, speed), &active(width, speed));
            assert_eq!(field(&lab.run("delta", "ibstat"), "Rate"), rate);
        }

        for (what, rate) in [("espeed 1", "28"), ("espeed 30", "20"), ("espeed 31", "100")] {
            lab.run("alpha", &format!("ibportstate {leaf2} 1 {what}"));
            lab.run("alpha", &format!("ibportstate {leaf2} 1 reset"));
            wait_for(what, || (field(&lab.run("charlie", "ibstat"), "Rate") == rate).then_some(()));
            // Until then OpenSM writes back the PortInfo that it read, which would undo a change.
            lab.await_active(lab.topology.links().count(), "");
        }
    }
}

#[track_caller]
fn await_master(lab: &Lab, node: &str) {
    wait_for(&format!("{node} to be master"), || {
        let mut query = lab.start("charlie", "sminfo -t 50");
        query.wait();
        let info = query.output();
        (info.contains(&format!("sm lid {} ", lab.lid(node))) && info.contains("SMINFO_MASTER"))
            .then_some(())
    });
    lab.await_active(lab.topology.links().count(), "");
}

fn has_is_sm(lab: &Lab, node: &str) -> bool {
    lab.run(node, "smpquery -D portinfo 0").contains("IsSM\n")
}

#[test]
fn a_second_opensm_takes_over_by_priority() {
    for driver in DRIVERS {
        let (lab, mut first) = small_subnet(driver);
        let _second = lab.start_opensm("delta", "", "--priority 9");
        first.await_log("num:144");
        first.await_log("Entering STANDBY state");
        await_master(&lab, "delta");

        first.process.terminate();
        assert!(first.process.wait().success());
        assert!(!has_is_sm(&lab, "alpha") && has_is_sm(&lab, "delta"));
    }
}

#[test]
fn a_standby_takes_over_when_the_master_is_killed() {
    for driver in DRIVERS {
        let lab = Lab::serve(SMALL.parse().unwrap(), driver);
        let master = lab.bring_up("", "--priority 9");
        let mut standby =
            lab.start_opensm("delta", "sminfo_polling_timeout 500\npolling_retry_number 2", "");
        standby.await_log("Entering STANDBY state");
        await_master(&lab, "alpha");
        assert!(has_is_sm(&lab, "alpha"));

        drop(master);
        standby.await_log("SUBNET UP");
        await_master(&lab, "delta");
        assert!(!has_is_sm(&lab, "alpha"));
    }
}
