//! The board's virtio network card, as a `smoltcp` device.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering};

use hca_soft::ethernet::smoltcp::phy::{self, DeviceCapabilities, Medium};
use hca_soft::ethernet::smoltcp::time::Instant;
use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceType, Transport};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

use crate::board::DmaPool;

pub const BUFFERS: usize = 16;
const FRAME_LEN: usize = 1514;

const FIRST_TRANSPORT: usize = 0xfeb0_0000;
const TRANSPORT_LEN: usize = 0x200;
const TRANSPORTS: usize = 24;

/// Two for each of the card's rings.
const RING_PAGES: usize = 4;

#[repr(C, align(4096))]
struct Rings([u8; RING_PAGES * PAGE_SIZE]);

/// Only raw pointers to it are ever made, since the card may write it at any time.
static mut RINGS: Rings = Rings([0; _]);
static RING_PAGES_TAKEN: AtomicUsize = AtomicUsize::new(0);

struct Identity;

// SAFETY: each page is given once, zeroed and aligned. On this board a pointer is a bus address,
// and DMA is coherent.
unsafe impl Hal for Identity {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let first = RING_PAGES_TAKEN.fetch_add(pages, Ordering::Relaxed);
        let pointer = (&raw mut RINGS).cast::<u8>().wrapping_add(first * PAGE_SIZE);
        match NonNull::new(pointer).filter(|_| first + pages <= RING_PAGES) {
            Some(pointer) => (pointer.expose_provenance().get() as u64, pointer),
            None => (0, NonNull::dangling()),
        }
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as _).unwrap_or(NonNull::dangling())
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.cast::<u8>().expose_provenance().get() as u64
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}

type Card = VirtIONetRaw<Identity, MmioTransport<'static>, BUFFERS>;

pub struct Nic {
    card: Card,
    /// The card has each of these, at its token.
    buffers: [Option<NonNull<[u8]>>; BUFFERS],
    /// The frame that smoltcp is reading.
    frame: [u8; FRAME_LEN],
}

impl Nic {
    /// # Safety
    ///
    /// It is called once.
    pub unsafe fn find(dma: &mut DmaPool) -> Result<Self, &'static str> {
        let transport = (0..TRANSPORTS).find_map(|index| {
            let header = NonNull::new((FIRST_TRANSPORT + index * TRANSPORT_LEN) as _)?;
            // SAFETY: the board has its virtio transports there, and nothing else uses them.
            let transport = unsafe { MmioTransport::new(header, TRANSPORT_LEN) }.ok()?;
            (transport.device_type() == DeviceType::Network).then_some(transport)
        });
        let card = Card::new(transport.ok_or("there is no virtio-net-device")?);
        let card = card.map_err(|_| "the network card did not start")?;
        let mut nic = Self { card, buffers: [None; _], frame: [0; _] };
        for _ in 0..BUFFERS {
            let page = dma.take(PAGE_SIZE).ok_or("there are too few DMA pages")?;
            nic.post(NonNull::slice_from_raw_parts(page, PAGE_SIZE));
        }
        Ok(nic)
    }

    pub fn mac_address(&self) -> [u8; 6] {
        self.card.mac_address()
    }

    fn post(&mut self, mut buffer: NonNull<[u8]>) {
        // SAFETY: it is a page of the pool, which nothing touches until its token comes back.
        if let Ok(token) = unsafe { self.card.receive_begin(buffer.as_mut()) } {
            self.buffers[usize::from(token)] = Some(buffer);
        }
    }
}

pub struct Incoming<'a>(&'a [u8]);
pub struct Outgoing<'a>(&'a mut Card);

impl phy::Device for Nic {
    type RxToken<'a> = Incoming<'a>;
    type TxToken<'a> = Outgoing<'a>;

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ethernet, FRAME_LEN);
        capabilities
    }

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        let token = self.card.poll_receive()?;
        let mut buffer = self.buffers.get_mut(usize::from(token))?.take()?;
        // SAFETY: it is the buffer that has this token, and the card has let go of it.
        let (bytes, place) = unsafe {
            let place = self.card.receive_complete(token, buffer.as_mut());
            (buffer.as_ref(), place.unwrap_or_default())
        };
        let frame = bytes[place.0..].get(..place.1.min(FRAME_LEN)).unwrap_or_default();
        let len = frame.len();
        self.frame[..len].copy_from_slice(frame);
        self.post(buffer);
        Some((Incoming(&self.frame[..len]), Outgoing(&mut self.card)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(&mut self.card))
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let frame = &mut [0; FRAME_LEN][..len];
        let result = write(frame);
        // It waits for the card. A frame that the card refuses is lost, as on a wire.
        let _ = self.0.send(frame);
        result
    }
}
