//! The two CRCs.

use crc::{Algorithm, Crc};

/// Sixteen tables are several times as fast as one. Firmware gets one: sixteen take 16 KiB, and
/// their loop keeps bounds checks that fail the link with no panics.
type Table = crc::Table<{ if cfg!(unix) { 16 } else { 1 } }>;

static VCRC: Crc<u16, Table> = Crc::<u16, Table>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0x556f,
});

/// What computes the ICRC: [`SoftCrc`], or a unit of the hardware's.
pub trait Crc32 {
    /// Ethernet's CRC-32 of `head` followed by `rest`.
    fn checksum(&mut self, head: &[u8], rest: &[u8]) -> u32;
}

/// Computes the ICRC with the CPU's own instructions on x86-64 and AArch64 under Unix, where it can
/// ask which the CPU has, and elsewhere from tables.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::exhaustive_structs, reason = "it has no state")]
pub struct SoftCrc;

impl Crc32 for SoftCrc {
    fn checksum(&mut self, head: &[u8], rest: &[u8]) -> u32 {
        #[cfg(all(unix, any(target_arch = "x86_64", target_arch = "aarch64")))]
        let mut digest = crc32fast::Hasher::new();
        #[cfg(not(all(unix, any(target_arch = "x86_64", target_arch = "aarch64"))))]
        let mut digest = {
            static ICRC: Crc<u32, Table> = Crc::<u32, Table>::new(&crc::CRC_32_ISO_HDLC);
            ICRC.digest()
        };
        digest.update(head);
        digest.update(rest);
        digest.finalize()
    }
}

pub(super) fn vcrc(bytes: &[u8]) -> u16 {
    VCRC.checksum(bytes)
}
