//! `hca-sim generate`.

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{Args, Subcommand};
use hca_sim::topology::{Dragonfly, FatTree, Format, LinkRate, Torus};

use crate::output::print;

#[derive(Subcommand)]
pub(crate) enum Shape {
    /// A fat tree of one-port hosts, for OpenSM's ftree engine
    FatTree(Tree),
    /// A rail-optimised fat tree: a machine's adapters go to a leaf each, which has only their like
    Rails {
        #[command(flatten)]
        tree: Tree,
        /// The adapters in a machine
        #[arg(long, value_name = "N", default_value_t = 8)]
        rails: u8,
    },
    /// Fully linked groups of fully linked switches, for OpenSM's dfsssp engine
    Dragonfly {
        /// How many groups
        #[arg(long, value_name = "N")]
        groups: u16,
        /// The switches in a group
        #[arg(long, value_name = "N", default_value_t = 4)]
        switches: u8,
        /// The hosts on a switch
        #[arg(long, value_name = "N", default_value_t = 2)]
        hosts_per_switch: u8,
        /// The cables between two groups
        #[arg(long, value_name = "N", default_value_t = 1)]
        global_links: u8,
    },
    /// Switches in rings along up to three axes, for OpenSM's torus-2QoS engine
    Torus {
        /// The switches along each axis, such as 4x4x4 or 6x5
        #[arg(long, value_name = "XxYxZ", value_parser = sizes)]
        size: [u8; 3],
        /// The hosts on a switch
        #[arg(long, value_name = "N", default_value_t = 2)]
        hosts_per_switch: u8,
        /// Print that engine's --torus_config file, in place of the topology
        #[arg(long)]
        opensm_config: bool,
    },
}

#[derive(Args)]
pub(crate) struct Tree {
    /// How many machines, up to 47339: 648 fill two levels of 36-port switches, and 11664 three
    #[arg(long, value_name = "N", value_parser = hosts)]
    hosts: usize,
    /// The ports of a switch [default: the fewest from 36 that hold the hosts]
    #[arg(long, value_name = "N")]
    radix: Option<u8>,
    /// A leaf's hosts for each of its uplinks, such as 2 or 2:1
    #[arg(long, value_name = "N", default_value = "1", value_parser = ratio)]
    oversubscription: u8,
}

fn hosts(text: &str) -> Result<usize> {
    text.parse().ok().context("expected a number of hosts from 1 to 47339")
}

fn ratio(text: &str) -> Result<u8> {
    text.strip_suffix(":1")
        .unwrap_or(text)
        .parse()
        .ok()
        .context("expected a whole ratio, such as 2 or 2:1")
}

fn sizes(text: &str) -> Result<[u8; 3]> {
    let mut given = text.split(['x', 'X']).map(|size| size.parse().ok());
    let sizes = [(); 3].map(|()| given.next().unwrap_or(Some(1)));
    let ([Some(x), Some(y), Some(z)], None) = (sizes, given.next()) else {
        anyhow::bail!("expected up to three sizes of at most 255, such as 4x4x4");
    };
    Ok([x, y, z])
}

impl Tree {
    fn with(&self, rate: LinkRate) -> FatTree {
        let tree = FatTree::new(self.hosts).rate(rate).oversubscription(self.oversubscription);
        self.radix.map_or(tree, |radix| tree.radix(radix))
    }
}

pub(crate) fn run(shape: &Shape, rate: LinkRate, format: Format) -> Result<()> {
    let (topology, config) = match *shape {
        Shape::FatTree(ref tree) => (tree.with(rate).build(), None),
        Shape::Rails { ref tree, rails } => (tree.with(rate).rails(rails).build(), None),
        Shape::Dragonfly { groups, switches, hosts_per_switch, global_links } => {
            let shape = Dragonfly::new(groups, switches, hosts_per_switch);
            (shape.global_links(global_links).rate(rate).build(), None)
        }
        Shape::Torus { size, hosts_per_switch, opensm_config } => {
            let torus = Torus::new(size, hosts_per_switch).rate(rate);
            (torus.build(), opensm_config.then(|| torus.opensm_config()))
        }
    };
    let option = match shape {
        Shape::FatTree(_) | Shape::Rails { .. } => "--hosts",
        Shape::Dragonfly { .. } => "--groups",
        Shape::Torus { .. } => "--size",
    };
    // A shape that cannot be had is a wrong call.
    let topology = topology.unwrap_or_else(|error| {
        clap::Error::raw(
            ErrorKind::ValueValidation,
            format!("{option} and the other options do not fit: {error}\n"),
        )
        .exit()
    });
    print(|output| match config {
        Some(config) => output.write_all(config.as_bytes()),
        None => topology.write(format, output),
    })
}
