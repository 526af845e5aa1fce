//! `hca-sim guest`.

mod arguments;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use rustix::io::FdFlags;

use self::arguments::Machine;
use crate::control::node_name;
use crate::ipc;
use crate::paths::Socket;

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The host that becomes the card: its description, id or GUID
    #[arg(long, value_parser = node_name)]
    node: String,
    /// Make it a card whose memory is hidden from the driver, with no BAR4
    #[arg(long)]
    hide_ddr: bool,
    /// qemu-system-x86_64 and its arguments
    #[arg(last = true, required = true, value_name = "QEMU-COMMAND")]
    command: Vec<OsString>,
}

/// Returns only if it fails.
pub(crate) fn start(socket: &Socket, options: &Options) -> Result<()> {
    let (program, given) = (&options.command[0], &options.command[1..]);
    let machine = Machine::described_by(given)?;
    let cannot_find = || {
        anyhow!("cannot find {}; Debian has QEMU in the package qemu-system-x86", program.display())
    };
    // Checked first, since the request turns the node into a card for good.
    if !is_installed(program) {
        return Err(cannot_find());
    }
    let (controller, pin) = machine.intx();
    let has_bar4 = if options.hide_ddr { "0" } else { "1" };
    let request = ["guest", has_bar4, controller, &pin.to_string(), &options.node];
    let (_, passed) = ipc::request_with_fds(&socket.path()?, &request)?;
    let [proxy, qtest] = &passed[..] else { bail!("the server sent no sockets for QEMU") };
    for socket in [proxy, qtest] {
        rustix::io::fcntl_setfd(socket, FdFlags::empty())?;
    }
    let error =
        Command::new(program).args(machine.arguments(proxy.as_raw_fd(), qtest.as_raw_fd())).exec();
    Err(match error.kind() {
        ErrorKind::NotFound => cannot_find(),
        _ => anyhow!("cannot run {}: {error}", program.display()),
    })
}

fn is_installed(program: &OsString) -> bool {
    if program.as_encoded_bytes().contains(&b'/') {
        return std::path::Path::new(program).is_file();
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&path).any(|place| place.join(program).is_file())
}
