//! The protocol between the server and its clients. `umad/` has the other end.
//!
//! A request is a line of tab-separated fields on the server's socket, the first being
//! [`PROTOCOL`]. Its answer is a line with an error number, a tab, and the result or a message.
//! Numbers are decimal, and an empty NODE is the first host.
//!
//! | Request | Result |
//! |---|---|
//! | `node NODE` | Its id |
//! | `device 0 NODE`, `port PORT NODE` | What sysfs would say |
//! | `issm PORT NODE` | A file to hold open for IsSM |
//! | `ctl WORD...` | What `hca-sim ctl` prints |
//! | `guest HAS_BAR4 IOAPIC PIN NODE` | Two descriptors for QEMU: its PCI proxy's socket, and its qtest socket |
//! | `open PORT NODE` | Two descriptors: the rings and the doorbell. The connection is now that port. |
//! | `register CLASS VERSION OUI RMPP FLAGS METHODS METHODS` | The agent's number |
//! | `unregister AGENT`, `flush` | Nothing, once all that was sent before has been taken |
//!
//! MADs pass through two rings in shared memory, each message a [`Header`] and its bytes. A reader
//! polls its ring for a moment, then arms it and sleeps on the doorbell, a socket pair. A writer
//! that finds the ring armed sends one byte. So a busy port makes no system calls, an idle one uses
//! no CPU, and either side sees the other's death as a hang-up.

mod header;
mod rings;

use std::io::{self, ErrorKind, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

pub(crate) use self::header::Header;
pub(crate) use self::rings::{NO_MEMORY, Rings};

/// Changes with any change to the protocol.
pub(crate) const PROTOCOL: &str = "hca-sim/1";
pub(crate) const SOCKET_VARIABLE: &str = "HCA_SIM_SOCKET";
/// The name that ibsim gave it.
pub(crate) const NODE_VARIABLE: &str = "SIM_HOST";
/// The longest message, which is also a port's room for all of its long ones together.
pub(crate) const MAX_MESSAGE_LEN: usize = 256 << 20;
/// The most descriptors in one message. QEMU sends that many with its memory regions.
pub(crate) const MAX_DESCRIPTORS: usize = 8;

/// A server answers once its subnet is up, which can take a while on a large fabric (policy).
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) fn is_own_user(peer: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(peer)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// Reads from a socket, and adds the descriptors that came with the bytes to `passed`.
pub(crate) fn receive(
    socket: &UnixStream,
    into: &mut [u8],
    passed: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(into)];
        rustix::net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            passed.extend(descriptors);
        }
    }
    Ok(received.bytes)
}

fn read_line(server: &UnixStream, passed: &mut Vec<OwnedFd>) -> io::Result<String> {
    let (mut line, mut buffer) = (Vec::new(), [0; 4096]);
    while !line.ends_with(b"\n")
        && let count @ 1.. = receive(server, &mut buffer, passed)?
    {
        line.extend(&buffer[..count]);
    }
    Ok(String::from_utf8_lossy(&line).into_owned())
}

/// Makes one request of the server, and gives its result.
pub(crate) fn request(socket: &Path, fields: &[&str]) -> Result<String> {
    request_with_fds(socket, fields).map(|(result, _)| result)
}

/// [`request`], with the descriptors that came with the result.
pub(crate) fn request_with_fds(socket: &Path, fields: &[&str]) -> Result<(String, Vec<OwnedFd>)> {
    let shown = socket.display();
    if let Some(field) = fields.iter().find(|field| field.contains(['\t', '\n'])) {
        bail!("{field:?} has a tab or a line break; name the node by its id or GUID");
    }
    let mut server = match UnixStream::connect(socket) {
        Ok(server) => server,
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "no server at {shown}; start one with `hca-sim serve FILE`, or name its socket with --socket"
        ),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => bail!(
            "{shown} is stale: no server listens there; start one with `hca-sim serve FILE --socket {shown}`"
        ),
        Err(error) => return Err(error).with_context(|| format!("cannot connect to {shown}")),
    };
    ensure!(
        is_own_user(&server),
        "the server at {shown} is another user's; start your own with `hca-sim serve FILE`"
    );

    server.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut passed = Vec::new();
    let answer = server
        .write_all(format!("{PROTOCOL}\t{}\n", fields.join("\t")).as_bytes())
        .and_then(|()| read_line(&server, &mut passed))
        .with_context(|| format!("the server at {shown} does not answer"))?;
    match answer.trim_end_matches('\n').split_once('\t') {
        Some(("0", result)) => Ok((result.into(), passed)),
        Some((_, message)) => bail!("{message}"),
        None => bail!("{shown} gave no answer; its server has ended, or is not hca-sim"),
    }
}
