//! The subnet manager brings the fabric up, and routes around a pulled cable.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::wire::{AttributeId, Mad, Method, NodeDescription, Notice, PortInfo, PortState};
use mad_core::{Address, Event, Instant, Registration, SendOptions};

use crate::demo::timeline::Timeline;

/// Every MAD sent since it was last emptied.
type Log = Rc<RefCell<Vec<(Instant, PortId, Mad)>>>;

pub(super) fn play(fabric: &mut Fabric, timeline: &mut Timeline) -> Result<()> {
    let log = Log::default();
    let sink = Rc::downgrade(&log);
    fabric.on_packet(move |time, from, packet| {
        if let Some((log, mad)) = sink.upgrade().zip(packet.mad()) {
            log.borrow_mut().push((time, from, mad));
        }
    });

    let topology = fabric.topology();
    let (nodes, links) = (topology.nodes().len(), topology.links().count());
    timeline.note(
        fabric.now(),
        format_args!(
            "{nodes} nodes and {links} links wait in Initialize; alpha starts the subnet manager"
        ),
    );
    fabric.bring_up().context("the subnet did not come up")?;
    describe_sweep(&log.take(), timeline);
    let ends = fabric.topology().links().flat_map(|link| link.ends());
    let active = ends.filter(|&end| fabric.port_info(end).state() == PortState::ACTIVE).count();
    timeline.note(
        fabric.now(),
        format_args!("subnet up: {active} of {} cabled ports are Active", 2 * links),
    );
    ask_name(fabric, timeline)?;

    let uplink = PortId::new(fabric.find("leaf1")?.node(), 7);
    fabric.run_for(Duration::from_millis(1));
    log.take();
    fabric.link_down(uplink);
    timeline.note(fabric.now(), "the cable from leaf1 to spine1 is pulled");
    let is_trap = |(_, _, mad): &&(Instant, PortId, Mad)| mad.method() == Method::TRAP;
    fabric.run_until(Duration::from_secs(10), |_| log.borrow().iter().any(|entry| is_trap(&entry)));
    fabric.run_for(Duration::from_millis(1));
    if let Some((time, from, trap)) = log.borrow().iter().find(is_trap) {
        let (name, number) = (
            fabric.topology().nodes()[from.node()].description(),
            trap.attribute::<Notice>().trap_number(),
        );
        timeline.note(
            *time,
            format_args!("{name} sends trap {} ({number}), and alpha sweeps again", number.get()),
        );
    }
    ask_name(fabric, timeline)?;
    fabric.link_up(uplink);
    Ok(())
}

fn describe_sweep(log: &[(Instant, PortId, Mad)], timeline: &mut Timeline) {
    let stage_of =
        |mad: &Mad| match (mad.method(), mad.attribute_id(), mad.attribute::<PortInfo>().state()) {
            (Method::GET, ..) => Some("discovers the fabric by directed route"),
            (Method::SET, AttributeId::PORT_INFO, PortState::NO_CHANGE) => Some("gives out LIDs"),
            (Method::SET, AttributeId::PORT_INFO, PortState::ARMED) => Some("arms the ports"),
            (Method::SET, AttributeId::PORT_INFO, _) => Some("activates the ports"),
            (Method::SET, ..) => Some("writes the forwarding tables"),
            _ => None,
        };
    let mut stages: Vec<(Instant, &str, usize)> = Vec::new();
    for (time, stage) in log.iter().filter_map(|(time, _, mad)| Some((*time, stage_of(mad)?))) {
        match stages.iter_mut().find(|(_, known, _)| *known == stage) {
            Some((_, _, count)) => *count += 1,
            None => stages.push((time, stage, 1)),
        }
    }
    for (time, stage, count) in stages {
        timeline.note(time, format_args!("alpha {stage}: {count} SMPs"));
    }
}

/// A LID-routed SMP from one leaf to the other gets through only if the tables are right.
fn ask_name(fabric: &mut Fabric, timeline: &mut Timeline) -> Result<()> {
    let (charlie, lid) = (fabric.find("charlie")?, fabric.lid(fabric.find("delta")?));
    let agent = fabric.port(charlie).register(Registration::smi())?;
    let get = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_DESCRIPTION, 0);
    let options = SendOptions::to(Address::smi(lid))
        .timeout(Duration::from_millis(100))
        .retries(100)
        .retry_on_send_error();
    fabric.port(charlie).send(agent, &get, options)?;
    let answer = loop {
        match fabric.next_event(charlie, agent, Duration::from_secs(60)) {
            Some(Event::Received(answer)) => break answer.mad().attribute::<NodeDescription>(),
            Some(Event::SendDone(_)) | None => bail!("charlie got no answer from LID {lid}"),
            Some(_) => {}
        }
    };
    ensure!(answer.text() == b"delta", "LID {lid} is delta's, but {answer} answered");
    timeline.note(
        fabric.now(),
        format_args!("charlie asks LID {lid} for its name, across a spine: \"{answer}\""),
    );
    Ok(fabric.port(charlie).unregister(agent)?)
}
