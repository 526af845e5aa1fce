//! The invariant and the variant CRC. Both are stored low byte first.

use crc::{Algorithm, CRC_32_ISO_HDLC, Crc, Table};
use mad_core::wire::{Bth, Grh, Lrh};

use super::{ICRC_LEN, Packet, VCRC_LEN};

static ICRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
static VCRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0x556f,
});

impl Packet {
    /// The CRC over what no switch or router changes. The fields that they may change count as ones.
    fn icrc(&self) -> u32 {
        let bth_offset = self.bth_offset();
        let mut headers = self.bytes[..bth_offset + Bth::LEN].to_vec();
        headers[bth_offset + 4] = 0xff;
        match self.grh() {
            Some(mut grh) => {
                grh.set_traffic_class(u8::MAX).set_flow_label(u32::MAX).set_hop_limit(u8::MAX);
                headers[..Lrh::LEN].fill(0xff);
                headers[Lrh::LEN..Lrh::LEN + Grh::LEN].copy_from_slice(grh.as_bytes());
            }
            None => headers[0] |= 0xf0,
        }
        let mut digest = ICRC.digest();
        digest.update(&headers);
        digest.update(&self.bytes[headers.len()..self.icrc_offset()]);
        digest.finalize()
    }

    fn vcrc(&self) -> u16 {
        VCRC.checksum(&self.bytes[..self.bytes.len() - VCRC_LEN])
    }

    /// Whether both CRCs are those of its bytes.
    pub fn has_valid_crcs(&self) -> bool {
        let (icrc, vcrc) = self.bytes[self.icrc_offset()..].split_at(ICRC_LEN);
        vcrc == self.vcrc().to_le_bytes()
            && self.is_well_formed()
            && icrc == self.icrc().to_le_bytes()
    }

    /// Whether a port accepts it.
    pub(crate) fn is_whole(&self) -> bool {
        !self.has_crcs || self.has_valid_crcs()
    }

    /// Computes the CRCs, unless it has them.
    pub(crate) fn seal(&mut self) {
        if !std::mem::replace(&mut self.has_crcs, true) {
            let (icrc_offset, icrc) = (self.icrc_offset(), self.icrc());
            self.bytes[icrc_offset..][..ICRC_LEN].copy_from_slice(&icrc.to_le_bytes());
            let vcrc = self.vcrc();
            self.bytes[icrc_offset + ICRC_LEN..].copy_from_slice(&vcrc.to_le_bytes());
        }
    }
}
