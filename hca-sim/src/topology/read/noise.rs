//! Undoes what terminals, web pages and mail do to a line, and spots damaged topology.

use std::borrow::Cow;

use anstream::adapter::StripBytes;
use bstr::ByteSlice;

use super::cursor::{Cursor, quote_length};
use crate::topology::LinkRate;
use crate::topology::node::parse_id;

const ESCAPE: u8 = 0x1b;

/// Drops terminal codes and NULs, and restores spaces if all of them were made no-break.
pub(super) fn clean(line: &[u8]) -> Cow<'_, [u8]> {
    let mut line = Cow::Borrowed(line);
    if line.contains(&ESCAPE) || line.contains(&0) {
        line = without_terminal_codes(&line).into();
    }
    if !line.is_ascii() {
        let no_break: &[u8] = if str::from_utf8(&line).is_ok() { b"\xc2\xa0" } else { b"\xa0" };
        let opens = |at: &usize| line[*at] == b'\'' || quote_length(&line[*at..]) > 0;
        let before_quotes = &line[..(0..line.len()).find(opens).unwrap_or(line.len())];
        // If the line still has an ordinary space, its no-break ones were there from the start.
        if before_quotes.contains_str(no_break) && !unquote(&line).trim_ascii().contains(&b' ') {
            line = line.replace(no_break, " ").into();
        }
    }
    line
}

/// Bytes that are not UTF-8 go round the stripper, which would drop them.
fn without_terminal_codes(line: &[u8]) -> Vec<u8> {
    let (mut stripper, mut plain) = (StripBytes::new(), Vec::new());
    for chunk in line.utf8_chunks() {
        plain.extend(stripper.strip_next(chunk.valid().as_bytes()).flatten());
        plain.extend(chunk.invalid());
    }
    plain
}

/// Drops indentation and mail quoting.
pub(super) fn unquote(line: &[u8]) -> &[u8] {
    let mut cursor = Cursor::new(line);
    while cursor.eat(">") {}
    cursor.rest()
}

/// Where a message from libibmad or libibnetdisc starts. It can land in the middle of a line.
pub(super) fn diagnostic_start(line: &[u8]) -> Option<usize> {
    ["ibwarn: [", "src/query_smp.c:", "src/ibnetdisc.c:"]
        .into_iter()
        .filter_map(|marker| line.find(marker))
        .min()
}

/// Whether it is a code fence, or a shell prompt that runs a program to show a topology.
pub(super) fn is_prompt_or_fence(line: &[u8]) -> bool {
    if line.starts_with(b"```") || line.starts_with(b"~~~") {
        return true;
    }
    // A quote that comes first means that the `#` starts a comment, and ends no prompt.
    let prompt_end = line.iter().position(|byte| b"$#%>\"".contains(byte));
    prompt_end.is_some_and(|at| {
        let (prompt, command) = (&line[..at], Cursor::new(&line[at + 1..]));
        let is_user = prompt.contains(&b'@') && !prompt.starts_with(b"@");
        let runs = ["ibnetdiscover", "sudo", "cat"].iter().any(|name| { command }.eat_word(name));
        line[at] != b'"' && !looks_like_topology(prompt) && (is_user || runs || line[at] == b'$')
    })
}

/// Whether a line that is none of the known ones could be one of them, damaged or wrapped.
pub(super) fn looks_like_topology(line: &[u8]) -> bool {
    let names_a_port = (0..line.len()).any(|at| {
        let length = quote_length(&line[at..]);
        length > 0 && {
            let inside = &line[at + length..];
            let mut after = Cursor::new(inside);
            inside.get(..18).and_then(parse_id).is_some() || (after.eat("[") && after.is_at_digit())
        }
    });
    names_a_port || is_like_a_header(line) || is_like_a_setting(line) || has_topology_words(line)
}

/// `Swich 8 "name"`
fn is_like_a_header(line: &[u8]) -> bool {
    let mut cursor = Cursor::new(line);
    cursor.take_while(u8::is_ascii_alphabetic);
    !cursor.take_while(u8::is_ascii_digit).is_empty() && cursor.is_at_quote()
}

/// `cagiud=0x1`
fn is_like_a_setting(line: &[u8]) -> bool {
    let mut cursor = Cursor::new(line);
    !cursor.take_while(u8::is_ascii_lowercase).is_empty() && cursor.eat("=") && cursor.is_at_digit()
}

/// The end of a wrapped line, or a row of `-p` that has lost its start.
fn has_topology_words(line: &[u8]) -> bool {
    let mut cursor = Cursor::new(line);
    let mut previous: &[u8] = b"";
    while !cursor.is_at_end() {
        let word = cursor.word();
        let is_number = |word: &[u8]| word.iter().all(u8::is_ascii_digit);
        let is_guid = |word: &[u8]| word.len() == 18 && word.starts_with(b"0x");
        let starts_with_digit = word.first().is_some_and(u8::is_ascii_digit);
        if (is_number(previous) && LinkRate::from_bytes(word).is_some())
            || (previous == b"lmc" && is_number(word))
            || (is_guid(previous) && starts_with_digit && word.ends_with(b"x"))
        {
            return true;
        }
        previous = word;
    }
    false
}
