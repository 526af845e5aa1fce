//! The protocol between the server and its clients. `preload/server.c` is one of those.
//!
//! A request is a line of tab-separated fields on the server's socket, the first being
//! [`PROTOCOL`]. Its answer is a line with an error number, a tab, and the result or a message.
//! Numbers are decimal, and an empty NODE is the first host.
//!
//! | Request | Result |
//! |---|---|
//! | `node NODE` | Its id |
//! | `host  NODE` | The folder that has its `sys` and `dev`, which are up to date |
//! | `address  NODE` | Its IP address, if it has verbs |
//! | `open NAME NODE`, `try-open NAME NODE` | The descriptor of a file of `/dev/infiniband` |
//! | `ctl WORD...` | What `hca-sim ctl` prints |
//! | `guest HAS_BAR4 IOAPIC PIN NODE` | Two descriptors for QEMU: its PCI proxy's socket, and its qtest socket |
//! | `wire PORT NODE`, with a listening socket | The port's name. The wire lasts as long as the connection. An empty PORT is the first with a cable. |

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// Changes with any change to the protocol.
pub(crate) const PROTOCOL: &str = "hca-sim/2";
pub(crate) const SOCKET_VARIABLE: &str = "HCA_SIM_SOCKET";
/// The name that ibsim gave it.
pub(crate) const NODE_VARIABLE: &str = "SIM_HOST";
/// The most descriptors in one message. QEMU sends that many with its memory regions.
pub(crate) const MAX_DESCRIPTORS: usize = 8;

/// A server that has just been started listens once it has read its topology (policy).
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// A server answers once its subnet is up, which can take a while on a large fabric (policy).
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) fn is_own_user(peer: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(peer)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// Reads from a socket, and adds the descriptors that came with the bytes to `passed`.
pub(crate) fn receive(
    socket: &impl AsFd,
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

/// Writes to a socket, with descriptors. It never waits.
pub(crate) fn send(
    socket: &impl AsFd,
    bytes: &[u8],
    passed: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !passed.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(passed));
    }
    Ok(rustix::net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )?)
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
    ask(&connect(socket)?, socket, fields, &[])
}

pub(crate) fn connect(socket: &Path) -> Result<UnixStream> {
    let shown = socket.display();
    let began = Instant::now();
    let connected = loop {
        match UnixStream::connect(socket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
                    && began.elapsed() < START_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            outcome => break outcome,
        }
    };
    let server = match connected {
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
    Ok(server)
}

/// [`request_with_fds`] on a connection to `socket`, with descriptors for the server.
pub(crate) fn ask(
    mut server: &UnixStream,
    socket: &Path,
    fields: &[&str],
    given: &[BorrowedFd<'_>],
) -> Result<(String, Vec<OwnedFd>)> {
    let shown = socket.display();
    if let Some(field) = fields.iter().find(|field| field.contains(['\t', '\n'])) {
        bail!("{field:?} has a tab or a line break; name the node by its id or GUID");
    }
    let (line, mut passed) = (format!("{PROTOCOL}\t{}\n", fields.join("\t")), Vec::new());
    let answer = send(server, line.as_bytes(), given)
        .and_then(|count| server.write_all(&line.as_bytes()[count..]))
        .and_then(|()| read_line(server, &mut passed))
        .with_context(|| format!("the server at {shown} does not answer"))?;
    match answer.trim_end_matches('\n').split_once('\t') {
        Some(("0", result)) => Ok((result.into(), passed)),
        Some((_, message)) => bail!("{message}"),
        None => bail!("{shown} gave no answer; its server has ended, or is not hca-sim"),
    }
}
