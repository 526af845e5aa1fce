//! Turns a file or a stream into lines, within the limit on size.

use std::fs::File;
use std::io::{self, Read, Take};
use std::path::Path;

use super::Result;
use crate::topology::TopologyError;
use crate::topology::limits::MAX_BYTES;

/// How much is looked at to tell what kind of file it is.
const SAMPLE_BYTES: u64 = 256;
/// How gzip, xz, Zstandard, zip and bzip2 files begin.
const COMPRESSED: [&[u8]; 5] =
    [b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh9"];

/// Counts the bytes of all files against one limit.
#[derive(Default)]
pub(super) struct Budget {
    used: u64,
}

impl Budget {
    pub(super) fn read_file(&mut self, path: &Path) -> Result<Vec<u8>> {
        let file = File::open(path).map_err(|error| unreadable(&error))?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_BYTES - self.used) {
            return Err(too_large());
        }
        self.read(file)
    }

    /// Reads to the end. UTF-16 becomes UTF-8, and any other bytes stay as they are.
    pub(super) fn read(&mut self, input: impl Read) -> Result<Vec<u8>> {
        let mut input = input.take(MAX_BYTES - self.used + 1);
        let mut bytes = Vec::new();
        let sample = input.by_ref().take(SAMPLE_BYTES).read_to_end(&mut bytes);
        let more = sample.map_err(|error| unreadable(&error))? as u64 == SAMPLE_BYTES;
        let utf16 = utf16_byte_order(&bytes);
        if utf16.is_none() {
            check_is_text(&bytes)?;
        }
        // A terminal that has signalled the end would wait for another.
        if more {
            read_rest(&mut input, &mut bytes).map_err(|error| unreadable(&error))?;
        }
        if input.limit() == 0 {
            return Err(too_large());
        }
        self.used += bytes.len() as u64;
        Ok(match utf16 {
            Some(unit) => decode_utf16(&bytes, unit),
            None => bytes,
        })
    }
}

/// As `read_to_end`, whose last doubling would reserve twice the limit.
fn read_rest(input: &mut Take<impl Read>, bytes: &mut Vec<u8>) -> io::Result<()> {
    loop {
        let step = input.limit().min(bytes.len() as u64);
        // The spare byte lets `read_to_end` see the end without growing.
        bytes.try_reserve_exact(step as usize + 1)?;
        let count = input.by_ref().take(step).read_to_end(bytes)? as u64;
        if count < step || input.limit() == 0 {
            return Ok(());
        }
    }
}

fn unreadable(error: &io::Error) -> TopologyError {
    TopologyError::new(format!("cannot be read: {error}"))
}

fn too_large() -> TopologyError {
    TopologyError::new(format!("the input is larger than the limit of {} MiB", MAX_BYTES >> 20))
}

fn check_is_text(sample: &[u8]) -> Result<()> {
    if COMPRESSED.iter().any(|magic| sample.starts_with(magic)) {
        return Err(TopologyError::new("this is a compressed file; unpack it first"));
    }
    let binary = sample.iter().filter(|&&byte| byte < b'\t').count();
    if binary * 4 > sample.len() {
        return Err(TopologyError::new("this is not a text file in ASCII, UTF-8 or UTF-16"));
    }
    Ok(())
}

fn utf16_byte_order(sample: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match sample {
        // The mark of UTF-32 starts like that of UTF-16.
        [0xff, 0xfe, 0, 0, ..] => None,
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Vec<u8> {
    let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
    let characters = char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER));
    characters.collect::<String>().into_bytes()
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
