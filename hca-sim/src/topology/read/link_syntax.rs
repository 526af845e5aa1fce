//! Reads the lines of iblinkinfo, with and without `--line`, and of OpenSM's `opensm-subnet.lst`.

use bstr::ByteSlice;
use mad_core::wire::{Guid, Lid, NodeType};

use super::cursor::{Cursor, PORT_NUMBER, quote_length};
use super::port_rate::PortRate;
use crate::topology::error::{Result, TopologyError};
use crate::topology::limits::MAX_NAME_BYTES;
use crate::topology::{LinkSpeed, LinkWidth};

/// The speeds as iblinkinfo and as OpenSM print them, in Gb/s.
const SPEEDS: [(LinkSpeed, [&str; 2]); 9] = [
    (LinkSpeed::Sdr, ["2.5", "2.5"]),
    (LinkSpeed::Ddr, ["5.0", "5"]),
    (LinkSpeed::Qdr, ["10.0", "10"]),
    (LinkSpeed::Fdr10, ["(FDR10)", "FDR10"]),
    (LinkSpeed::Fdr, ["14.0625", "14"]),
    (LinkSpeed::Edr, ["25.78125", "25"]),
    (LinkSpeed::Hdr, ["53.125", "50"]),
    (LinkSpeed::Ndr, ["106.25", "100"]),
    (LinkSpeed::Xdr, ["212.5", "200"]),
];

/// `Switch: 0x... description:` or `CA: description:`
pub(super) struct Heading {
    pub(super) kind: NodeType,
    pub(super) guid: Option<Guid>,
    pub(super) description: Vec<u8>,
}

/// A port, with as much as its line says.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub(super) guid: Option<Guid>,
    pub(super) lid: Lid,
    pub(super) number: u8,
    pub(super) description: Option<Vec<u8>>,
}

/// What only OpenSM's list says of a port's node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) kind: NodeType,
    pub(super) port_count: u8,
    pub(super) guid: Guid,
    pub(super) system_guid: Guid,
    pub(super) vendor_id: u32,
    pub(super) device_id: u16,
}

#[derive(PartialEq, Eq)]
pub(super) struct LinkRow {
    pub(super) near: End,
    pub(super) far: Option<End>,
    pub(super) identity: Option<Identity>,
    pub(super) has_manager: bool,
    pub(super) rate: PortRate,
    /// What both ends support, where that is more than the link runs at.
    pub(super) could_be: (Option<LinkWidth>, Option<LinkSpeed>),
}

fn description(text: &[u8]) -> Result<Vec<u8>> {
    if text.len() > MAX_NAME_BYTES {
        let cause = format!("a description is longer than the limit of {MAX_NAME_BYTES} bytes");
        return Err(TopologyError::new(cause));
    }
    // `--line` pads it, and the spaces may have been made no-break ones since.
    Ok(text.replace("\u{a0}", " ").trim_ascii().into())
}

/// The first width and the last speed among some words: FDR10 follows QDR's figure.
fn rate(text: &[u8]) -> (Option<LinkWidth>, Option<LinkSpeed>) {
    let (mut cursor, mut width, mut speed) = (Cursor::new(text), None, None);
    while !cursor.is_at_end() {
        let word = cursor.word();
        width = width.or(LinkWidth::split_from(word).map(|(width, _)| width));
        let named =
            SPEEDS.iter().find(|(_, names)| names.iter().any(|name| name.as_bytes() == word));
        speed = named.map(|it| it.0).or(speed);
    }
    (width, speed)
}

/// `None` if the text after the kind of node is not a heading's.
pub(super) fn heading(kind: NodeType, rest: &[u8]) -> Option<Result<Heading>> {
    let mut cursor = Cursor::new(rest.strip_prefix(b":")?.trim_ascii_end().strip_suffix(b":")?);
    let guid = match kind {
        NodeType::SWITCH => Some(Guid::new(cursor.hexadecimal("a GUID").ok()?)),
        _ => None,
    };
    Some(description(cursor.rest()).map(|description| Heading { kind, guid, description }))
}

pub(super) fn is_iblinkinfo_row(cursor: Cursor<'_>) -> bool {
    cursor.is_at_digit()
        && (cursor.rest().contains_str("==(") || cursor.rest().contains_str("[  ]"))
}

fn optional_guid(cursor: &mut Cursor<'_>) -> Result<Option<Guid>> {
    let has_guid = cursor.rest().starts_with(b"0x");
    has_guid.then(|| cursor.hexadecimal("a port GUID").map(Guid::new)).transpose()
}

/// `3 1[  ]`. The brackets have the number on a chassis's front panel.
fn address(cursor: &mut Cursor<'_>, guid: Option<Guid>) -> Result<End> {
    let (lid, number) =
        (Lid::new(cursor.decimal("a LID up to 65535")?), cursor.decimal(PORT_NUMBER)?);
    cursor.expect("[")?;
    cursor.take_while(u8::is_ascii_digit);
    cursor.expect("]")?;
    Ok(End { guid, lid, number, description: None })
}

fn quoted(cursor: &mut Cursor<'_>) -> Result<Vec<u8>> {
    let text = cursor.is_at_quote().then(|| cursor.description()).flatten();
    description(text.ok_or_else(|| cursor.expected("a description in double quotes"))?)
}

/// `[GUID] ["near"] LID PORT[  ] ==( 4X 10.0 Gbps Active/ LinkUp)==> [GUID] LID PORT[  ] "far" ( )`
pub(super) fn iblinkinfo_row(text: &[u8]) -> Result<LinkRow> {
    let missing = |part| TopologyError::new(format!("expected `{part}`, but the line ends"));
    let (before, rest) = text.split_once_str("==(").ok_or_else(|| missing("==("))?;
    let (link, after) = rest.split_once_str("==>").ok_or_else(|| missing("==>"))?;

    let mut cursor = Cursor::new(before);
    let guid = optional_guid(&mut cursor)?;
    let own = cursor.is_at_quote().then(|| quoted(&mut cursor)).transpose()?;
    let near = End { description: own, ..address(&mut cursor, guid)? };

    let mut cursor = Cursor::new(after);
    let (far, could_be) = if cursor.is_at_digit() {
        let guid = optional_guid(&mut cursor)?;
        let far = address(&mut cursor, guid)?;
        let description = Some(quoted(&mut cursor)?);
        cursor.expect("(")?;
        let note = cursor.rest().trim_ascii_end().strip_suffix(b")").ok_or_else(|| missing(")"))?;
        (Some(End { description, ..far }), rate(note))
    } else if cursor.rest().trim_ascii_end().ends_with(b")") || quote_length(cursor.rest()) > 0 {
        // The link is down, or its far end did not answer.
        (None, (None, None))
    } else {
        return Err(cursor.expected("the far end of the link"));
    };
    let (width, speed) = rate(link);
    let rate = PortRate::Printed(width, speed);
    Ok(LinkRow { near, far, identity: None, has_manager: false, rate, could_be })
}

pub(super) fn is_opensm_row(mut cursor: Cursor<'_>) -> bool {
    cursor.eat("{") && ["SW", "CA", "Rt"].iter().any(|kind| cursor.eat(kind))
}

fn field<T: TryFrom<u64>>(cursor: &mut Cursor<'_>, label: &str) -> Result<T> {
    cursor.expect(label)?;
    let (start, what) = (*cursor, format!("a hexadecimal number after `{label}`"));
    cursor.hexadecimal(&what)?.try_into().map_err(|_| start.expected(&format!("a smaller {label}")))
}

/// `{ CA-SM Ports:01 SystemGUID:... {description} LID:0001 PN:01 }`
fn opensm_end(cursor: &mut Cursor<'_>) -> Result<(End, Identity, bool)> {
    cursor.expect("{")?;
    let kinds =
        [("SW", NodeType::SWITCH), ("CA", NodeType::CHANNEL_ADAPTER), ("Rt", NodeType::ROUTER)];
    let kind = kinds.into_iter().find(|(name, _)| cursor.eat(name));
    let (_, kind) = kind.ok_or_else(|| cursor.expected("SW, CA or Rt"))?;
    let has_manager = cursor.eat("-SM");
    let port_count = field(cursor, "Ports:")?;
    let system_guid = Guid::new(field(cursor, "SystemGUID:")?);
    let (guid, port_guid) = (Guid::new(field(cursor, "NodeGUID:")?), field(cursor, "PortGUID:")?);
    let (vendor_id, device_id) = (field(cursor, "VenID:")?, field::<u32>(cursor, "DevID:")?);
    // For the far end, OpenSM swaps its bytes as if it had 32 bits.
    let device_id = u16::try_from(device_id).unwrap_or((device_id >> 16) as u16);
    field::<u32>(cursor, "Rev:")?;
    cursor.expect("{")?;
    let rest = cursor.rest();
    let is_closing = |&at: &usize| Cursor::new(&rest[at + 1..]).eat("LID:");
    let closing = rest.find_iter("}").find(is_closing);
    let closing =
        closing.ok_or_else(|| TopologyError::new("the description has no closing brace"))?;
    *cursor = Cursor::new(&rest[closing + 1..]);
    let (lid, number) = (Lid::new(field(cursor, "LID:")?), field(cursor, "PN:")?);
    cursor.expect("}")?;
    let description = Some(description(&rest[..closing])?);
    let end = End { guid: Some(Guid::new(port_guid)), lid, number, description };
    Ok((end, Identity { kind, port_count, guid, system_guid, vendor_id, device_id }, has_manager))
}

/// `{ NEAR } { FAR } PHY=4x LOG=ACT SPD=25`
pub(super) fn opensm_row(mut cursor: Cursor<'_>) -> Result<LinkRow> {
    let ((near, identity, has_manager), (far, ..)) =
        (opensm_end(&mut cursor)?, opensm_end(&mut cursor)?);
    let mut value = |label| cursor.expect(label).map(|()| cursor.word());
    let (width, _, speed) = (value("PHY=")?, value("LOG=")?, value("SPD=")?);
    if rate(speed).1.is_none() && speed != b"??" {
        return Err(Cursor::new(speed).expected("a speed after `SPD=`"));
    }
    let rate = PortRate::Printed(rate(width).0, rate(speed).1);
    Ok(LinkRow {
        near,
        far: Some(far),
        identity: Some(identity),
        has_manager,
        rate,
        could_be: (None, None),
    })
}
