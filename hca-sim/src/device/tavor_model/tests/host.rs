//! A host with one card, which it brings up by replaying Linux's commands.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use mad_core::wire::{Guid, Lid, NodeType, PortState};
use serde_json::Value;

use crate::device::chip::{Arrival, Chip};
use crate::device::tavor_model::bytes::{put_quad, put_word, quad, word};
use crate::device::tavor_model::memory::Sparse;
use crate::device::tavor_model::{Breach, Bus, Card, Ddr};
use crate::packet::Packet;
use crate::topology::Node;

pub(super) const HCR: u64 = 0x8_0680;
pub(super) const INBOX: u64 = 0x1000;
pub(super) const OUTBOX: u64 = 0x2000;
pub(super) const MEMORY_END: u64 = 1 << 40;
pub(super) const BAR4: u64 = 0xf000_0000;
/// Port 1's physical region, in PD 1, and its CQ.
pub(super) const KEY: u32 = 0x14;
pub(super) const CQ: u32 = 0x80;

pub(super) static TRACE: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let file: Value = serde_json::from_str(include_str!("linux-commands.json")).unwrap();
    file["commands"].as_array().unwrap().clone()
});

pub(super) fn number(value: &Value) -> u64 {
    let hex = |text: &str| u64::from_str_radix(&text[2..], 16).unwrap();
    value.as_u64().or(value.as_str().map(hex)).unwrap_or(0)
}

/// Where the pages of the region with this key are.
pub(super) fn pages_of(key: u32) -> u64 {
    (1 << 36) + (u64::from(key) << 24)
}

pub(super) fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

#[derive(Default)]
pub(super) struct Ram(pub(super) Sparse);

impl Bus for Ram {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        assert!(!(BAR4..BAR4 + (128 << 20)).contains(&address) || into.is_empty());
        (address < MEMORY_END).then(|| self.0.read(address, into)).is_some()
    }

    fn write(&mut self, address: u64, from: &[u8]) -> bool {
        (address < MEMORY_END).then(|| self.0.write(address, from)).is_some()
    }
}

/// A CQ or an EQ as its driver sees it.
struct Ring {
    base: u64,
    len: u64,
    next: u64,
}

pub(super) struct Host {
    pub(super) card: Card,
    pub(super) ram: Ram,
    ddr: Ddr,
    pub(super) ddr_base: u64,
    /// EQs and CQs, whose numbers differ here.
    rings: BTreeMap<u32, Ring>,
}

impl Host {
    pub(super) fn unconfigured(ddr: Ddr, ports: u8) -> Self {
        let node = Node::new(NodeType::CHANNEL_ADAPTER, Guid::new(0x2_c902_0000_1000), ports);
        let card = Card::new(Chip::new(&node, 1), ddr);
        Self { card, ram: Ram::default(), ddr, ddr_base: BAR4, rings: BTreeMap::new() }
    }

    pub(super) fn new(ddr: Ddr) -> Self {
        let mut host = Self::unconfigured(ddr, 2);
        host.configure();
        host
    }

    pub(super) fn configure(&mut self) {
        for (offset, value) in
            [(0x10, 0xe000_0000), (0x18, 0xe080_0000), (0x20, BAR4 as u32), (4, 6)]
        {
            self.card.config_write(offset, 4, value);
        }
    }

    /// After Linux's probe, with both ports Active at LIDs 1 and 2.
    pub(super) fn probed() -> Self {
        let mut host = Self::new(Ddr::Visible);
        host.replay(&["probe", "mad_port_1", "mad_port_2"]);
        for port in 1..=2 {
            let chip = host.card.chip_mut();
            chip.set_link(port, true);
            chip.port_mut(port).info.set_state(PortState::ACTIVE).set_lid(Lid::new(port.into()));
        }
        host
    }

    pub(super) fn breaches(&self) -> Vec<&'static str> {
        self.card.breaches().iter().map(Breach::name).collect()
    }

    pub(super) fn peek<const LEN: usize>(&self, address: u64) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        self.ram.0.read(address, &mut bytes);
        bytes
    }

    pub(super) fn poke(&mut self, address: u64, bytes: &[u8]) {
        self.ram.0.write(address, bytes);
    }

    /// Writes hex digits, but not where they are dots.
    pub(super) fn poke_hex(&mut self, address: u64, hex: &str) {
        for (at, start) in (address..).zip((0..hex.len()).step_by(2)) {
            if let Ok(byte) = u8::from_str_radix(&hex[start..start + 2], 16) {
                self.poke(at, &[byte]);
            }
        }
    }

    pub(super) fn read(&mut self, offset: u64) -> u32 {
        let mut bytes = [0; 4];
        self.card.mmio_read(0, offset, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    pub(super) fn write(&mut self, offset: u64, value: u32) {
        self.card.mmio_write(&mut self.ram, 0, offset, &value.to_be_bytes());
    }

    pub(super) fn doorbell(&mut self, offset: u64, first: u32, second: u32) {
        self.card.mmio_write(&mut self.ram, 2, 0x2000 + offset, &words(&[first, second]));
    }

    pub(super) fn post(&mut self, control: u32, input: u64, modifier: u32) {
        let values = [(input >> 32) as u32, input as u32, modifier, 0, OUTBOX as u32, 0x1234 << 16];
        for (at, value) in (HCR..).step_by(4).zip(values.into_iter().chain([1 << 23 | control])) {
            self.write(at, value);
        }
    }

    /// A polled command, whose op modifier is in bits 15 to 12 of `control`. It gives the status.
    pub(super) fn command(&mut self, control: u32, modifier: u32, inbox: &[u8]) -> u8 {
        self.poke(INBOX, &[0; 512]);
        self.poke(INBOX, inbox);
        self.post(control, INBOX, modifier);
        let result = self.read(HCR + 24);
        assert_eq!(result & 1 << 23, 0, "the go bit is still set");
        (result >> 24) as u8
    }

    #[track_caller]
    pub(super) fn must(&mut self, control: u32, modifier: u32, inbox: &[u8]) {
        assert_eq!(self.command(control, modifier, inbox), 0, "{:?}", self.card.breaches());
    }

    pub(super) fn write_mtt(&mut self, address: u64, pages: &[u64]) {
        let entries: Vec<u8> = pages.iter().flat_map(|page| (page | 1).to_be_bytes()).collect();
        if self.ddr == Ddr::Visible {
            return self.card.mmio_write(&mut self.ram, 4, address - BAR4, &entries);
        }
        for (at, part) in (address..).step_by(256).zip(entries.chunks(256)) {
            let inbox = [&at.to_be_bytes(), &[0; 8], part].concat();
            self.must(0x11, (part.len() as u32 / 8).next_multiple_of(2), &inbox);
        }
    }

    /// A region of PD 1 over these pages.
    pub(super) fn region(&mut self, key: u32, rights: u32, start: u64, len: u64, pages: &[u64]) {
        let mtt = self.ddr_base + 0x10_0000 + u64::from(key & 0xff) * 0x100;
        self.write_mtt(mtt, pages);
        let mut entry = [0; 64];
        entry[..16].copy_from_slice(&words(&[0xf002_0100 | rights, 0, key, 1]));
        for (at, value) in [(0x10, start), (0x18, len), (0x2c, mtt)] {
            put_quad(&mut entry, at, value);
        }
        self.must(0xd, key & 0x1_ffff, &entry);
    }

    pub(super) fn adopt_ring(&mut self, number: u32, base: u64, len: u64) {
        (0..len.min(2048)).for_each(|slot| self.poke(base + slot * 32 + 31, &[0x80]));
        self.rings.insert(number, Ring { base, len, next: 0 });
    }

    /// The next entry of a CQ or an EQ, with no doorbell for it.
    pub(super) fn take_entry(&mut self, number: u32) -> Option<[u8; 32]> {
        let Ring { base, len, next } = self.rings[&number];
        let address = base + next % len * 32;
        let entry = Some(self.peek::<32>(address)).filter(|entry| entry[31] & 0x80 == 0)?;
        self.poke(address + 31, &[0x80]);
        self.rings.get_mut(&number)?.next += 1;
        Some(entry)
    }

    pub(super) fn eqes(&mut self, eqn: u32) -> Vec<[u8; 32]> {
        let entries = std::iter::from_fn(|| self.take_entry(eqn)).collect();
        self.doorbell(0x28, 4 << 24 | eqn, (self.rings[&eqn].next % self.rings[&eqn].len) as u32);
        entries
    }

    /// The type and the subject of each event.
    pub(super) fn events(&mut self, eqn: u32) -> Vec<(u8, u32)> {
        self.eqes(eqn).iter().map(|entry| (entry[1], word(entry, 4))).collect()
    }

    pub(super) fn cqes(&mut self, cqn: u32) -> Vec<[u8; 32]> {
        let entries: Vec<_> = std::iter::from_fn(|| self.take_entry(cqn)).collect();
        if let Some(less_one) = entries.len().checked_sub(1) {
            self.doorbell(0x20, 1 << 24 | cqn, less_one as u32);
        }
        entries
    }

    /// Runs the card until it is quiet, as if a cable joined its ports, and gives what it sent.
    pub(super) fn pump(&mut self) -> Vec<Packet> {
        let mut sent = Vec::new();
        while self.card.run(&mut self.ram) || !self.card.chip().outbox.is_empty() {
            for mut packet in self.take_packets() {
                sent.push(packet.clone());
                let port = if packet.lrh().source() == Lid::new(2) { 1 } else { 2 };
                if self.card.chip_mut().accept(port, &mut packet).is_some() {
                    self.arrive(port, packet);
                }
            }
        }
        sent
    }

    /// What has left by a cable.
    pub(super) fn take_packets(&mut self) -> Vec<Packet> {
        let outbox = self.card.chip_mut().outbox.drain(..);
        let left = outbox.filter(|(exit, _)| matches!(exit, crate::device::chip::Exit::Own(_)));
        left.map(|(_, packet)| packet).collect()
    }

    pub(super) fn arrive(&mut self, port: u8, packet: Packet) {
        self.card.receive(&mut self.ram, &Arrival { end_port: port, physical_port: port, packet });
    }

    pub(super) fn replay(&mut self, phases: &[&str]) {
        for step in TRACE.iter().filter(|step| phases.iter().any(|phase| step["phase"] == *phase)) {
            (0..number(&step["times"]).max(1)).for_each(|_| self.replay_step(step));
        }
    }

    /// The step's mailbox, with its addresses moved to where this card's DDR is.
    pub(super) fn inbox_of(&mut self, step: &Value) -> [u8; 512] {
        self.poke(INBOX, &[0; 512]);
        self.poke_hex(INBOX, step["inbox"].as_str().unwrap_or(""));
        let mut inbox = self.peek(INBOX);
        let addresses: &[usize] = match step["name"].as_str().unwrap() {
            "INIT_HCA" => &[0x30, 0x48, 0x50, 0x60, 0x80, 0x90, 0xc0, 0xf0, 0x100, 0x130],
            "SW2HW_MPT" if word(&inbox, 0) & 0x200 == 0 => &[0x2c],
            _ => &[],
        };
        for &at in addresses {
            let moved = quad(&inbox, at) - BAR4 + self.ddr_base;
            put_quad(&mut inbox, at, moved);
        }
        inbox
    }

    fn replay_step(&mut self, step: &Value) {
        let (mut inbox, modifier) = (self.inbox_of(step), number(&step["in_modifier"]) as u32);
        match step["name"].as_str().unwrap() {
            "SW2HW_MPT" if word(&inbox, 0) & 0x200 == 0 => {
                let pages = (0..quad(&inbox, 0x18)).step_by(4096);
                let pages: Vec<u64> = pages.map(|offset| pages_of(modifier) + offset).collect();
                self.write_mtt(quad(&inbox, 0x2c), &pages);
            }
            "SW2HW_EQ" | "SW2HW_CQ" => {
                self.adopt_ring(modifier, pages_of(word(&inbox, 0x1c)), 1 << inbox[0x0c]);
            }
            "MAD_IFC" if step["inbox"].is_null() => {
                put_word(&mut inbox, 0, 0x0101_0101);
                put_word(&mut inbox, 16, (number(&step["attribute"]) as u32) << 16);
            }
            _ => {}
        }
        self.poke(INBOX, &inbox);
        let by_event = step["event"] == true;
        let control = u64::from(by_event) << 22
            | number(&step["op_modifier"]) << 12
            | number(&step["opcode"]);
        let input = if step["in_param"].is_null() { INBOX } else { number(&step["in_param"]) };
        self.post(control as u32, input, modifier);
        // The trace's user migrates a QP that no packet has armed, which is a bad parameter.
        let is_unarmed =
            step["name"] == "RTS2RTS" && (word(&inbox, 0), word(&inbox, 8) >> 11 & 3) == (0x400, 3);
        let status = if is_unarmed { 3 } else { 0 };
        assert_eq!(self.read(HCR + 24) >> 23, status << 1, "{step}: {:?}", self.card.breaches());
        if by_event {
            assert_eq!(self.events(3), [(0x0a, 0x1234)], "{step}");
        }
        if step["name"] == "QUERY_DDR" {
            self.ddr_base = quad(&self.peek::<8>(OUTBOX), 0);
        }
        if step["name"] == "MAD_IFC" {
            assert_eq!(self.peek::<3>(OUTBOX + 3), [0x81, 0, 0], "{step}");
        }
    }
}
