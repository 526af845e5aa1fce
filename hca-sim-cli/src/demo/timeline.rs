//! What happened in a scenario, and when.

use std::fmt::Display;
use std::io::Write;

use mad_core::Instant;

use crate::simulation::timestamp;

#[derive(Default)]
pub(super) struct Timeline {
    lines: Vec<(Instant, String)>,
    /// What the scenario adds to the statistics.
    pub(super) counts: Vec<(&'static str, u64)>,
}

impl Timeline {
    pub(super) fn note(&mut self, time: Instant, what: impl Display) {
        self.lines.push((time, what.to_string()));
    }

    pub(super) fn write(mut self, output: &mut dyn Write) -> std::io::Result<()> {
        self.lines.sort_by_key(|(time, _)| *time);
        self.lines
            .iter()
            .try_for_each(|(time, what)| writeln!(output, "{}  {what}", timestamp(*time)))
    }
}
