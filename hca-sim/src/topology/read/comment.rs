//! Reads what follows `#` on a node's line or a port's line, where ibnetdiscover keeps
//! descriptions, LIDs and rates. In a hand-written file it may also be just a comment.

use mad_core::wire::Lid;

use super::cursor::Cursor;
use super::port_rate::{Enabled, Mask, PortRate};
use crate::topology::error::{Result, TopologyError};
use crate::topology::limits::MAX_LMC;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) lid: Lid,
    pub(super) lmc: u8,
}

#[derive(Default)]
pub(super) struct NodeComment<'a> {
    pub(super) description: Option<&'a [u8]>,
    pub(super) enhanced_port0: bool,
    pub(super) address: Address,
}

/// Reads `"description" enhanced port 0 lid 6 lmc 0`. Old versions print no quotes.
pub(super) fn node_comment(mut cursor: Cursor<'_>) -> Result<NodeComment<'_>> {
    let mut comment = NodeComment::default();
    if cursor.is_at_quote() {
        comment.description = Some(cursor.description().ok_or_else(unclosed)?);
    } else {
        let start = cursor.rest();
        while !cursor.is_at_end() && !is_at_port0(cursor) {
            let offset = start.len() - cursor.rest().len();
            comment.description = Some(&start[..offset + cursor.word().len()]);
        }
    }
    while !cursor.is_at_end() {
        if cursor.eat_words(&["enhanced", "port", "0"]) {
            comment.enhanced_port0 = true;
        } else if is_at_number(cursor, "lid") || is_at_number(cursor, "lmc") {
            read_address(&mut cursor, &mut comment.address)?;
        } else {
            cursor.word();
        }
    }
    Ok(comment)
}

fn is_at_port0(mut cursor: Cursor<'_>) -> bool {
    is_at_number(cursor, "lid") || is_at_number(cursor, "lmc") || {
        let _ = cursor.eat_word("base") || cursor.eat_word("enhanced");
        cursor.eat_words(&["port", "0"])
    }
}

#[inline]
fn is_at_number(mut cursor: Cursor<'_>, label: &str) -> bool {
    cursor.eat_word(label) && cursor.is_at_digit()
}

fn read_address(cursor: &mut Cursor<'_>, address: &mut Address) -> Result<()> {
    if cursor.eat_word("lid") {
        address.lid = Lid::new(cursor.integer("a LID up to 65535")?);
    }
    if cursor.eat_word("lmc") {
        let start = *cursor;
        address.lmc = cursor.decimal("an LMC up to 7")?;
        if address.lmc > MAX_LMC {
            return Err(start.expected("an LMC up to 7"));
        }
    }
    Ok(())
}

fn unclosed() -> TopologyError {
    TopologyError::new("the description has no closing quote")
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct PortDetails {
    pub(super) address: Option<Address>,
    pub(super) peer_lid: Option<Lid>,
    pub(super) rate: PortRate,
    pub(super) vl_capability: Option<u8>,
}

/// Reads the rest of a port's line: `w=2 # lid 4 lmc 0 "peer" lid 6 4xEDR s=4 w=2 v=4`.
///
/// In a line that ibnetdiscover may have `dumped`, a damaged comment is an error.
pub(super) fn port_details(mut cursor: Cursor<'_>, dumped: bool) -> Result<PortDetails> {
    let mut details = PortDetails::default();
    let mut enabled = Enabled::default();
    let mut printed = None;
    while !cursor.is_at_end() && !cursor.eat("#") {
        if cursor.is_at_digit() {
            printed = Some(PortRate::parse(cursor.word())?);
        } else if !read_option(&mut cursor, &mut enabled, &mut details)? {
            return Err(cursor.expected("w=, s=, e=, a rate or a # comment"));
        }
    }

    let mut described = false;
    while !cursor.is_at_end() {
        if cursor.is_at_quote() && !described {
            described = true;
            if cursor.description().is_none() && dumped {
                return Err(unclosed());
            }
        } else if is_at_number(cursor, "lid") {
            let mut address = Address::default();
            read_address(&mut cursor, &mut address)?;
            let has_rate = cursor.is_at_digit() || cursor.rest().starts_with(b"??");
            if has_rate {
                printed = Some(PortRate::parse(cursor.word())?);
            }
            if described || has_rate {
                details.peer_lid = Some(address.lid);
            } else {
                details.address = Some(address);
            }
        } else if (printed.is_some() && !cursor.rest().starts_with(b"v="))
            || !read_option(&mut cursor, &mut enabled, &mut details)?
        {
            let word = cursor.word();
            if dumped && word == b"lid" {
                return Err(cursor.expected("a LID"));
            }
            if printed.is_none() && word.first().is_some_and(u8::is_ascii_digit) {
                printed = PortRate::parse(word).ok();
            }
        }
    }
    details.rate = printed.unwrap_or(PortRate::Enabled(enabled));
    Ok(details)
}

/// Reads an option if one comes next.
fn read_option(
    cursor: &mut Cursor<'_>,
    enabled: &mut Enabled,
    details: &mut PortDetails,
) -> Result<bool> {
    let mut ahead = *cursor;
    let mask = match ahead.take_while(u8::is_ascii_alphabetic) {
        b"w" => Some(Mask::Width),
        b"s" => Some(Mask::Speed),
        b"e" => Some(Mask::ExtendedSpeed),
        b"v" => None,
        _ => return Ok(false),
    };
    if !ahead.eat("=") {
        return Ok(false);
    }
    let value = ahead.integer("a number")?;
    match mask {
        Some(mask) => enabled.set(mask, value)?,
        // A port that reports none has 0.
        None => {
            details.vl_capability = Some(value.try_into().unwrap_or(u8::MAX)).filter(|&it| it != 0);
        }
    }
    ahead.eat(",");
    *cursor = ahead;
    Ok(true)
}
