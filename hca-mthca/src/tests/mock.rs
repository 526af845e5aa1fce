//! A platform with just enough firmware behind it to start, to stop and to fail. It moves no
//! packets: a test writes the CQEs and EQEs. Its offsets are its own, not the driver's constants.

#![expect(unsafe_code, reason = "it hands out DMA memory and plays the card")]

use core::ptr::NonNull;
use core::time::Duration;
use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::vec::Vec;
use std::{cell::Cell, rc::Rc, vec};

use serde_json::Value;

use crate::{Bar, DmaBlock, Function, Interrupts, Platform};

pub(super) static BUNDLED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../tests/tavor-vectors.json")).unwrap());

pub(super) const NODE_GUID: u64 = 0x0002_c902_0024_3470;
const HCR: u32 = 0x80680;
const ERROR_BUFFER: u32 = 0x82a50;

pub(super) fn hex(text: &Value) -> Vec<u8> {
    let digits = text.as_str().unwrap().as_bytes().chunks(2);
    digits.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

pub(super) fn be(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// What happens at the step that is to fail. An allocation can only be refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Failure {
    Refuse,
    Hang,
    Vanish,
}

#[derive(Clone, Debug)]
pub(super) struct Issued {
    pub opcode: u8,
    pub variant: u8,
    pub object: u32,
    pub input: u64,
    pub inbox: Vec<u8>,
}

/// A CQ or the EQ, as the card knows it.
pub(super) struct Filled {
    key: u32,
    pub entries: u32,
    producer: u32,
}

#[derive(Default)]
pub(super) struct Mock {
    pub has_bridge: bool,
    pub is_ddr_hidden: bool,
    pub is_32_bit: bool,
    pub is_gone: bool,
    pub ignores_config_writes: bool,
    pub interrupts: Interrupts,
    pub interrupts_enabled: bool,
    /// Counts allocations and commands.
    pub steps: usize,
    pub failure: Option<(usize, Failure)>,
    /// The status of the next command with this opcode.
    pub refusal: Option<(u8, u8)>,
    /// Outboxes to give in place of the usual ones.
    pub answers: BTreeMap<u8, Vec<u8>>,
    pub config: [Vec<u32>; 2],
    pub registers: BTreeMap<u32, u32>,
    pub commands: Vec<Issued>,
    pub doorbells: Vec<(u32, u64)>,
    pub register_reads: usize,
    pub register_writes: Vec<(u32, u32)>,
    pub waited: Duration,
    pub resets: usize,
    pub blocks: BTreeMap<u64, DmaBlock>,
    /// How many blocks there are, for a test that drops the mock.
    pub outstanding: Rc<Cell<usize>>,
    pub largest_block: usize,
    /// By CQN; the EQ is 0.
    pub rings: BTreeMap<u32, Filled>,
    /// The last context of each QP that is not in RESET.
    pub qps: BTreeMap<u32, Vec<u8>>,
    pub groups: BTreeMap<u32, Vec<u8>>,
    pub mpts: BTreeMap<u32, Vec<u8>>,
    mtt: BTreeMap<u64, u64>,
    attributes: BTreeMap<(u8, u64, u64), Vec<u8>>,
    first_half: Option<u32>,
    allocations: u64,
}

fn power_on_config(id: u32) -> Vec<u32> {
    let mut config = vec![0; 64];
    (config[0], config[1], config[13]) = (id, 1 << 20, 0x40);
    (config[0x40 / 4], config[0x70 / 4]) = (0x7011, 0x07);
    config
}

impl Mock {
    pub(super) fn new() -> Self {
        let mut config = [0x5a44_15b3, 0x5a46_15b3].map(power_on_config);
        (config[0][4], config[0][0x70 / 4]) = (0xe000_0004, 0x000c_0007);
        (config[1][6], config[1][0x78 / 4], config[1][0x7c / 4]) = (0x0003_0302, 0x11, 0x22);
        Self { config, ..Self::default() }
    }

    pub(super) fn is_bus_master(&self) -> bool {
        !self.is_gone && self.config[0][1] & 4 != 0
    }

    pub(super) fn report_catastrophe(&mut self, first_word: u32) {
        self.registers.extend([(ERROR_BUFFER, first_word), (ERROR_BUFFER + 20, 1)]);
    }

    /// The bytes from a bus address to the end of its block.
    pub(super) fn memory(&mut self, address: u64) -> &mut [u8] {
        let (start, block) = self.blocks.range(..=address).next_back().expect("DMA to no block");
        // SAFETY: the block is allocated, and the driver holds no reference to it during a call.
        let all =
            unsafe { core::slice::from_raw_parts_mut(block.pointer().as_ptr(), block.size()) };
        &mut all[(address - start) as usize..]
    }

    /// The byte at an address of a region.
    pub(super) fn byte(&mut self, key: u32, address: u64) -> &mut u8 {
        let mpt =
            self.mpts.values().find(|mpt| be(mpt, 8, 4) == u64::from(key)).expect("no such key");
        let (start, len) = (be(mpt, 16, 8), be(mpt, 24, 8));
        assert!((start..start + len).contains(&address), "{address:#x} is outside its region");
        let page = self.mtt[&(be(mpt, 44, 8) + (address / 4096 - start / 4096) * 8)];
        assert_eq!(page & 0xfff, 1, "the page is not present");
        &mut self.memory(page - 1 + address % 4096)[0]
    }

    pub(super) fn read(&mut self, key: u32, address: u64, len: u64) -> Vec<u8> {
        (address..address + len).map(|at| *self.byte(key, at)).collect()
    }

    pub(super) fn write(&mut self, key: u32, address: u64, bytes: &[u8]) {
        (address..).zip(bytes).for_each(|(at, &byte)| *self.byte(key, at) = byte);
    }

    pub(super) fn produce(&mut self, ring: u32, entry: [u8; 32]) {
        let Filled { key, entries, producer } = self.rings.get_mut(&ring).unwrap();
        let (key, address) = (*key, u64::from(*producer % *entries) * 32);
        *producer += 1;
        assert_eq!(*self.byte(key, address + 31), 0x80, "the entry is not the card's");
        self.write(key, address, &entry);
    }

    fn step(&mut self) -> Option<Failure> {
        self.steps += 1;
        self.failure.take_if(|(step, _)| *step == self.steps).map(|(_, failure)| failure)
    }

    fn reset(&mut self) {
        assert!(self.config[0][4] != 0 && self.config[0][1] & 2 != 0, "BAR 0 is not mapped");
        self.config = [0x5a44_15b3, 0x5a46_15b3].map(power_on_config);
        (self.resets, self.ignores_config_writes) = (self.resets + 1, false);
        self.registers.clear();
        self.mpts.clear();
        self.rings.clear();
        self.qps.clear();
    }

    fn command(&mut self, word: u32) {
        assert!(self.is_bus_master(), "a command without bus mastering");
        let [input, output] = [0, 12].map(|at| {
            u64::from(self.registers[&(HCR + at)]) << 32
                | u64::from(self.registers[&(HCR + at + 4)])
        });
        let (opcode, object) = (word as u8, self.registers[&(HCR + 8)]);
        let has_inbox = input != 0 && opcode != 0x12;
        let inbox = if has_inbox { self.memory(input).to_vec() } else { Vec::new() };
        let issued = Issued { opcode, variant: (word >> 12) as u8 & 0xf, object, input, inbox };
        let status = match (self.step(), self.refusal.take_if(|(which, _)| *which == opcode)) {
            (Some(Failure::Hang), _) => return,
            (Some(Failure::Vanish), _) => return self.is_gone = true,
            (Some(Failure::Refuse), _) => 1,
            (None, Some((_, status))) => status,
            (None, None) => {
                let usual = self.execute(&issued);
                let mut answer = self.answers.get(&opcode).cloned().unwrap_or(usual);
                if output != 0 {
                    answer.resize(256, 0);
                    self.memory(output)[..256].copy_from_slice(&answer);
                }
                0
            }
        };
        self.commands.push(issued);
        self.registers.insert(HCR + 24, u32::from(status) << 24);
    }

    fn execute(&mut self, Issued { opcode, object, inbox, .. }: &Issued) -> Vec<u8> {
        let answer = |name: &str| hex(&BUNDLED["commands"]["answers"][name]);
        let ring = || Filled { key: be(inbox, 28, 4) as u32, entries: 1 << inbox[12], producer: 0 };
        match opcode {
            0x03 => return answer("QUERY_DEV_LIM"),
            0x04 => return answer("QUERY_FW"),
            0x05 => {
                return [answer("QUERY_DDR"), vec![0, 0, 0, u8::from(self.is_ddr_hidden) << 4]]
                    .concat();
            }
            0x06 => return answer("QUERY_ADAPTER"),
            0x08 => assert!(self.mpts.is_empty() && self.rings.is_empty() && self.qps.is_empty()),
            0x0d => assert!(self.mpts.insert(*object, inbox[..64].to_vec()).is_none()),
            0x0f => {
                let key = be(&self.mpts.remove(object).unwrap(), 8, 4);
                assert!(self.rings.values().all(|ring| u64::from(ring.key) != key));
                assert!(self.qps.values().all(|qp| be(qp, 0x74, 4) != key));
            }
            0x11 => {
                assert_eq!(object % 2, 0, "WRITE_MTT takes an even count");
                for n in 0..*object as usize {
                    self.mtt.insert(be(inbox, 0, 8) + n as u64 * 8, be(inbox, 16 + n * 8, 8));
                }
            }
            0x13 => assert!(self.rings.insert(0, ring()).is_none()),
            0x14 => assert!(self.rings.remove(&0).is_some()),
            0x16 => assert!(self.rings.insert(*object, ring()).is_none()),
            0x17 => assert!(self.rings.remove(object).is_some()),
            0x19..=0x20 | 0x2d | 0x38 => {
                drop(self.qps.insert(object & 0xff_ffff, inbox[..256].to_vec()));
            }
            0x21 => assert!(self.qps.remove(object).is_some()),
            0x22 => return self.qps[object].clone(),
            0x24 => return self.answer_mad(*object as u8, inbox[..256].to_vec()),
            0x26 => drop(self.groups.insert(*object, inbox[..256].to_vec())),
            // Groups that end alike collide.
            0x27 => drop(self.registers.insert(HCR + 16, inbox[15].into())),
            _ => {}
        }
        Vec::new()
    }

    /// Gives back whatever was last set.
    fn answer_mad(&mut self, port: u8, mut mad: Vec<u8>) -> Vec<u8> {
        let (id, modifier) = (be(&mad, 16, 2), be(&mad, 20, 4));
        let name = if id == 0x15 && modifier != 0 {
            (modifier as u8, id, 0)
        } else {
            (port, id, modifier)
        };
        let data = self.attributes.entry(name).or_insert_with(|| {
            let mut data = vec![0; 64];
            match (id, name.2) {
                (0x11, _) => data[12..20].copy_from_slice(&NODE_GUID.to_be_bytes()),
                (0x14, 0) => {
                    data[..8].copy_from_slice(&(NODE_GUID + u64::from(port)).to_be_bytes());
                }
                (0x15, _) => {
                    (data[8], data[9], data[23]) = (0xfe, 0x80, 0x68);
                    (data[31], data[35]) = (2, 1 << 4);
                }
                (0x16, 0) => data[..2].fill(0xff),
                _ => {}
            }
            data
        });
        if mad[3] == 2 {
            data.copy_from_slice(&mad[64..128]);
        }
        mad[64..128].copy_from_slice(data);
        mad[3] = 0x81;
        mad
    }

    fn is_mapped(&self, block: &DmaBlock) -> bool {
        let range = block.bus_address() & !0xfff..block.bus_address() + block.size() as u64;
        self.mpts.values().any(|mpt| {
            let pages = (be(mpt, 16, 8) % 4096 + be(mpt, 24, 8)).div_ceil(4096);
            (0..pages).any(|page| range.contains(&self.mtt[&(be(mpt, 44, 8) + page * 8)]))
        })
    }
}

// SAFETY: blocks come from the global allocator, aligned, and only `free_dma` frees them.
unsafe impl Platform for Mock {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        assert!(bar == Bar::Registers && offset < 1 << 20 && offset.is_multiple_of(4));
        self.register_reads += 1;
        if self.is_gone { u32::MAX } else { self.registers.get(&offset).copied().unwrap_or(0) }
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        match (bar, offset) {
            _ if self.is_gone => {}
            (Bar::Doorbells, _) if offset.is_multiple_of(8) => {
                assert!(self.is_32_bit && self.first_half.replace(value).is_none());
            }
            (Bar::Doorbells, _) => {
                let first = self.first_half.take().expect("the second half came first");
                self.doorbells.push((offset - 4, u64::from(first) << 32 | u64::from(value)));
            }
            (_, 0xf0010) => self.reset(),
            _ => {
                self.register_writes.push((offset, value));
                self.registers.insert(offset, value);
                if offset == HCR + 24 {
                    self.command(value);
                }
            }
        }
    }

    fn has_write64(&self) -> bool {
        !self.is_32_bit
    }

    unsafe fn write64(&mut self, bar: Bar, offset: u32, value: u64) {
        assert!(bar == Bar::Doorbells && !self.is_32_bit && offset < 128 << 10);
        self.doorbells.push((offset, value));
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        assert!(![0x58, 0x5c].contains(&offset), "those two words have side effects");
        let is_unreachable = match function {
            Function::Bridge => !self.has_bridge,
            Function::Hca => self.has_bridge && self.config[1][6] == 0,
        };
        let word = self.config[function as usize][usize::from(offset) / 4];
        if self.is_gone || is_unreachable { u32::MAX } else { word }
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if !self.is_gone && !self.ignores_config_writes {
            let status = if offset == 4 { 1 << 20 } else { 0 };
            self.config[function as usize][usize::from(offset) / 4] = value | status;
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        if self.step().is_some() {
            return None;
        }
        assert!(size != 0 && size.is_multiple_of(4096));
        // SAFETY: the size is not zero.
        let pointer = NonNull::new(unsafe { alloc(Layout::from_size_align(size, 4096).unwrap()) })?;
        // SAFETY: it has just been allocated with this size.
        unsafe { pointer.write_bytes(0xa5, size) };
        self.allocations += 1;
        let block = DmaBlock::new(pointer, self.allocations << 32, size);
        self.blocks.insert(block.bus_address(), block);
        self.outstanding.set(self.blocks.len());
        self.largest_block = self.largest_block.max(size);
        Some(block)
    }

    unsafe fn free_dma(&mut self, block: DmaBlock) {
        let is_busy = self.registers.get(&(HCR + 24)).is_some_and(|word| word & 1 << 23 != 0);
        assert!(
            !(self.is_bus_master() && (is_busy || self.is_mapped(&block))),
            "freed while in use"
        );
        assert_eq!(self.blocks.remove(&block.bus_address()), Some(block));
        self.outstanding.set(self.blocks.len());
        // SAFETY: `alloc_dma` made it with this layout.
        unsafe {
            dealloc(block.pointer().as_ptr(), Layout::from_size_align(block.size(), 4096).unwrap());
        };
    }

    unsafe fn map_dma(&mut self, bytes: NonNull<[u8]>) -> Option<u64> {
        self.allocations += 1;
        let address = self.allocations << 32 | (bytes.addr().get() % 4096) as u64;
        self.blocks.insert(address, DmaBlock::new(bytes.cast(), address, bytes.len()));
        Some(address)
    }

    unsafe fn unmap_dma(&mut self, block: DmaBlock) {
        assert!(!(self.is_bus_master() && self.is_mapped(&block)), "unmapped while in use");
        assert_eq!(self.blocks.remove(&block.bus_address()), Some(block));
    }

    fn read_barrier(&mut self) {}

    fn write_barrier(&mut self) {}

    fn delay(&mut self, duration: Duration) {
        self.waited += duration;
    }

    fn enable_interrupts(&mut self) -> Interrupts {
        assert!(!core::mem::replace(&mut self.interrupts_enabled, true));
        self.interrupts
    }

    fn disable_interrupts(&mut self) {
        assert!(core::mem::take(&mut self.interrupts_enabled));
    }
}
