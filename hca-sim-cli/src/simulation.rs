//! The options that every command with a fabric shares, and the files that they ask for.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use hca_sim::topology::Topology;
use hca_sim::{DriverKind, Fabric, Fault};
use indicatif::{ProgressBar, ProgressStyle};
use mad_core::Instant;

use crate::control::fraction;

#[derive(Args)]
pub(crate) struct Options {
    /// The driver and device of the hosts
    #[arg(long, value_enum, default_value_t)]
    driver: Driver,
    /// Decides the faults and the TIDs; the same seed gives the same run
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The fraction of packets that are lost, from 0 to 1
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = fraction, allow_negative_numbers = true)]
    drop_rate: f64,
    /// The fraction of MAD sends that fail in the send queue, from 0 to 1
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = fraction, allow_negative_numbers = true)]
    send_error_rate: f64,
    /// Write every packet to a capture that tshark and Wireshark read
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(output_file))]
    pcap: Option<PathBuf>,
    /// Write counts of what was sent, lost, retried and recovered, as JSON
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(output_file))]
    stats: Option<PathBuf>,
    /// Print a decoded line for each MAD to standard error
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Driver {
    /// The simulated HCA
    #[default]
    Sim,
    /// The Tavor driver on a register-level model of the card
    Mthca,
}

fn output_file(path: PathBuf) -> Result<PathBuf> {
    ensure!(path != Path::new("-"), "standard output has the results; name a file, or /dev/stdout");
    Ok(path)
}

impl Options {
    /// Reads a topology from a file, or from standard input for `-`, and reports its warnings.
    pub(crate) fn load(&self, file: &Path) -> Result<Topology> {
        let input = Some(file).filter(|file| *file != Path::new("-"));
        self.protect(input)?;
        let topology = match input {
            Some(file) => Topology::load(file)?,
            None => Topology::read(std::io::stdin().lock(), "standard input")?,
        };
        for warning in topology.warnings() {
            crate::output::report(format_args!("hca-sim: warning: {warning}"));
        }
        Ok(topology)
    }

    /// Refuses outputs that would overwrite the input, or each other.
    pub(crate) fn protect(&self, input: Option<&Path>) -> Result<()> {
        let identity =
            |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let named = [
            ("the topology", input),
            ("--pcap", self.pcap.as_deref()),
            ("--stats", self.stats.as_deref()),
        ];
        let files: Vec<_> =
            named.iter().filter_map(|&(role, path)| Some((role, identity(path?)?))).collect();
        for (index, (role, path)) in files.iter().enumerate() {
            if let Some((other, _)) = files[..index].iter().find(|(_, earlier)| earlier == path)
                && !path.starts_with("/dev")
            {
                bail!("{role} would overwrite {other}, {}; name another file", path.display());
            }
        }
        Ok(())
    }
}

/// A fabric as the options describe it.
pub(crate) struct Simulation<'a> {
    pub(crate) fabric: Fabric,
    /// Statistics besides the fabric's own.
    pub(crate) counts: Vec<(&'static str, u64)>,
    options: &'a Options,
    stats: Option<File>,
    progress: ProgressBar,
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

/// A time as milliseconds, to the microsecond.
pub(crate) fn timestamp(time: Instant) -> String {
    let micros = time.as_nanos() / 1000;
    format!("{:>5}.{:03} ms", micros / 1000, micros % 1000)
}

impl<'a> Simulation<'a> {
    /// The files are created now, so that a bad path costs no run.
    pub(crate) fn start(topology: Topology, options: &'a Options) -> Result<Self> {
        let names: Vec<String> =
            topology.nodes().iter().map(|node| node.description().to_string()).collect();
        let mut fabric = Fabric::new(topology, options.seed).with_driver(match options.driver {
            Driver::Sim => DriverKind::Sim,
            Driver::Mthca => DriverKind::Mthca,
        });
        fabric.inject_everywhere(Fault::Drop, options.drop_rate);
        fabric.inject_everywhere(Fault::SendError, options.send_error_rate);
        crate::ibsim::apply_do_lines(&mut fabric)?;
        let stats = options.stats.as_deref().map(create).transpose()?;
        if let Some(path) = &options.pcap {
            fabric.capture(BufWriter::new(create(path)?));
        }
        if options.verbose {
            fabric.on_packet(move |time, from, packet| {
                if packet.mad().is_some() {
                    crate::output::report(format_args!(
                        "{}  {}[{}]  {packet}",
                        timestamp(time),
                        names[from.node()],
                        from.number()
                    ));
                }
            });
        }
        Ok(Self { fabric, counts: Vec::new(), options, stats, progress: ProgressBar::hidden() })
    }

    /// Counts packets on standard error, if that is a terminal with nothing else on it.
    pub(crate) fn show_progress(&mut self, activity: &'static str) -> Result<()> {
        let style = ProgressStyle::with_template("{spinner} {msg}: {human_pos} packets")?;
        let progress = ProgressBar::new_spinner().with_style(style).with_message(activity);
        if !self.options.verbose && !progress.is_hidden() {
            self.progress = progress.clone();
            self.fabric.on_packet(move |_, _, _| progress.inc(1));
        }
        Ok(())
    }

    pub(crate) fn hide_progress(&self) {
        self.progress.finish_and_clear();
    }

    /// Completes the files. They are written even for a run that failed, which they may explain.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.hide_progress();
        let cannot_write = |path: &Option<PathBuf>| {
            format!("cannot write {}", path.clone().unwrap_or_default().display())
        };
        let captured =
            self.fabric.finish_capture().with_context(|| cannot_write(&self.options.pcap));
        if let Some(mut file) = self.stats {
            let mut statistics = self.fabric.statistics();
            statistics.extend(self.counts);
            let json = serde_json::to_string_pretty(&statistics)?;
            writeln!(file, "{json}").with_context(|| cannot_write(&self.options.stats))?;
        }
        captured
    }
}
