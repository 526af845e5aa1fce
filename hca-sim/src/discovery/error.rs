//! What the manager and a discovery report when they fail.

use std::fmt;

/// Why a subnet could not be brought up or discovered.
#[derive(Clone, PartialEq, Eq)]
pub struct SubnetError {
    problems: Vec<String>,
}

impl SubnetError {
    pub(crate) fn new(problems: Vec<String>) -> Self {
        Self { problems }
    }

    pub(crate) fn because(problem: impl fmt::Display) -> Self {
        Self::new(vec![problem.to_string()])
    }

    pub(crate) fn unfinished() -> Self {
        Self::because("the sweeps did not come to an end")
    }

    pub(crate) fn no_manager() -> Self {
        Self::because("the built-in subnet manager is not running; call bring_up first")
    }

    /// A sentence for each thing that went wrong. The error's message gives only the first.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

impl fmt::Display for SubnetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.problems.as_slice() {
            [] => f.write_str("no node answered"),
            [only] => f.write_str(only),
            [first, others @ ..] => write!(f, "{first} (and {} more)", others.len()),
        }
    }
}

/// The message, since that is what `unwrap` and `?` show in a test.
impl fmt::Debug for SubnetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for SubnetError {}
