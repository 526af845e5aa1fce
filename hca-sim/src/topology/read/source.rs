//! Turns a file or a stream into lines, within the limit on size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::topology::error::{Result, TopologyError};
use crate::topology::limits::MAX_BYTES;

/// How gzip, xz, Zstandard, zip and bzip2 files begin.
const COMPRESSED: [&[u8]; 5] =
    [b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh9"];

/// Counts the bytes of all files against one limit.
#[derive(Default)]
pub(super) struct SizeLimit {
    used: u64,
}

impl SizeLimit {
    pub(super) fn read_file(&mut self, path: &Path) -> Result<Vec<u8>> {
        let file = File::open(path).map_err(|error| unreadable(&error))?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_BYTES - self.used) {
            return Err(too_large());
        }
        self.read(file)
    }

    /// UTF-16 with a byte-order mark becomes UTF-8, and any other bytes stay as they are.
    pub(super) fn read(&mut self, input: impl Read) -> Result<Vec<u8>> {
        let mut input = input.take(MAX_BYTES - self.used + 1);
        // Doubling this ends just above the limit, where a power of two would end at twice it.
        let mut text = Vec::with_capacity((MAX_BYTES >> 15) as usize + 1);
        let mut decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(&mut input);
        decoder.read_to_end(&mut text).map_err(|error| unreadable(&error))?;
        check_is_text(&text[..text.len().min(256)])?;
        self.used = MAX_BYTES + 1 - input.limit();
        if self.used > MAX_BYTES { Err(too_large()) } else { Ok(text) }
    }
}

fn unreadable(error: &io::Error) -> TopologyError {
    TopologyError::new(format!("cannot be read: {error}"))
}

fn too_large() -> TopologyError {
    TopologyError::new(format!("the input is larger than the limit of {} MiB", MAX_BYTES >> 20))
}

/// Names the cause, where parsing would only say that there are no nodes.
fn check_is_text(sample: &[u8]) -> Result<()> {
    if COMPRESSED.iter().any(|magic| sample.starts_with(magic)) {
        return Err(TopologyError::new("this is a compressed file; unpack it first"));
    }
    let binary = sample.iter().filter(|&&byte| byte < b'\t').count();
    if binary * 4 > sample.len() {
        return Err(TopologyError::new(
            "this is not a text file in UTF-8, or in UTF-16 with a byte-order mark",
        ));
    }
    Ok(())
}

pub(super) struct RawLine<'a> {
    pub(super) number: usize,
    pub(super) text: &'a [u8],
    /// Whether a line end follows it.
    pub(super) ended: bool,
}

/// The lines that are not empty. They end in LF, CRLF, CR, or the CR CR LF of a terminal's log.
pub(super) fn lines(mut rest: &[u8]) -> impl Iterator<Item = RawLine<'_>> {
    let mut number = 0;
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let length = rest.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (text, end) = rest.split_at(length.unwrap_or(rest.len()));
            rest = match end {
                [b'\r', b'\r', b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..] | [_, rest @ ..] => {
                    rest
                }
                [] => end,
            };
            number += 1;
            if !text.is_empty() {
                return Some(RawLine { number, text, ended: length.is_some() });
            }
        }
        None
    })
}
