//! What `hca-sim ctl`, a scenario and ibsim's `do` lines can do to a fabric.

mod apply;
mod listing;
mod operands;
mod target;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use hca_sim::PmaCounter;
use mad_core::wire::{Guid, Lid};

pub(crate) use self::listing::{clients, listeners};
pub(crate) use self::operands::{Change, fraction, node_name, node_name_or_none, number, time};
use self::operands::{PartialRate, base_lid, bit_rate, change, guid, partial_rate};
pub(crate) use self::target::{Node, Ports, Target, find_node};

/// The server parses the words of a request with the same rules as the command line.
#[derive(Parser)]
#[command(name = "ctl", no_binary_name = true)]
pub(crate) struct Request {
    /// The client has used it already.
    #[arg(long, global = true, hide = true)]
    socket: Option<PathBuf>,
    #[command(subcommand)]
    pub(crate) control: Control,
}

#[derive(Subcommand)]
pub(crate) enum Control {
    /// Pull a port's cable, or with no port all of the node's at once
    #[command(mut_arg("port", |port| port.required(false).default_value("all")))]
    LinkDown(Ports),
    /// Put a port's cable back, or with no port all of the node's
    #[command(mut_arg("port", |port| port.required(false).default_value("all")))]
    LinkUp(Ports),
    /// Pull a cable and put it back, once or again and again
    Flap {
        #[command(flatten)]
        ports: Ports,
        /// How long it stays out, such as 500ms
        #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
        down: Duration,
        /// Pull it again after so long, until link-up, link-down or clear
        #[arg(long, value_name = "TIME", value_parser = time)]
        up: Option<Duration>,
    },
    /// Lay a cable between two ports, in place of those that they have
    Link {
        #[command(flatten)]
        target: Target,
        /// The node at the other end
        #[arg(value_parser = node_name)]
        peer: String,
        /// Its port
        peer_port: u8,
    },
    /// Retrain a link at a lower rate; the next training heals it
    Degrade {
        #[command(flatten)]
        ports: Ports,
        /// Such as 2xEDR, or only the width or the speed
        #[arg(value_parser = partial_rate)]
        rate: PartialRate,
    },
    /// Damage a fraction of the packets that arrive at a port
    Errors {
        #[command(flatten)]
        ports: Ports,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
        /// What goes wrong
        #[arg(long, value_enum, default_value_t)]
        kind: ErrorKind,
    },
    /// Discard a fraction of the packets that leave by a port
    Drop {
        #[command(flatten)]
        ports: Ports,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
    },
    /// Leave a fraction of the requests that reach a node by a port unanswered
    Ignore {
        #[command(flatten)]
        ports: Ports,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
        /// Only those for this attribute, such as 0x15 for PortInfo
        #[arg(long, value_name = "ID", value_parser = number::<u16>)]
        attribute: Option<u16>,
    },
    /// Fail a fraction of an end port's MAD sends in the send queue
    SendError {
        #[command(flatten)]
        ports: Ports,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
    },
    /// Set one of a port's performance counters, or add to it
    Counter {
        #[command(flatten)]
        ports: Ports,
        /// As perfquery prints it, such as PortXmitWait
        name: PmaCounter,
        /// Its new value, or +N to add
        #[arg(value_parser = change, allow_negative_numbers = true)]
        value: Change,
    },
    /// Have the counters rise as if a port sent at a rate, or as fast as its link allows
    Traffic {
        #[command(flatten)]
        ports: Ports,
        /// Bits a second, such as 40G or 500M; 0 ends it
        #[arg(value_parser = bit_rate, allow_negative_numbers = true)]
        rate: u64,
    },
    /// Cut a node's power: it loses its LIDs, tables, counters and programs
    PowerOff(Node),
    /// Start a node that is off
    PowerOn(Node),
    /// Power a node off and on
    Reboot(Node),
    /// Swap a node for another of its kind, with other GUIDs
    Replace {
        #[command(flatten)]
        node: Node,
        /// The new node's GUID [default: an unused one]
        #[arg(value_parser = guid)]
        guid: Option<Guid>,
    },
    /// Change only a node's GUID, or a port's, with no reboot
    Guid {
        #[command(flatten)]
        node: Node,
        /// In hexadecimal
        #[arg(value_parser = guid)]
        guid: Guid,
        /// The end port whose GUID it is
        #[arg(long, value_name = "N")]
        port: Option<u8>,
    },
    /// Give an end port a LID, behind the subnet manager's back
    Lid {
        #[command(flatten)]
        target: Target,
        /// The base LID; 0 for none
        #[arg(value_parser = base_lid)]
        lid: Lid,
        /// The port answers to two to this power LIDs
        #[arg(default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=7))]
        lmc: u8,
    },
    /// Undo all that `faults` lists, or what it lists of one node
    Clear {
        /// The node's description, id, GUID or LID
        #[arg(value_parser = node_name)]
        node: Option<String>,
    },
    /// Print the IPv4 address that programs use for a host
    Address {
        #[command(flatten)]
        node: Node,
        /// The port's number [default: the first that has a cable]
        port: Option<u8>,
    },
    /// Print the nodes, with their LIDs and states, as JSON
    Nodes,
    /// Print the faults, the cables that are out or degraded, and the nodes that are off, as JSON
    Faults,
    /// Print counts of what was sent, lost, retried and recovered, as JSON
    Stats,
    /// Print counts of what a Tavor card and its driver have asked of each other, as JSON
    Card(Node),
    /// Print the device files that programs have open, as JSON
    Clients,
    /// Print the addresses at which programs listen through librdmacm, as JSON
    Listeners,
    /// Close the device files that a process has opened, so that its calls fail
    Disconnect {
        /// Its id, as `clients` prints it
        process: i32,
    },
    /// End the server, as SIGTERM does
    Stop,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum ErrorKind {
    /// Symbol errors and bad CRCs; trap 129
    #[default]
    Physical,
    /// No buffer is free; trap 130
    Overrun,
    /// Credits stay away; trap 131
    FlowControl,
}
