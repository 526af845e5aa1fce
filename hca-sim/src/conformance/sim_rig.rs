//! The rig of any device that can be a node.

use std::time::Duration;

use mad_core::Instant;
use mad_core::driver::{Driver, PortCounter};
use mad_core::wire::{AttributeId, Gid, Lid, NodeInfo, PortInfo, PortState};

use super::check::Outcome;
use super::{Peer, Rig, peer};
use crate::device::Device;
use crate::device::chip::Chip;
use crate::fabric::{DriverKind, Fabric};
use crate::fault::{Aim, Fault};
use crate::packet::Packet;
use crate::topology::PortId;

const TOPOLOGY: &str = "Hca 1 \"host\"\n[1] \"peer\"[1]\n\nHca 1 \"peer\"\n";
const HOST: PortId = PortId::new(0, 1);
const FAR_END: PortId = PortId::new(1, 1);
const LID: Lid = Lid::new(7);

/// One simulated host with no MAD layer on it, so that its bare driver can be used, and a [`Peer`]
/// on its cable.
#[derive(Debug)]
pub struct SimRig {
    pub(crate) fabric: Fabric,
}

impl SimRig {
    /// A host with one of the simulator's drivers.
    pub fn new(driver: DriverKind) -> Self {
        Self::on(|fabric| fabric.with_driver(driver))
    }

    /// A host with a device of your own, as [`Fabric::plug`] takes it. Port 1 is tested.
    ///
    /// # Panics
    ///
    /// When it is used, if the device has no driver.
    pub fn plug<D: Device>(mut make: impl FnMut(Chip) -> D + 'static) -> Self {
        let mut rig = Self::with_a_peer(|fabric| fabric);
        rig.fabric.plug(HOST, move |chip| Stackless(Box::new(make(chip)))).expect(FREE);
        rig.settle();
        rig
    }

    pub(crate) fn on(choose_driver: impl FnOnce(Fabric) -> Fabric) -> Self {
        let mut rig = Self::with_a_peer(choose_driver);
        let host = rig.fabric.touch(HOST);
        host.layer.stack().close(&mut host.driver, |_, _, _| {});
        rig
    }

    fn with_a_peer(choose_driver: impl FnOnce(Fabric) -> Fabric) -> Self {
        let mut fabric = choose_driver(Fabric::new(TOPOLOGY.parse().expect("it is valid"), 0));
        fabric.plug(FAR_END, FarEnd).expect(FREE);
        Self { fabric }
    }

    fn far_end(&mut self) -> &mut Chip {
        &mut self.fabric.device_mut::<FarEnd>(FAR_END).expect("it stays plugged").0
    }

    fn activate_by_smps(&mut self) -> Outcome<Gid> {
        for state in [PortState::ARMED, PortState::ACTIVE] {
            if self.driver().query_port(1)?.state() < state {
                peer::set_port(self, |info| info.set_state(state))?;
            }
        }
        peer::set_port(self, |info| info.set_lid(LID).set_lmc(0))?;
        let node: NodeInfo = peer::get(self, AttributeId::NODE_INFO)?.attribute();
        let info: PortInfo = peer::get(self, AttributeId::PORT_INFO)?.attribute();
        Ok(Gid::new(info.gid_prefix(), node.port_guid()))
    }
}

const FREE: &str = "the fabric has no manager, and opens no stack";

impl Rig for SimRig {
    fn driver(&mut self) -> &mut dyn Driver {
        if self.fabric.has_stack(HOST) {
            return &mut self.fabric.touch(HOST).driver;
        }
        let device = self.fabric.device_mut::<Stackless>(HOST);
        device.and_then(|device| device.0.driver()).expect("the device must have a driver")
    }

    fn activate(&mut self) -> Gid {
        self.settle();
        if !self.fabric.has_stack(HOST) {
            // The case will find that the port is not Active.
            return self.activate_by_smps().unwrap_or_default();
        }
        let port = self.fabric.touch(HOST).driver.device.chip_mut().port_mut(HOST.number());
        port.info.set_lid(LID).set_lmc(0).set_state(PortState::ACTIVE);
        Gid::new(port.info.gid_prefix(), port.guid)
    }

    fn settle(&mut self) {
        self.fabric.run_for(Duration::from_millis(10));
    }

    fn fail_next_send(&mut self) {
        self.fabric.inject(HOST, Fault::SendError, Aim::next());
    }

    fn peer(&mut self) -> Option<&mut dyn Peer> {
        Some(self)
    }
}

impl Peer for SimRig {
    fn send(&mut self, packet: &[u8]) {
        self.far_end().transmit(1, packet);
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        // The cable carries no malformed packet, but only counts it. An LRH with a length of 0 stands in.
        let (counters, errors) =
            (&mut self.far_end().port_mut(1).counters, PortCounter::ReceiveErrors.into());
        if counters.get(errors) != 0 {
            counters.set(errors, 0);
            return Some(vec![0, 2, 0, 0, 0, 0, 0, 0]);
        }
        self.far_end().receive(1).map(|packet| packet.as_bytes().into())
    }

    fn set_plugged(&mut self, is_plugged: bool) {
        if is_plugged { self.fabric.link_up(HOST) } else { self.fabric.link_down(HOST) }
    }

    fn is_up(&self) -> bool {
        self.fabric.device::<FarEnd>(FAR_END).is_some_and(|far| far.0.is_up(1))
    }
}

/// Sends back what is for the port's own LID, as a switch would, and keeps the rest for the suite.
struct FarEnd(Chip);

impl Device for FarEnd {
    fn chip(&self) -> &Chip {
        &self.0
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.0
    }

    fn receive(&mut self, port: u8, packet: Packet) {
        match packet.lrh().destination() {
            LID => drop(self.0.transmit(port, packet.as_bytes())),
            _ => self.0.keep(port, packet),
        }
    }
}

/// Hides a device's driver from the fabric, which would open its ports.
struct Stackless(Box<dyn Device>);

impl Device for Stackless {
    fn chip(&self) -> &Chip {
        self.0.chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.0.chip_mut()
    }

    fn set_time(&mut self, now: Instant) {
        self.0.set_time(now);
    }

    fn receive(&mut self, port: u8, packet: Packet) {
        self.0.receive(port, packet);
    }

    fn run(&mut self) -> bool {
        self.0.run()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.0.next_deadline()
    }
}
