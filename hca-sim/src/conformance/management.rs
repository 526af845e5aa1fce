//! The cases of a device that leaves its SMA and PMA to software.

use mad_core::driver::{DeviceEvent, Management, PortEvent};
use mad_core::wire::{AttributeId, Guid, Lid, Mtu, NodeType, PKey, PortInfo, PortState};

use super::Rig;
use super::check::Outcome;
use super::mad::Bench;
use super::peer::{get, set_port};

cases![
    the_node_describes_itself,
    the_sma_can_read_and_change_the_port,
    raised_events_are_reported_once,
];

fn management_of(rig: &mut dyn Rig) -> &mut dyn Management {
    rig.driver().management().expect("these cases run only for a driver that has management")
}

pub(super) fn events(rig: &mut dyn Rig) -> Vec<DeviceEvent> {
    rig.settle();
    let port = rig.port();
    std::iter::from_fn(|| rig.driver().poll_event(port)).take(1000).collect()
}

fn the_node_describes_itself(rig: &mut dyn Rig) -> Outcome {
    let (gid, port) = (Bench::active(rig)?.gid, rig.port());
    let (node, info) = (management_of(rig).node_info(port), management_of(rig).port_info(port));
    expect_match!(
        node.node_type(),
        NodeType::CHANNEL_ADAPTER | NodeType::SWITCH | NodeType::ROUTER
    );
    expect_eq!(node.port_count() >= port.max(1), true);
    expect_eq!([node.node_guid(), node.port_guid()].contains(&Guid::new(0)), false);
    expect_eq!(node.port_guid(), gid.guid());
    expect_match!(node.partition_capacity(), 1..);
    expect_match!(info.guid_capacity(), 1..);
    expect_eq!(info.mtu_capability() >= Mtu::BYTES_256, true);
    expect_eq!(rig.driver().pkey(port, 0), Ok(Some(PKey::DEFAULT)));
    Ok(())
}

fn the_sma_can_read_and_change_the_port(rig: &mut dyn Rig) -> Outcome {
    let (lid, port) = (Bench::active(rig)?.lid, rig.port());
    get(rig, AttributeId::PKEY_TABLE)?;
    let info: PortInfo = get(rig, AttributeId::PORT_INFO)?.attribute();
    expect_eq!((info.lid(), info.state()), (lid, PortState::ACTIVE));

    let (new_lid, sm_lid) = (Lid::new(0x1200), Lid::new(0x1300));
    set_port(rig, |info| info.set_lid(new_lid).set_sm_lid(sm_lid))?;
    let now = rig.driver().query_port(port)?;
    expect_eq!((now.lid(), now.sm_lid(), now.state()), (new_lid, sm_lid, PortState::ACTIVE));
    Ok(())
}

fn raised_events_are_reported_once(rig: &mut dyn Rig) -> Outcome {
    Bench::active(rig)?;
    events(rig);
    let port = rig.port();
    for event in [PortEvent::LidChanged, PortEvent::SmChanged, PortEvent::Active] {
        management_of(rig).raise(port, event);
        expect_eq!(events(rig), [DeviceEvent::Port(event)]);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::DriverKind;
    use crate::conformance::{SimRig, run};

    #[test]
    fn a_node_without_a_partition_table_fails() {
        let report = run(|| {
            let mut rig = SimRig::new(DriverKind::Sim);
            rig.fabric
                .touch(rig.fabric.first_host())
                .driver
                .device
                .chip_mut()
                .node
                .set_partition_capacity(0);
            rig
        });
        let failed: Vec<_> = report.failures().map(|(case, _)| case).collect();
        let expected = ["the_node_describes_itself", "the_sma_can_read_and_change_the_port"];
        assert_eq!(failed[..2], expected);
    }
}
