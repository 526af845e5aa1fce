//! A file of `ctl` commands, each with the time at which it is played.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use clap::error::ErrorKind;
use encoding_rs_io::DecodeReaderBytes;
use hca_sim::topology::FindError;
use hca_sim::{Fabric, Topology};

use crate::control::{Control, Request, number, time};
use crate::output::warning;

/// Policy, as are the next two.
const MAX_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 10_000;
const MAX_LINE_BYTES: usize = 2048;

/// The steps, in the order of their times.
pub struct Scenario {
    name: String,
    steps: Vec<Step>,
}

struct Step {
    at: Duration,
    line: usize,
    words: Vec<String>,
    control: Control,
}

impl std::fmt::Debug for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scenario").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Step {
    /// `None` for a comment or an empty line.
    fn parse(line: usize, text: &str) -> Result<Option<Self>> {
        ensure!(
            text.len() <= MAX_LINE_BYTES,
            "the line is longer than the limit of {MAX_LINE_BYTES} bytes"
        );
        // What terminals, word processors and web pages make of spaces and quotes.
        let text = anstream::adapter::strip_str(text)
            .to_string()
            .replace(char::is_whitespace, " ")
            .replace(['“', '”'], "\"")
            .replace(['‘', '’'], "'");
        let mut words = shlex::split(&text).context("a quote is not closed")?;
        if words.is_empty() {
            return Ok(None);
        }
        let at = time(&words.remove(0))?;
        // A command may be pasted whole.
        for word in ["hca-sim", "ctl"] {
            words.drain(..usize::from(words.first().is_some_and(|first| first == word)));
        }
        ensure!(!words.is_empty(), "expected a command of ctl after the time");
        let Request { control, .. } = Request::try_parse_from(&words).map_err(|error| {
            if error.kind() == ErrorKind::DisplayHelp {
                return anyhow!("expected a command; `hca-sim ctl --help` lists them");
            }
            let message = error.to_string();
            let cause =
                message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
        })?;
        Ok(Some(Self { at, line, words, control }))
    }

    fn names_a_lid(&self) -> bool {
        let peer = matches!(self.control, Control::Link { .. }).then_some(3);
        [1].into_iter()
            .chain(peer)
            .filter_map(|it| self.words.get(it))
            .any(|it| number::<u16>(it).is_ok())
    }
}

impl Scenario {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        let scenario = Self::read(file, name)?;
        if scenario.steps.is_empty() {
            warning!("{} has no commands", scenario.name);
        }
        Ok(scenario)
    }

    /// Messages call it `name`.
    pub fn read(input: impl Read, name: String) -> Result<Self> {
        let mut input = input.take(MAX_BYTES + 1);
        let text = io::read_to_string(DecodeReaderBytes::new(&mut input));
        ensure!(input.limit() != 0, "{name} is larger than the limit of 1 MiB");
        let text = text.with_context(|| format!("cannot read {name} as UTF-8 text"))?;
        let mut steps = Vec::new();
        for (line, text) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let step = Step::parse(line, text.trim_end_matches('\u{1a}'));
            steps.extend(step.with_context(|| format!("{name}: line {line}"))?);
            ensure!(
                steps.len() <= MAX_STEPS,
                "{name}: line {line}: more than the limit of {MAX_STEPS} commands"
            );
        }
        steps.sort_by_key(|step| step.at);
        Ok(Self { name, steps })
    }

    /// Tries the commands on a fabric of its own, so that a wrong one is found before the run.
    pub(crate) fn check(&self, topology: &Topology) -> Result<()> {
        let mut fabric = Fabric::new(topology.clone(), 0);
        // Its own run reports what is wrong with them.
        let _ = crate::ibsim::apply_do_lines(&mut fabric, |_| {});
        self.try_on(&mut fabric, |_| {})
    }

    /// Applies the commands with no regard to their times, and calls `between` after each.
    pub fn try_on(&self, fabric: &mut Fabric, between: fn(&mut Fabric)) -> Result<()> {
        for step in
            self.steps.iter().filter(|it| !matches!(it.control, Control::Stop | Control::Card(_)))
        {
            match step.control.apply(fabric) {
                // No LID has been given out here, and what follows may depend on this step.
                Err(error) if error.is::<FindError>() && step.names_a_lid() => break,
                outcome => outcome.with_context(|| format!("{}: line {}", self.name, step.line))?,
            };
            between(fabric);
        }
        Ok(())
    }

    /// Plays it from now on, as a client of the server, until the program ends.
    pub(crate) fn play(self, socket: PathBuf) {
        let start = Instant::now();
        thread::spawn(move || {
            for step in self.steps {
                thread::sleep(step.at.saturating_sub(start.elapsed()));
                if let Err(error) = crate::ctl::send(&socket, &step.words) {
                    warning!("{}: line {}: {error:#}", self.name, step.line);
                }
            }
        });
    }
}
