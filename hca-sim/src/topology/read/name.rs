//! The names by which a file's lines refer to nodes and aliases.

use std::fmt;

use mad_core::wire::{Guid, NodeType};

use crate::topology::node::{format_id, parse_id};
use crate::topology::text::excerpt;

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Name {
    /// `H-0002c9...`, which every line of a dump has. As a number it needs no allocation.
    Id(NodeType, Guid),
    /// ibsim's `node`, `module#node` or `module@alias`.
    Text(Box<[u8]>),
}

impl Name {
    /// The full name of what a line in `module` calls `name`.
    pub(super) fn new(module: &[u8], name: &[u8]) -> Self {
        if let ([], Some((kind, guid))) = (module, parse_id(name)) {
            Self::Id(kind, guid)
        } else if name.starts_with(b"@") {
            Self::Text([module, name].concat().into())
        } else if module.is_empty() || name.iter().any(|byte| b"#@".contains(byte)) {
            Self::Text(name.into())
        } else {
            Self::Text([module, b"#", name].concat().into())
        }
    }

    pub(super) fn is_id(&self) -> bool {
        matches!(self, Self::Id(..))
    }

    pub(super) fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Id(..) => None,
            Self::Text(text) => Some(text),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(kind, guid) => write!(f, "\"{}\"", format_id(*kind, *guid)),
            Self::Text(text) => write!(f, "\"{}\"", excerpt(text)),
        }
    }
}
