//! The command line, and which module carries out each command.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};
use hca_sim::topology::{Format, Topology};

use crate::output::{print, report};
use crate::signals::{Forwarder, Interrupted};
use crate::{control, ctl, demo, discover, exec, guest, paths, serve, simulation};

const EXIT_STATUS: &str =
    "The exit status is 0 for success, 1 for a failure and 2 for a wrong call.
Once run, exec or guest has started its command, the status is that command's.";

/// Simulates an InfiniBand fabric, with a real MAD layer on every port.
#[derive(Parser)]
#[command(name = "hca-sim", version, after_help = EXIT_STATUS)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a scenario on a built-in fabric and print its timeline
    Demo {
        /// The scenario; with none, all of them
        scenario: Option<demo::Scenario>,
        #[command(flatten)]
        options: simulation::Options,
    },
    /// Walk a fabric with directed-route SMPs from its first host, and print what the answers said
    Discover {
        /// The output of ibnetdiscover, or an ibsim file; - for standard input
        file: PathBuf,
        /// How to print the result
        #[arg(long, value_enum, default_value_t)]
        format: OutputFormat,
        #[command(flatten)]
        options: simulation::Options,
    },
    /// Print a topology
    Generate {
        #[command(subcommand)]
        shape: Shape,
    },
    /// Serve a fabric for as long as one command runs on it, and exit as that did
    Run {
        #[command(flatten)]
        fabric: serve::Options,
        #[command(flatten)]
        program: exec::Program,
    },
    /// Serve a fabric to programs that use libibumad, until a signal ends it
    ///
    /// It prints a line that starts with "ready" once they can attach.
    Serve {
        #[command(flatten)]
        fabric: serve::Options,
        #[command(flatten)]
        socket: paths::Socket,
    },
    /// Become a command that is attached to a node of a served fabric
    Exec {
        #[command(flatten)]
        socket: paths::Socket,
        #[command(flatten)]
        program: exec::Program,
    },
    /// Become a QEMU whose guest has a node of a served fabric as its Tavor PCI card
    Guest {
        #[command(flatten)]
        socket: paths::Socket,
        #[command(flatten)]
        guest: guest::Options,
    },
    /// Change a served fabric, or read its statistics
    Ctl {
        #[command(flatten)]
        socket: paths::Socket,
        #[command(subcommand)]
        control: control::Control,
    },
    #[command(hide = true, name = Forwarder::SENTINEL)]
    Sentinel,
}

#[derive(Subcommand)]
enum Shape {
    /// A fat tree of one-port hosts
    FatTree {
        /// How many hosts, up to 47339: 648 fill two levels of 36-port switches, and 11664 three
        #[arg(long, value_name = "N", value_parser = fat_tree)]
        hosts: Topology,
        /// How to print the result
        #[arg(long, value_enum, default_value_t)]
        format: OutputFormat,
    },
}

/// Parses as far as the tree, so that a number of hosts that cannot be had is a wrong call.
fn fat_tree(hosts: &str) -> Result<Topology> {
    Ok(Topology::fat_tree(hosts.parse().context("expected a number of hosts from 1 to 47339")?)?)
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum OutputFormat {
    /// What ibnetdiscover prints, which hca-sim and ibsim read
    #[default]
    Ibnetdiscover,
    /// One object with the nodes and the links
    Json,
    /// A graph for Graphviz
    Dot,
}

impl From<OutputFormat> for Format {
    fn from(format: OutputFormat) -> Self {
        match format {
            OutputFormat::Ibnetdiscover => Self::Ibnetdiscover,
            OutputFormat::Json => Self::Json,
            OutputFormat::Dot => Self::Dot,
        }
    }
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Demo { scenario, options } => demo::run(scenario, &options),
        Command::Discover { file, format, options } => {
            discover::run(&file, format.into(), &options)
        }
        Command::Generate { shape: Shape::FatTree { hosts, format } } => {
            print(|output| hosts.write(format.into(), output))
        }
        Command::Run { fabric, program } => match serve::run(&fabric, &program) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Serve { fabric, socket } => serve::serve(&fabric, &socket),
        Command::Exec { socket, program } => exec::exec(&socket, &program),
        Command::Guest { socket, guest } => guest::start(&socket, &guest),
        Command::Ctl { socket, control } => ctl::send(&socket, &control),
        Command::Sentinel => {
            io::copy(&mut io::stdin(), &mut io::sink()).map(drop).map_err(Into::into)
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if let Some(&Interrupted(signal)) = error.downcast_ref() {
                // A shell stops its script only if the command died of the signal.
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
            report(format_args!("hca-sim: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
