//! Prints a line for each port that comes or goes, as the SA reports it.
//!
//! ```sh
//! notices mlx5_0:1
//! ```
//!
//! It follows a new subnet manager, and at SIGINT or SIGTERM it withdraws its subscriptions.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hca_umad::Umad;
use mad_core::sa::{SaClient, SaError, SaEvent, SaEventKind, SaId, SaSlot, SaSlots};
use mad_core::{MadService, wire::TrapNumber};
use signal_hook::consts::{SIGINT, SIGTERM};

fn subscribe(sa: &mut SaClient<impl SaSlots>, port: u8) -> Result<[SaId; 2], SaError> {
    Ok([
        sa.subscribe(port, TrapNumber::PORT_IN_SERVICE)?,
        sa.subscribe(port, TrapNumber::PORT_OUT_OF_SERVICE)?,
    ])
}

fn describe(event: &SaEvent) -> Result<Option<String>, Box<dyn Error>> {
    Ok(match event.kind() {
        SaEventKind::Failed(failure) => return Err(failure.into()),
        SaEventKind::InForce => Some("subscribed".into()),
        _ => event.notice().and_then(|notice| {
            let is_up = notice.trap_number() == TrapNumber::PORT_IN_SERVICE;
            Some(format!("{} {}", if is_up { "up" } else { "down" }, notice.gid()?))
        }),
    })
}

fn run() -> Result<(), Box<dyn Error>> {
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&is_ending))?;
    }
    let mut port = Umad::open(&std::env::args().nth(1).unwrap_or_default())?;
    // Each slot also remembers 16 notices, by which repeats are known.
    let (mut sa, mut tables) = (SaClient::new(vec![SaSlot::EMPTY; 64]), port.tables());
    sa.attach(&mut port)?;
    let subscriptions = subscribe(&mut sa, port.number())?;
    while sa.slots_in_use() != 0 {
        port.wait(sa.next_deadline())?;
        if is_ending.swap(false, Ordering::Relaxed) {
            subscriptions.into_iter().try_for_each(|it| sa.cancel(it))?;
        }
        sa.poll(port.now(), &mut port, &mut tables, 16);
        while let Some(event) = sa.next_event() {
            describe(&event)?.inspect(|line| println!("{line}"));
        }
    }
    Ok(())
}

fn main() {
    if let Err(error) = run() {
        eprintln!("notices: {error}");
        std::process::exit(1);
    }
}

#[test]
fn it_tells_of_a_pulled_cable() -> Result<(), Box<dyn Error>> {
    let mut fabric = hca_sim::Fabric::new(hca_sim::Topology::fat_tree(3)?, 1);
    fabric.bring_up()?;
    let (watcher, victim) = (fabric.find("host2")?, fabric.find("host3")?);
    let gid = fabric.gid(victim, 0).unwrap();
    let next = |fabric: &mut hca_sim::Fabric| {
        describe(&fabric.next_sa_event(watcher, std::time::Duration::from_secs(5))?).unwrap()
    };

    subscribe(fabric.sa(watcher), 1)?;
    assert_eq!([next(&mut fabric), next(&mut fabric)].map(Option::unwrap), ["subscribed"; 2]);
    fabric.link_down(victim);
    assert_eq!(next(&mut fabric), Some(format!("down {gid}")));
    fabric.link_up(victim);
    assert_eq!(next(&mut fabric), Some(format!("up {gid}")));
    Ok(())
}
