//! One of our nodes as the user of an SA client, a CM and an RC queue pair.

use std::time::Duration;

use hca_sim::topology::PortId;
use mad_core::cm::{CmEvent, CmEventKind, CmId};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::sa::{Query, SaEvent};
use mad_core::verbs::*;
use mad_core::wire::PathRecord;
use stack_tests::rig::Lab;

/// The length of `cm-peer`'s buffer, which is three packets.
const LEN: usize = 5000;
/// OpenSM under emulation on a loaded machine is slow to answer.
pub(crate) const SA_TIMEOUT: Duration = Duration::from_secs(10);

#[track_caller]
pub(crate) fn next_sa_event(lab: &Lab, port: PortId) -> SaEvent {
    lab.wait_for("the SA's answer", || lab.fabric().sa(port).next_event())
}

#[track_caller]
pub(crate) fn path(lab: &Lab, from: PortId, to: PortId) -> PathRecord {
    let query = Query::path_to_gid(lab.fabric().gid(to, 0).unwrap()).timeout(SA_TIMEOUT);
    lab.fabric().sa(from).get(from.number(), &query).unwrap();
    let event = next_sa_event(lab, from);
    event.record().unwrap_or_else(|| panic!("{event:?}"))
}

/// The next event but those that only tell of time passing, which must be of this kind.
#[track_caller]
pub(crate) fn expect(lab: &Lab, port: PortId, kind: CmEventKind) -> CmEvent {
    let is_news = |event: &CmEvent| {
        !matches!(event.kind(), CmEventKind::Delayed | CmEventKind::TimewaitEnded)
    };
    let next = || lab.fabric().cm(port).next_event().filter(is_news);
    let event = lab.wait_for(&format!("the CM to say \"{kind}\""), next);
    assert_eq!(event.kind(), kind);
    event
}

pub(crate) struct Endpoint<'a> {
    lab: &'a Lab,
    pub(crate) port: PortId,
    pub(crate) qp: Qp,
    cq: Cq,
    /// What the peer may read, and where its data goes.
    offered: Region,
    sink: Region,
}

fn pattern(seed: usize) -> Vec<u8> {
    (0..LEN).map(|at| ((at + seed) % 251) as u8).collect()
}

impl<'a> Endpoint<'a> {
    pub(crate) fn new(lab: &'a Lab, node: &str) -> Self {
        let (port, mut fabric) = (lab.port(node), lab.fabric());
        let verbs = fabric.verbs(port);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(8).unwrap());
        let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
        let [offered, sink] = [Access::REMOTE_READ, Access::LOCAL_WRITE]
            .map(|access| verbs.alloc_region(pd, LEN, access).unwrap());
        verbs.write_region(offered, 0, &pattern(0)).unwrap();
        Self { lab, port, qp, cq, offered, sink }
    }

    /// Private data as `cm-peer` reads it.
    pub(crate) fn offer(&self) -> Vec<u8> {
        let at = self.offered.remote();
        [&[0; 4][..], &at.address().to_be_bytes(), &at.key().to_be_bytes()].concat()
    }

    #[track_caller]
    pub(crate) fn expect(&self, kind: CmEventKind) -> CmEvent {
        expect(self.lab, self.port, kind)
    }

    pub(crate) fn disconnect(&self, id: CmId) {
        self.lab.fabric().cm(self.port).disconnect(id).unwrap();
    }

    #[track_caller]
    fn complete(&self) {
        let mut done = [WorkCompletion::default()];
        self.lab.wait_for("a completion", || {
            (self.lab.fabric().verbs(self.port).poll_cq(self.cq, &mut done).unwrap() == 1)
                .then_some(())
        });
        assert_eq!(done[0].status(), CompletionStatus::SUCCESS);
    }

    #[track_caller]
    fn assert_sink_has(&self, seed: usize) {
        self.complete();
        assert!(
            self.lab.fabric().verbs(self.port).region_bytes(self.sink).unwrap() == pattern(seed)
        );
    }

    /// The other half of `cm-peer`'s steps `read send receive`: a read and a send in each direction.
    #[track_caller]
    pub(crate) fn move_data(&self, peers_offer: &[u8]) {
        let (id, sink, offered) = (WorkId::new(1), [self.sink.all()], [self.offered.all()]);
        let post =
            |work: SendWork<'_>| self.lab.fabric().verbs(self.port).post_send(self.qp, &[work]);
        let receive = [ReceiveWork::new(id, &sink)];
        self.lab.fabric().verbs(self.port).post_recv(self.qp, &receive).unwrap();
        self.assert_sink_has(0);

        self.lab.fabric().verbs(self.port).write_region(self.offered, 0, &pattern(1)).unwrap();
        post(SendWork::send(id, &offered)).unwrap();
        self.complete();
        let address = u64::from_be_bytes(*peers_offer[4..].first_chunk().unwrap());
        let key = u32::from_be_bytes(*peers_offer[12..].first_chunk().unwrap());
        post(SendWork::read(id, &sink, RemoteAddress::new(address, key))).unwrap();
        self.assert_sink_has(1);
    }
}
