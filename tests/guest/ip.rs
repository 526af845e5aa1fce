//! Connections by IP address and port, with unmodified librdmacm programs on Linux's IPoIB address.

use std::net::SocketAddr;

use hca_sim::topology::PortId;
use mad_core::cm::{CmEventKind, Listen, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::*;
use stack_tests::rig::Lab;

use crate::linux::Linux;
use crate::ours::{expect, path};

const OURS: &str = "10.77.0.1";
const LINUX: &str = "10.77.0.2";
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

    fn send(&self, bytes: &[u8]) {
        let send = SendWork::send(WorkId::new(0), Payload::Inline(bytes));
        self.lab.fabric().verbs(self.port).post_send(self.qp, &[send]).unwrap();
        self.complete();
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
    configure(lab, linux, ours.port);
    linux.start(&format!(
        "rping -s -d -v -a {LINUX} -p {RPING_PORT} -S {LEN} & sleep 3; echo rea''dy; wait $!"
    ));
    linux.console.read_until("ready\n");
    let path = path(lab, ours.port, lab.port(linux.node));
    let request = Request::ip(address(OURS, 4000), address(LINUX, RPING_PORT), &path);
    let id = {
        let mut fabric = lab.fabric();
        fabric.verbs(ours.port).write_region(ours.regions[0], 0, TEXT).unwrap();
        let (cm, driver) = fabric.cm_and_driver(ours.port);
        cm.connect(driver, ours.qp, &request).unwrap()
    };
    expect(lab, ours.port, CmEventKind::Established);
    // rping loses track of its state if a message comes before it has heard of the RTU.
    linux.console.read_until("ESTABLISHED");
    for at in ours.regions.iter().take(2).map(|region| region.remote()) {
        ours.post_receive();
        let len = (LEN as u32).to_be_bytes();
        ours.send(&[&at.address().to_be_bytes()[..], &at.key().to_be_bytes(), &len].concat());
        ours.complete();
    }
    let mut echo = [0; TEXT.len()];
    lab.fabric().verbs(ours.port).read_region(ours.regions[1], 0, &mut echo).unwrap();
    assert_eq!(echo, TEXT);
    lab.fabric().cm(ours.port).disconnect(id).unwrap();
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("server ping data: rdma-ping-0: by address and port"));
}

/// Its server sends a message, takes one back, and disconnects.
pub(crate) fn ucmatose_calls_us(lab: &Lab, linux: &mut Linux, node: &str) {
    let ours = Peer::new(lab, node);
    configure(lab, linux, ours.port);
    let listener =
        lab.fabric().cm(ours.port).listen(Listen::ip(address(OURS, UCMATOSE_PORT))).unwrap();
    linux.start(&format!("ucmatose -s {OURS} -p {UCMATOSE_PORT} -C 1 -S 16"));
    let request = expect(lab, ours.port, CmEventKind::Request);
    let (from, to) = request.ip_addresses().unwrap();
    assert_eq!((from.ip().to_string().as_str(), to), (LINUX, address(OURS, UCMATOSE_PORT)));
    {
        let mut fabric = lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(ours.port);
        cm.destroy(listener).unwrap();
        cm.accept(driver, request.id(), ours.qp, &Parameters::new()).unwrap();
    }
    ours.post_receive();
    expect(lab, ours.port, CmEventKind::Established);
    ours.send(&[7; 16]);
    ours.complete();
    lab.fabric().cm(ours.port).disconnect(request.id()).unwrap();
    expect(lab, ours.port, CmEventKind::Disconnected);
    assert!(linux.finish().contains("return status 0"));
}
