//! The echo server and client on the simulator, over the Tavor driver.

use std::time::Duration;

use embed_services::{EchoClient, EchoFailure, EchoServer, Report};
use hca_sim::topology::{PortId, Topology};
use hca_sim::{Aim, DriverKind, Fabric, Fault};
use mad_core::cm::CmEventKind;
use mad_core::wire::AttributeId;
use mad_core::wire::connection::RejectReason;

struct Lab {
    fabric: Fabric,
    home: PortId,
    server: Option<EchoServer>,
    clients: Vec<(PortId, Option<EchoClient>, Vec<Report>)>,
}

impl Lab {
    fn new() -> Self {
        let topology = Topology::fat_tree(12).unwrap();
        let mut fabric = Fabric::new(topology, 1).with_driver(DriverKind::Mthca);
        fabric.bring_up().unwrap();
        let home = fabric.find("host2").unwrap();
        let server = EchoServer::listen(fabric.cm(home)).unwrap();
        Self { fabric, home, server: Some(server), clients: Vec::new() }
    }

    /// Each client has a host of its own.
    fn connect(&mut self, messages: u64) -> PortId {
        let host = self.fabric.find(&format!("host{}", 3 + self.clients.len())).unwrap();
        let path = self.fabric.path(host, self.home).unwrap();
        let (cm, driver) = self.fabric.cm_and_driver(host);
        let client = EchoClient::connect(cm, driver, &path, messages).unwrap();
        self.clients.push((host, Some(client), Vec::new()));
        host
    }

    fn run(&mut self, steps: u32, millis_each: u64) {
        for _ in 0..steps {
            self.fabric.run_for(Duration::from_millis(millis_each));
            let now = self.fabric.now();
            let (cm, driver) = self.fabric.cm_and_driver(self.home);
            self.server.iter_mut().for_each(|server| server.poll(now, cm, driver));
            for (host, client, reports) in &mut self.clients {
                let (cm, driver) = self.fabric.cm_and_driver(*host);
                reports.extend(client.as_mut().and_then(|client| client.poll(now, cm, driver)));
                client.take_if(|_| reports.last() == Some(&Report::Closed));
            }
        }
    }

    fn counters(&self) -> String {
        let mut text = String::new();
        self.server.as_ref().unwrap().write_counters(&mut text).unwrap();
        text.replace("echo.", "").replace('\n', ", ")
    }

    fn reports(&self, client: usize) -> &[Report] {
        &self.clients[client].2
    }
}

const SUCCESS: [Report; 3] = [Report::Connected, Report::Done, Report::Closed];

#[test]
fn messages_from_empty_to_full_come_back() {
    let mut lab = Lab::new();
    lab.connect(10);
    lab.run(200, 50);
    assert_eq!(lab.reports(0), SUCCESS);
    assert_eq!(lab.counters(), "open 0, accepted 1, refused 0, messages 10, ");
}

#[test]
fn data_that_overtakes_the_rtu_is_echoed() {
    let mut lab = Lab::new();
    let host = lab.connect(3);
    let is_rtu = |packet: &hca_sim::Packet| {
        packet.mad().is_some_and(|mad| mad.attribute_id() == AttributeId::CM_RTU)
    };
    lab.fabric.inject(host, Fault::Drop, Aim::matching(is_rtu));
    lab.run(200, 50);
    assert_eq!(lab.reports(0), SUCCESS);
}

#[test]
fn a_full_server_refuses_and_frees_the_places_of_dead_peers() {
    let mut lab = Lab::new();
    for _ in 0..=EchoServer::CONNECTIONS {
        lab.connect(u64::MAX);
        lab.run(5, 1);
    }
    let refusal = EchoFailure::Connection(CmEventKind::Rejected(RejectReason::NO_RESOURCES));
    assert_eq!(lab.reports(EchoServer::CONNECTIONS), [Report::Failed(refusal), Report::Closed]);
    assert!(lab.counters().starts_with("open 8, accepted 8, refused 1"), "{}", lab.counters());

    lab.clients.clear();
    lab.run(30, 1000);
    assert!(lab.counters().starts_with("open 8"), "{}", lab.counters());
    lab.run(60, 1000);
    assert!(lab.counters().starts_with("open 0"), "{}", lab.counters());
}

#[test]
fn a_client_hears_of_a_server_that_closes() {
    let mut lab = Lab::new();
    lab.connect(u64::MAX);
    lab.run(20, 1);
    let (cm, driver) = lab.fabric.cm_and_driver(lab.home);
    lab.server.take().unwrap().close(cm, driver);
    lab.run(200, 50);
    let ended = Report::Failed(EchoFailure::Connection(CmEventKind::Disconnected));
    assert_eq!(lab.reports(0), [Report::Connected, ended, Report::Closed]);
    assert_eq!(lab.fabric.cm(lab.home).slots_in_use(), 0);
}

#[test]
fn a_client_gives_up_on_a_server_that_stops_echoing() {
    let mut lab = Lab::new();
    lab.connect(u64::MAX);
    lab.run(20, 1);
    lab.server = None;
    lab.run(60, 1000);
    assert_eq!(
        lab.reports(0),
        [Report::Connected, Report::Failed(EchoFailure::Silence), Report::Closed]
    );
}
