//! `hca-sim discover --device`: a walk of a real fabric.

use std::num::NonZeroU8;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hca_sim::discovery::{Discovery, Explorer};
use hca_umad::Umad;
use indicatif::{ProgressBar, ProgressStyle};
use mad_core::MadService;
use mad_core::wire::PortState;

/// As ibnetdiscover's.
const RETRIES: u16 = 3;

#[derive(Args)]
#[group(conflicts_with_all = ["file", "Options"])]
#[command(next_help_heading = "A real fabric")]
pub(crate) struct DeviceOptions {
    /// Walk the fabric of this machine's card, such as mlx5_0:1, with Gets only
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Option<String>,
    /// How many SMPs may be open. QP0 has no flow control, so a switch drops what it cannot hold
    #[arg(long, value_name = "N", default_value = "2", requires = "device")]
    outstanding_smps: NonZeroU8,
    /// The wait for each of an SMP's four tries
    #[arg(long, value_name = "MS", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..), requires = "device")]
    timeout: u32,
}

pub(super) fn explore(
    options: &DeviceOptions,
    start: impl FnOnce(&mut dyn MadService) -> Result<Explorer>,
) -> Result<Discovery> {
    let mut port = Umad::open(options.device.as_deref().unwrap_or_default())?;
    let name = port.name();
    ensure!(
        port.attributes().state() != PortState::DOWN,
        "{name} has no link; check its cable, or name another port"
    );
    let mut explorer = start(&mut port)?;
    explorer.set_open_limit(options.outstanding_smps.get().into());
    explorer.set_timeout(Duration::from_millis(options.timeout.into()), RETRIES);
    let style = ProgressStyle::with_template("{spinner} discovering: {human_pos} nodes")?;
    let progress = ProgressBar::new_spinner().with_style(style);
    explorer.poll(&mut port);
    while !explorer.is_finished() {
        port.wait(None)?;
        explorer.poll(&mut port);
        progress.set_position(explorer.node_count() as u64);
    }
    progress.finish_and_clear();
    explorer
        .discovery()
        .context("the port's own node did not answer; if it has an M_Key, set HCA_SIM_M_KEY")
}
