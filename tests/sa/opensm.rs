//! Served fabrics: OpenSM as the manager, OpenSM beside the built-in one, and the tools as witnesses.

use std::cell::Cell;
use std::fs;
use std::rc::Rc;

use mad_core::sa::SaEventKind::InForce;
use stack_tests::rig::{Lab, Process};

use super::*;

struct Served {
    lab: Lab,
    /// The oldest first.
    opensms: Vec<Process>,
}

impl Subnet for Served {
    fn fabric(&self) -> RefMut<'_, Fabric> {
        self.lab.fabric()
    }

    fn wait(&self, what: &str, is_done: &mut dyn FnMut() -> bool) {
        self.lab.wait_for(what, || is_done().then_some(()));
    }

    /// A second OpenSM gets its priority only once it stands by. OpenSM drops a handover that comes
    /// while it is discovering, and the subnet then has no master for a minute.
    fn hand_over(&mut self) {
        let Ok(settings) = fs::read_to_string(self.lab.path("opensm.conf")) else {
            return self.opensms.push(self.lab.start_opensm("second"));
        };
        fs::create_dir(self.lab.path("second")).unwrap();
        fs::write(self.lab.path("second.conf"), &settings).unwrap();
        let line = "env OSM_CACHE_DIR=second opensm -F second.conf -f second.log";
        let mut opensm = self.lab.start("second", line);
        opensm.read_until("Entering STANDBY state");
        fs::write(self.lab.path("second.conf"), settings + "sm_priority 9\n").unwrap();
        opensm.hang_up();
        self.opensms.push(opensm);
    }

    fn end_first_manager(&mut self) {
        self.opensms.drain(..self.opensms.len() - 1);
    }

    /// A new OpenSM gives out all LIDs again, in another order as it runs on another node.
    fn renumber(&mut self, _: [PortId; 4]) {
        self.opensms.clear();
        fs::remove_file(self.lab.path("opensm.log")).unwrap();
        self.opensms.push(self.lab.start_opensm_with("peer", "reassign_lids TRUE\n"));
    }
}

impl Site {
    pub(crate) fn opensm(driver: DriverKind) -> Self {
        served(driver, true).0
    }
}

fn served(driver: DriverKind, has_opensm: bool) -> (Site, Lab) {
    let mut fabric = fabric(driver);
    if !has_opensm {
        fabric.bring_up().unwrap();
    }
    let lab = Lab::serve(fabric);
    let opensms = Vec::from_iter(has_opensm.then(|| lab.start_opensm("first")));
    (Site::on(Served { lab: lab.clone(), opensms }, driver), lab)
}

#[test]
fn the_tools_see_what_the_client_holds() {
    for has_opensm in [false, true] {
        let (site, lab) = served(DriverKind::Sim, has_opensm);
        let (client, gid) = (site.client, site.gid(site.client).to_string());
        let saquery = |what: &str| lab.run("peer", &format!("saquery -t 10000 --smkey 1 {what}"));
        let held = [
            site.expect(client, site.join(client, JoinState::FULL_MEMBER), InForce).id(),
            site.expect(client, site.register(client, u32::MAX), InForce).id(),
            site.subscribe(TrapNumber::PORT_OUT_OF_SERVICE),
        ];
        let services = saquery("SR");
        for text in ["our-echo", "0x1000000000000042", "0x5A"] {
            assert!(services.contains(text), "{services}");
        }
        for (request, what) in held.into_iter().zip([&format!("MCMR --mgid {GROUP}"), "SR", "IIR"])
        {
            assert!(saquery(what).contains(&gid), "{what}");
            site.withdraw(client, request);
            assert!(!saquery(what).contains(&gid), "{what}");
        }
        let guid = format!("{:x}", site.gid(site.find("first")).guid().get());
        let sminfo = lab.run("peer", "sminfo");
        assert!(sminfo.contains(&guid) && sminfo.contains("SMINFO_MASTER"), "{sminfo}");
        assert!(saquery("SMIR").contains(&guid));
        assert!(saquery("-c").contains("Class version............2"));
    }
}

#[test]
fn the_client_follows_a_handover_from_the_built_in_manager() {
    requests::the_client_follows_a_handover(&mut served(DriverKind::Sim, false).0);
}

/// Flaps the built-in manager's host, and checks that it sets nothing from then on.
fn assert_subnet_is_left_alone(site: &Site, lab: &Lab) {
    let (first, sets) = (site.find("first"), Rc::new(Cell::new(0)));
    let counted = Rc::clone(&sets);
    site.fabric().on_packet(move |_, from, packet| {
        let is_set = packet.mad().is_some_and(|mad| mad.method() == Method::SET);
        counted.set(counted.get() + usize::from(from == first && is_set));
    });
    site.fabric().link_down(first);
    site.pause(Duration::from_millis(100));
    site.fabric().link_up(first);
    site.await_active(first);
    site.pause(Duration::from_secs(3));
    assert_eq!(sets.get(), 0);
    let opensm = site.lid(site.find("second"));
    assert_eq!(site.fabric().port_info(site.peer).sm_lid(), opensm);
    let sminfo = lab.run("peer", &format!("sminfo {}", lab.lid("first")));
    assert!(sminfo.contains("SMINFO_STANDBY"), "{sminfo}");
}

#[test]
fn the_built_in_manager_stands_by_for_opensm() {
    let (site, lab) = served(DriverKind::Sim, false);
    let _opensm = lab.start_opensm("second");
    let log = fs::read_to_string(lab.path("opensm.log")).unwrap();
    assert_subnet_is_left_alone(&site, &lab);
    assert!(!log.contains("ERR"), "{log}");
}

#[test]
fn the_built_in_manager_stands_by_for_an_opensm_that_came_while_it_was_cut_off() {
    let (site, lab) = served(DriverKind::Sim, false);
    let first = site.find("first");
    site.fabric().link_down(first);
    let _opensm = lab.start_opensm("second");
    assert_subnet_is_left_alone(&site, &lab);
}

#[test]
fn opensm_takes_the_built_in_managers_port() {
    let (site, lab) = served(DriverKind::Sim, false);
    let _opensm = lab.start_opensm("first");
    site.await_active(site.peer);
    assert!(lab.run("peer", "saquery -t 10000 LR").contains("LinkRecord dump"));
}
