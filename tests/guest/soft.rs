//! `hca-soft` with Linux and with `hca-mthca`, while packets are lost.

use std::net::Ipv6Addr;

use hca_sim::PortId;
use mad_core::cm::{Cm, CmEvent, CmEventKind, CmSlot, Parameters, Request};
use mad_core::driver::{CompletionStatus, Driver, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::sa::Query;
use mad_core::verbs::*;
use mad_core::wire::{Gid, PathRecord, ServiceId};
use stack_tests::rig::Lab;

use crate::connections::{SERVICE, start_peer};
use crate::linux::Linux;
use crate::ours::next_sa_event;
use crate::wired::{Firmware, WiredHost};

/// The length of `cm-peer`'s buffer.
const LEN: usize = 5000;
/// About 20 packets each.
const ROUNDS: usize = 30;
const ID: WorkId = WorkId::new(1);

#[derive(Clone, Copy)]
enum Host<'a> {
    Wired(&'a WiredHost),
    Simulated(PortId),
}

impl Host<'_> {
    fn call<T>(
        self,
        lab: &Lab,
        call: impl FnOnce(&mut Cm<Vec<CmSlot>>, &mut dyn Driver) -> T,
    ) -> T {
        match self {
            Self::Wired(host) => {
                let Firmware { hca, stack } = &mut *host.lock();
                call(stack.cm(), hca)
            }
            Self::Simulated(port) => {
                let mut fabric = lab.fabric();
                let (cm, driver) = fabric.cm_and_driver(port);
                call(cm, driver)
            }
        }
    }
}

struct Endpoint<'a> {
    lab: &'a Lab,
    host: Host<'a>,
    qp: Qp,
    /// For sends, and for receives.
    cqs: [Cq; 2],
    /// What the peer may read, what is sent, and two places for what comes.
    regions: [Region; 4],
}

fn pattern(seed: usize) -> Vec<u8> {
    (0..LEN).map(|at| ((at + seed) % 251) as u8).collect()
}

impl<'a> Endpoint<'a> {
    fn new(lab: &'a Lab, host: Host<'a>) -> Self {
        host.call(lab, |_, driver| {
            let verbs = driver.verbs().unwrap();
            let (pd, cqs) =
                (verbs.alloc_pd().unwrap(), [(); 2].map(|()| verbs.create_cq(8).unwrap()));
            let qp = verbs
                .create_qp(&QpConfig::new(QpType::Rc, pd, cqs[0]).with_receive_cq(cqs[1]))
                .unwrap();
            let regions = [
                Access::REMOTE_READ,
                Access::LOCAL_WRITE,
                Access::LOCAL_WRITE,
                Access::LOCAL_WRITE,
            ]
            .map(|access| verbs.alloc_region(pd, LEN, access).unwrap());
            Self { lab, host, qp, cqs, regions }
        })
    }

    fn verbs<T>(&self, call: impl FnOnce(&mut dyn Verbs) -> T) -> T {
        self.host.call(self.lab, |_, driver| call(driver.verbs().unwrap()))
    }

    /// Passes over other events, but not the end of this connection.
    #[track_caller]
    fn expect(&self, kind: CmEventKind) -> CmEvent {
        self.lab.wait_for(&format!("the CM to say \"{kind}\""), || {
            let event = self.host.call(self.lab, |cm, _| cm.next_event())?;
            assert!(!event.is_last() || event.kind() == CmEventKind::TimewaitEnded, "{event:?}");
            (event.kind() == kind).then_some(event)
        })
    }

    /// Private data as `cm-peer` reads it.
    fn offer(&self) -> Vec<u8> {
        let at = self.regions[0].remote();
        [&[0; 4][..], &at.address().to_be_bytes(), &at.key().to_be_bytes()].concat()
    }

    fn connect(&self, request: Request<'_>, terms: Parameters<'_>) {
        let offer = self.offer();
        let request = request.parameters(terms.private_data(&offer));
        self.host.call(self.lab, |cm, driver| cm.connect(driver, self.qp, &request).unwrap());
    }

    /// Gives the request.
    fn accept(&self, start_peer: impl FnOnce()) -> CmEvent {
        let listener =
            self.host.call(self.lab, |cm, _| cm.listen(ServiceId::new(SERVICE)).unwrap());
        start_peer();
        let (request, offer) = (self.expect(CmEventKind::Request), self.offer());
        self.host.call(self.lab, |cm, driver| {
            cm.accept(driver, request.id(), self.qp, &Parameters::new().private_data(&offer))
                .unwrap();
            cm.destroy(listener).unwrap();
        });
        self.expect(CmEventKind::Established);
        request
    }

    #[track_caller]
    fn complete(&self, cq: Cq) {
        let mut done = [WorkCompletion::default()];
        self.lab.wait_for("a completion", || {
            (self.verbs(|it| it.poll_cq(cq, &mut done)) == Ok(1)).then_some(())
        });
        assert_eq!(done[0].status(), CompletionStatus::SUCCESS);
    }

    fn post_receive(&self, sink: usize) {
        self.verbs(|it| {
            it.post_recv(self.qp, &[ReceiveWork::new(ID, &[self.regions[sink].all()])])
        })
        .unwrap();
    }

    fn post_send(&self, seed: usize) {
        self.verbs(|verbs| {
            verbs.write_region(self.regions[1], 0, &pattern(seed)).unwrap();
            verbs.post_send(self.qp, &[SendWork::send(ID, &[self.regions[1].all()])]).unwrap();
        });
    }

    #[track_caller]
    fn assert_arrives(&self, cq: Cq, sink: usize, seed: usize) {
        self.complete(cq);
        assert!(self.verbs(|it| it.region_bytes(self.regions[sink]).unwrap() == pattern(seed)));
    }

    /// In each round Linux echoes a send, and sends what it reads from us, which we then read back.
    #[track_caller]
    fn echo_with_linux(&self, offer: &[u8]) {
        let address = u64::from_be_bytes(*offer[4..].first_chunk().unwrap());
        let theirs =
            RemoteAddress::new(address, u32::from_be_bytes(*offer[12..].first_chunk().unwrap()));
        for round in 0..ROUNDS {
            self.verbs(|it| it.write_region(self.regions[0], 0, &pattern(round + 100))).unwrap();
            [2, 3].into_iter().for_each(|sink| self.post_receive(sink));
            self.post_send(round);
            self.complete(self.cqs[0]);
            self.assert_arrives(self.cqs[1], 2, round);
            self.assert_arrives(self.cqs[1], 3, round + 100);
            self.verbs(|it| {
                it.post_send(self.qp, &[SendWork::read(ID, &[self.regions[2].all()], theirs)])
            })
            .unwrap();
            self.assert_arrives(self.cqs[0], 2, round + 100);
        }
    }
}

fn path(lab: &Lab, from: Gid, to: Gid) -> PathRecord {
    let asker = lab.port("alpha");
    lab.fabric().sa(asker).get(1, &Query::path_to_gid(to).source(from).retries(100)).unwrap();
    next_sa_event(lab, asker).record().unwrap()
}

fn losses(lab: &Lab) -> u64 {
    lab.fabric().statistics()["packets_dropped"]
}

pub(crate) fn moves_data_with_linux(lab: &Lab, soft: &WiredHost, linux: &mut Linux) {
    let rounds =
        format!("$(for n in $(seq {ROUNDS}); do echo receive repost send read send; done)");
    let (port, before) = (lab.port(linux.node), losses(lab));
    let theirs = lab.fabric().gid(port, 0).unwrap();

    let ours = Endpoint::new(lab, Host::Wired(soft));
    start_peer(lab, linux, &format!("listen accept established {rounds} disconnected disconnect"));
    linux.console.read_until("listen\n");
    ours.connect(
        Request::new(ServiceId::new(SERVICE), &path(lab, soft.gid(1), theirs)),
        Parameters::new(),
    );
    let reply = ours.expect(CmEventKind::Established);
    ours.echo_with_linux(reply.private_data());
    ours.host.call(lab, |cm, _| cm.disconnect(reply.id()).unwrap());
    ours.expect(CmEventKind::Disconnected);
    linux.finish();

    let ours = Endpoint::new(lab, Host::Wired(soft));
    let gid = Ipv6Addr::from(soft.gid(2).octets());
    let steps = format!("connect={gid} established {rounds} pause disconnect disconnected");
    let request = ours.accept(|| start_peer(lab, linux, &steps));
    ours.echo_with_linux(request.private_data());
    linux.console.send("go on");
    ours.expect(CmEventKind::Disconnected);
    linux.finish();
    assert!(losses(lab) > before);
}

/// The wired host's cable is pulled under a send in each direction. It is not told of that.
pub(crate) fn fails_over_with_a_tavor(lab: &Lab, soft: &WiredHost, node: &str) {
    let port = lab.port(node);
    let [primary, spare] = [1, 2].map(|number| {
        let far = lab.fabric().gid(port.with_number(number), 0).unwrap();
        path(lab, soft.gid(number), far)
    });
    let ends = [Host::Wired(soft), Host::Simulated(port)].map(|host| Endpoint::new(lab, host));
    let request = Request::new(ServiceId::new(SERVICE), &primary).alternate(&spare).protected();
    ends[1].accept(|| ends[0].connect(request, Parameters::new().report_armed()));
    let connection = ends[0].expect(CmEventKind::Armed).id();

    // A REQ that was lost has been repeated on the other path.
    let port_in_use = || {
        let path = ends[0].host.call(lab, |cm, _| *cm.connection(connection).unwrap().path());
        if path.source_gid() == soft.gid(1) { 1 } else { 2 }
    };
    let cable = lab.port(soft.node).with_number(port_in_use());
    for round in 0..2 * ROUNDS {
        if round == ROUNDS {
            lab.fabric().link_down(cable);
        }
        for (end, seed) in ends.iter().zip([round, round + 100]) {
            end.post_receive(2);
            end.post_send(seed);
        }
        for (end, seed) in ends.iter().zip([round + 100, round]) {
            end.complete(end.cqs[0]);
            end.assert_arrives(end.cqs[1], 2, seed);
        }
    }
    ends.iter().for_each(|end| _ = end.expect(CmEventKind::Migrated));
    assert_ne!(port_in_use(), cable.number());
    assert_eq!(lab.fabric().tavor(port).unwrap().breaches(), []);
}
