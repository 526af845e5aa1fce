//! Reads the rows of `ibnetdiscover -p` and the progress lines of `ibnetdiscover -s`.

use bstr::ByteSlice;
use mad_core::wire::{Guid, Lid, NodeType};

use super::cursor::{Cursor, PORT_NUMBER};
use super::port_rate::PortRate;
use crate::topology::error::{Result, TopologyError};
use crate::topology::limits::MAX_NAME_BYTES;

/// What stands between the two descriptions in a row.
const SEPARATOR: &[u8] = b"' - '";
/// Protocol: a directed route has up to 63 hops after its leading 0.
const MAX_PATH_LENGTH: usize = 64;

/// `CA 106 1 0x00117500006f39e6`
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct End {
    pub(super) kind: NodeType,
    pub(super) lid: Lid,
    pub(super) number: u8,
    pub(super) guid: Guid,
}

/// `END 4x QDR - END ( 'near' - 'far' )`, or `END 4x SDR 'near'` for a port with no link.
#[derive(PartialEq, Eq)]
pub(super) struct Row {
    pub(super) near: End,
    pub(super) rate: PortRate,
    pub(super) far: Option<End>,
    /// From the first quote to the last. Either description may hold the separator.
    pub(super) descriptions: Vec<u8>,
}

impl Row {
    /// The near description: the one that the far end's row, which swaps the two, agrees with.
    pub(super) fn description(&self, reverse: &Self) -> Option<&[u8]> {
        let text = &self.descriptions;
        (0..text.len()).find_map(|at| {
            let far = text[at..].strip_prefix(SEPARATOR)?;
            let near = reverse.descriptions.strip_prefix(far)?.strip_prefix(SEPARATOR)?;
            (near == &text[..at]).then_some(&text[..at])
        })
    }
}

/// `DR path slid 0; dlid 0; 0,1,7 -> new Switch {guid} portnum 0 ...`
pub(super) struct DrPath {
    /// The ports by which the route leaves each node.
    pub(super) path: Vec<u8>,
    pub(super) kind: NodeType,
    pub(super) node_guid: Guid,
    pub(super) number: u8,
}

/// Tells a row from `CA 2 "name"` and from prose. The cursor is after the keyword.
pub(super) fn is_row(mut cursor: Cursor<'_>, keyword: &[u8]) -> bool {
    let has_lid = !cursor.take_while(u8::is_ascii_digit).is_empty();
    (has_lid || cursor.is_at_end()) && (keyword == b"SW" || !cursor.is_at_quote())
}

pub(super) fn row(mut cursor: Cursor<'_>) -> Result<Row> {
    let near = end(&mut cursor)?;
    let rate = [cursor.word(), cursor.word()].concat();
    let is_linked = cursor.eat("-") || cursor.eat("\u{2013}");
    let far = is_linked.then(|| end(&mut cursor)).transpose()?;
    let rate = PortRate::parse(&rate)?;
    if is_linked {
        cursor.expect("(")?;
    }

    let mut text = cursor.rest().to_vec();
    if !text.starts_with(b"'") {
        for (curly, plain) in [("\u{2018}", b'\''), ("\u{2019}", b'\''), ("\u{2032}", b'\'')] {
            text = text.replace(curly, [plain]);
        }
        text = text.replace("\u{2013}", "-");
    }
    let inside = text.strip_prefix(b"'").ok_or_else(|| cursor.expected("a quoted description"))?;
    let closing = inside.iter().rposition(|&byte| byte == b'\'');
    let closing =
        closing.ok_or_else(|| TopologyError::new("the description has no closing quote"))?;
    let mut after = Cursor::new(&inside[closing + 1..]);
    if is_linked {
        after.expect(")")?;
    }
    if !after.is_at_end() {
        return Err(after.expected("the end of the line"));
    }
    let mut descriptions = inside[..closing].to_vec();
    if descriptions.len() > 2 * MAX_NAME_BYTES {
        let cause = format!("a description is longer than the limit of {MAX_NAME_BYTES} bytes");
        return Err(TopologyError::new(cause));
    }
    if is_linked && !descriptions.contains_str(SEPARATOR) {
        descriptions = descriptions.replace("\u{a0}", " ");
    }
    Ok(Row { near, rate, far, descriptions })
}

fn end(cursor: &mut Cursor<'_>) -> Result<End> {
    let start = *cursor;
    let kind = match cursor.word() {
        b"CA" => NodeType::CHANNEL_ADAPTER,
        b"SW" => NodeType::SWITCH,
        b"RT" => NodeType::ROUTER,
        _ => return Err(start.expected("CA, SW or RT")),
    };
    let lid = Lid::new(cursor.decimal("a LID up to 65535")?);
    let number = cursor.decimal(PORT_NUMBER)?;
    Ok(End { kind, lid, number, guid: Guid::new(cursor.hexadecimal("a port GUID")?) })
}

/// The cursor is after `DR path`.
pub(super) fn dr_path(mut cursor: Cursor<'_>) -> Result<DrPath> {
    for label in ["slid", "dlid"] {
        if cursor.eat(label) {
            cursor.decimal::<u16>("a LID")?;
            cursor.expect(";")?;
        }
    }
    cursor.expect("0")?;
    let mut path = Vec::new();
    while path.len() < MAX_PATH_LENGTH && cursor.eat(",") {
        path.push(cursor.decimal(PORT_NUMBER)?);
    }
    cursor.expect("->")?;
    if !(cursor.eat("new") || cursor.eat("known")) {
        return Err(cursor.expected("`new` or `known`"));
    }
    let kind = if cursor.eat_words(&["Channel", "Adapter"]) {
        NodeType::CHANNEL_ADAPTER
    } else if cursor.eat("Switch") {
        NodeType::SWITCH
    } else if cursor.eat("Router") {
        NodeType::ROUTER
    } else {
        return Err(cursor.expected("Channel Adapter, Switch or Router"));
    };
    cursor.expect("{")?;
    let node_guid = Guid::new(cursor.hexadecimal("a node GUID")?);
    cursor.expect("}")?;
    cursor.expect("portnum")?;
    let number = cursor.decimal(PORT_NUMBER)?;
    cursor.expect("lid")?;
    Ok(DrPath { path, kind, node_guid, number })
}
