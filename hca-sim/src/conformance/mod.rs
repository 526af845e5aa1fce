//! One suite that any driver must pass, a third party's included.
//!
//! It holds a driver to the contracts of [`Driver`] and, if it has them, of
//! [`Management`](mad_core::driver::Management) and [`Verbs`](mad_core::verbs::Verbs). Some cases send
//! from one port to its own LID. In the others a [`Peer`] on the port's cable checks each packet that
//! leaves, and sends good and bad ones.
//!
//! [`SimRig::plug`] makes a rig of any [`Device`](crate::Device). For hardware, implement [`Rig`].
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
mod frame;
mod lab;
mod link;
mod mad;
mod management;
mod objects;
mod peer;
mod shared_receives;
mod sim_rig;
mod transport;

use std::fmt;

use mad_core::driver::Driver;
use mad_core::wire::Gid;

use self::check::Case;
pub use self::peer::Peer;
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

    /// The far end of an InfiniBand port's cable. By default there is none, and the cases that
    /// need one are [left out](Report::left_out). They also need an SMA and a PMA, in
    /// [`process_mad`](Driver::process_mad) or in software.
    fn peer(&mut self) -> Option<&mut dyn Peer> {
        None
    }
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
    let of_peer = std::iter::once(link::CASES).chain(has_verbs.then_some(transport::CASES));
    let has_peer = make_rig().peer().is_some();
    let (of_peer, left_out): (Vec<_>, Vec<_>) = of_peer.flatten().partition(|_| has_peer);
    let cases = std::iter::once(mad::CASES).chain(of_management).chain(of_verbs).flatten();
    let run_case =
        |&(name, case): &Case| (name, case(&mut make_rig()).err().map(|failure| failure.0));
    Report {
        outcomes: cases.chain(of_peer).map(run_case).collect(),
        left_out: left_out.iter().map(|(name, _)| *name).collect(),
    }
}

/// How each case went. It prints as one line for each.
#[derive(Clone, Debug)]
#[must_use = "a case that fails is only recorded here"]
pub struct Report {
    outcomes: Vec<(&'static str, Option<String>)>,
    left_out: Vec<&'static str>,
}

impl Report {
    /// Whether every case that ran passed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The names of the cases that ran.
    pub fn cases(&self) -> impl Iterator<Item = &str> {
        self.outcomes.iter().map(|(name, _)| *name)
    }

    /// The names of the cases that did not run, as the rig has no [`Peer`].
    pub fn left_out(&self) -> impl Iterator<Item = &str> {
        self.left_out.iter().copied()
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
        })?;
        self.left_out().try_for_each(|name| writeln!(f, "no peer {name}"))
    }
}
