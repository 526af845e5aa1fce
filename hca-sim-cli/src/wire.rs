//! `hca-sim wire`.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use hca_sim::__private::printable;
use rustix::event::{PollFd, PollFlags, poll};

use crate::control::node_name;
use crate::output::print;
use crate::paths::Socket;
use crate::server::Listener;
use crate::{ipc, signals};

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The host whose device the peer replaces: its description, id or GUID
    #[arg(long, value_parser = node_name)]
    node: String,
    /// Its port; by default the first that has a cable
    #[arg(long, value_name = "N")]
    port: Option<u8>,
    /// Where to make the Unix stream socket
    file: PathBuf,
}

/// The server takes the peers and moves their packets, for as long as this process keeps its
/// connection.
pub(crate) fn listen(socket: &Socket, options: &Options) -> Result<()> {
    let (socket, listener) =
        (socket.path()?, Listener::bind_or(&options.file, "name another FILE")?);
    let port = options.port.map(|port| port.to_string()).unwrap_or_default();
    let server = ipc::connect(&socket)?;
    let request = ["wire", &port, &options.node];
    let (name, _) = ipc::ask(&server, &socket, &request, &[listener.as_fd()])?;

    let (signalled, writer) = UnixStream::pair()?;
    for signal in signals::terminating() {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    print(|output| {
        writeln!(output, "ready: {} at {}", printable(name.as_bytes()), options.file.display())
    })?;
    let mut ends = [&signalled, &server].map(|end| PollFd::new(end, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut ends, None))?;
    ensure!(!ends[0].revents().is_empty(), "the server at {} has ended", socket.display());
    Ok(())
}
