//! The test host's queue pairs: making them, posting to them, and reading their completions.

use super::host::{CQ, Host, KEY, OUTBOX, pages_of, words};
use crate::device::tavor_model::bytes::{put_word, word};

pub(super) const RC: u32 = 0;
pub(super) const UC: u32 = 1;
pub(super) const UD: u32 = 3;
pub(super) const SEND: u32 = 0x0a;
pub(super) const SIGNALED: u32 = 8;
const SEND_RING: u32 = 0x800;
const STRIDE: u32 = 0x80;

/// A QP whose rings do not wrap.
pub(super) struct Qp {
    pub(super) number: u32,
    pub(super) base: u64,
    sends: u32,
    receives: u32,
}

/// A send WQE without its link.
pub(super) struct Wqe {
    pub(super) opcode: u32,
    pub(super) body: Vec<u32>,
}

pub(super) fn data(address: u32, len: u32) -> [u32; 4] {
    [len, KEY, 0, address]
}

pub(super) fn wqe(opcode: u32, flags: u32, segments: &[[u32; 4]]) -> Wqe {
    Wqe { opcode, body: [&[flags, 0xfeed_f00d], segments.as_flattened()].concat() }
}

pub(super) fn send_at(index: u32) -> u32 {
    SEND_RING + index * STRIDE
}

pub(super) fn mailbox(fields: &[(usize, u32)]) -> [u8; 0x108] {
    let mut bytes = [0; 0x108];
    fields.iter().for_each(|&(at, value)| put_word(&mut bytes, at, value));
    bytes
}

impl Qp {
    /// One that the probe has made, with the key of its rings.
    pub(super) fn existing(number: u32, key: u32) -> Self {
        Self { number, base: pages_of(key), sends: 0, receives: 0 }
    }
}

impl Host {
    /// A QP in INIT, in PD 1.
    pub(super) fn qp_in_init(&mut self, number: u32, service: u32, port: u32, cqn: u32) -> Qp {
        self.qp_in_init_with(number, service, port, [cqn, 0])
    }

    /// `srq` is the word of the context that names one.
    pub(super) fn qp_in_init_with(
        &mut self,
        number: u32,
        service: u32,
        port: u32,
        [cqn, srq]: [u32; 2],
    ) -> Qp {
        let key = 0x40 + (number & 0xf);
        self.region(key, 0x400, 0, 4096, &[pages_of(key)]);
        let context = mailbox(&[
            (0x08, service << 16 | 3 << 11),
            (0x14, 2),
            (0x28, port << 24),
            (0x6c, 1),
            (0x74, key),
            (0x84, cqn),
            (0x98, 0xe008),
            (0xa4, cqn),
            (0xb0, 0x1111),
            (0xb4, srq),
        ]);
        self.must(0x19, number, &context);
        Qp::existing(number, key)
    }

    /// A QP in RTS, whose peer is at the other port.
    pub(super) fn qp(&mut self, number: u32, service: u32, port: u32, peer: u32) -> Qp {
        let qp = self.qp_in_init(number, service, port, CQ);
        self.connect(number, port, peer);
        qp
    }

    pub(super) fn connect(&mut self, number: u32, port: u32, peer: u32) {
        let to_rtr = [(0x10, 4 << 29), (0x1c, peer), (0x2c, 3 - port), (0x98, 2 << 21), (0x9c, 77)];
        self.must(0x1a, number, &mailbox(&to_rtr));
        self.must(0x1b, number, &mailbox(&[(0x78, 2 << 21), (0x80, 77)]));
    }

    pub(super) fn query(&mut self, number: u32) -> [u8; 0x108] {
        self.must(0x22, number, &[]);
        self.peek(OUTBOX)
    }

    pub(super) fn state(&mut self, number: u32) -> u8 {
        self.query(number)[8] >> 4
    }

    /// One chain, with one doorbell.
    pub(super) fn post_sends(&mut self, qp: &mut Qp, chain: &[Wqe]) {
        let first = send_at(qp.sends);
        let size = |wqe: &Wqe| (wqe.body.len() as u32 + 2) / 4;
        for wqe in chain {
            let address = send_at(qp.sends);
            self.poke(qp.base + u64::from(address), &words(&[&[0, 0], &wqe.body[..]].concat()));
            if qp.sends > 0 {
                let link = [address | wqe.opcode, u32::from(address == first) << 7 | size(wqe)];
                self.poke(qp.base + u64::from(address - STRIDE), &words(&link));
            }
            qp.sends += 1;
        }
        self.doorbell(0x10, first | chain[0].opcode, qp.number << 8 | size(&chain[0]));
    }

    pub(super) fn post_receives(&mut self, qp: &mut Qp, buffers: &[[u32; 4]]) {
        let first = qp.receives * 0x40;
        for buffer in buffers {
            let address = qp.receives * 0x40;
            let header = [(address + 0x40) | 1, 0x80, 0, 0];
            self.poke(qp.base + u64::from(address), &words([header, *buffer].as_flattened()));
            if let Some(previous) = address.checked_sub(0x40) {
                self.poke(qp.base + u64::from(previous) + 4, &words(&[0x82]));
            }
            qp.receives += 1;
        }
        self.doorbell(0x18, first | 2, qp.number << 8 | buffers.len() as u32);
    }

    /// The address and the syndrome of each WQE that these CQEs complete.
    pub(super) fn expand(&self, qp: &Qp, cqes: &[[u8; 32]]) -> Vec<(u32, u8)> {
        let mut completions = Vec::new();
        for cqe in cqes.iter().filter(|cqe| word(*cqe, 0) == qp.number) {
            let (mut address, has_failed) = (word(cqe, 24) & !0x3f, cqe[28] >= 0xfe);
            completions.push((address, if has_failed { cqe[16] } else { 0 }));
            let mut doorbells = word(cqe, 16) & 0xffff;
            while has_failed
                && let link = self.peek::<8>(qp.base + u64::from(address))
                && link[7] & 0x3f != 0
                && let Some(left) = doorbells.checked_sub((link[7] >> 7).into())
            {
                (address, doorbells) = (word(&link, 0) & !0x3f, left);
                completions.push((address, 5));
            }
        }
        completions
    }

    pub(super) fn completions(&mut self, qp: &Qp) -> Vec<(u32, u8)> {
        let cqes = self.cqes(CQ);
        self.expand(qp, &cqes)
    }
}
