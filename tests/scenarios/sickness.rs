//! What the counters and the subnet manager are told when a fabric goes wrong.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::{Aim, Fabric, Fault, PmaCounter, PortId, Topology};
use mad_core::driver::PortCounter::*;
use mad_core::wire::*;
use mad_core::*;

const SECOND: Duration = Duration::from_secs(1);

/// The second host, and the switch's end of its cable.
fn two_hosts() -> (Fabric, PortId, PortId) {
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
    fabric.bring_up().unwrap();
    let [host, switch] = ["host2", "leaf1"].map(|name| fabric.find(name).unwrap());
    (fabric, host, switch.with_number(2))
}

fn send(fabric: &mut Fabric, from: PortId, to: Address, count: usize) {
    let agent = fabric.port(from).register(Registration::gsi()).unwrap();
    let mad = Mad::new(Class::new(9), 1, Method::SEND, AttributeId::new(1));
    (0..count).for_each(|_| _ = fabric.port(from).send(agent, &mad, to).unwrap());
    fabric.run_for(SECOND);
}

fn watch_traps(fabric: &mut Fabric) -> Rc<RefCell<Vec<Notice>>> {
    let traps = Rc::new(RefCell::new(Vec::new()));
    let seen = Rc::clone(&traps);
    fabric.on_packet(move |_, _, packet| {
        let trap = packet.mad().filter(|mad| mad.method() == Method::TRAP);
        seen.borrow_mut().extend(trap.map(|mad| mad.attribute::<Notice>()));
    });
    traps
}

#[test]
fn each_loss_moves_a_counter() {
    for (fault, is_at_sender, counter, detail) in [
        (Fault::Drop, true, TransmitDiscards, PmaCounter::HeadOfQueueDiscards),
        (Fault::PhysicalError, false, ReceiveErrors, PmaCounter::LocalPhysicalErrors),
        (Fault::BufferOverrun, false, ReceiveErrors, PmaCounter::BufferOverruns),
        (Fault::FlowControlError, false, LinkErrorRecoveries, PmaCounter::VlFlowControlErrors(0)),
    ] {
        let (mut fabric, host, switch) = two_hosts();
        let (port, to) =
            (if is_at_sender { host } else { switch }, fabric.lid(fabric.first_host()));
        (0..7).for_each(|_| fabric.inject(port, fault, Aim::next()));
        let before = fabric.counter(switch, ReceivePackets);
        send(&mut fabric, host, Address::gsi(to), 10);
        assert_eq!(
            [fabric.counter(port, counter), fabric.counter(port, detail)],
            [7, 7],
            "{fault:?}"
        );
        assert_eq!(fabric.counter(switch, ReceivePackets), before + 3);
        assert_eq!(
            fabric.counter(host, TransmitPackets),
            before + if is_at_sender { 3 } else { 10 }
        );
    }
}

#[test]
fn errors_beyond_the_threshold_send_a_trap() {
    for (fault, harmless, trap, counter) in [
        (Fault::PhysicalError, 15, 129, LocalLinkIntegrityErrors),
        (Fault::BufferOverrun, 14, 130, ExcessiveBufferOverruns),
    ] {
        let (mut fabric, host, switch) = two_hosts();
        let (traps, to) = (watch_traps(&mut fabric), Address::gsi(fabric.lid(fabric.first_host())));
        fabric.inject(switch, fault, Aim::rate(1.0));
        send(&mut fabric, host, to, harmless);
        assert!(traps.borrow().is_empty());
        send(&mut fabric, host, to, 1);
        let [notice] = traps.borrow()[..] else { panic!("{traps:?}") };
        let [high, low] = fabric.lid(switch).get().to_be_bytes();
        assert_eq!(
            (notice.trap_number().get(), &notice.details()[2..5]),
            (trap, &[high, low, 2][..])
        );
        assert_eq!(fabric.counter(switch, counter), 1);
    }
}

#[test]
fn a_wrong_qkey_sends_trap_258() {
    let (mut fabric, host, _) = two_hosts();
    let (traps, from) = (watch_traps(&mut fabric), fabric.first_host());
    let to = Address::new(fabric.lid(host).into(), Qpn::GSI, QKey::new(0x1234));
    send(&mut fabric, from, to, 1);
    let [notice] = traps.borrow()[..] else { panic!("{traps:?}") };
    assert_eq!((notice.trap_number(), notice.issuer()), (TrapNumber::BAD_QKEY, fabric.lid(host)));
    assert_eq!(notice.details()[6..10], 0x1234u32.to_be_bytes());
}

#[test]
fn background_traffic_follows_the_link() {
    let (mut fabric, host, switch) = two_hosts();
    let gigabits_in_ten_seconds = |fabric: &mut Fabric| {
        let before = fabric.counter(switch, ReceiveData);
        fabric.run_for(10 * SECOND);
        ((fabric.counter(switch, ReceiveData) - before) as f64 * 32.0 / 1e9).round()
    };
    let (traps, packets) = (watch_traps(&mut fabric), fabric.statistics()["packets_sent"]);
    fabric.set_traffic(host, 40_000_000_000);
    assert_eq!(gigabits_in_ten_seconds(&mut fabric), 400.0);
    assert_eq!((fabric.statistics()["packets_sent"], fabric.next_deadline()), (packets, None));

    // One error in a million packets is counted, but passes no threshold.
    fabric.inject(switch, Fault::PhysicalError, Aim::rate(1e-6));
    fabric.run_for(100 * SECOND);
    assert!(
        (100..140).contains(&fabric.counter(switch, ReceiveErrors)) && traps.borrow().is_empty()
    );
    fabric.inject(switch, Fault::PhysicalError, Aim::rate(0.1));
    assert_eq!(gigabits_in_ten_seconds(&mut fabric), 360.0);
    // Good packets make up for bad ones, while they are the more.
    assert!(traps.borrow().is_empty());
    fabric.inject(switch, Fault::PhysicalError, Aim::rate(0.6));
    fabric.run_for(2 * SECOND);
    assert_eq!(traps.borrow()[0].trap_number().get(), 129);

    fabric.clear_faults();
    fabric.degrade(host, "1xEDR".parse().unwrap());
    assert_eq!(gigabits_in_ten_seconds(&mut fabric), 250.0);
    fabric.link_down(host);
    assert_eq!(gigabits_in_ten_seconds(&mut fabric), 0.0);
    fabric.link_up(host);
    assert_eq!(gigabits_in_ten_seconds(&mut fabric), 400.0);
}

#[test]
fn a_link_flaps_until_it_is_put_back() {
    let (mut fabric, host, switch) = two_hosts();
    fabric.flap(host, SECOND, Some(2 * SECOND));
    fabric.run_for(8 * SECOND);
    assert_eq!((fabric.counter(switch, LinkDowned), fabric.is_pulled(host)), (3, false));
    fabric.link_up(switch);
    fabric.run_for(60 * SECOND);
    assert_eq!(fabric.counter(switch, LinkDowned), 3);
    assert_eq!(fabric.port_info(host).state(), PortState::ACTIVE);
}

#[test]
fn a_multicast_loop_dies_and_is_named_once() {
    let cables: String = (2..=8).map(|port| format!("[{port}] \"b\"[{port}]\n")).collect();
    let text = format!("Hca 1 \"host\"\nSwitch 8 \"b\"\nSwitch 8 \"a\"\n[1] \"host\"[1]\n{cables}");
    let mut fabric = Fabric::new(text.parse().unwrap(), 1);
    fabric.bring_up().unwrap();
    let (host, loops) = (fabric.first_host(), Rc::new(RefCell::new(Vec::new())));
    let named = Rc::clone(&loops);
    fabric.on_loop(move |text| named.borrow_mut().push(text.to_owned()));
    let agent = fabric.port(host).register(Registration::smi()).unwrap();
    for switch in ["a", "b"] {
        let mut set = Mad::lid_routed_smp(Method::SET, MulticastForwardingTable::ID, 0);
        set.set_attribute(&MulticastForwardingTable::from_iter([0x1fc]));
        let to = SendOptions::to(Address::smi(fabric.lid(fabric.find(switch).unwrap())));
        fabric.port(host).send(agent, &set, to.timeout(SECOND)).unwrap();
    }
    fabric.run_for(SECOND);
    send(&mut fabric, host, Address::gsi(Lid::new(0xc000)), 2);
    assert_eq!((loops.borrow().len(), fabric.next_deadline()), (1, None));
    assert!(loops.borrow()[0].contains("LID 49152") && fabric.statistics()["packets_looped"] > 0);
}
