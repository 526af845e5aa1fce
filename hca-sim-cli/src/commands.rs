//! The command line, and which module carries out each command.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use hca_sim::topology::{Format, LinkRate};

use crate::output::report;
use crate::signals::{Forwarder, Interrupted};
use crate::{control, ctl, demo, discover, exec, generate, guest, paths, serve, simulation, wire};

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
    /// Walk a fabric with directed-route SMPs, from a file's first host or a real card, and print what the answers said
    Discover {
        /// The output of ibnetdiscover or iblinkinfo, OpenSM's subnet list, an ibsim file or JSON; - for standard input
        #[arg(required_unless_present = "device")]
        file: Option<PathBuf>,
        /// How to print the result
        #[arg(long, value_enum, default_value_t, default_value_if("state", "true", "json"))]
        format: OutputFormat,
        #[command(flatten)]
        walk: discover::Walk,
        #[command(flatten)]
        options: simulation::Options,
        #[command(flatten)]
        real: discover::DeviceOptions,
    },
    /// Print a topology
    Generate {
        #[command(subcommand)]
        shape: generate::Shape,
        /// The rate of every link
        #[arg(long, global = true, default_value = "4xEDR")]
        rate: LinkRate,
        /// How to print the result
        #[arg(long, global = true, value_enum, default_value_t)]
        format: OutputFormat,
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
    /// Put a host's port of a served fabric on a Unix socket, until a signal ends it
    ///
    /// It prints a line that starts with "ready" once a peer can connect. While one is connected, it
    /// is that port's device and the link is up. Each packet, from its LRH through its VCRC, follows
    /// its length in four big-endian bytes.
    Wire {
        #[command(flatten)]
        socket: paths::Socket,
        #[command(flatten)]
        wire: wire::Options,
    },
    /// Change a served fabric, or ask about it
    Ctl {
        #[command(flatten)]
        socket: paths::Socket,
        #[command(subcommand)]
        _control: control::Control,
    },
    #[command(hide = true, name = Forwarder::SENTINEL)]
    Sentinel,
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
        Command::Discover { format, walk, .. }
            if walk.state && Format::from(format) != Format::Json =>
        {
            let cause = "only JSON has room for --state; leave --format out";
            Arguments::command().error(ErrorKind::ArgumentConflict, cause).exit()
        }
        Command::Discover { file: None, format, walk, real, .. } => {
            discover::run_on_device(&real, format.into(), &walk)
        }
        Command::Discover { file: Some(file), format, walk, options, .. } => {
            discover::run(&file, format.into(), &walk, &options)
        }
        Command::Generate { shape, rate, format } => generate::run(&shape, rate, format.into()),
        Command::Run { fabric, program } => match serve::run(&fabric, &program) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Serve { fabric, socket } => serve::serve(&fabric, &socket),
        Command::Exec { socket, program } => exec::exec(&socket, &program),
        Command::Guest { socket, guest } => guest::start(&socket, &guest),
        Command::Wire { socket, wire } => wire::listen(&socket, &wire),
        Command::Ctl { socket, .. } => ctl::run(&socket),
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
