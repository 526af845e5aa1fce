//! The options that every command with a fabric shares, and the files that they ask for.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use hca_sim::topology::Topology;
use hca_sim::{DriverKind, Fabric, Fault};
use indicatif::{ProgressBar, ProgressStyle};
use mad_core::Instant;
use rustix::pipe::PIPE_BUF;

use crate::control::fraction;
use crate::output::{report, warning};
use crate::output_file::{CaptureWriter, FileId, OutputFile};
use crate::signals;

#[derive(Args)]
pub(crate) struct Options {
    /// The driver and device of the hosts
    #[arg(long, value_enum, default_value_t)]
    driver: Driver,
    /// Decides the faults and the TIDs; the same seed repeats a run, unless outside programs take part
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
    /// Checks that no output would overwrite another file that is read.
    pub(crate) fn spare(&self, input: &Path) -> Result<()> {
        let mut outputs =
            [&self.pcap, &self.stats].into_iter().flatten().filter_map(|it| FileId::at(it));
        let is_spared = !outputs.any(|id| Some(id) == FileId::at(input));
        ensure!(
            is_spared,
            "--pcap or --stats would overwrite {}; name another file",
            input.display()
        );
        Ok(())
    }

    /// Reads a topology from a file, or from standard input for `-`, and reports its warnings.
    pub(crate) fn load(&self, file: &Path) -> Result<Topology> {
        let is_stdin = file == Path::new("-");
        let topology = match is_stdin {
            true => Topology::read(io::stdin().lock(), "standard input")?,
            false => Topology::load(file)?,
        };
        let files = topology.files().iter().filter_map(|path| FileId::at(path));
        let inputs: Vec<_> = files.chain(FileId::of(io::stdin()).filter(|_| is_stdin)).collect();
        for (option, output) in [("--pcap", &self.pcap), ("--stats", &self.stats)] {
            let Some(path) = output else { continue };
            ensure!(
                FileId::at(path).is_none_or(|id| !inputs.contains(&id)),
                "{option} would overwrite the topology, {}; name another file",
                path.display()
            );
        }
        for warning in topology.warnings() {
            warning!("{warning}");
        }
        // Only now, so that a signal still ends a wait for the input.
        signals::defer()?;
        Ok(topology)
    }
}

/// A fabric as the options describe it.
pub(crate) struct Simulation<'a> {
    pub(crate) fabric: Fabric,
    /// Statistics besides the fabric's own.
    pub(crate) counts: Vec<(&'static str, u64)>,
    /// A `do` line of the topology was `Quit`.
    pub(crate) has_quit: bool,
    options: &'a Options,
    pcap: Option<Rc<OutputFile>>,
    stats: Option<OutputFile>,
    progress: ProgressBar,
}

/// A time as milliseconds, to the microsecond.
pub(crate) fn timestamp(time: Instant) -> String {
    let micros = time.as_nanos() / 1000;
    format!("{:>5}.{:03} ms", micros / 1000, micros % 1000)
}

impl<'a> Simulation<'a> {
    /// The files are opened now, so that a bad path costs no run. Dropping the simulation leaves
    /// them as they were.
    pub(crate) fn start(topology: Topology, options: &'a Options) -> Result<Self> {
        let names: Vec<String> =
            topology.nodes().iter().map(|node| node.description().to_string()).collect();
        let mut fabric = Fabric::new(topology, options.seed).with_driver(match options.driver {
            Driver::Sim => DriverKind::Sim,
            Driver::Mthca => DriverKind::Mthca,
        });
        fabric.inject_everywhere(Fault::Drop, options.drop_rate);
        fabric.inject_everywhere(Fault::SendError, options.send_error_rate);
        let has_quit = crate::ibsim::apply_do_lines(&mut fabric, |text| warning!("{text}"))?;
        fabric.on_loop(|text| warning!("{text}"));
        fabric.interrupt_when(|| signals::received().is_some());
        let stats = options.stats.as_deref().map(OutputFile::open).transpose()?;
        let pcap = options.pcap.as_deref().map(OutputFile::open).transpose()?.map(Rc::new);
        if let Some(pcap) = &pcap {
            ensure!(
                pcap.id().is_none() || pcap.id() != stats.as_ref().and_then(OutputFile::id),
                "--stats would overwrite --pcap, {}; name another file",
                pcap.path.display()
            );
            pcap.lock()?;
            // A pipe takes this much at once or not at all, so its reader gets whole packets.
            fabric.capture(BufWriter::with_capacity(PIPE_BUF, CaptureWriter(Some(pcap.clone()))));
        }
        if options.verbose {
            fabric.on_packet(move |time, from, packet| {
                if packet.mad().is_some() {
                    report(format_args!(
                        "{}  {}[{}]  {packet}",
                        timestamp(time),
                        names[from.node()],
                        from.number()
                    ));
                }
            });
        }
        Ok(Self {
            fabric,
            counts: Vec::new(),
            has_quit,
            options,
            pcap,
            stats,
            progress: ProgressBar::hidden(),
        })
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

    /// What to call once the command has started, so that the capture replaces what its file held.
    pub(crate) fn committer(&self) -> impl Fn() -> Result<()> + use<> {
        let pcap = self.pcap.clone();
        move || pcap.iter().try_for_each(|pcap| pcap.commit().with_context(|| pcap.cannot_write()))
    }

    /// Completes the files. They are written even for a run that failed, which they may explain.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.hide_progress();
        let mut captured = self.committer()();
        if let (Err(error), Some(pcap)) = (self.fabric.finish_capture(), &self.pcap) {
            captured = Err(error).context(pcap.cannot_write());
        }
        if let Some(file) = self.stats {
            let mut statistics = self.fabric.statistics();
            statistics.extend(self.counts);
            let json = serde_json::to_string_pretty(&statistics)? + "\n";
            file.commit()
                .and_then(|()| file.write(json.as_bytes()))
                .context(file.cannot_write())?;
        }
        captured
    }
}
