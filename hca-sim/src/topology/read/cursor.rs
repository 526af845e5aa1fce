//! Scans one line. It works on bytes, since a description need not be UTF-8.

use crate::topology::error::{Result, TopologyError};
use crate::topology::limits::MAX_NAME_BYTES;
use crate::topology::text::{excerpt, hexadecimal};

pub(super) const PORT_NUMBER: &str = "a port number up to 254";

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        let mut cursor = Self { rest: text };
        cursor.advance(0);
        cursor
    }

    /// What is left. It never starts with a space.
    pub(super) fn rest(self) -> &'a [u8] {
        self.rest
    }

    pub(super) fn is_at_end(self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn is_at_quote(self) -> bool {
        quote_length(self.rest) > 0
    }

    pub(super) fn is_at_digit(self) -> bool {
        self.rest.first().is_some_and(u8::is_ascii_digit)
    }

    #[inline]
    fn advance(&mut self, length: usize) -> &'a [u8] {
        let (taken, mut rest) = self.rest.split_at(length);
        while let length @ 1.. = space_length(rest) {
            rest = &rest[length..];
        }
        self.rest = rest;
        taken
    }

    #[inline]
    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.rest.starts_with(token.as_bytes());
        if found {
            self.advance(token.len());
        }
        found
    }

    #[inline]
    pub(super) fn eat_word(&mut self, word: &str) -> bool {
        let after = self.rest.strip_prefix(word.as_bytes());
        after.is_some_and(|after| after.is_empty() || space_length(after) > 0) && self.eat(word)
    }

    /// Takes these words if they all come next, however they are spaced.
    pub(super) fn eat_words(&mut self, words: &[&str]) -> bool {
        let mut ahead = *self;
        let found = words.iter().all(|word| ahead.eat_word(word));
        if found {
            *self = ahead;
        }
        found
    }

    #[inline]
    pub(super) fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub(super) fn expected(self, what: &str) -> TopologyError {
        TopologyError::new(match self.rest {
            [] => format!("expected {what}, but the line ends"),
            _ => format!("expected {what}, found `{}`", excerpt({ self }.word())),
        })
    }

    pub(super) fn take_while(&mut self, wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
        self.advance(self.rest.iter().take_while(|byte| wanted(byte)).count())
    }

    /// Everything up to the next space.
    pub(super) fn word(&mut self) -> &'a [u8] {
        let mut length = self.rest.iter().take_while(|byte| byte.is_ascii_graphic()).count();
        while length < self.rest.len() && space_length(&self.rest[length..]) == 0 {
            length += character_length(&self.rest[length..]);
        }
        self.advance(length)
    }

    pub(super) fn decimal<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T> {
        let start = *self;
        let value = digits(self.take_while(u8::is_ascii_digit), 10);
        value.and_then(|value| value.try_into().ok()).ok_or_else(|| start.expected(what))
    }

    /// A number as C writes it, which is how ibsim reads it.
    pub(super) fn integer<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T> {
        let start = *self;
        let value = match self.take_while(u8::is_ascii_alphanumeric) {
            [b'0', b'x' | b'X', rest @ ..] => digits(rest, 16),
            octal @ [b'0', ..] => digits(octal, 8),
            decimal => digits(decimal, 10),
        };
        value.and_then(|value| value.try_into().ok()).ok_or_else(|| start.expected(what))
    }

    /// A hexadecimal number, with or without `0x`.
    pub(super) fn hexadecimal(&mut self, what: &str) -> Result<u64> {
        let start = *self;
        let text = self.take_while(u8::is_ascii_alphanumeric);
        hexadecimal(text.strip_prefix(b"0x").unwrap_or(text)).ok_or_else(|| start.expected(what))
    }

    /// Text in double quotes, up to the first closing one.
    pub(super) fn quoted(&mut self, what: &str) -> Result<&'a [u8]> {
        if !self.is_at_quote() {
            return Err(self.expected(&format!("{what} in double quotes")));
        }
        self.close_quote(false)
            .ok_or_else(|| TopologyError::new(format!("{what} has no closing quote")))
    }

    /// Like [`Cursor::quoted`], within the limit on names.
    pub(super) fn name(&mut self, what: &str) -> Result<&'a [u8]> {
        let name = self.quoted(what)?;
        if name.len() > MAX_NAME_BYTES {
            let cause = format!("{what} is longer than the limit of {MAX_NAME_BYTES} bytes");
            return Err(TopologyError::new(cause));
        }
        Ok(name)
    }

    /// Text from this quote to the line's last, as ibnetdiscover does not escape the ones between.
    pub(super) fn description(&mut self) -> Option<&'a [u8]> {
        self.close_quote(true)
    }

    fn close_quote(&mut self, last: bool) -> Option<&'a [u8]> {
        let (opening, inside) = self.rest.split_at(quote_length(self.rest));
        // A quote of another style than the opening one belongs to the text, if it can.
        let end = match opening {
            [b'"'] => search(inside, last, |at| inside[at] == b'"'),
            [_] => {
                search(inside, last, |at| inside[at] != b'"' && quote_length(&inside[at..]) == 1)
            }
            _ => search(inside, last, |at| quote_length(&inside[at..]) > 1),
        };
        let any_quote = |at: usize| inside[at] == b'"' || quote_length(&inside[at..]) > 1;
        let end = end.or_else(|| search(inside, last, any_quote))?;
        self.advance(opening.len() + end + quote_length(&inside[end..]));
        Some(&inside[..end])
    }
}

fn search(text: &[u8], backwards: bool, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let mut found = (0..text.len()).filter(|&at| fits(at));
    if backwards { found.next_back() } else { found.next() }
}

#[inline]
fn digits(text: &[u8], radix: u32) -> Option<u64> {
    text.first()?;
    text.iter().try_fold(0u64, |value, &digit| {
        value.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
    })
}

/// The length of the UTF-8 sequence at the start, or 1.
fn character_length(text: &[u8]) -> usize {
    match text {
        [0xc2..=0xdf, 0x80..=0xbf, ..] => 2,
        [0xe0..=0xef, 0x80..=0xbf, 0x80..=0xbf, ..] => 3,
        [0xf0..=0xf4, 0x80..=0xbf, 0x80..=0xbf, 0x80..=0xbf, ..] => 4,
        _ => 1,
    }
}

/// Spaces include no-break and zero-width ones, a byte-order mark, and DOS's end of file.
#[inline]
fn space_length(text: &[u8]) -> usize {
    match text {
        [b'!'..=b'~', ..] => 0,
        [b' ' | b'\t' | 0x0b | 0x0c | 0x1a | 0xa0, ..] => 1,
        [0xc2, 0xa0, ..] => 2,
        [0xe2, 0x80, 0x80..=0x8b | 0xaf, ..] | [0xe3, 0x80, 0x80, ..] | [0xef, 0xbb, 0xbf, ..] => 3,
        _ => 0,
    }
}

/// Double quotes are straight, or curly in UTF-8 or Windows-1252. WordPress also makes primes.
pub(super) fn quote_length(text: &[u8]) -> usize {
    match text {
        [b'"' | 0x93 | 0x94, ..] => 1,
        [0xe2, 0x80, 0x9c..=0x9e | 0xb3, ..] => 3,
        _ => 0,
    }
}
