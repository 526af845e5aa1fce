//! OpenSM's SA, whose tables travel by RMPP.

use std::collections::BTreeSet;
use std::fs;

use crate::{DRIVERS, fat_tree};

/// What follows `name` and its dots, for each record.
fn values<'a>(records: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    records.lines().filter_map(move |line| {
        Some(line.trim().strip_prefix(name)?.strip_prefix("..")?.trim_start_matches('.'))
    })
}

#[test]
fn osmtest_lists_every_node_and_passes_all_its_flows() {
    for driver in DRIVERS {
        let lab = fat_tree(48, driver);
        let _opensm = lab.bring_up("", "");
        lab.run("host2", "osmtest -f c -i inventory");
        let inventory = fs::read_to_string(lab.directory.path().join("inventory")).unwrap();
        assert_eq!(inventory.matches("DEFINE_NODE").count(), lab.topology.nodes().len());
        for node in lab.topology.nodes() {
            assert!(inventory.contains(&format!("0x{:016x}", node.guid().get())), "{}", node.id());
        }
        assert!(
            lab.run("host2", "osmtest -f a -i inventory").contains("TEST \"All Validations\" PASS")
        );
    }
}

#[test]
fn every_path_of_648_hosts_comes_in_one_transfer() {
    let lab = fat_tree(648, "");
    let _opensm = lab.bring_up("", "");
    let records = lab.run("host648", "saquery -t 40000 PR");
    assert_eq!(records.matches("PathRecord dump").count(), 492_804);
    let pairs: BTreeSet<_> = values(&records, "slid").zip(values(&records, "dlid")).collect();
    assert_eq!(pairs.len(), 492_804);
}

#[test]
fn tables_are_whole_under_loss() {
    for driver in DRIVERS {
        let lab = fat_tree(36, driver);
        let _opensm = lab.bring_up("", "");
        let queries = ["saquery NR", "saquery LR", "saquery PR"];
        let whole = queries.map(|query| lab.run("host2", query));
        assert_eq!(
            whole.each_ref().map(|table| table.matches("Record dump").count()),
            [37, 72, 37 * 37]
        );

        for node in ["host1", "host2"] {
            lab.ctl(&format!("drop {node} 1 0.01"));
            lab.ctl(&format!("send-error {node} 1 0.02"));
        }
        for (query, whole) in queries.iter().zip(&whole) {
            // saquery never repeats a query that is lost. It may fail, but never print a part.
            let mut answers = (0..3).filter_map(|_| {
                let mut asking = lab.start("host2", query);
                asking.wait().success().then(|| asking.output())
            });
            assert!(answers.next().as_ref() == Some(whole), "{query} differs under loss");
        }
        assert!(lab.statistic("packets_dropped") > 0 && lab.statistic("sqe_recoveries") > 0);
    }
}

#[test]
fn the_nodes_of_648_hosts_come_within_saquerys_own_timeout_under_loss() {
    let lab = fat_tree(648, "");
    let _opensm = lab.bring_up("", "");
    let whole = lab.run("host648", "saquery NR");
    assert_eq!(whole.matches("NodeRecord dump").count(), 702);

    lab.ctl("drop host648 1 0.01");
    lab.ctl("drop host1 1 0.01");
    // saquery never repeats a query that is lost.
    let answers = (0..20).filter_map(|_| {
        let mut asking = lab.start("host648", "saquery NR");
        asking.wait().success().then(|| asking.output())
    });
    let answered = answers.inspect(|answer| assert!(*answer == whole)).count();
    assert!(answered >= 18, "{answered} of 20");
    println!("{answered} of 20");
    // Twenty tables of 394 segments lose about 80.
    assert!(lab.statistic("packets_dropped") > 40);
}
