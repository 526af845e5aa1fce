//! The MMIO accesses for a MAD round trip, as the card model counts them: `hca-mthca` against
//! Linux's `ib_mthca` in a guest.
//!
//! Each drives the near host of `chain.topo`, and sends a new four-hop Get(NodeInfo) for each answer.

#[path = "../../guest/linux.rs"]
#[expect(dead_code, reason = "the guests' tests use the rest")]
mod linux;
mod machine;
#[path = "../measure.rs"]
#[expect(dead_code, reason = "each benchmark uses a part")]
mod measure;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use hca_mthca::{Interrupts, Mthca, Profile};
use hca_sim::Fabric;
use hca_sim::card::Ddr;
use mad_core::driver::Driver;
use mad_core::wire::{AttributeId, DirectedPath, Mad, Method};
use mad_core::{Address, Event, Limits, Port, PortConfig, Registration, SendOptions};
use stack_tests::rig::Lab;

use self::linux::Linux;
use self::machine::Machine;
use self::measure::Target;

const NODE: &str = "near";
const PATH: [u8; 4] = [1, 2, 2, 2];
/// The open requests, and the most that our accesses may be of Linux's.
const CASES: [(u64, f64); 2] = [(1, 1.0), (64, 0.25)];
/// Not counted, since opening a port takes firmware commands.
const FIRST_TRIPS: u64 = 256;
const TRIPS: u64 = 6400;
/// As in the Linux module.
const BUDGET: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);

fn chain() -> Fabric {
    Fabric::new(include_str!("../chain.topo").parse().unwrap(), 1)
}

/// What the near host's card has done so far.
#[derive(Clone, Copy)]
struct Tally {
    trips: u64,
    accesses: u64,
    interrupts: u64,
}

impl Tally {
    fn of(fabric: &Fabric) -> Self {
        let counts = fabric.card(fabric.find(NODE).unwrap()).unwrap().counts();
        Self {
            trips: fabric.statistics()["packets_sent"] / 2,
            accesses: counts.mmio_reads() + counts.mmio_writes(),
            interrupts: counts.interrupts(),
        }
    }
}

/// The accesses and the interrupts for each trip. `run` lets at least so many more trips be made.
fn cost_per_trip(mut run: impl FnMut(u64) -> Tally) -> [f64; 2] {
    let (start, end) = (run(FIRST_TRIPS), run(TRIPS));
    [end.accesses - start.accesses, end.interrupts - start.interrupts]
        .map(|count| count as f64 / (end.trips - start.trips) as f64)
}

fn cost_of_linux(lab: &Lab, linux: &mut Linux, open: u64) -> [f64; 2] {
    let tally = || Tally::of(&lab.fabric());
    linux.run(&format!("trips {open} 3600000 &"));
    let cost = cost_per_trip(|trips| {
        let end = tally().trips + trips;
        lab.wait_for("the guest's trips", || Some(tally()).filter(|tally| tally.trips >= end))
    });
    // It would have ended at a wrong answer.
    linux.run("kill $! && wait");
    cost
}

/// The host does what the Linux module's work item does: the interrupt, a poll, the agent, `arm`.
fn cost_of_ours(interrupts: Interrupts, open: u64) -> [f64; 2] {
    let fabric = Rc::new(RefCell::new(chain()));
    let now = || fabric.borrow().now();
    let machine = Machine::new(&fabric, NODE, interrupts);
    #[expect(unsafe_code, reason = "the driver trusts its storage")]
    // SAFETY: a vector keeps its bytes.
    let card =
        unsafe { Mthca::start(machine, Profile::DEFAULT, vec![0; Profile::DEFAULT.arena_len()]) };
    let mut card = card.map_err(|failure| failure.error()).unwrap();
    let (config, arena) =
        (PortConfig::new(1, Limits::DEFAULT), vec![0; Limits::DEFAULT.arena_len()]);
    let mut port = Port::open(now(), &mut card, config, arena).unwrap();
    // The link trains.
    fabric.borrow_mut().run_for(PATIENCE);

    let agent = port.register(Registration::smi()).unwrap();
    let path = DirectedPath::from_ports(&PATH).unwrap();
    let request = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path);
    let options = SendOptions::to(Address::DIRECTED).timeout(PATIENCE);
    for _ in 0..open {
        port.send(agent, &request, options).unwrap();
    }
    let cost = cost_per_trip(|trips| {
        let mut answered = 0;
        while answered < trips {
            let is_interrupted = card.platform().take_interrupt() && card.handle_interrupt();
            let is_due = port.next_deadline().is_some_and(|deadline| deadline <= now());
            let is_polled = interrupts == Interrupts::Polled;
            assert!(is_interrupted || is_due || is_polled, "the host would sleep for ever");
            port.poll(now(), &mut card, BUDGET);
            while let Some(event) = port.next_event(agent) {
                if let Event::SendDone(done) = event {
                    done.result().unwrap();
                    answered += 1;
                    port.send(agent, &request, options).unwrap();
                }
            }
            if !is_polled {
                card.arm(port.number()).unwrap();
            }
        }
        Tally::of(&fabric.borrow())
    });
    card.platform().assert_no_breaches();
    cost
}

fn main() {
    let lab = Lab::serve(chain());
    let mut linux = Linux::boot(&lab, NODE, Ddr::Visible, "");
    linux.retry("ibstat | grep LinkUp");
    linux.run("grep -q 'PCI-MSIX.*mthca' /proc/interrupts");

    println!("For one MAD round trip     open  MMIO accesses  interrupts  of Linux's accesses");
    for (open, target) in CASES {
        let print_row = |name: &str, [accesses, interrupts]: [f64; 2], verdict: &str| {
            println!("{name:<25}  {open:>4}  {accesses:>13.2}  {interrupts:>10.3}  {verdict}");
        };
        let theirs = cost_of_linux(&lab, &mut linux, open);
        let ours = cost_of_ours(Interrupts::MsiX, open);
        print_row("Linux's ib_mthca, MSI-X", theirs, "");
        print_row("hca-mthca, MSI-X", ours, &Target::AtMost(target).judge(ours[0] / theirs[0]));
        print_row("hca-mthca, polled", cost_of_ours(Interrupts::Polled, open), "");
    }
    linux.shut_down(&[]);
}
