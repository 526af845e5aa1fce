//! Seeded runs of the whole system under every fault. `make soak` starts it.
//!
//! A run is a storm, in which agents, queries and connections come and go while things break, and
//! then a calm, in which everything must work again and nothing may be left.

mod agents;
mod connections;
mod failover;
mod faults;
mod queries;
mod roce;
mod standing;
mod world;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use hca_sim::PortId;

use self::agents::Agents;
use self::connections::Connections;
use self::queries::Queries;
use self::world::{World, ms};

const STORM_STEPS: usize = 1500;

#[derive(Parser)]
struct Options {
    /// The first run's seed. Seeds take turns: the simulated HCA, the Tavor driver, hca-soft, and a mix
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Start no run after this long
    #[arg(long, default_value_t = 300)]
    seconds: u64,
    /// Stop after this many runs
    #[arg(long, default_value_t = u64::MAX)]
    runs: u64,
    /// Print every packet
    #[arg(long)]
    trace: bool,
}

struct Users {
    agents: Agents,
    queries: Queries,
    connections: Connections,
}

impl Users {
    /// A host loses its programs, and starts its listener again.
    fn reboot(&mut self, world: &mut World, port: PortId) {
        world.reboot(port);
        if let Some(&host) = world.hosts.iter().find(|host| host.node() == port.node()) {
            self.agents.forget(host);
            self.queries.forget(host);
            self.connections.start_on(world, host);
        }
    }

    /// Lets time pass in steps, with every user taking its events after each.
    fn pass(&mut self, world: &mut World, steps: usize, step: Duration) {
        for _ in 0..steps {
            world.fabric.run_for(step);
            self.agents.take_events(world);
            self.queries.take_events(world);
            self.connections.take_events(world);
        }
    }
}

fn run(seed: u64, trace: bool) -> BTreeMap<&'static str, u64> {
    let in_failover = failover::run(seed);
    roce::run(seed);
    let world = &mut World::new(seed, trace);
    let mut users = Users {
        agents: Agents::default(),
        queries: Queries::default(),
        connections: Connections::new(world),
    };
    for _ in 0..STORM_STEPS {
        faults::change(world);
        if world.one_in(400) {
            let port = world.pick(world.end_ports().into_iter()).unwrap();
            users.reboot(world, port);
        }
        users.agents.act(world);
        users.queries.act(world);
        users.connections.act(world);
        let pause = Duration::from_micros(1 << world.below(16));
        users.pass(world, 1, pause);
    }

    faults::clear(world);
    // Longer than an RMPP transfer can stall, and than any connection's retries last.
    users.pass(world, 100, ms(50));
    users.pass(world, 45, ms(1000));
    users.queries.start_final_round(world);
    users.agents.start_final_round(world);
    users.connections.start_final_round(world);
    users.pass(world, 60, ms(50));
    users.connections.check_final_round(world);

    users.agents.leave(world);
    users.queries.leave(world);
    users.connections.leave(world);
    users.pass(world, 30, ms(1000));
    users.agents.assert_gone();
    users.queries.assert_gone(world);
    users.connections.assert_gone(world);
    world.assert_at_rest();
    let mut counts = world.counts();
    counts.insert("MADs", counts["transmitted"] + in_failover);
    counts
}

fn main() -> ExitCode {
    let (options, start) = (Options::parse(), Instant::now());
    let mut totals = BTreeMap::new();
    for seed in (options.seed..).take(options.runs.try_into().unwrap_or(usize::MAX)) {
        let Ok(counts) = std::panic::catch_unwind(|| run(seed, options.trace)) else {
            eprintln!("to replay it: make soak SOAK=\"--seed {seed} --runs 1\"");
            return ExitCode::FAILURE;
        };
        for (name, count) in counts.into_iter().chain([("runs", 1)]) {
            *totals.entry(name).or_insert(0) += count;
        }
        if start.elapsed().as_secs() >= options.seconds {
            break;
        }
    }
    totals
        .iter()
        .filter(|(_, count)| **count != 0)
        .for_each(|(name, count)| println!("{count:>12} {name}"));
    ExitCode::SUCCESS
}
