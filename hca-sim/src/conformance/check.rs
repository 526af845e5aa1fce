//! How a case says what it expected.

use std::panic::Location;

use mad_core::driver::DriverError;

use super::Rig;

pub(super) type Case = (&'static str, fn(&mut dyn Rig) -> Outcome);
pub(super) type Outcome<T = ()> = Result<T, Failure>;

pub(super) struct Failure(pub(super) String);

impl Failure {
    #[track_caller]
    pub(super) fn new(what: impl std::fmt::Display) -> Self {
        Self(format!("{what} (at {})", Location::caller()))
    }
}

impl From<DriverError> for Failure {
    #[track_caller]
    fn from(error: DriverError) -> Self {
        Self::new(format_args!("the driver refused: {error}"))
    }
}

macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(super) const CASES: &[super::check::Case] = &[$((stringify!($case), $case)),*];
    };
}

macro_rules! expect_eq {
    ($actual:expr, $expected:expr) => {{
        let (actual, expected) = (&$actual, &$expected);
        if actual != expected {
            let what = format!("{} is {actual:?}, not {expected:?}", stringify!($actual));
            return Err(super::check::Failure::new(what));
        }
    }};
}

macro_rules! expect_match {
    ($actual:expr, $pattern:pat) => {
        match $actual {
            $pattern => {}
            other => {
                let what =
                    format!("{} is {other:?}, not {}", stringify!($actual), stringify!($pattern));
                return Err(super::check::Failure::new(what));
            }
        }
    };
}

/// Repeats a command that answers "again", letting the device work in between.
pub(super) fn patiently(
    rig: &mut dyn Rig,
    mut command: impl FnMut(&mut dyn Rig) -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    for _ in 0..1000 {
        match command(rig) {
            Err(DriverError::Again) => rig.settle(),
            other => return other,
        }
    }
    Err(DriverError::Again)
}
