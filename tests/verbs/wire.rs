//! A stock program calls `hca-soft`, which is a host on a wire.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use hca_sim::Topology;
use hca_soft::{Hca, InfiniBand, Phy, Tables};
use mad_core::cm::{Cm, CmEventKind, CmSlot, Listen, Parameters};
use mad_core::driver::WorkId;
use mad_core::qp::{Access, QpType};
use mad_core::verbs::{QpConfig, ReceiveWork, SendWork, Verbs, WorkCompletion, WorkKind};
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};

use crate::lab::Lab;
use crate::process::wait_for;

/// Of `rdma_client`, which sends a message of that length and waits for one.
const PORT: u16 = 7471;
const LEN: usize = 16;

struct Wire {
    socket: UnixStream,
    arrivals: Receiver<Vec<u8>>,
    incoming: Option<Vec<u8>>,
    outgoing: Vec<u8>,
}

impl Wire {
    fn new(socket: UnixStream) -> Self {
        let (mut reader, (queue, arrivals), mut len) =
            (socket.try_clone().unwrap(), mpsc::channel(), [0; 4]);
        std::thread::spawn(move || -> Option<()> {
            loop {
                reader.read_exact(&mut len).ok()?;
                let mut packet = vec![0; u32::from_be_bytes(len) as usize];
                reader.read_exact(&mut packet).ok()?;
                queue.send(packet).ok()?;
            }
        });
        Self { socket, arrivals, incoming: None, outgoing: Vec::new() }
    }
}

impl Phy for Wire {
    fn is_up(&self) -> bool {
        true
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.outgoing.resize(len, 0);
        Some(&mut self.outgoing)
    }

    fn transmit(&mut self, len: usize) -> bool {
        self.socket
            .write_all(&[&(len as u32).to_be_bytes(), &self.outgoing[..len]].concat())
            .is_ok()
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.incoming = self.arrivals.try_recv().ok();
        self.incoming.as_deref()
    }
}

#[test]
fn rdma_client_exchanges_messages_with_the_software_hca() {
    let lab = Lab::serve_as(None, "");
    let mut wire = lab.shell("exec hca-sim wire --node server port");
    wire.await_output("ready");
    let topology: Topology = std::fs::read_to_string(lab.path("fabric")).unwrap().parse().unwrap();
    let node = &topology.nodes()[topology.find("server").unwrap()];
    let socket = UnixStream::connect(lab.path("port")).unwrap();
    let mut link = InfiniBand::new(Wire::new(socket), node.guid());
    link.set_port_guid(1, node.port(1).unwrap().guid());
    let mut hca = Hca::new(link, Box::new(Tables::<1, 64, 1>::EMPTY), [0; 64], 1);

    let (start, arena) = (std::time::Instant::now(), vec![0; Limits::DEFAULT.arena_len()]);
    let now = || Instant::ZERO + start.elapsed();
    let port = StackPort::new(PortConfig::new(1, Limits::DEFAULT), arena);
    let mut stack = Stack::new([port]).with_cm(Cm::new(vec![CmSlot::EMPTY; 4], 1));
    stack.open(now(), &mut hca).unwrap();
    stack.cm().listen(Listen::ip(([0; 4], PORT).into())).unwrap();
    let (pd, cq) = (hca.alloc_pd().unwrap(), hca.create_cq(4).unwrap());
    let qp = hca.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
    let buffer = [hca.alloc_region(pd, LEN, Access::LOCAL_WRITE).unwrap().all()];

    let mut client = lab.start("client", "sh -c 'until rdma_client -s $A; do sleep 0.1; done'");
    let (mut done, mut received) = ([WorkCompletion::default()], 0);
    wait_for("the client", || {
        for _ in 0..200 {
            while hca.poll(now()) + stack.poll(now(), &mut hca, 16) != 0 {}
            if let Some(request) =
                stack.cm().next_event().filter(|it| it.kind() == CmEventKind::Request)
            {
                stack.cm().accept(&mut hca, request.id(), qp, &Parameters::new()).unwrap();
                hca.post_recv(qp, &[ReceiveWork::new(WorkId::new(0), &buffer)]).unwrap();
            }
            if hca.poll_cq(cq, &mut done).unwrap() == 1 && done[0].kind() == Some(WorkKind::Receive)
            {
                received += done[0].length() as usize;
                hca.post_send(qp, &[SendWork::send(WorkId::new(1), &buffer)]).unwrap();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        client.child.try_wait().unwrap()
    });
    assert!(client.succeed().contains("rdma_client: end 0") && received == LEN);
}
