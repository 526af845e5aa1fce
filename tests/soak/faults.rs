//! What goes wrong during a storm, and its end.

use hca_sim::Fault;
use mad_core::wire::{Lid, PortState};

use crate::world::{World, ms};

/// Each fault, and its rate when it is at its worst. Those that cost a QP its link are rare.
const FAULTS: [(Fault, f64); 12] = [
    (Fault::Drop, 0.08),
    (Fault::Delay(std::time::Duration::from_millis(7)), 0.08),
    (Fault::Duplicate, 0.08),
    (Fault::Reorder, 0.08),
    (Fault::Corrupt, 0.04),
    (Fault::LinkDown, 0.0001),
    (Fault::SendError, 0.08),
    (Fault::ReceiveError, 0.001),
    (Fault::CqOverrun, 0.0003),
    (Fault::RefusedPost, 0.04),
    (Fault::FailedModify, 0.02),
    (Fault::SlowModify(std::time::Duration::from_millis(3)), 0.2),
];

fn repair(world: &mut World) {
    let cables: Vec<_> = world.fabric.topology().links().map(|link| link.ends()[0]).collect();
    cables.into_iter().for_each(|end| world.fabric.link_up(end));
    world.end_ports().into_iter().for_each(|port| world.fabric.port(port).rebuild());
}

/// A sweep may fail in a storm. The manager then tries again by itself.
pub(crate) fn change(world: &mut World) {
    match world.below(400) {
        0..8 => {
            let (fault, worst) = FAULTS[world.below(FAULTS.len())];
            let rate = worst * [0.0, 0.0, 0.1, 1.0][world.below(4)];
            world.trace(format_args!("{fault:?} at {rate}"));
            world.fabric.inject_everywhere(fault, rate);
        }
        8..11 => {
            let ends: Vec<_> = world.fabric.topology().links().map(|link| link.ends()[0]).collect();
            let end = ends[world.below(ends.len())];
            world.trace(format_args!("the cable of {end:?} is pulled"));
            world.fabric.link_down(end);
            world.count("cables_pulled");
        }
        11..15 => {
            world.trace(format_args!("all is mended"));
            repair(world);
        }
        15 => {
            let (port, lid) = (world.any_port(), Lid::new(20 + world.below(100) as u16));
            world.trace(format_args!("{port:?} is to have LID {lid}"));
            if world.fabric.change_lid(port, lid).is_ok() {
                world.count("lids_changed");
            }
        }
        16 => {
            let home = world.managers[world.below(2)];
            world.trace(format_args!("the manager restarts on {home:?}"));
            world.fabric.stop_manager();
            let _ = world.fabric.bring_up_from(home);
            world.count("manager_restarts");
        }
        _ => {}
    }
}

pub(crate) fn clear(world: &mut World) {
    world.trace(format_args!("the storm is over"));
    world.fabric.clear_faults();
    world.fabric.run_for(ms(100));
    repair(world);
    world.fabric.run_for(ms(2000));
    // A trap that went to an earlier manager's LID starts no sweep.
    world.fabric.bring_up_from(world.managers[0]).unwrap();
    for end in world.fabric.topology().links().flat_map(|link| link.ends()) {
        assert_eq!(world.fabric.port_info(end).state(), PortState::ACTIVE, "{end:?}");
    }
    world.faults_cleared = true;
}
