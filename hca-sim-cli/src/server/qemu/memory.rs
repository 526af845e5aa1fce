//! The guest's memory.
//!
//! It is read and written through its files and never mapped, so nothing that a guest or its QEMU
//! does can fault the server. A system call costs little beside one access through the proxy.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

/// Guest-physical addresses, and where they are in a file.
pub(super) struct Region {
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) file: File,
    pub(super) offset: u64,
}

#[derive(Default)]
pub(super) struct Memory(Vec<Region>);

impl Memory {
    pub(super) fn new(regions: Vec<Region>) -> Result<Self> {
        for Region { address, len, file, offset } in &regions {
            let file = file.metadata()?;
            ensure!(
                file.is_file()
                    && offset.checked_add(*len).is_some_and(|end| end <= file.len())
                    && address.checked_add(*len).is_some(),
                "its memory at {address:#x} is not in the file that it sent"
            );
        }
        Ok(Self(regions))
    }

    /// The file and the offset of bytes that one region holds. QEMU joins regions that adjoin.
    fn locate(&self, address: u64, len: usize) -> Option<(&File, u64)> {
        self.0.iter().find_map(|region| {
            let start = address.checked_sub(region.address)?;
            (start.checked_add(len as u64)? <= region.len)
                .then(|| (&region.file, region.offset + start))
        })
    }

    pub(super) fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let place = self.locate(address, into.len());
        place.is_some_and(|(file, offset)| file.read_exact_at(into, offset).is_ok())
    }

    pub(super) fn write(&self, address: u64, from: &[u8]) -> bool {
        let place = self.locate(address, from.len());
        place.is_some_and(|(file, offset)| file.write_all_at(from, offset).is_ok())
    }
}
