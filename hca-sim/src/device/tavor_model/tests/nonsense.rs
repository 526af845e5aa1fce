//! No access, however wrong, may panic the card or leave it beyond a reset.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::host::{Host, INBOX, TRACE, number, words};
use super::queues::{RC, UC, UD};
use crate::device::tavor_model::bytes::put_word;

#[derive(Clone, Debug)]
enum Step {
    Config(u16, u8, u32),
    Mmio(u8, u64, Vec<u8>),
    /// One of Linux's commands, with words of its mailbox changed.
    Mutated(usize, Vec<(usize, u32)>),
    Command(u32, u32, Vec<u32>),
    /// A WQE, and a doorbell for it.
    Work {
        qp: u32,
        offset: u64,
        slot: u32,
        low_bits: [u8; 2],
        wqe: Vec<u32>,
    },
    Doorbell(u64, u32, u32, u32),
}

/// Mostly words that mean something, or nearly all nonsense would stop at the first check.
fn value() -> impl Strategy<Value = u32> {
    prop_oneof![
        Just(0),
        Just(!0),
        0..0x48u32,
        0x80..0x83u32,
        Just(0x100_0040),
        0x400..0x408u32,
        Just(0x14),
        any::<u32>()
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let values = || prop::collection::vec(value(), 0..48);
    let offset =
        prop_oneof![0x8_0678..0x8_0718u64, 0x8_1ff0..0x8_2210u64, 0..0x3000u64, any::<u64>()];
    let changes = prop::collection::vec((0..0x50usize, value()), 0..3);
    let work =
        (0..5u32, prop_oneof![Just(0x10), Just(0x18)], 0..8u32, [8..0x13u8, 0..8u8], values());
    prop_oneof![
        1 => (0x8..0x110u16, 0..6u8, value()).prop_map(|(at, len, value)| Step::Config(at, len, value)),
        4 => (0..6u8, offset, prop::collection::vec(any::<u8>(), 0..10))
            .prop_map(|(bar, offset, bytes)| Step::Mmio(bar, offset, bytes)),
        4 => (0..TRACE.len(), changes).prop_map(|(index, changes)| Step::Mutated(index, changes)),
        4 => (9..0x41u32, value(), values())
            .prop_map(|(opcode, modifier, inbox)| Step::Command(opcode, modifier, inbox)),
        8 => work.prop_map(|(qp, offset, slot, low_bits, wqe)| Step::Work { qp, offset, slot, low_bits, wqe }),
        4 => (2..7u64, 0..7u32, value(), value())
            .prop_map(|(kind, command, first, second)| Step::Doorbell(kind * 8, command, first, second)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(0x5a44),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_reset_mends_any_nonsense(steps in prop::collection::vec(step(), 1..60)) {
        let mut host = Host::probed();
        let [srq, sharer] = [host.srq(1), host.sharer(0x407, RC, 1, 0x407)];
        let qps = [host.qp(0x404, RC, 1, 0x404), host.qp(0x405, UC, 2, 0x404), host.qp(0x406, UD, 1, 0), srq, sharer];
        // A long message from the physical region is legal, and only slow.
        host.must(0x100f, 0x14, &[]);
        host.region(0x14, 0x7c00, 0, 0x2000, &[0x8000, 0x9000]);
        for step in steps {
            match step {
                Step::Config(offset, len, value) => {
                    host.card.config_write(offset, len, value);
                    host.card.config_read(offset, len);
                }
                Step::Mmio(bar, offset, mut bytes) => {
                    host.card.mmio_write(&mut host.ram, bar, offset, &bytes);
                    host.card.mmio_read(bar, offset, &mut bytes);
                }
                Step::Mutated(index, changes) => {
                    let step = &TRACE[index];
                    let mut inbox = host.inbox_of(step);
                    changes.iter().for_each(|&(at, value)| put_word(&mut inbox, at * 4, value));
                    host.poke(INBOX, &inbox);
                    let control = number(&step["op_modifier"]) << 12 | number(&step["opcode"]);
                    host.post(control as u32, INBOX, number(&step["in_modifier"]) as u32);
                }
                Step::Command(opcode, modifier, inbox) => {
                    host.poke(INBOX, &words(&inbox));
                    host.post(1 << 22 | opcode, INBOX, modifier);
                }
                Step::Work { qp, offset, slot, low_bits: [first, second], wqe } => {
                    let qp = &qps[qp as usize];
                    host.poke(qp.base + u64::from(slot << 6), &words(&wqe));
                    let second = qp.number << 8 | u32::from(second);
                    host.doorbell(offset, slot << 6 | u32::from(first), second);
                }
                Step::Doorbell(offset, command, first, second) => {
                    host.doorbell(offset, command << 24 | first, second);
                }
            }
            host.pump();
            host.card.take_msix();
        }
        let breaches = host.card.breaches().len();
        prop_assert!(breaches <= 64);
        host.write(0xf_0010, 1);
        host.configure();
        host.replay(&["probe", "mad_port_1"]);
        prop_assert_eq!(host.card.breaches().len(), breaches);
    }
}
