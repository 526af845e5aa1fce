//! Connections by IP address and port, with unmodified librdmacm programs on Linux's IPoIB address.

use std::net::SocketAddr;

use hca_sim::topology::PortId;
use mad_core::cm::{CmEventKind, CmId, Listen, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::*;
use stack_tests::rig::Lab;
use stack_tests::{RPINGS_EXIT_RACE, rping_line};

use crate::linux::Linux;
use crate::ours::{expect, path};

const OURS: &str = "10.77.0.1";
const LINUX: &str = "10.77.0.2";
/// The programs' default ports.
const RPING_PORT: u16 = 7174;
const UCMATOSE_PORT: u16 = 7471;
const LEN: usize = 64;

fn address(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

struct Peer<'a> {
    lab: &'a Lab,
    port: PortId,
    qp: Qp,
    cq: Cq,
    /// A source, a sink, and a place for what is received.
    regions: [Region; 3],
}

impl<'a> Peer<'a> {
    fn new(lab: &'a Lab, node: &str) -> Self {
        let (port, mut fabric) = (lab.port(node), lab.fabric());
        let verbs = fabric.verbs(port);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(8).unwrap());
        let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq).with_max_inline(16)).unwrap();
        let rights = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let regions = [(); 3].map(|()| verbs.alloc_region(pd, LEN, rights).unwrap());
        Self { lab, port, qp, cq, regions }
    }

    fn post_receive(&self) {
        let place = [self.regions[2].all()];
        let receive = ReceiveWork::new(WorkId::new(0), &place);
        self.lab.fabric().verbs(self.port).post_recv(self.qp, &[receive]).unwrap();
    }

    fn run(&self, work: SendWork<'_>) {
        self.lab.fabric().verbs(self.port).post_send(self.qp, &[work]).unwrap();
        self.complete();
    }

    fn send(&self, bytes: &[u8]) {
        self.run(SendWork::send(WorkId::new(0), Payload::Inline(bytes)));
    }

    /// Starts a server in Linux and connects to it, with a receive posted.
    fn call(&self, linux: &mut Linux, server: &str, port: u16) -> CmId {
        configure(self.lab, linux, self.port);
        let listens = "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.2; done";
        linux.start(&format!("{server} & {listens}; echo rea''dy; wait $!"));
        linux.console.read_until("ready\n");
        let path = path(self.lab, self.port, self.lab.port(linux.node));
        let request = Request::ip(address(OURS, 4000), address(LINUX, port), &path);
        let mut fabric = self.lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(self.port);
        let id = cm.connect(driver, self.qp, &request).unwrap();
        drop(fabric);
        self.post_receive();
        expect(self.lab, self.port, CmEventKind::Established);
        id
    }

    /// Starts a client in Linux and accepts it, with a receive posted.
    fn answer(&self, linux: &mut Linux, client: &str, port: u16) -> CmId {
        configure(self.lab, linux, self.port);
        let own = address(OURS, port);
        let listener = self.lab.fabric().cm(self.port).listen(Listen::ip(own)).unwrap();
        linux.start(client);
        let request = expect(self.lab, self.port, CmEventKind::Request);
        let (from, to) = request.ip_addresses().unwrap();
        assert_eq!((from.ip().to_string().as_str(), to), (LINUX, own));
        let mut fabric = self.lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(self.port);
        cm.destroy(listener).unwrap();
        cm.accept(driver, request.id(), self.qp, &Parameters::new()).unwrap();
        drop(fabric);
        self.post_receive();
        expect(self.lab, self.port, CmEventKind::Established);
        request.id()
    }

    /// The buffer that rping's next message offers.
    fn offered(&self) -> RemoteAddress {
        self.complete();
        let mut bytes = [0; 12];
        self.lab.fabric().verbs(self.port).read_region(self.regions[2], 0, &mut bytes).unwrap();
        let (address, key) = bytes.split_at(8);
        RemoteAddress::new(
            u64::from_be_bytes(address.try_into().unwrap()),
            u32::from_be_bytes(key.try_into().unwrap()),
        )
    }

    #[track_caller]
    fn complete(&self) {
        let mut done = [WorkCompletion::default()];
        let mut poll =
            || self.lab.fabric().verbs(self.port).poll_cq(self.cq, &mut done).unwrap() == 1;
        self.lab.wait_for("a completion", || poll().then_some(()));
        assert_eq!(done[0].status(), CompletionStatus::SUCCESS);
    }
}

/// Our nodes have no IPoIB, so Linux is told which port has our address. That takes iproute2's `ip`,
/// where the shell would run its own.
fn configure(lab: &Lab, linux: &mut Linux, port: PortId) {
    let gid =
        lab.fabric().gid(port, 0).unwrap().octets().map(|byte| format!("{byte:02x}")).join(":");
    linux.run(&format!(
        "$(which ip) addr replace {LINUX}/24 dev ib0 && $(which ip) link set ib0 up"
    ));
    linux.retry("grep 1 /sys/class/net/ib0/carrier");
    linux.run(&format!("$(which ip) neigh replace {OURS} lladdr 00:00:00:02:{gid} dev ib0"));
}

/// One round: the server reads our text, and writes it back.
pub(crate) fn we_call_rping(lab: &Lab, linux: &mut Linux, node: &str) {
    const TEXT: &[u8] = b"rdma-ping-0: by address and port\0";
    let ours = Peer::new(lab, node);
    lab.fabric().verbs(ours.port).write_region(ours.regions[0], 0, TEXT).unwrap();
    let id = ours.call(linux, &rping_line(&format!("-s -d -v -a {LINUX} -S {LEN}")), RPING_PORT);
    // rping loses track of its state if a message comes before it has heard of the RTU.
    linux.console.read_until("ESTABLISHED");
    for at in ours.regions.iter().take(2).map(|region| region.remote()) {
        let len = (LEN as u32).to_be_bytes();
        ours.send(&[&at.address().to_be_bytes()[..], &at.key().to_be_bytes(), &len].concat());
        ours.complete();
        ours.post_receive();
    }
    let mut echo = [0; TEXT.len()];
    lab.fabric().verbs(ours.port).read_region(ours.regions[1], 0, &mut echo).unwrap();
    assert_eq!(echo, TEXT);
    lab.fabric().cm(ours.port).disconnect(id).unwrap();
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("server ping data: rdma-ping-0: by address and port"));
}

/// The same round with us as the server. `-V` has the client compare what comes back.
pub(crate) fn rping_calls_us(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Peer::new(lab, node);
    ours.answer(linux, &rping_line(&format!("-c -v -V -C 1 -a {OURS} -S {LEN}")), RPING_PORT);
    let (id, text) = (WorkId::new(0), [ours.regions[0].all()]);
    ours.run(SendWork::read(id, &text, ours.offered()));
    ours.post_receive();
    ours.send(&[0; 16]);
    ours.run(SendWork::write(id, &text, ours.offered()));
    ours.send(&[0; 16]);
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("ping data: rdma-ping-0: ABC"));
}

/// Its server sends a message, takes one back, and disconnects.
pub(crate) fn we_call_ucmatose(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Peer::new(lab, node);
    ours.call(linux, &format!("ucmatose -b {LINUX} -C 1 -S 16"), UCMATOSE_PORT);
    ours.complete();
    ours.send(&[7; 16]);
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("return status 0"));
}

pub(crate) fn ucmatose_calls_us(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Peer::new(lab, node);
    let id = ours.answer(linux, &format!("ucmatose -s {OURS} -C 1 -S 16"), UCMATOSE_PORT);
    ours.send(&[7; 16]);
    ours.complete();
    lab.fabric().cm(ours.port).disconnect(id).unwrap();
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("return status 0"));
}

/// The same program at both ends, with sends, reads and writes whose data it checks.
pub(crate) fn rping_calls_a_hosts_rping(lab: &Lab, linux: &mut Linux, node: &str) {
    let mut server = lab.start(node, "rping -s -v -V -C 20 -S 10000");
    configure(lab, linux, lab.port(node));
    let output = linux.retry(&rping_line(&format!("-c -V -C 20 -S 10000 -a {OURS}")));
    assert!(server.wait().success() || server.output().contains(RPINGS_EXIT_RACE));
    assert!(!output.contains("mismatch") && server.output().contains("rdma-ping-19"), "{output}");
}
