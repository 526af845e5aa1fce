//! The subnet management attributes that are one block of a table.

use super::field::{Field, Span};
use super::{Guid, PKey};

macro_rules! table {
    (
        $(#[$meta:meta])*
        $name:ident[$len:literal] = $id:ident: $entries:literal x $width:literal bits of $entry:ty;
        other $bits:literal
    ) => {
        wire_struct! {
            $(#[$meta])*
            pub struct $name[$len] {
                other 0 + $bits;
            }
        }

        attribute!($name, $id);
        static_assertions::const_assert_eq!($entries * $width, $bits);

        impl $name {
            /// The entries in one block.
            pub const ENTRIES: usize = $entries;

            fn span(index: usize) -> Span {
                Span { offset: index.wrapping_mul($width), width: $width }
            }

            /// One entry; `None` past the end of the block.
            pub fn entry(&self, index: usize) -> Option<$entry> {
                (index < $entries).then(|| Field::read(&self.0, Self::span(index)))
            }

            /// Every entry, in order.
            pub fn entries(&self) -> impl Iterator<Item = $entry> {
                (0..$entries).filter_map(|index| self.entry(index))
            }
        }

        /// Fills the block from the start. Entries left over are zero, and surplus ones unread.
        impl FromIterator<$entry> for $name {
            fn from_iter<I: IntoIterator<Item = $entry>>(entries: I) -> Self {
                let mut block = Self::default();
                for (index, entry) in (0..$entries).zip(entries) {
                    entry.write(&mut block.0, Self::span(index));
                }
                block
            }
        }
    };
}

table! {
    /// Eight of a port's GUIDs. The modifier is the block.
    GuidInfo[64] = GUID_INFO: 8 x 64 bits of Guid; other 512
}

table! {
    /// 32 of a port's P_Keys. The modifier is the block, with a switch's port in its upper half.
    PKeyTable[64] = PKEY_TABLE: 32 x 16 bits of PKey; other 512
}

table! {
    /// The virtual lane of each service level. On a switch the modifier's second byte is the
    /// input port and its low byte the output port.
    SlToVlTable[8] = SL_TO_VL_TABLE: 16 x 4 bits of u8; other 64
}

table! {
    /// 32 arbitration entries, each a lane in the upper byte and its weight in the lower. The
    /// modifier's upper half is the block (1 and 2 low priority, 3 and 4 high), its lower the port.
    VlArbitrationTable[64] = VL_ARBITRATION_TABLE: 32 x 16 bits of u16; other 512
}

table! {
    /// The output port for each of 64 LIDs. The modifier is the block.
    LinearForwardingTable[64] = LINEAR_FORWARDING_TABLE: 64 x 8 bits of u8; other 512
}

impl LinearForwardingTable {
    /// The entry of a LID that is not forwarded.
    pub const NO_ROUTE: u8 = 0xff;
}

table! {
    /// A mask of 16 output ports for each of 32 multicast LIDs. The modifier's top four bits
    /// choose the ports, and its low nine the block.
    MulticastForwardingTable[64] = MULTICAST_FORWARDING_TABLE: 32 x 16 bits of u16; other 512
}
