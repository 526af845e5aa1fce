//! Says what one line states, knowing nothing of the lines around it.

use mad_core::wire::{Guid, NodeDescription, NodeType};

use super::comment::{NodeComment, PortDetails, node_comment, port_details};
use super::cursor::Cursor;
use super::port_rate::Mask;
use super::report_syntax::{self, Row, Visit};
use super::{Result, noise};
use crate::topology::TopologyError;
use crate::topology::node::parse_id;
use crate::topology::text::hexadecimal;

pub(super) const PORT_NUMBER: &str = "a port number up to 254";

pub(super) enum Line<'a> {
    /// A comment, a chassis heading, a prompt and the like.
    Nothing,
    /// Text that has no place in a topology, and does not look like one.
    Stray,
    /// `# Initiated from node ...`
    Origin(Guid),
    /// `# nodedesc ...`, which our writer adds for a description that is not text.
    ExactDescription(NodeDescription),
    Setting(Setting<'a>),
    Node(NodeLine<'a>),
    Port(PortLine<'a>),
    Alias(AliasLine<'a>),
    Include(&'a [u8]),
    Command(&'a [u8]),
    Row(Row),
    Visit(Visit),
}

#[derive(Clone, Copy)]
pub(super) enum Setting<'a> {
    VendorId(u32),
    DeviceId(u16),
    SystemGuid(Guid),
    /// The next node's GUID and, for a switch, that of its port 0.
    GuidBase(NodeType, Guid, Option<Guid>),
    GuidOffset(NodeType, u64),
    Enabled(Mask, u64),
    Module(&'a [u8]),
}

/// `Switch 36 "name" # comment`
pub(super) struct NodeLine<'a> {
    pub(super) kind: NodeType,
    pub(super) port_count: u8,
    pub(super) name: &'a [u8],
    pub(super) comment: NodeComment<'a>,
}

/// `[1](guid) "peer"[2](guid) # comment`
#[derive(Clone, Copy)]
pub(super) struct PortLine<'a> {
    pub(super) number: u8,
    pub(super) guid: Option<Guid>,
    pub(super) peer: &'a [u8],
    pub(super) peer_number: Option<u8>,
    pub(super) peer_guid: Option<Guid>,
    pub(super) details: PortDetails,
}

/// `@[1] "alias"`
pub(super) struct AliasLine<'a> {
    pub(super) number: u8,
    pub(super) name: &'a [u8],
    pub(super) details: PortDetails,
}

pub(super) fn parse(text: &[u8]) -> Result<Line<'_>> {
    let mut cursor = Cursor::new(text);
    if cursor.is_at_end() {
        return Ok(Line::Nothing);
    }
    if cursor.eat("#") {
        return Ok(comment(cursor).unwrap_or(Line::Nothing));
    }
    if is_port_line(cursor) {
        return port(cursor).map(Line::Port);
    }
    if cursor.rest().starts_with(b"@[") {
        cursor.eat("@");
        return alias(cursor).map(Line::Alias);
    }
    if let Some(line) = keyword_line(cursor)? {
        Ok(line)
    } else if noise::is_framing(text) {
        Ok(Line::Nothing)
    } else if noise::looks_like_topology(text) {
        Err(TopologyError::new("this looks like topology, but is misspelt, wrapped or damaged"))
    } else {
        Ok(Line::Stray)
    }
}

fn comment(mut cursor: Cursor<'_>) -> Option<Line<'static>> {
    if cursor.eat_words(&["Initiated", "from", "node"]) {
        return hexadecimal(cursor.word()).map(|guid| Line::Origin(Guid::new(guid)));
    }
    if !cursor.eat_words(&["nodedesc"]) {
        return None;
    }
    let bytes = cursor.word().chunks(2).map(|pair| hexadecimal(pair).map(|byte| byte as u8));
    NodeDescription::new(bytes.collect::<Option<Vec<u8>>>()?).map(Line::ExactDescription)
}

/// Prompts, time stamps and a shell's job notices also start with a bracket.
fn is_port_line(mut cursor: Cursor<'_>) -> bool {
    if !cursor.eat("[") {
        return false;
    }
    let inside = cursor.take_while(|&byte| byte != b']');
    let mut number = Cursor::new(inside);
    number.take_while(u8::is_ascii_digit);
    cursor.eat("]");
    let is_job = cursor.eat("+") || cursor.eat("-") || {
        let mut process = cursor;
        process.decimal::<u32>("").is_ok() && process.is_at_end()
    };
    cursor.is_at_quote() || (number.is_at_end() && !is_job)
}

fn keyword_line(mut cursor: Cursor<'_>) -> Result<Option<Line<'_>>> {
    let start = cursor;
    let keyword = cursor.take_while(u8::is_ascii_alphabetic);
    let is_word = { start }.word() == keyword;
    let line = match keyword {
        b"CA" | b"SW" | b"RT" if report_syntax::is_row(cursor, keyword) => {
            Line::Row(report_syntax::row(start)?)
        }
        b"DR" if cursor.eat_words(&["path"]) => Line::Visit(report_syntax::visit(cursor)?),
        b"Chassis" if cursor.is_at_digit() => Line::Nothing,
        b"Hostname" if cursor.eat(":") => Line::Nothing,
        b"Non" if cursor.eat_words(&["-Chassis", "Nodes"]) => Line::Nothing,
        b"do" if is_word => Line::Command(cursor.rest().trim_ascii_end()),
        b"include" if is_word || cursor.is_at_quote() => Line::Include(include(cursor)?),
        b"pdebug" if cursor.eat("=") => Line::Nothing,
        _ => {
            let Some(kind) = node_kind(keyword) else { return setting(keyword, cursor) };
            if cursor.eat(":") && cursor.rest().starts_with(b"0x") {
                let cause =
                    "a list from ibnetdiscover -l, -H, -S or -R has no links; omit the flag";
                return Err(TopologyError::new(cause));
            }
            // Prose may start with the same word.
            if !(cursor.is_at_digit() || cursor.is_at_quote() || cursor.is_at_end()) {
                cursor.word();
                if !cursor.is_at_quote() {
                    return Ok(None);
                }
                cursor = Cursor::new(&start.rest()[keyword.len()..]);
            }
            Line::Node(node(kind, cursor)?)
        }
    };
    Ok(Some(line))
}

fn node_kind(keyword: &[u8]) -> Option<NodeType> {
    let kinds = [
        ("Switch", NodeType::SWITCH),
        ("Ca", NodeType::CHANNEL_ADAPTER),
        ("Hca", NodeType::CHANNEL_ADAPTER),
        ("Rt", NodeType::ROUTER),
        ("Router", NodeType::ROUTER),
    ];
    let found = kinds.into_iter().find(|(name, _)| keyword.eq_ignore_ascii_case(name.as_bytes()));
    found.map(|(_, kind)| kind)
}

fn node(kind: NodeType, mut cursor: Cursor<'_>) -> Result<NodeLine<'_>> {
    let port_count = cursor.decimal("a port count from 1 to 254")?;
    let name = cursor.name("the node's name")?;
    expect_end(&mut cursor)?;
    Ok(NodeLine { kind, port_count, name, comment: node_comment(cursor)? })
}

fn port(mut cursor: Cursor<'_>) -> Result<PortLine<'_>> {
    let number = port_number(&mut cursor)?;
    let guid = port_guid(&mut cursor)?;
    let peer = cursor.name("the peer's name")?;
    let has_number = cursor.rest().starts_with(b"[");
    let peer_number = has_number.then(|| port_number(&mut cursor)).transpose()?;
    let peer_guid = port_guid(&mut cursor)?;
    let details = port_details(cursor, parse_id(peer).is_some())?;
    Ok(PortLine { number, guid, peer, peer_number, peer_guid, details })
}

fn alias(mut cursor: Cursor<'_>) -> Result<AliasLine<'_>> {
    let number = port_number(&mut cursor)?;
    let name = cursor.name("the alias")?;
    Ok(AliasLine { number, name, details: port_details(cursor, false)? })
}

/// `[13]`, perhaps followed by `[ext 2]`, the number on a chassis's front panel.
fn port_number(cursor: &mut Cursor<'_>) -> Result<u8> {
    cursor.expect("[")?;
    let number = cursor.decimal(PORT_NUMBER)?;
    cursor.expect("]")?;
    if cursor.eat("[") {
        cursor.expect("ext")?;
        cursor.decimal::<u32>("an external port number")?;
        cursor.expect("]")?;
    }
    Ok(number)
}

fn port_guid(cursor: &mut Cursor<'_>) -> Result<Option<Guid>> {
    if !cursor.eat("(") {
        return Ok(None);
    }
    let guid = cursor.hexadecimal("a port GUID")?;
    cursor.expect(")")?;
    Ok(Some(Guid::new(guid)))
}

fn include(mut cursor: Cursor<'_>) -> Result<&[u8]> {
    let is_bare = !cursor.is_at_quote() && !cursor.is_at_end();
    let name = if is_bare { cursor.word() } else { cursor.quoted("the file's name")? };
    expect_end(&mut cursor)?;
    Ok(name)
}

fn setting<'a>(keyword: &[u8], mut cursor: Cursor<'a>) -> Result<Option<Line<'a>>> {
    const GUID: &str = "a 64-bit GUID that starts with 0x";
    type Read = for<'a> fn(&mut Cursor<'a>) -> Result<Setting<'a>>;
    fn enabled<'a>(mask: Mask, cursor: &mut Cursor<'a>) -> Result<Setting<'a>> {
        Ok(Setting::Enabled(mask, cursor.integer("a number")?))
    }
    fn guid_base<'a>(kind: NodeType, cursor: &mut Cursor<'a>) -> Result<Setting<'a>> {
        if cursor.eat("+") {
            return Ok(Setting::GuidOffset(kind, cursor.integer("an offset")?));
        }
        Ok(Setting::GuidBase(kind, Guid::new(cursor.integer(GUID)?), port_guid(cursor)?))
    }

    let read: Read = match &keyword.to_ascii_lowercase()[..] {
        b"vendid" => |cursor| cursor.integer("a 24-bit vendor id").map(Setting::VendorId),
        b"devid" => |cursor| cursor.integer("a 16-bit device id").map(Setting::DeviceId),
        b"sysimgguid" => |cursor| cursor.integer(GUID).map(Guid::new).map(Setting::SystemGuid),
        b"switchguid" | b"switchguids" => |cursor| guid_base(NodeType::SWITCH, cursor),
        b"caguid" | b"caguids" | b"hcaguid" | b"hcaguids" => {
            |cursor| guid_base(NodeType::CHANNEL_ADAPTER, cursor)
        }
        b"rtguid" | b"rtguids" => |cursor| guid_base(NodeType::ROUTER, cursor),
        b"width" => |cursor| enabled(Mask::Width, cursor),
        b"speed" => |cursor| enabled(Mask::Speed, cursor),
        b"extspeed" => |cursor| enabled(Mask::ExtendedSpeed, cursor),
        b"module" => |cursor| cursor.name("the module's name").map(Setting::Module),
        _ => return Ok(None),
    };
    if !cursor.eat("=") && !cursor.rest().starts_with(b"+") {
        let lacks_only_the_sign =
            cursor.is_at_end() || cursor.is_at_digit() || cursor.is_at_quote();
        return if lacks_only_the_sign { Err(cursor.expected("`=`")) } else { Ok(None) };
    }
    let setting = read(&mut cursor)?;
    expect_end(&mut cursor)?;
    Ok(Some(Line::Setting(setting)))
}

/// Leaves the cursor in the comment, if there is one.
fn expect_end(cursor: &mut Cursor<'_>) -> Result<()> {
    if cursor.is_at_end() || cursor.eat("#") {
        return Ok(());
    }
    Err(cursor.expected("a # comment or the end of the line"))
}
