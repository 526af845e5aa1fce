//! The Tavor driver on the card model, with what one of them says changed on its way to the other.
//!
//! They start, are brought up, connect to themselves, move data and stop. Any of that may fail.

#![expect(unsafe_code, reason = "the driver trusts its platform with DMA memory")]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_mthca::{Bar, DmaBlock, Function, Mthca, PAGE_LEN, Platform, Profile};
use hca_sim::Fabric;
use hca_sim::card::{Bus, CardConfig, PciCard};
use hca_sim::topology::{PortId, Topology};
use mad_core::cm::{Cm, CmEventKind, CmSlot, Parameters, Request};
use mad_core::driver::{Driver, QueueDepths, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::sa::SaSlot;
use mad_core::verbs::{QpConfig, ReceiveWork, SendWork, WorkCompletion};
use mad_core::wire::{Mtu, PKey, PathRecord, PortState, ServiceId};
use mad_core::{Limits, PortConfig, Stack, StackPort};

const FABRIC: &str = "Hca 1 \"manager\"\n[1] \"card\"[1]\nHca 1 \"card\"\n";
const PROFILE: Profile = Profile::new(QueueDepths::new(4, 8))
    .with_pds(1)
    .with_qps(2)
    .with_cqs(1)
    .with_regions(1)
    .with_region_pages(1)
    .with_work_requests(64)
    .with_queue_pages(8);
const BARS: [(u16, u32); 3] = [(0x10, 0xd000_0000), (0x18, 0xd080_0000), (0x20, 0xd800_0000)];
const MEMORY_START: u64 = 1 << 32;
const MEMORY: Layout = match Layout::from_size_align(64 * PAGE_LEN, PAGE_LEN) {
    Ok(layout) => layout,
    Err(_) => panic!("a page's size is a power of two"),
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Liar {
    Card,
    Driver,
}

/// A change to the access that comes after so many honest ones.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub(crate) struct Lie {
    after: u16,
    place: u8,
    flipped: u8,
}

/// The machine's memory, and the bus on which the lies are told.
struct Machine {
    memory: NonNull<u8>,
    liar: Liar,
    /// The next is last.
    lies: RefCell<Vec<Lie>>,
    allocated: Cell<usize>,
}

impl Machine {
    fn pass(&self, speaker: Liar, bytes: &mut [u8]) {
        let mut lies = self.lies.borrow_mut();
        if speaker != self.liar || bytes.is_empty() {
            return;
        }
        while let Some(lie) = lies.pop_if(|lie| lie.after % 1024 == 0) {
            bytes[usize::from(lie.place) % bytes.len()] ^= lie.flipped;
        }
        lies.last_mut().into_iter().for_each(|lie| lie.after -= 1);
    }

    fn locate(&self, address: u64, len: usize) -> Option<*mut u8> {
        let offset = usize::try_from(address.checked_sub(MEMORY_START)?).ok()?;
        (offset.checked_add(len)? <= self.allocated.get())
            .then(|| self.memory.as_ptr().wrapping_add(offset))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // SAFETY: `run` allocated it with this layout, and the driver and the card are gone.
        unsafe { alloc::dealloc(self.memory.as_ptr(), MEMORY) };
    }
}

struct Dma(Rc<Machine>);

impl Bus for Dma {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        let Some(source) = self.0.locate(address, into.len()) else { return false };
        // SAFETY: the bytes are in the machine's memory, to which nobody holds a reference.
        unsafe { source.copy_to(into.as_mut_ptr(), into.len()) };
        self.0.pass(Liar::Driver, into);
        true
    }

    fn write(&mut self, address: u64, from: &[u8]) -> bool {
        let Some(target) = self.0.locate(address, from.len()) else { return false };
        let mut bytes = from.to_vec();
        self.0.pass(Liar::Card, &mut bytes);
        // SAFETY: as in `read`.
        unsafe { target.copy_from(bytes.as_ptr(), bytes.len()) };
        true
    }
}

struct Slot {
    machine: Rc<Machine>,
    fabric: Rc<RefCell<Fabric>>,
    port: PortId,
}

impl Slot {
    fn with_card<T>(&self, access: impl FnOnce(&mut PciCard) -> T) -> T {
        access(self.fabric.borrow_mut().card_mut(self.port).unwrap())
    }
}

fn address_of(bar: Bar, offset: u32) -> u64 {
    u64::from(BARS[usize::from(bar == Bar::Doorbells)].1) + u64::from(offset)
}

// SAFETY: the card acts only inside calls on this thread, so every access is in order. Blocks are
// aligned, never given out twice, and last as long as the machine, which the slot keeps alive.
unsafe impl Platform for Slot {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        let mut bytes = [0; 4];
        self.with_card(|card| card.mmio_read(address_of(bar, offset), &mut bytes));
        self.machine.pass(Liar::Card, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        let mut bytes = value.to_be_bytes();
        self.machine.pass(Liar::Driver, &mut bytes);
        self.with_card(|card| card.mmio_write(address_of(bar, offset), &bytes));
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        match function {
            Function::Hca => self.with_card(|card| card.config_read(offset.into(), 4)),
            Function::Bridge => u32::MAX,
        }
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if function == Function::Hca {
            self.with_card(|card| card.config_write(offset.into(), 4, value));
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        let offset = self.machine.allocated.get();
        self.machine.allocated.set(Some(offset + size).filter(|&end| end <= MEMORY.size())?);
        let pointer = NonNull::new(self.machine.memory.as_ptr().wrapping_add(offset))?;
        Some(DmaBlock::new(pointer, MEMORY_START + offset as u64, size))
    }

    unsafe fn free_dma(&mut self, _: DmaBlock) {}

    fn read_barrier(&mut self) {}

    fn write_barrier(&mut self) {}

    fn delay(&mut self, _: Duration) {}
}

type Ports = [StackPort<Vec<u8>>; 1];

struct Host {
    fabric: Rc<RefCell<Fabric>>,
    stack: Stack<Vec<u8>, Ports, [SaSlot; 0], Vec<CmSlot>>,
    card: Mthca<Slot, Vec<u8>>,
}

impl Host {
    /// Lets the next thing happen on the fabric until `probe` has an answer, for a while.
    fn until<T>(&mut self, mut probe: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        (0..150).find_map(|_| {
            let now = self.fabric.borrow().now();
            (0..2).for_each(|_| _ = self.stack.poll(now, &mut self.card, 8));
            let mut fabric = self.fabric.borrow_mut();
            fabric.run_for(Duration::ZERO);
            let next = fabric.next_deadline().map_or(Duration::ZERO, |next| next.since(now));
            fabric.run_for(next.min(Duration::from_secs(1)));
            drop(fabric);
            probe(self)
        })
    }

    /// `Some` if all went well.
    fn work(&mut self) -> Option<()> {
        let now = self.fabric.borrow().now();
        self.stack.open(now, &mut self.card).ok()?;
        let is_active = |port: &mad_core::driver::PortAttributes| port.state() == PortState::ACTIVE;
        let lid =
            self.until(|host| Some(host.stack.port(1)?.attributes()).filter(is_active))?.lid();
        let gid = self.card.gid(1, 0).ok()??;
        let mut path = *PathRecord::default().set_source_gid(gid).set_destination_gid(gid);
        path.set_source_lid(lid)
            .set_destination_lid(lid)
            .set_pkey(PKey::DEFAULT)
            .set_mtu(Mtu::BYTES_256);

        let verbs = self.card.verbs()?;
        let (pd, cq) = (verbs.alloc_pd().ok()?, verbs.create_cq(16).ok()?);
        let config = QpConfig::new(QpType::Rc, pd, cq).with_send_depth(8).with_receive_depth(2);
        let qps = [verbs.create_qp(&config).ok()?, verbs.create_qp(&config).ok()?];
        let region = verbs.alloc_region(pd, 2048, Access::from_bits_retain(0xf)).ok()?;
        let service = ServiceId::new(1);
        self.stack.cm().listen(service).ok()?;
        self.stack
            .cm()
            .connect(&mut self.card, qps[0], &Request::new(service, &path).alternate(&path))
            .ok()?;
        let asked = self.until(|host| host.stack.cm().next_event())?;
        self.stack.cm().accept(&mut self.card, asked.id(), qps[1], &Parameters::new()).ok()?;
        self.until(|host| {
            host.stack.cm().next_event().filter(|event| event.kind() == CmEventKind::Established)
        })?;

        let (id, near, far) =
            (WorkId::new(1), [region.segment(0, 600)], [region.segment(1024, 600)]);
        let (verbs, remote, word) =
            (self.card.verbs()?, region.remote().plus(1024), region.segment(0, 8));
        verbs.post_recv(qps[1], &[ReceiveWork::new(id, &far)]).ok()?;
        let work = [
            SendWork::send(id, &near),
            SendWork::write(id, &near, remote),
            SendWork::read(id, &near, remote),
            SendWork::fetch_add(id, &word, remote, 1),
        ];
        verbs.post_send(qps[0], &work).ok()?;
        for _ in 0..=work.len() {
            self.until(|host| {
                host.card
                    .verbs()?
                    .poll_cq(cq, &mut [WorkCompletion::default()])
                    .ok()
                    .filter(|&count| count == 1)
            })?;
        }
        let verbs = self.card.verbs()?;
        verbs.query_qp(qps[0]).ok()?;
        (0..20).for_each(|_| _ = verbs.poll_event());
        qps.into_iter().try_for_each(|qp| verbs.destroy_qp(qp)).ok()?;
        verbs.free_region(region).and(verbs.destroy_cq(cq)).and(verbs.dealloc_pd(pd)).ok()
    }
}

pub(crate) fn run(liar: Liar, mut lies: Vec<Lie>) {
    let is_honest = lies.is_empty();
    lies.reverse();
    // SAFETY: the layout is not empty.
    let memory = NonNull::new(unsafe { alloc::alloc_zeroed(MEMORY) }).unwrap();
    let machine = Rc::new(Machine { memory, liar, lies: lies.into(), allocated: Cell::new(0) });
    let mut fabric = Fabric::new(FABRIC.parse::<Topology>().unwrap(), 1);
    let port = fabric.find("card").unwrap();
    fabric.plug_card(port, CardConfig::new(), Dma(Rc::clone(&machine))).unwrap();
    // The link is down, so the manager tries again each second.
    fabric.bring_up().unwrap_err();
    let card = fabric.card_mut(port).unwrap();
    BARS.into_iter()
        .chain([(0x04, 1 << 1)])
        .for_each(|(offset, value)| card.config_write(offset, 4, value));

    let fabric = Rc::new(RefCell::new(fabric));
    let slot = Slot { machine, fabric: Rc::clone(&fabric), port };
    // SAFETY: a vector that nobody resizes behaves as memory.
    let Ok(card) = (unsafe { Mthca::start(slot, PROFILE, vec![0; PROFILE.arena_len()]) }) else {
        return assert!(!is_honest);
    };
    let ports =
        [StackPort::new(PortConfig::new(1, Limits::SMALL), vec![0; Limits::SMALL.arena_len()])];
    let stack = Stack::new(ports).with_cm(Cm::new(vec![CmSlot::EMPTY; 4], 1));
    let mut host = Host { fabric, stack, card };
    assert!(host.work().is_some() || !is_honest);
    let _ = host.card.check_health();
    host.stack.close(&mut host.card, |_, _, _| {});
}
