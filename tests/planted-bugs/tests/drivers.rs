//! The conformance suite catches each planted bug, in the case that is meant for it.

use hca_sim::conformance::{self, Report, SimRig};
use hca_sim::{Chip, Device, SimPhy};
use mad_core::Instant;
use mad_core::driver::Driver;
use mad_core::wire::Guid;
use planted_bugs::{PLANTED, hca_soft as soft, minimal_driver};

const GUID: Guid = Guid::new(0x0200_0000_0000_0010);

struct Minimal(minimal_driver::Device<SimPhy>);

impl Device for Minimal {
    fn chip(&self) -> &Chip {
        self.0.phy().chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.0.phy_mut().chip_mut()
    }

    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(&mut self.0)
    }
}

/// The copy of `hca-soft` has a trait of its own.
struct Port(SimPhy);

impl soft::Phy for Port {
    fn is_up(&self) -> bool {
        hca_soft::Phy::is_up(&self.0)
    }

    fn restart(&mut self, is_enabled: bool) {
        hca_soft::Phy::restart(&mut self.0, is_enabled);
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        hca_soft::Phy::buffer(&mut self.0, len)
    }

    fn transmit(&mut self, len: usize) -> bool {
        hca_soft::Phy::transmit(&mut self.0, len)
    }

    fn receive(&mut self) -> Option<&[u8]> {
        hca_soft::Phy::receive(&mut self.0)
    }
}

type Tables = soft::Tables<16, 1024, 32, 4, 16, 64>;

struct Soft(soft::Hca<soft::InfiniBand<Port>, Box<Tables>, Vec<u8>>, Instant);

impl Device for Soft {
    fn chip(&self) -> &Chip {
        self.0.link().phy().0.chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.0.link_mut().phy_mut().0.chip_mut()
    }

    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(&mut self.0)
    }

    fn set_time(&mut self, now: Instant) {
        self.1 = now;
    }

    fn run(&mut self) -> bool {
        self.0.poll(self.1) != 0
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.0.next_deadline()
    }
}

fn check<D: Device>(bugs: &[(&'static str, &str)], make: fn(Chip) -> D) {
    let run_with = |bug| -> Report {
        PLANTED.set(bug);
        conformance::run(|| SimRig::plug(make))
    };
    let sound = run_with("");
    assert!(sound.passed(), "{sound}");
    let failures =
        |bug| run_with(bug).failures().map(|(name, _)| name.to_owned()).collect::<Vec<_>>();
    let outcomes = bugs.iter().map(|&(bug, case)| (bug, case, failures(bug)));
    let missed: Vec<_> =
        outcomes.filter(|(_, case, failed)| !failed.iter().any(|it| it == case)).collect();
    assert!(missed.is_empty(), "each bug, its case, and the cases that failed: {missed:?}");
}

#[test]
fn each_bug_of_the_minimal_driver_is_caught() {
    check(minimal_driver::BUGS, |chip| {
        Minimal(minimal_driver::Device::new(SimPhy::new(chip), GUID))
    });
}

#[test]
fn each_bug_of_the_data_qps_is_caught() {
    check(soft::BUGS, |chip| {
        let link = soft::InfiniBand::new(Port(SimPhy::new(chip)), GUID);
        Soft(soft::Hca::new(link, Box::new(Tables::EMPTY), vec![0; 8 << 20], 1), Instant::ZERO)
    });
}
