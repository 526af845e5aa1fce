//! The PCI function, the command register, and the card's own faults.

use super::host::{BAR4, CQ, HCR, Host, MEMORY_END, OUTBOX, TRACE};
use super::queues::{RC, mailbox};
use crate::device::tavor_model::bytes::{put_word, word};
use crate::device::tavor_model::{CardFault, Ddr};

#[test]
fn bars_are_sized_and_decoded() {
    for (ddr, last) in [(Ddr::Visible, [0xf800_000c, !0]), (Ddr::Hidden, [0, 0])] {
        let mut host = Host::unconfigured(ddr, 2);
        let sizes = [0x10, 0x14, 0x18, 0x1c, 0x20, 0x24].map(|offset| {
            host.card.config_write(offset, 4, !0);
            let size = host.card.config_read(offset, 4);
            host.card.config_write(offset, 4, 0);
            size
        });
        assert_eq!(sizes, [0xfff0_0004, !0, 0xff80_000c, !0, last[0], last[1]]);
        host.configure();
        assert_eq!(host.card.decode(0xe008_0680), Some((0, 0x8_0680)));
        assert_eq!(host.card.decode(0xe010_0000), None);
        assert_eq!(host.card.decode(BAR4 + 8), (ddr == Ddr::Visible).then_some((4, 8)));
    }
}

#[test]
fn capabilities_form_a_list() {
    let card = Host::new(Ddr::Visible).card;
    let next = |&at: &u32| Some(card.config_read(at as u16 + 1, 1)).filter(|&next| next != 0);
    let offsets = std::iter::successors(Some(card.config_read(0x34, 1)), next);
    let found: Vec<_> = offsets.map(|at| (at, card.config_read(at as u16, 1))).collect();
    assert_eq!(found, [(0x40, 0x11), (0x50, 3), (0x60, 5), (0x70, 7)]);
}

#[test]
fn a_reset_clears_config_space_and_holds_the_links_down() {
    let mut host = Host::probed();
    host.card.chip_mut().port_mut(1).is_plugged = true;
    assert!(host.card.chip().port(1).can_train());
    host.write(0xf_0010, 1);
    assert!(!host.card.chip().port(1).can_train());
    assert_eq!(host.card.config_read(0, 4), 0x5a44_15b3);
    assert_eq!((host.read(HCR), host.breaches()), (!0, vec!["memory-space-disabled"]));
    host.configure();
    host.replay(&["probe"]);
}

#[test]
fn the_first_two_ports_are_offered() {
    for (ports, offered) in [(1, 1), (2, 2), (4, 2)] {
        let mut host = Host::unconfigured(Ddr::Hidden, ports);
        host.configure();
        host.must(1, 0, &[]);
        host.must(3, 0, &[]);
        assert_eq!(host.peek(OUTBOX + 0x37), [0x80 | offered]);
    }
}

#[test]
fn a_wrong_command_gets_a_status_and_a_name() {
    let unknown_cq = mailbox(&[(0x28, 1 << 24), (0x84, 0x99)]);
    let reserved = mailbox(&[(0x28, 1 << 24), (0x84, CQ), (0xa4, CQ)]);
    for (control, modifier, inbox, status, name) in [
        (0x777, 0, &[][..], 0x02, "unknown-command"),
        (0x07, 0, &[], 0x04, "command-out-of-order"),
        (0x0a, 3, &[], 0x03, "bad-parameter"),
        (0x19, 0x404, &unknown_cq, 0x09, "unknown-object"),
        (0x19, 5, &reserved, 0x05, "reserved-number"),
        (0x19, 0x1_0400, &reserved, 0x09, "number-in-use"),
        (0x25, 1 << 13, &[], 0x0a, "number-out-of-range"),
        (0x1b, 0x400, &[], 0x10, "wrong-qp-state"),
        (0x17, CQ, &[], 0x00, "cq-in-use"),
    ] {
        let mut host = Host::probed();
        assert_eq!((host.command(control, modifier, inbox), host.breaches()), (status, vec![name]));
    }
    let mut host = Host::probed();
    host.post(0x24, MEMORY_END, 1);
    assert_eq!(
        host.card.breaches()[0].to_string(),
        "dma-outside-memory: MAD_IFC 0x1: 256 bytes at bus address 0x10000000000"
    );
}

#[test]
fn tables_that_overlap_are_refused() {
    let mut host = Host::new(Ddr::Visible);
    let mut inbox = host.inbox_of(TRACE.iter().find(|step| step["name"] == "INIT_HCA").unwrap());
    put_word(&mut inbox, 0x54, 0xf4ff_0010);
    host.must(1, 0, &[]);
    assert_eq!(host.command(7, 0, &inbox), 3);
    assert!(host.card.breaches()[0].to_string().ends_with("the CQ table overlaps the QP table"));
}

#[test]
fn a_transition_takes_only_its_own_fields() {
    let mut host = Host::probed();
    host.qp(0x3_0404, RC, 2, 0x55);
    let alternate =
        [(0, 0x401), (0x08, 1 << 11), (0x48, 1 << 24 | 3), (0x4c, 0x22), (0x50, 15 << 27)];
    host.must(0x1c, 0x3_0404, &mailbox(&alternate));
    host.must(0x1c, 0x3_0404, &mailbox(&[(0x08, 3 << 11)]));
    let context = host.query(0x3_0404);
    let fields = [0x08, 0x10, 0x1c, 0x28, 0x2c, 0x48, 0x98].map(|at| word(&context, at));
    assert_eq!(fields, [3 << 28 | 1 << 11, 4 << 29, 0x55, 2 << 24, 1, 1 << 24 | 3, 0x40_e008]);

    // In REARM, software may name neither ARMED nor MIGRATED.
    for state in [0, 3 << 11] {
        assert_eq!(host.command(0x1c, 0x3_0404, &mailbox(&[(0, 0x400), (0x08, state)])), 3);
    }
    let context = host.query(0x3_0404);
    assert_eq!([0x08, 0x28].map(|at| word(&context, at)), [3 << 28 | 1 << 11, 2 << 24]);
    assert_eq!(host.events(2), []);
}

#[test]
fn a_planned_failure_outlasts_a_reset_and_a_hang_does_not() {
    let mut host = Host::new(Ddr::Hidden);
    host.card.inject(CardFault::FailCommand { nth: 2, status: 7 });
    host.card.inject(CardFault::Hang { nth: 4 });
    host.write(0xf_0010, 1);
    host.configure();
    assert_eq!([1, 4, 4].map(|opcode| host.command(opcode, 0, &[])), [0, 7, 0]);
    host.post(0x31, 0, 0);
    assert_eq!((host.read(HCR + 24) >> 23, host.breaches()), (1, vec![]));
    host.write(HCR, 0);
    assert_eq!(host.breaches(), ["command-while-busy"]);
    host.write(0xf_0010, 1);
    host.configure();
    host.must(1, 0, &[]);
    let counts = host.card.counts();
    assert_eq!((counts.commands(), counts.mmio_writes(), counts.mmio_reads()), (5, 38, 5));
}

#[test]
fn a_catastrophe_lasts_until_a_reset() {
    let mut host = Host::probed();
    assert_eq!(host.read(0x8_2a50), 0);
    host.write(0x8_070c, !0);
    host.card.inject(CardFault::CatastrophicError);
    host.pump();
    assert_ne!(host.read(0x8_2a50), 0);
    assert_eq!((host.read(0x8_0704), host.events(2)), (1 << 2, vec![]));
    host.write(0xf_0010, 1);
    host.configure();
    assert_eq!(host.read(0x8_2a50), 0);
}

#[test]
fn a_vanished_card_is_gone_until_it_returns() {
    let mut host = Host::probed();
    host.card.inject(CardFault::Vanish);
    host.write(0xf_0010, 1);
    assert_eq!((host.read(HCR), host.card.config_read(0, 4)), (!0, !0));
    host.card.inject(CardFault::Return);
    host.replay(&["probe"]);
    assert_eq!(host.card.breaches(), []);
}

#[test]
fn nonsense_entries_follow_their_seed() {
    let entries = |seed| {
        let mut host = Host::probed();
        host.card.inject(CardFault::NonsenseCqe { seed });
        host.card.inject(CardFault::NonsenseEqe { seed });
        host.pump();
        [host.cqes(CQ), host.cqes(CQ + 1), host.eqes(1), host.eqes(2), host.eqes(3)].concat()
    };
    assert_eq!(entries(1).len(), 2);
    assert_eq!(entries(1), entries(1));
    assert_ne!(entries(1), entries(2));
}
