//! `embed/bare-metal`. Its peer is the echo server on a simulated node.

use embed_services::EchoServer;
use hca_sim::card::{CardFault, Ddr};
use hca_sim::topology::PortId;
use mad_core::wire::{Class, PortState};
use stack_tests::rig::{Lab, Process};

use crate::checks::{self, Counters};
use crate::{built, lab, start_opensm};

const NODE: &str = "metal";

/// The image, and its serial port.
pub(crate) struct Metal {
    lab: Lab,
    pub(crate) console: Process,
}

impl Metal {
    fn start(lab: &Lab, ddr: Ddr, command_line: &str) -> Process {
        lab.start_guest(NODE, ddr, &["-kernel", &built("BARE_METAL"), "-append", command_line])
    }

    /// It calls `peer` again and again, with this many messages each time.
    pub(crate) fn boot(lab: &Lab, peer: PortId, messages: u64) -> Self {
        let guid = lab.fabric().gid(peer, 0).unwrap().guid();
        let mut console =
            Self::start(lab, Ddr::Visible, &format!("peer={guid} messages={messages}"));
        console.read_until("ready");
        Self { lab: lab.clone(), console }
    }

    fn counters(&mut self) -> Counters {
        self.console.send("c");
        let lines = self.console.read_until("echo.messages");
        Counters::parse(&lines)
    }

    #[track_caller]
    pub(crate) fn quit(mut self) {
        self.console.send("q");
        self.console.read_until("stopped, with 0 DMA pages in use");
        self.lab.assert_no_breaches(NODE);
        self.console.succeed();
    }
}

struct Peer {
    port: PortId,
    server: EchoServer,
}

impl Peer {
    /// Serves until the image has made a whole call that begins after now.
    #[track_caller]
    fn serve_a_call(&mut self, metal: &mut Metal) {
        let (lab, start) = (metal.lab.clone(), metal.console.output().len());
        lab.wait_for("a call", || {
            metal.console.assert_running();
            let mut fabric = lab.fabric();
            let now = fabric.now();
            let (cm, driver) = fabric.cm_and_driver(self.port);
            self.server.poll(now, cm, driver);
            let output = metal.console.output();
            let (_, call) = output[start..].split_once("path from")?;
            call.contains("connected\nechoed 100 messages\n").then_some(())
        });
    }

    fn messages(&self) -> u64 {
        let mut text = String::new();
        self.server.write_counters(&mut text).unwrap();
        Counters::parse(&text)["echo.messages"]
    }
}

#[test]
fn it_answers_connects_and_recovers() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let port = lab.port("peer");
    lab.fabric().cm(port);
    let mut metal = Metal::boot(&lab, port, 100);
    checks::answers_the_tools(&lab, NODE, "bare-metal");
    checks::recovers_from_send_errors(&lab, NODE, || metal.counters());

    let (own, far) = (lab.lid(NODE), lab.lid("peer"));
    metal.console.read_until(&format!("path from LID {own} to LID {far},"));
    metal.console.read_until("failed after 0 messages: rejected");
    let mut peer = Peer { port, server: EchoServer::listen(lab.fabric().cm(port)).unwrap() };
    peer.serve_a_call(&mut metal);
    assert!(peer.messages() >= 100);

    // Its own requests fail too: a path query, and a message of the CM.
    let recoveries = metal.counters()["port1.sqe_recoveries"];
    for class in [Class::SUBNET_ADMINISTRATION, Class::CONNECTION_MANAGEMENT] {
        checks::fail_next_send(&lab, lab.port(NODE), class);
    }
    peer.serve_a_call(&mut metal);
    peer.serve_a_call(&mut metal);
    assert_eq!(metal.counters()["port1.sqe_recoveries"], recoveries + 2);

    let card = lab.port(NODE);
    lab.fabric().card_mut(card).unwrap().inject(CardFault::CatastrophicError);
    metal.console.read_until("restarting the card: the card had a catastrophic");
    peer.serve_a_call(&mut metal);
    metal.quit();
}

#[test]
fn it_runs_with_no_peer_on_a_card_with_hidden_ddr() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut metal = Metal { console: Metal::start(&lab, Ddr::Hidden, ""), lab: lab.clone() };
    metal.console.read_until("ready");
    checks::answers_the_tools(&lab, NODE, "bare-metal");
    metal.quit();
    checks::await_ports(&lab, NODE, PortState::DOWN);
}

#[test]
fn it_repeats_a_restart_that_fails() {
    let lab = lab();
    let _opensm = start_opensm(&lab);
    let mut metal = Metal { console: Metal::start(&lab, Ddr::Visible, ""), lab: lab.clone() };
    metal.console.read_until("ready");
    let card = lab.port(NODE);
    lab.fabric().card_mut(card).unwrap().inject(CardFault::CatastrophicError);
    lab.fabric().card_mut(card).unwrap().inject(CardFault::fail_command(1, 1));
    metal.console.read_until("restarting the card: the firmware ended SYS_EN");
    checks::answers_the_tools(&lab, NODE, "bare-metal");
    metal.quit();
}

#[test]
fn it_names_a_bad_option() {
    let output = Metal::start(&lab(), Ddr::Visible, "peer=host2").succeed();
    assert!(output.contains("peer= takes a number"), "{output}");
}
