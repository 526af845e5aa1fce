//! A connection loses one link and then the other, busy and idle, and every message arrives.

mod stream;
mod wire;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hca_sim::topology::PortId;
use hca_sim::{Fabric, Packet};
use mad_core::Instant;
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::qp::{MigrationState, Psn};
use mad_core::wire::{PathRecord, PortState, ServiceId};

use self::stream::{End, Stream};
use self::wire::Observer;
use crate::demo::timeline::Timeline;

const SERVICE: ServiceId = ServiceId::new(0xfa11);
const NAMES: [&str; 2] = ["bravo", "alpha"];
/// The first PSN that each side expects. That of the data stream wraps during the run.
const PSNS: [u32; 2] = [0x1234, 0xff_ffc0];
/// The time between two messages.
const TICK: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(120);
/// The messages sent before and after each cable is pulled.
const MESSAGES_PER_STEP: u64 = 50;

type Packets = Rc<RefCell<Vec<(Instant, PortId, Packet)>>>;

struct Failover<'a> {
    fabric: &'a mut Fabric,
    timeline: &'a mut Timeline,
    /// The active end, then the passive.
    ends: [End; 2],
    stream: Stream,
    is_streaming: bool,
    packets: Packets,
    observer: Observer,
    /// Each QP's migration state and port, as last printed.
    states: [Option<(MigrationState, u8)>; 2],
    events: [Vec<CmEventKind>; 2],
}

pub(super) fn play(fabric: &mut Fabric, timeline: &mut Timeline) -> Result<()> {
    fabric.run_for(Duration::from_millis(1));
    fabric.bring_up().context("the subnet did not come up")?;
    let active = End::new(fabric, fabric.find(NAMES[0])?)?;
    let mut passive = End::new(fabric, fabric.find(NAMES[1])?)?;
    if passive.qp.number() == active.qp.number() {
        passive = passive.renumbered(fabric)?;
    }
    let packets = Packets::default();
    let sink = Rc::downgrade(&packets);
    fabric.on_packet(move |time, from, packet| {
        if let Some(packets) = sink.upgrade() {
            packets.borrow_mut().push((time, from, packet.clone()));
        }
    });
    let mut demo = Failover {
        fabric,
        timeline,
        ends: [active, passive],
        stream: Stream::default(),
        is_streaming: false,
        packets,
        observer: Observer::new(passive.qp.number()),
        states: [None; 2],
        events: Default::default(),
    };
    let result = demo.run();
    let Stream { sent, received, .. } = demo.stream;
    timeline.counts.extend([("messages_sent", sent), ("messages_received", received)]);
    result
}

impl Failover<'_> {
    fn port(&self, side: usize, number: u8) -> PortId {
        PortId::new(self.ends[side].host.node(), number)
    }

    fn note(&mut self, what: impl std::fmt::Display) {
        self.timeline.note(self.fabric.now(), what);
    }

    fn path(&mut self, number: u8) -> Result<PathRecord> {
        let (from, to) = (self.port(0, number), self.port(1, number));
        self.fabric.path(from, to).context("the SA gave no path")
    }

    fn run(&mut self) -> Result<()> {
        let [active, passive] = self.ends;
        // The subnet manager is on alpha's port 1, so that is the one cable that stays in.
        let (primary, spare) = (self.path(2)?, self.path(1)?);
        self.note(
            "bravo asks the SA for two paths to alpha: between their ports 2, and their ports 1",
        );
        let listener = self.fabric.cm(passive.host).listen(SERVICE)?;
        let request = Request::new(SERVICE, &primary)
            .alternate(&spare)
            .protected()
            .response_timeout(14)
            .parameters(Parameters::new().report_armed().receive_psn(Psn::new(PSNS[0])));
        let (cm, driver) = self.fabric.cm_and_driver(active.host);
        let connection = cm.connect(driver, active.qp, &request)?;
        self.until("the connection", |demo| demo.both_got(CmEventKind::Established))?;
        self.note("bravo starts to stream numbered messages of 5,000 bytes");
        self.is_streaming = true;

        let far = self.port(1, 2);
        self.fail(far, "the cable of alpha's port 2 is pulled; the SA tells bravo")?;
        self.fabric.link_up(far);
        self.note("the cable is put back; the SA tells bravo that there is a path again");
        self.until("the port", |demo| demo.fabric.port_info(far).state() == PortState::ACTIVE)?;
        let near = self.port(0, 1);
        self.fail(near, "the cable of bravo's port 1 is pulled; bravo sees its port go down")?;

        self.is_streaming = false;
        self.until("the last message", |demo| demo.stream.is_drained())?;

        self.fabric.link_up(near);
        self.note("the stream pauses, and the cable is put back");
        self.until_armed()?;
        self.fabric.link_down(far);
        self.note("the cable of alpha's port 2 is pulled while the connection is idle");
        self.until("the migration", |demo| {
            demo.states.iter().flatten().all(|(_, port)| *port == 1)
        })?;
        self.note("the stream goes on");
        self.is_streaming = true;
        self.stream_for_a_while()?;
        self.is_streaming = false;
        self.until("the last message", |demo| demo.stream.is_drained())?;

        self.fabric.cm(active.host).disconnect(connection)?;
        self.until("the end", |demo| demo.both_got(CmEventKind::TimewaitEnded))?;
        self.fabric.cm(passive.host).destroy(listener)?;
        self.fabric.link_up(far);
        let sent = self.stream.sent;
        self.note(format_args!("all {sent} messages have arrived, once each and in order"));
        Ok(())
    }

    /// Waits until both QPs are armed, pulls a cable of their path, and streams on by the other.
    fn fail(&mut self, port: PortId, words: &str) -> Result<()> {
        self.until_armed()?;
        self.stream_for_a_while()?;
        self.fabric.link_down(port);
        let received = self.stream.received;
        self.note(format_args!("after {received} messages {words}"));
        self.stream_for_a_while()
    }

    fn until_armed(&mut self) -> Result<()> {
        self.until("both QPs to be armed", |demo| demo.both_got(CmEventKind::Armed))?;
        self.events.iter_mut().for_each(|events| events.retain(|kind| *kind != CmEventKind::Armed));
        Ok(())
    }

    fn stream_for_a_while(&mut self) -> Result<()> {
        let goal = self.stream.sent + MESSAGES_PER_STEP;
        self.until("more messages", |demo| demo.stream.received >= goal)
    }

    fn both_got(&self, kind: CmEventKind) -> bool {
        self.events.iter().all(|events| events.contains(&kind))
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let start = self.fabric.now();
        while !is_done(self) {
            ensure!(self.fabric.now().since(start) < TIMEOUT, "gave up waiting for {what}");
            self.tick()?;
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<()> {
        let [from, to] = self.ends;
        if self.is_streaming {
            self.stream.send(self.fabric, &from, &to)?;
        }
        // One event at a time, so that each line of the timeline has its exact time.
        let end = self.fabric.now() + TICK;
        while self.fabric.now() < end {
            let next = self.fabric.next_deadline().map_or(end, |next| next.min(end));
            self.fabric.run_for(next.since(self.fabric.now()));
            self.read_packets();
            (0..2).try_for_each(|side| self.poll_side(side))?;
            self.fabric.run_for(Duration::ZERO);
        }
        self.stream.collect(self.fabric, &from, &to)
    }

    fn read_packets(&mut self) {
        for (time, from, packet) in self.packets.take() {
            let side = self.ends.iter().position(|end| end.host.node() == from.node());
            if let Some((side, words)) =
                side.and_then(|side| Some((side, self.observer.describe(from, &packet)?)))
            {
                self.timeline.note(time, format_args!("{} {words}", NAMES[side]));
            }
        }
    }

    /// Handles one side's CM events, and notes a change of its QP's migration state.
    fn poll_side(&mut self, side: usize) -> Result<()> {
        let (End { host, qp, .. }, name) = (self.ends[side], NAMES[side]);
        while let Some(event) = self.fabric.cm(host).next_event() {
            match event.kind() {
                CmEventKind::Request => {
                    let (cm, driver) = self.fabric.cm_and_driver(host);
                    cm.accept(
                        driver,
                        event.id(),
                        qp,
                        &Parameters::new().report_armed().receive_psn(Psn::new(PSNS[side])),
                    )?;
                }
                kind @ (CmEventKind::Rejected(_) | CmEventKind::Failed(_)) => {
                    bail!("{name}: {kind}")
                }
                kind @ (CmEventKind::TimedOut | CmEventKind::AlternateTimedOut) => {
                    self.note(format_args!("{name}: {kind}"));
                }
                kind => self.events[side].push(kind),
            }
        }
        if self.events[side].contains(&CmEventKind::Established) {
            let status = self.fabric.verbs(host).query_qp(qp)?;
            let (state, port) = (status.migration_state(), status.port());
            if self.states[side].replace((state, port)) != Some((state, port)) {
                let words = match state {
                    MigrationState::Rearm => "REARM: it has an alternate path",
                    MigrationState::Armed => "ARMED: it knows that its peer has one too",
                    _ => "MIGRATED: it has moved, and has no alternate now",
                };
                self.note(format_args!("{name}'s QP, on port {port}, is {words}"));
            }
        }
        Ok(())
    }
}
