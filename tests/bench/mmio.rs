//! The MMIO accesses of `hca-mthca` for a MAD round trip, as the card model counts them.
//!
//! The host polls after every packet and sends a new request for each answer, so no two sends share
//! a doorbell.

use std::time::Duration;

use hca_sim::topology::Topology;
use hca_sim::{DriverKind, Fabric};
use mad_core::wire::{AttributeId, Class, Mad, Method};
use mad_core::{Address, Event, Registration, SendOptions};

const TRIPS: u32 = 6400;
const PATIENCE: Duration = Duration::from_secs(1);

fn accesses_per_trip(open_requests: u32) -> f64 {
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1).with_driver(DriverKind::Mthca);
    fabric.bring_up().unwrap();
    let [client, server] = ["host1", "host2"].map(|name| fabric.find(name).unwrap());
    let agent = fabric.port(client).register(Registration::gsi()).unwrap();
    let request = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    let options = SendOptions::to(Address::gsi(fabric.lid(server))).timeout(PATIENCE);
    let accesses = |fabric: &mut Fabric| {
        let counts = fabric.tavor(client).unwrap().counts();
        counts.mmio_reads() + counts.mmio_writes()
    };

    let before = accesses(&mut fabric);
    let (mut sent, mut answered) = (0, 0);
    while answered < TRIPS {
        while sent < TRIPS.min(answered + open_requests) {
            fabric.port(client).send(agent, &request, options).unwrap();
            sent += 1;
        }
        if let Event::SendDone(done) = fabric.next_event(client, agent, PATIENCE).unwrap() {
            done.result().unwrap();
            answered += 1;
        }
    }
    (accesses(&mut fabric) - before) as f64 / f64::from(TRIPS)
}

fn main() {
    println!("One MAD round trip on the card model\n\nopen requests  MMIO accesses");
    for open in [1, 64] {
        println!("{open:>13}  {:>13.2}", accesses_per_trip(open));
    }
}
