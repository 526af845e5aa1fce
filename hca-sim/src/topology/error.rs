//! Errors and warnings, and the location in a file that they point at.

use std::fmt;
use std::sync::Arc;

use super::limits::MAX_WARNINGS;

pub(super) type Result<T> = std::result::Result<T, TopologyError>;

/// A file, and perhaps a line of it. The name is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) file: Arc<str>,
    pub(super) line: Option<usize>,
}

impl Location {
    pub(super) fn error(&self, cause: impl Into<String>) -> TopologyError {
        TopologyError::new(cause).at(self)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        self.line.map_or(Ok(()), |line| write!(f, ": line {line}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Message {
    location: Option<Location>,
    text: String,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(f, "{location}: ")?;
        }
        f.write_str(&self.text)
    }
}

/// Why a topology could not be read or built.
///
/// It prints as one line, `FILE: line N: CAUSE`, that is safe on a terminal.
#[derive(thiserror::Error)]
#[error("{0}")]
pub struct TopologyError(Message);

/// The message, since that is what `unwrap` and `?` show in a test.
impl fmt::Debug for TopologyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl TopologyError {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        Self(Message { location: None, text: cause.into() })
    }

    /// Points the error at a location, unless it has one.
    pub(super) fn at(mut self, location: &Location) -> Self {
        self.0.location.get_or_insert_with(|| location.clone());
        self
    }

    pub(super) fn with_hint(mut self, hint: &str) -> Self {
        self.0.text = format!("{}; {hint}", self.0.text);
        self
    }

    /// The file at fault, which may be an included one.
    pub fn file(&self) -> Option<&str> {
        self.0.location.as_ref().map(|location| &*location.file)
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.0.location.as_ref()?.line
    }
}

/// Something doubtful in a topology, and what was done about it.
///
/// It prints as one line that is safe on a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning(Message);

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Collects warnings, up to a limit.
#[derive(Clone, Debug, Default)]
pub(super) struct Warnings {
    kept: Vec<Warning>,
    dropped: usize,
}

impl Warnings {
    pub(super) fn add(&mut self, location: Option<&Location>, text: impl FnOnce() -> String) {
        if self.kept.len() < MAX_WARNINGS {
            self.kept.push(Warning(Message { location: location.cloned(), text: text() }));
        } else {
            self.dropped += 1;
        }
    }

    pub(super) fn finish(mut self) -> Vec<Warning> {
        if self.dropped > 0 {
            let text = format!("{} more warnings are not shown", self.dropped);
            self.kept.push(Warning(Message { location: None, text }));
        }
        self.kept
    }
}
