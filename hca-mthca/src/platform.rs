//! What the driver needs from the machine.

#![expect(unsafe_code, reason = "declares the contract for MMIO and DMA")]

use core::ptr::NonNull;
use core::time::Duration;

/// The card's page in bytes, whatever the host's is: the unit and the alignment of DMA memory.
pub const PAGE_LEN: usize = 4096;

/// One of the card's memory windows. The driver never touches BAR 4, the card's DDR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::exhaustive_enums, reason = "a platform must serve every one")]
pub enum Bar {
    /// BAR 0, which is 1 MiB.
    Registers,
    /// BAR 2. The driver only writes it, and only in its first 128 KiB.
    Doorbells,
}

/// One of the card's two PCI functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::exhaustive_enums, reason = "a platform must serve every one")]
pub enum Function {
    /// The adapter, 15b3:5a44.
    Hca,
    /// The bridge above it, 15b3:5a46, which a reset of the adapter clears too.
    Bridge,
}

/// How the card tells the host of an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interrupts {
    /// It does not; the caller polls.
    #[default]
    Polled,
    /// By its interrupt line, which may be shared.
    Intx,
    /// By MSI-X vector 0.
    MsiX,
}

/// Memory that both the CPU and the card can reach, contiguous for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaBlock {
    pointer: NonNull<u8>,
    bus_address: u64,
    size: usize,
}

impl DmaBlock {
    /// The `size` bytes that the CPU has at `pointer` and the card at `bus_address`.
    pub const fn new(pointer: NonNull<u8>, bus_address: u64, size: usize) -> Self {
        Self { pointer, bus_address, size }
    }

    /// Where the CPU has it.
    pub const fn pointer(&self) -> NonNull<u8> {
        self.pointer
    }

    /// Where the card has it.
    pub const fn bus_address(&self) -> u64 {
        self.bus_address
    }

    /// Its size in bytes.
    pub const fn size(&self) -> usize {
        self.size
    }
}

/// One card, as the machine presents it.
///
/// The card's registers are big-endian, so the MMIO methods act like Linux's `ioread32be` and
/// `iowrite32be`. Configuration space has PCI's usual order. What does not answer reads as all ones.
///
/// # Safety
///
/// - Every method reaches the same card, its BARs are assigned, and nothing else drives it.
/// - A read is sound at any offset. For one that is misaligned or outside its window, which the
///   driver never asks for, it may give anything or panic.
/// - MMIO and configuration writes reach the card in the order in which they are made, and a
///   configuration read returns only after the card's earlier DMA writes have landed.
/// - A block from [`alloc_dma`](Self::alloc_dma) has the size asked for, is coherent, and is
///   aligned to [`PAGE_LEN`] at both addresses. Only the driver and the card use it, from any
///   thread that the platform can be sent to. It stays valid until [`free_dma`](Self::free_dma),
///   even if the platform is moved or leaked.
/// - The card reaches bytes coherently at the address that [`map_dma`](Self::map_dma) gives, which
///   has the same offset in its page as their own, until [`unmap_dma`](Self::unmap_dma).
/// - The barriers order what they say.
pub unsafe trait Platform {
    /// Reads a register.
    fn read32(&mut self, bar: Bar, offset: u32) -> u32;

    /// Writes a register or half a doorbell.
    ///
    /// # Safety
    ///
    /// The offset is aligned to the access and inside its window, and the write does not direct the
    /// card at memory that it may not use.
    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32);

    /// Whether [`write64`](Self::write64) is one store. If not, as by default, the driver never
    /// calls it and rings each doorbell in two halves.
    fn has_write64(&self) -> bool {
        false
    }

    /// Writes a doorbell, with the upper half of `value` at the lower address.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32).
    unsafe fn write64(&mut self, bar: Bar, offset: u32, value: u64) {
        // SAFETY: these are the two halves of the write that the caller vouches for.
        unsafe {
            self.write32(bar, offset, (value >> 32) as u32);
            self.write32(bar, offset.wrapping_add(4), value as u32);
        }
    }

    /// Reads 32 bits of configuration space. A machine that shows no bridge gives all ones for it.
    fn read_config(&mut self, function: Function, offset: u8) -> u32;

    /// Writes 32 bits of configuration space.
    ///
    /// # Safety
    ///
    /// The offset is a multiple of 4. The write neither moves a window nor lets the card at memory
    /// that it may not use.
    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32);

    /// Allocates `size` bytes, a multiple of [`PAGE_LEN`], with any contents.
    ///
    /// The driver asks for one page at a time, except in
    /// [`alloc_region`](mad_core::verbs::Verbs::alloc_region), where the region is one block.
    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock>;

    /// Takes a block back.
    ///
    /// # Safety
    ///
    /// It came from this platform's [`alloc_dma`](Self::alloc_dma), and neither the CPU nor the
    /// card will use it again.
    unsafe fn free_dma(&mut self, block: DmaBlock);

    /// Lets the card reach the caller's own bytes, for
    /// [`register_memory`](mad_core::verbs::Verbs::register_memory), and gives the bus address of
    /// the first. `None`, as by default, if it cannot reach them as one coherent range.
    ///
    /// # Safety
    ///
    /// The bytes are valid until they are unmapped.
    unsafe fn map_dma(&mut self, bytes: NonNull<[u8]>) -> Option<u64> {
        let _ = bytes;
        None
    }

    /// Undoes [`map_dma`](Self::map_dma). By default there is nothing to undo.
    ///
    /// # Safety
    ///
    /// This platform mapped the block, and the card will not use it again.
    unsafe fn unmap_dma(&mut self, block: DmaBlock) {
        let _ = block;
    }

    /// Orders earlier reads of registers and DMA memory before later ones, like Linux's `rmb`.
    fn read_barrier(&mut self);

    /// Orders earlier writes to DMA memory and registers before later ones, like Linux's `wmb`.
    fn write_barrier(&mut self);

    /// Sleeps or spins for at least this long, from 1 µs to 1 s. It is the driver's only clock: a
    /// deadline is a sum of delays.
    fn delay(&mut self, duration: Duration);

    /// Sets up the card's interrupt and says which kind it is. The driver calls it after each
    /// reset, because a reset clears the card's MSI-X settings. By default there is none.
    fn enable_interrupts(&mut self) -> Interrupts {
        Interrupts::Polled
    }

    /// Undoes [`enable_interrupts`](Self::enable_interrupts), once for each call of it.
    fn disable_interrupts(&mut self) {}
}

static_assertions::assert_obj_safe!(Platform);
