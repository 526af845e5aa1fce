//! Every fault at once, on real drivers: each send ends once, and all is well when the faults stop.

use hca_sim::topology::Topology;
use hca_sim::{DriverKind, Fabric, Fault};
use mad_core::*;
use proptest::prelude::*;

use crate::lab::*;

on_both_drivers![every_send_ends_once_and_the_subnet_heals];

fn every_send_ends_once_and_the_subnet_heals(driver: DriverKind) {
    let faults = [
        Fault::Drop,
        Fault::Delay(ms(15)),
        Fault::Duplicate,
        Fault::Reorder,
        Fault::Corrupt,
        Fault::SendError,
        Fault::ReceiveError,
        Fault::CqOverrun,
        Fault::RefusedPost,
        Fault::FailedModify,
        Fault::SlowModify(ms(4)),
    ];
    let rates = prop::array::uniform11(prop::sample::select(&[0.0, 0.0, 0.002, 0.02, 0.1][..]));
    for_seeded_cases(40, &(any::<u64>(), rates), |(seed, rates)| {
        let fabric = Fabric::new(Topology::fat_tree(3).unwrap(), seed).with_driver(driver);
        let mut lab = Lab::on(fabric, "host2", "host3");
        faults
            .into_iter()
            .zip(rates)
            .for_each(|(fault, rate)| lab.fabric.inject_everywhere(fault, rate));
        let mut ended = Vec::new();
        for round in 0..5 {
            let options = lab.options().retries(round as u16);
            lab.fabric.port(lab.client).rebuild();
            lab.ping(
                round * 100..round * 100 + 100,
                if round % 2 == 0 { options.retry_on_send_error() } else { options },
            );
            lab.fabric.run_for(ms(5000));
            ended.extend(lab.ends().iter().map(|&(number, ..)| number));
        }
        ended.sort_unstable();
        assert_eq!(ended, (0..500).collect::<Vec<_>>());

        lab.fabric.clear_faults();
        for name in ["leaf1", "host1", "host2", "host3"] {
            lab.fabric.port(lab.fabric.find(name).unwrap()).rebuild();
        }
        lab.fabric.run_for(ms(10_000));
        assert_all_active(&lab.fabric);
        lab.ping(0..100, lab.options());
        assert_eq!(lab.ends(), (0..100).map(|number| (number, true, 0)).collect::<Vec<_>>());
        assert_eq!(lab.fabric.total(Counter::SendsAccepted), lab.fabric.total(Counter::SendsEnded));
        assert_eq!(lab.fabric.total(Counter::StrayCompletions), 0);
    });
}
