//! A card that goes bad under a running MAD layer.

use hca_sim::DriverKind;
use hca_sim::card::CardFault;
use mad_core::wire::{AttributeId, Mad, Method};
use mad_core::*;

use crate::lab::*;

/// Whatever the card does, the sends end, and a restart brings all back.
fn survive(fault: CardFault) -> Option<driver::DriverError> {
    let mut lab = Lab::new(DriverKind::Mthca);
    // The driver takes a bad card off the bus, and the card goes on trying.
    lab.provoked = Some("bus-master-disabled");
    lab.ping(0..5, lab.options());
    lab.fabric.run_for(ms(1));
    lab.fabric.tavor(lab.client).unwrap().inject(fault);
    lab.ping(5..10, lab.options());
    // An SMP needs the firmware.
    let smp = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path(&[1, 2]));
    ask(&mut lab.fabric, lab.server, &smp, Address::DIRECTED);
    let verdict = lab.fabric.tavor(lab.client).unwrap().check_health().err();
    lab.fabric.run_for(ms(10_000));
    assert_eq!(lab.ends().len(), 10, "{fault:?}");

    let card = lab.fabric.tavor(lab.client).unwrap();
    card.inject(CardFault::Return);
    card.restart().unwrap();
    lab.fabric.port(lab.client).rebuild();
    lab.fabric.run_for(ms(5000));
    lab.events();
    lab.ping(0..3, lab.options());
    assert_eq!(lab.ends(), [(0, true, 0), (1, true, 0), (2, true, 0)], "{fault:?}");
    verdict
}

#[test]
fn a_dead_card_is_an_error_that_names_the_cause() {
    for (fault, cause) in [
        (CardFault::hang(1), "restart"),
        (CardFault::Vanish, "all ones"),
        (CardFault::CatastrophicError, "catastrophic"),
    ] {
        let message = survive(fault).expect("the driver notices").to_string();
        assert!(message.contains(cause), "{fault:?}: {message}");
    }
}

#[test]
fn nonsense_in_a_cqe_or_an_eqe_is_survived() {
    let faults =
        (0..30).flat_map(|seed| [CardFault::nonsense_cqe(seed), CardFault::nonsense_eqe(seed)]);
    assert!(faults.filter_map(survive).count() >= 30);
}

#[test]
fn a_batch_of_mads_shares_its_doorbells() {
    let mut lab = Lab::new(DriverKind::Mthca);
    let mut writes_for = |count| {
        let before = lab.fabric.tavor(lab.client).unwrap().counts();
        lab.ping(0..count, SendOptions::to(Address::gsi(wire::Lid::new(999))));
        assert_eq!(lab.ends().len(), count as usize);
        let after = lab.fabric.tavor(lab.client).unwrap().counts();
        after.mmio_writes() - before.mmio_writes()
    };
    assert!(writes_for(64) <= 6);
}
