//! `hca-sim ctl`.

use std::env;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Result;

use crate::ipc;
use crate::output::print;
use crate::paths::Socket;

/// Passes on the words after `ctl`, which have been checked.
pub(crate) fn run(socket: &Socket) -> Result<()> {
    let words: Vec<_> =
        env::args_os().skip(2).map(|it| it.to_string_lossy().into_owned()).collect();
    send(&socket.path()?, &words)
}

/// What there is to print comes in a file, since a list can be longer than a socket holds.
pub(crate) fn send(socket: &Path, words: &[String]) -> Result<()> {
    let fields: Vec<&str> = ["ctl"].into_iter().chain(words.iter().map(String::as_str)).collect();
    let (_, mut files) = ipc::request_with_fds(socket, &fields)?;
    files
        .pop()
        .map_or(Ok(()), |file| print(|output| io::copy(&mut File::from(file), output).map(drop)))
}
