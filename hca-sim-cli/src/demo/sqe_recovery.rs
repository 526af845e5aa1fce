//! A send fails in the hardware, and the sends behind it still arrive.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hca_sim::{Aim, Fabric, Fault};
use mad_core::wire::{AttributeId, Class, Mad, Method};
use mad_core::{Address, Counter, Event, Registration, SendOptions};

use crate::demo::timeline::Timeline;

const NAMES: [&str; 4] = ["A", "B", "C", "D"];
/// The send that is made to fail.
const VICTIM: u64 = 1;

pub(super) fn play(fabric: &mut Fabric, timeline: &mut Timeline) -> Result<()> {
    fabric.run_for(Duration::from_millis(1));
    fabric.bring_up().context("the subnet did not come up")?;
    let (charlie, delta) = (fabric.find("charlie")?, fabric.find("delta")?);
    let agent = fabric.port(charlie).register(Registration::gsi())?;
    let counters = [Counter::SqeRecoveries, Counter::FlushedReposts];
    let before = counters.map(|counter| fabric.port(charlie).counter(counter));

    let get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    let options = SendOptions::to(Address::gsi(fabric.lid(delta)))
        .timeout(Duration::from_millis(10))
        .retries(20);
    for index in 0..NAMES.len() as u64 {
        fabric.port(charlie).send(agent, &get, options.context(index))?;
    }
    fabric.inject(charlie, Fault::SendError, Aim::after(VICTIM));
    timeline.note(
        fabric.now(),
        "charlie posts A, B, C and D to QP1, each asking delta for its counters",
    );
    timeline.note(
        fabric.now(),
        "the hardware is set to fail B, which puts QP1 in SQE and flushes all behind it",
    );

    let (mut ended, mut answered, mut has_recovered) = (0, 0, false);
    while ended < NAMES.len() {
        let event = fabric
            .next_event(charlie, agent, Duration::from_secs(60))
            .context("a send never ended")?;
        let Event::SendDone(done) = event else { continue };
        let name = NAMES[done.context() as usize];
        match done.result() {
            Ok(()) => timeline.note(
                fabric.now(),
                format_args!("{name} is answered; retries spent: {}", done.retries()),
            ),
            Err(failure) => timeline.note(fabric.now(), format_args!("{name} ends: {failure}")),
        }
        (ended, answered) = (ended + 1, answered + usize::from(done.result().is_ok()));

        let [recoveries, reposts] =
            [0, 1].map(|index| fabric.port(charlie).counter(counters[index]) - before[index]);
        if recoveries > 0 && !std::mem::replace(&mut has_recovered, true) {
            timeline.note(
                fabric.now(),
                format_args!(
                    "the MAD layer takes QP1 from SQE to RTS and reposts {reposts} flushed sends"
                ),
            );
        }
    }
    ensure!(has_recovered, "QP1 was not recovered");
    timeline.note(
        fabric.now(),
        format_args!("each of the {ended} sends has ended once, and {answered} were answered"),
    );
    Ok(fabric.port(charlie).unregister(agent)?)
}
