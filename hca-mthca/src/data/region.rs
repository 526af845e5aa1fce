//! A memory region.

#![expect(unsafe_code, reason = "takes the caller's bytes, and gives them back")]

use core::ptr::NonNull;

use mad_core::driver::DriverError;
use mad_core::verbs::RemoteAddress;
use mad_core::verbs::provider::require;

use crate::hca::{Buffer, Dma, Hca, Protection, Zone};
use crate::{PAGE_LEN, Result};

/// What is left of a `&'static mut [u8]` while the card may use its bytes.
struct Lent(NonNull<[u8]>);

// SAFETY: it stands for a `&'static mut [u8]`.
unsafe impl Send for Lent {}
// SAFETY: the same.
unsafe impl Sync for Lent {}

impl Lent {
    fn new(bytes: &'static mut [u8]) -> Self {
        Self(NonNull::from(bytes))
    }

    /// # Safety
    ///
    /// No buffer has the bytes.
    unsafe fn into_bytes(mut self) -> &'static mut [u8] {
        // SAFETY: it came from such a reference, and nothing else has them.
        unsafe { self.0.as_mut() }
    }
}

pub(crate) struct MemoryRegion {
    pub buffer: Buffer,
    lent: Option<Lent>,
}

/// The address and the key of a new region's first byte, and the region.
pub(crate) type NewRegion = (RemoteAddress, MemoryRegion);

impl MemoryRegion {
    fn made((start, buffer): (u64, Buffer), lent: Option<Lent>) -> NewRegion {
        (RemoteAddress::new(start, buffer.key()), Self { buffer, lent })
    }

    pub(crate) fn alloc(
        hca: &mut Hca<'_>,
        zone: &Zone,
        protection: Protection,
        len: usize,
    ) -> Result<NewRegion> {
        let make = |bus: &mut crate::hca::Bus<'_>| Dma::alloc(bus.platform, len);
        Ok(Self::made(hca.memory.adopt(&mut hca.firmware, zone, (len, protection), make)?, None))
    }

    /// Takes the bytes out of `place`. After a failure they are back, unless the card has them.
    pub(crate) fn register(
        hca: &mut Hca<'_>,
        zone: &Zone,
        protection: Protection,
        place: &mut &'static mut [u8],
    ) -> Result<NewRegion> {
        hca.bus().ensure_running()?;
        let lent = Lent::new(core::mem::take(place));
        let adopted =
            hca.memory.adopt(&mut hca.firmware, zone, (lent.0.len(), protection), |bus| {
                // SAFETY: the bytes are static, and nothing else has them until the buffer is freed.
                unsafe { Dma::map(bus.platform, lent.0) }
            });
        match adopted {
            Ok(adopted) => Ok(Self::made(adopted, Some(lent))),
            Err(error) => {
                hca.bus().ensure_stoppable()?;
                // SAFETY: a buffer that fails is freed, since the card can be stopped.
                *place = unsafe { lent.into_bytes() };
                Err(error)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Mthca::register_region`](crate::Mthca::register_region).
    pub(crate) unsafe fn register_pages(
        hca: &mut Hca<'_>,
        zone: &Zone,
        protection: Protection,
        (bytes, pages): (NonNull<[u8]>, &[u64]),
    ) -> Result<NewRegion> {
        let end = (bytes.cast::<u8>().addr().get() % PAGE_LEN).saturating_add(bytes.len());
        require(
            pages.len() == end.div_ceil(PAGE_LEN),
            "the pages are not as many as the bytes touch",
        )?;
        require(
            pages.iter().all(|page| page.is_multiple_of(PAGE_LEN as u64)),
            "a page's bus address is not a multiple of PAGE_LEN",
        )?;
        // SAFETY: the caller promises the same.
        let adopted =
            unsafe { hca.memory.adopt_pages(&mut hca.firmware, zone, (bytes, protection), pages) };
        Ok(Self::made(adopted?, None))
    }

    /// Revokes the key. It gives the bytes if they were registered, and otherwise none.
    pub(crate) fn destroy(self, hca: &mut Hca<'_>) -> Result<&'static mut [u8]> {
        hca.memory.free(&mut hca.firmware, self.buffer)?;
        // SAFETY: the buffer that had them has just been freed.
        Ok(self.lent.map(|lent| unsafe { lent.into_bytes() }).unwrap_or_default())
    }

    /// Its buffer, unless it is a registered one from before a restart.
    pub(crate) fn live_buffer(&self, hca: &mut Hca<'_>) -> Result<&Buffer> {
        hca.memory.has(&self.buffer).then_some(&self.buffer).ok_or(DriverError::Stale("region"))
    }
}
