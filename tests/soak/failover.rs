//! Pulled cables, repairs, new LIDs, new managers and loss, against idle and busy connections that
//! have default settings.
//!
//! First one path always stays whole and there is time to rearm, so nothing may end or be lost. Then
//! anything goes, and each connection must either work or end with an event.

use std::time::Duration;

use hca_sim::topology::PortId;
use hca_sim::{Fabric, Fault};
use mad_core::Counter;
use mad_core::cm::{CmEventKind as Kind, CmId, Parameters, Request};
use mad_core::driver::WorkId;
use mad_core::qp::QpType;
use mad_core::verbs::{Cq, Qp, QpConfig, ReceiveWork, SendWork, WorkCompletion, WorkKind};
use mad_core::wire::{Lid, ServiceId};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use stack_tests::fabric_with_drivers;

const SERVICE: ServiceId = ServiceId::new(1);
const WINDOW: u32 = 4;
const FABRIC: &str = r#"
Hca 1 "manager"
Hca 2 "active"
Hca 2 "passive"
Switch 5 "switch"
[1] "manager"[1]
[2] "active"[1]
[3] "active"[2]
[4] "passive"[1]
[5] "passive"[2]
"#;

struct End {
    host: PortId,
    id: CmId,
    qp: Qp,
    cq: Cq,
    is_busy: bool,
    /// Each message has its number as its immediate data.
    sent: u32,
    acknowledged: u32,
    received: u32,
    told: Vec<Kind>,
    has_ended: bool,
}

impl End {
    fn is_up(&self) -> bool {
        let is_harmless = |kind: &Kind| {
            use Kind::{AlternateLoaded, AlternateRefused, AlternateTimedOut, Migrated};
            matches!(kind, AlternateLoaded | AlternateRefused(_) | AlternateTimedOut | Migrated)
        };
        self.told.iter().all(is_harmless)
    }

    fn post_receive(&self, fabric: &mut Fabric) {
        fabric
            .verbs(self.host)
            .post_recv(self.qp, &[ReceiveWork::new(WorkId::new(0), &[])])
            .unwrap();
    }

    fn send(&mut self, fabric: &mut Fabric) {
        if self.is_up() && self.sent - self.acknowledged < WINDOW {
            let work = SendWork::send(WorkId::new(0), &[]).with_immediate(self.sent);
            assert_eq!(fabric.verbs(self.host).post_send(self.qp, &[work]), Ok(1));
            self.sent += 1;
        }
    }

    fn collect(&mut self, fabric: &mut Fabric) {
        let mut done = [WorkCompletion::default()];
        while fabric.verbs(self.host).poll_cq(self.cq, &mut done).unwrap() == 1 {
            match done[0].kind() {
                Some(WorkKind::Receive) => {
                    assert_eq!(done[0].immediate(), Some(self.received), "it is out of turn");
                    self.received += 1;
                    self.post_receive(fabric);
                }
                Some(_) => self.acknowledged += 1,
                None => {}
            }
        }
    }
}

struct Storm {
    seed: u64,
    fabric: Fabric,
    random: SplitMix64,
    hosts: [PortId; 2],
    /// In pairs.
    ends: Vec<End>,
    pulled: Vec<PortId>,
    last_lid: u16,
    is_lossy: bool,
}

impl Storm {
    fn below(&mut self, limit: u32) -> u32 {
        self.random.next_u32() % limit
    }

    fn connect(&mut self, port: u8, has_alternate: bool, busy: [bool; 2]) {
        let (fabric, [active, passive]) = (&mut self.fabric, self.hosts);
        let [primary, spare] = [port, 3 - port]
            .map(|port| fabric.path(active.with_number(port), passive.with_number(port)).unwrap());
        let request = Request::new(SERVICE, &primary).protected();
        let request = if has_alternate { request.alternate(&spare) } else { request };
        for (host, is_busy) in self.hosts.into_iter().zip(busy) {
            let verbs = fabric.verbs(host);
            let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(32).unwrap());
            let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
            let asked =
                (host == passive).then(|| fabric.next_cm_event(host, Duration::from_secs(1)));
            let (cm, driver) = fabric.cm_and_driver(host);
            let id = match asked.flatten().map(|event| event.id()) {
                Some(id) => cm.accept(driver, id, qp, &Parameters::new()).map(|()| id),
                None => cm.connect(driver, qp, &request),
            };
            let (id, told, has_ended) = (id.unwrap(), Vec::new(), false);
            let end = End {
                host,
                id,
                qp,
                cq,
                is_busy,
                sent: 0,
                acknowledged: 0,
                received: 0,
                told,
                has_ended,
            };
            (0..2 * WINDOW).for_each(|_| end.post_receive(fabric));
            self.ends.push(end);
        }
        for host in self.hosts {
            let event = fabric.next_cm_event(host, Duration::from_secs(1));
            assert_eq!(event.unwrap().kind(), Kind::Established);
        }
    }

    fn pass(&mut self, steps: u32, millis: u64) {
        for _ in 0..steps {
            self.ends
                .iter_mut()
                .filter(|end| end.is_busy)
                .for_each(|end| end.send(&mut self.fabric));
            self.fabric.run_for(Duration::from_millis(millis));
            self.ends.iter_mut().for_each(|end| end.collect(&mut self.fabric));
            for host in self.hosts {
                while let Some(event) = self.fabric.cm(host).next_event() {
                    let is_its = |end: &&mut End| (end.host, end.id) == (host, event.id());
                    let end = self.ends.iter_mut().find(is_its).unwrap();
                    end.told.push(event.kind());
                    assert!(!std::mem::replace(&mut end.has_ended, event.is_last()));
                }
            }
        }
    }

    fn repair(&mut self) {
        std::mem::take(&mut self.pulled).into_iter().for_each(|port| self.fabric.link_up(port));
    }

    fn lose(&mut self, is_lossy: bool) {
        self.is_lossy = is_lossy;
        self.fabric.inject_everywhere(Fault::Drop, if is_lossy { 0.02 } else { 0.0 });
    }

    /// A sweep may fail under loss. The manager then tries again by itself.
    fn change(&mut self, is_gentle: bool) {
        let (host, number) = (self.below(2) as usize, 1 + self.below(2) as u8);
        let port = self.hosts[host].with_number(number);
        let is_other_whole = self.pulled.iter().all(|pulled| pulled.number() == number);
        match self.below(8) {
            0..2 if is_other_whole || !is_gentle => {
                self.fabric.link_down(port);
                self.pulled.push(port);
            }
            // The last path takes a new LID only if the sweep is quick.
            2..4 if is_other_whole || !is_gentle || !self.is_lossy => {
                self.last_lid += 1;
                let _ = self.fabric.change_lid(port, Lid::new(self.last_lid));
            }
            4 => {
                self.fabric.stop_manager();
                let _ = self.fabric.bring_up();
            }
            5 => self.lose(!self.is_lossy),
            _ => self.repair(),
        }
    }

    /// Mends everything, and has each end that is up send once more.
    fn calm(&mut self) {
        self.lose(false);
        self.repair();
        self.pass(20, 100);
        self.fabric.bring_up().unwrap();
        self.pass(100, 1000);
        let busy: Vec<_> =
            self.ends.iter_mut().map(|end| std::mem::take(&mut end.is_busy)).collect();
        self.pass(1, 1000);
        self.ends.iter_mut().for_each(|end| end.send(&mut self.fabric));
        self.pass(100, 1000);
        for pair in self.ends.chunks(2) {
            let is_whole = |from: &End, to: &End| from.is_up() && from.sent == to.received;
            let works = is_whole(&pair[0], &pair[1]) && is_whole(&pair[1], &pair[0]);
            let story = (self.seed, &pair[0].told, &pair[1].told);
            assert!(works || pair.iter().all(|end| end.has_ended), "{story:?}");
        }
        self.ends.iter_mut().zip(busy).for_each(|(end, is_busy)| end.is_busy = is_busy);
    }

    #[track_caller]
    fn assert_all_up(&self) {
        for (number, end) in self.ends.iter().enumerate() {
            assert!(end.is_up(), "seed {}, end {number}: {:?}", self.seed, end.told);
        }
    }
}

/// Gives the number of MADs that were sent.
pub(crate) fn run(seed: u64) -> u64 {
    let names = ["active", "passive"];
    let mut fabric = fabric_with_drivers(FABRIC, &names, seed);
    fabric.bring_up().unwrap();
    let hosts = names.map(|name| fabric.find(name).unwrap());
    let listener = fabric.cm(hosts[1]).listen(SERVICE).unwrap();
    let random = SplitMix64::seed_from_u64(seed);
    let (ends, pulled) = (Vec::new(), Vec::new());
    let mut storm =
        Storm { seed, fabric, random, hosts, ends, pulled, last_lid: 99, is_lossy: false };
    for (port, busy) in
        [(1, [false; 2]), (2, [false; 2]), (1, [true, false]), (2, [false, true]), (1, [true; 2])]
    {
        storm.connect(port, true, busy);
    }
    storm.connect(1, false, [false; 2]);

    for _ in 0..25 {
        storm.pass(50, 100);
        storm.assert_all_up();
        storm.change(true);
    }
    storm.pass(50, 100);
    storm.calm();
    storm.assert_all_up();

    for _ in 0..25 {
        storm.change(false);
        let millis = 1 << storm.below(9);
        storm.pass(3, millis);
    }
    storm.calm();
    for end in storm.ends.iter().filter(|end| !end.has_ended) {
        storm.fabric.cm(end.host).disconnect(end.id).unwrap();
    }
    storm.fabric.cm(hosts[1]).destroy(listener).unwrap();
    storm.pass(5, 1000);
    assert_eq!(hosts.map(|host| storm.fabric.cm(host).slots_in_use()), [0; 2], "seed {seed}");
    storm.fabric.total(Counter::Transmitted)
}
