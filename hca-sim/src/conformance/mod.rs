//! One suite that any driver must pass, a third party's included.
//!
//! It holds a driver to the contracts of [`Driver`] and, if it has them, of
//! [`Management`](mad_core::driver::Management) and [`Verbs`](mad_core::verbs::Verbs). All traffic
//! is from one port to its own LID, so the device needs no peer. Implement [`Rig`] for your device,
//! or a model of it, and run:
//!
//! ```
//! use hca_sim::DriverKind;
//! use hca_sim::conformance::{self, SimRig};
//!
//! let report = conformance::run(|| SimRig::new(DriverKind::Sim));
//! assert!(report.passed(), "{report}");
//! ```

#[macro_use]
mod check;
mod connected;
mod datagram;
mod lab;
mod mad;
mod management;
mod objects;
mod shared_receives;
mod sim_rig;

use std::fmt;

use mad_core::driver::Driver;
use mad_core::wire::Gid;

use self::check::Case;
pub use self::sim_rig::SimRig;

/// A device under test, with none of its ports open. Methods that are added later will have
/// defaults.
pub trait Rig {
    /// The driver.
    fn driver(&mut self) -> &mut dyn Driver;

    /// The port to test; by default 1.
    fn port(&self) -> u8 {
        1
    }

    /// Does what a subnet manager would, once QP0 is in RTS: gives the port a LID and the default
    /// P_Key at index 0, and makes it Active. It returns the port's GID.
    fn activate(&mut self) -> Gid;

    /// Lets the device work until it is idle, for at least 10 ms of its own time.
    fn settle(&mut self);

    /// Makes the next send on the port's QP0 or QP1 fail in the hardware.
    fn fail_next_send(&mut self);
}

/// Runs each case on a fresh rig. A later release may have more cases.
pub fn run<R: Rig>(mut make_rig: impl FnMut() -> R) -> Report {
    let has_verbs = make_rig().driver().verbs().is_some();
    let of_management = make_rig().driver().management().map(|_| management::CASES);
    let of_verbs = [objects::CASES, connected::CASES, datagram::CASES];
    let of_verbs = of_verbs.into_iter().filter(|_| has_verbs);
    let has_srqs =
        make_rig().driver().verbs().is_some_and(|verbs| verbs.limits().max_srq_depth() != 0);
    let of_verbs = of_verbs.chain(has_srqs.then_some(shared_receives::CASES));
    let cases = std::iter::once(mad::CASES).chain(of_management).chain(of_verbs).flatten();
    let run_case =
        |&(name, case): &Case| (name, case(&mut make_rig()).err().map(|failure| failure.0));
    Report { outcomes: cases.map(run_case).collect() }
}

/// How each case went. It prints as one line for each.
#[derive(Clone, Debug)]
#[must_use = "a case that fails is only recorded here"]
pub struct Report {
    outcomes: Vec<(&'static str, Option<String>)>,
}

impl Report {
    /// Whether every case passed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The names of the cases that ran.
    pub fn cases(&self) -> impl Iterator<Item = &str> {
        self.outcomes.iter().map(|(name, _)| *name)
    }

    /// The name of each case that failed, and what was wrong.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.outcomes.iter().filter_map(|(name, failure)| Some((*name, failure.as_deref()?)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcomes.iter().try_for_each(|(name, failure)| match failure {
            None => writeln!(f, "ok      {name}"),
            Some(reason) => writeln!(f, "FAILED  {name}: {reason}"),
        })
    }
}
