//! The driver on the model, in the set-ups and failures that a fabric does not offer.

use mad_core::{Limits, Port, PortConfig};

use super::*;
use crate::conformance::{self, Rig, SimRig};
use crate::topology::Topology;
use crate::{DriverKind, Fabric};

fn setups() -> impl Iterator<Item = Setup> {
    let cards = [(Ddr::Visible, true), (Ddr::Hidden, false)].into_iter();
    cards.flat_map(|(ddr, has_write64)| {
        [Interrupts::Polled, Interrupts::Intx, Interrupts::MsiX].map(|interrupts| Setup {
            ddr,
            interrupts,
            has_write64,
            profile: PROFILE,
        })
    })
}

fn fabric(setup: Setup) -> Fabric {
    with_tavors(Fabric::new(Topology::fat_tree(2).unwrap(), 0), setup)
}

fn with_tavors(fabric: Fabric, setup: Setup) -> Fabric {
    let mut fabric = fabric.with_driver(DriverKind::Mthca);
    fabric.set_tavor_setup(setup);
    fabric
}

/// A rig that fails the test if the card has anything to complain of.
struct Watched(SimRig);

impl Rig for Watched {
    fn driver(&mut self) -> &mut dyn Driver {
        self.0.driver()
    }

    fn activate(&mut self) -> mad_core::wire::Gid {
        self.0.activate()
    }

    fn settle(&mut self) {
        self.0.settle();
    }

    fn fail_next_send(&mut self) {
        self.0.fail_next_send();
    }

    fn peer(&mut self) -> Option<&mut dyn conformance::Peer> {
        self.0.peer()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let breaches = self.0.fabric.tavor(self.0.fabric.first_host()).unwrap().breaches();
        // One case overruns a queue on purpose.
        let is_clean = breaches.iter().all(|breach| breach.name() == "cq-overrun");
        assert!(is_clean || std::thread::panicking(), "{breaches:?}");
    }
}

#[test]
fn every_setup_conforms_without_a_breach() {
    for setup in setups() {
        let report = conformance::run(|| Watched(SimRig::on(|it| with_tavors(it, setup))));
        assert!(report.passed(), "{setup:?}\n{report}");
    }
}

#[test]
fn an_armed_port_interrupts_once_for_each_arming() {
    for setup in setups().filter(|setup| setup.interrupts != Interrupts::Polled) {
        let mut fabric = fabric(setup);
        fabric.bring_up().unwrap();
        let (manager, host) = (fabric.first_host(), fabric.find("host2").unwrap());
        for is_armed in [true, false, true] {
            let before = fabric.tavor(host).unwrap().counts().interrupts();
            if is_armed {
                fabric.touch(host).driver.arm(1).unwrap();
            }
            fabric.discover(manager).unwrap();
            let interrupts = fabric.tavor(host).unwrap().counts().interrupts() - before;
            assert_eq!(interrupts, u64::from(is_armed), "{setup:?}");
        }
    }
}

/// Starts the driver, opens a port and undoes both. If the port opened, it says after how many
/// commands.
fn bring_up_and_down(machine: Machine) -> (Machine, Option<u64>) {
    let mut tavor = match Tavor::start(machine, PROFILE) {
        Ok(tavor) => tavor,
        Err(error) => return (error.into_parts().0, None),
    };
    let (config, arena) = (PortConfig::new(1, Limits::SMALL), vec![0; Limits::SMALL.arena_len()]);
    let port = Port::open(Instant::ZERO, &mut tavor.0, config, arena);
    let commands = tavor.counts().commands();
    let closed = port.ok().map(|port| port.close(&mut tavor.0, |_, _| {}));
    (tavor.0.shutdown().0, closed.map(|_| commands))
}

#[test]
fn a_failure_at_each_step_of_bring_up_gives_all_dma_memory_back() {
    let topology = Topology::fat_tree(1).unwrap();
    for setup in setups() {
        let machine = || Machine::new(Chip::new(&topology.nodes()[1], 0), setup);
        let mut clean = machine();
        clean.memory.allocations_until_failure = Some(usize::MAX);
        let (clean, until_open) = bring_up_and_down(clean);
        assert_eq!(clean.card.breaches(), []);
        let commands = clean.card.counts().commands() as u32;
        let allocations = usize::MAX - clean.memory.allocations_until_failure.unwrap();
        assert!(commands > 30 && allocations > 10);

        let broken_cards = (1..=commands).flat_map(|nth| {
            [CardFault::FailCommand { nth, status: 1 }, CardFault::Hang { nth }].map(|fault| {
                let mut machine = machine();
                machine.card.inject(fault);
                (format!("{fault:?}"), u64::from(nth) <= until_open.unwrap(), machine)
            })
        });
        let starved = (0..allocations).map(|spared| {
            let mut machine = machine();
            machine.memory.allocations_until_failure = Some(spared);
            (format!("allocation {spared}"), true, machine)
        });
        for (step, is_of_bring_up, machine) in broken_cards.chain(starved) {
            let (machine, opened) = bring_up_and_down(machine);
            assert_eq!(opened.is_none(), is_of_bring_up, "{step} with {setup:?}");
            assert_eq!(machine.memory.blocks_in_use(), 0, "{step} with {setup:?}");
            let (machine, opened) = bring_up_and_down(machine);
            assert!(opened.is_some(), "no fresh start after {step} with {setup:?}");
            assert_eq!(machine.card.breaches(), [], "{step} with {setup:?}");
        }
    }
}

#[test]
fn each_count_of_a_profile_is_lowered_to_its_bound_and_starts_there_if_it_fits() {
    let topology = Topology::fat_tree(1).unwrap();
    type Setter = fn(Profile, u32) -> Profile;
    let bounds: [(Setter, u32); 11] = [
        (Profile::with_pds, 32_768),
        (Profile::with_regions, 131_072),
        (Profile::with_address_handles, 131_072),
        (Profile::with_cqs, 65_536),
        (Profile::with_qps, 65_536),
        (Profile::with_multicast_attachments, 4096),
        (Profile::with_work_requests, 4_194_304),
        (Profile::with_queue_pages, 1_048_576),
        (Profile::with_region_pages, 8_388_608),
        (Profile::with_max_segments, 59),
        (Profile::with_responder_resources, 128),
    ];
    let refusal = |profile| {
        let machine = Machine::new(Chip::new(&topology.nodes()[1], 0), Setup::default());
        match Tavor::start(machine, profile) {
            Ok(tavor) => assert_eq!(tavor.0.shutdown().0.card.breaches(), []),
            Err(error) => return Some(error.to_string()),
        }
        None
    };
    for (with, bound) in bounds {
        let profile = with(PROFILE, bound);
        assert_ne!(with(PROFILE, bound - 1), profile);
        assert_eq!([with(PROFILE, bound + 1), with(PROFILE, u32::MAX)], [profile; 2]);
        // The table of so many pages is more than this card's 128 MiB can spare.
        let lacks_room = profile.region_pages() == 8_388_608;
        let names_room = refusal(profile).map(|text| text.contains("no room in the card's memory"));
        assert_eq!(names_room, lacks_room.then_some(true), "{profile:?}");
    }
    assert_eq!(refusal(PROFILE.with_mad_depths(QueueDepths::new(u16::MAX, u16::MAX))), None);
}

#[test]
fn a_catastrophe_is_noticed_from_its_interrupt() {
    let interrupting = setups().filter(|setup| setup.interrupts != Interrupts::Polled);
    for setup in interrupting.chain([Setup::default()]) {
        let mut fabric = fabric(setup);
        fabric.bring_up().unwrap();
        let host = fabric.first_host();
        fabric.tavor(host).unwrap().inject(CardFault::CatastrophicError);
        fabric.run_for(Duration::from_micros(1));
        let fault = fabric.tavor(host).unwrap().0.fault();
        assert!(fault.is_some_and(|fault| fault.to_string().contains("catastrophic")), "{setup:?}");
    }
}
