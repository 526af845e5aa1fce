//! The SA client, before a subnet administrator whose every answer the test gives.

mod fields;
mod leaks;
mod notices;
mod port_changes;
mod queries;
mod standing;

use hca_sim::topology::{PortId, Topology};
use hca_sim::{DriverKind, Fabric};
use mad_core::sa::*;
use mad_core::wire::*;
use mad_core::{Address, AgentId, Event, Registration};

use crate::lab::{ask, ms};

const GROUP: Gid = Gid::new(0xff12_401b_ffff_0000, Guid::new(1));

/// A request as the SA got it.
#[derive(Debug)]
struct SaRequest {
    mad: Mad,
    from: Address,
}

impl SaRequest {
    fn mask(&self) -> u64 {
        self.mad.sa().unwrap().component_mask()
    }
}

struct MockSa {
    fabric: Fabric,
    client: PortId,
    /// Two hosts that can each be the SA, and which of them is.
    administrators: [(PortId, AgentId); 2],
    serving: usize,
}

impl MockSa {
    fn new(driver: DriverKind) -> Self {
        let mut fabric = Fabric::new(Topology::fat_tree(4).unwrap(), 1).with_driver(driver);
        fabric.bring_up().unwrap();
        let administrators = ["host3", "host4"].map(|name| {
            let (host, methods) = (
                fabric.find(name).unwrap(),
                [Method::GET, Method::SET, Method::GET_TABLE, Method::DELETE],
            );
            let registration =
                Registration::gsi().class(Class::SUBNET_ADMINISTRATION, 2).methods(methods);
            (host, fabric.port(host).register(registration.rmpp(1)).unwrap())
        });
        let client = fabric.find("host2").unwrap();
        let mut mock = Self { fabric, client, administrators, serving: 0 };
        mock.move_manager_to(0);
        mock
    }

    fn sa(&mut self) -> &mut SaClient<Vec<SaSlot>> {
        self.fabric.sa(self.client)
    }

    fn configure(&mut self, attribute: &impl Attribute, modifier: u32) {
        let (to, id) = (Address::smi(self.fabric.lid(self.client)), AttributeId::new(0));
        let mut set = Mad::lid_routed_smp(Method::SET, id, modifier);
        ask(&mut self.fabric, self.administrators[0].0, set.set_attribute(attribute), to);
    }

    fn change_port(&mut self, edit: impl FnOnce(&mut PortInfo) -> &mut PortInfo) {
        let mut info = self.fabric.port_info(self.client);
        info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
        self.configure(edit(&mut info), 1);
    }

    fn set_pkeys(&mut self, pkeys: &[u16]) {
        self.configure(&pkeys.iter().map(|&pkey| PKey::new(pkey)).collect::<PKeyTable>(), 0);
    }

    fn move_manager_to(&mut self, which: usize) {
        self.serving = which;
        let lid = self.fabric.lid(self.administrators[which].0);
        self.change_port(|info| info.set_sm_lid(lid).set_sm_service_level(2 + which as u8));
    }

    /// What the serving SA gets in this time.
    fn requests_in(&mut self, millis: u64) -> Vec<SaRequest> {
        let (host, agent) = self.administrators[self.serving];
        self.fabric.run_for(ms(millis));
        let request = |event| match event {
            Event::Received(received) => {
                Some(SaRequest { mad: *received.mad(), from: received.source() })
            }
            _ => None,
        };
        std::iter::from_fn(|| self.fabric.port(host).next_event(agent))
            .filter_map(request)
            .collect()
    }

    #[track_caller]
    fn only_request(&mut self) -> SaRequest {
        let mut requests = self.requests_in(1);
        assert_eq!(requests.len(), 1, "{requests:?}");
        requests.remove(0)
    }

    fn send(&mut self, mad: &Mad, to: impl Into<mad_core::SendOptions>) {
        let (host, agent) = self.administrators[self.serving];
        self.fabric.port(host).send(agent, mad, to).unwrap();
    }

    fn answer(&mut self, asked: &SaRequest, status: Status) {
        self.send(&asked.mad.response(status), asked.from);
    }

    /// Answers the one request that comes now with its own record, and gives it.
    #[track_caller]
    fn grant(&mut self) -> SaRequest {
        let asked = self.only_request();
        self.answer(&asked, Status::OK);
        asked
    }

    /// Grants all that comes for two seconds, and gives the last of it.
    fn grant_all(&mut self) -> Option<Mad> {
        let mut last = None;
        for _ in 0..200 {
            for asked in self.requests_in(10) {
                self.answer(&asked, Status::OK);
                last = Some(asked.mad);
            }
        }
        last
    }

    fn subscribed(&mut self, number: TrapNumber) -> SaId {
        let id = self.sa().subscribe(1, number).unwrap();
        self.grant();
        assert_eq!(self.events_in(1), [(id, SaEventKind::InForce)]);
        id
    }

    fn events_in(&mut self, millis: u64) -> Vec<(SaId, SaEventKind)> {
        self.fabric.run_for(ms(millis));
        std::iter::from_fn(|| self.sa().next_event())
            .map(|event| (event.id(), event.kind()))
            .collect()
    }

    fn next(&mut self) -> SaEvent {
        self.fabric.next_sa_event(self.client, ms(100_000)).expect("an event comes")
    }

    #[track_caller]
    fn failure(&mut self) -> SaFailure {
        match self.next().kind() {
            SaEventKind::Failed(failure) => failure,
            other => panic!("{other:?}"),
        }
    }
}
