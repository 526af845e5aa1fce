//! The built-in manager on a subnet with nearly every LID, against one of a tenth the size.
//!
//! Every switch needs an entry for every LID, so the forwarding tables grow as their product.

#[expect(dead_code, reason = "each benchmark uses a part")]
mod measure;

use std::time::Duration;

use hca_sim::Fabric;
use hca_sim::topology::Topology;
use mad_core::wire::{NodeType, PortState};

use self::measure::Target;

const HOSTS: [usize; 2] = [4_734, 47_339];

struct Cost {
    table_entries: f64,
    seconds: f64,
    mebibytes: f64,
}

fn bring_up(hosts: usize) -> Cost {
    let start = measure::cpu_seconds(std::process::id());
    let mut fabric = Fabric::new(Topology::fat_tree(hosts).unwrap(), 1);
    fabric.bring_up().unwrap();
    let seconds = measure::cpu_seconds(std::process::id()) - start;
    let mebibytes = measure::peak_mebibytes(std::process::id());
    let nodes = fabric.topology().nodes();
    let switches = nodes.iter().filter(|node| node.kind() == NodeType::SWITCH).count();
    let lids = nodes.len();
    println!("{lids:>6}  {switches:>8}  {seconds:>11.2}  {mebibytes:>8.0}");
    Cost { table_entries: (lids * switches) as f64, seconds, mebibytes }
}

/// The packets that one host's flap costs, beside those of the first sweep.
fn flap() {
    let mut fabric = Fabric::new(Topology::fat_tree(11_664).unwrap(), 1);
    let (host, packets) =
        (fabric.find("host5000").unwrap(), |it: &Fabric| it.statistics()["packets_sent"]);
    fabric.bring_up().unwrap();
    let sweep = packets(&fabric);
    for change in [Fabric::link_down, Fabric::link_up] {
        change(&mut fabric, host);
        fabric.run_for(Duration::from_secs(5));
    }
    assert_eq!(fabric.port_info(host).state(), PortState::ACTIVE);
    let flap = packets(&fabric) - sweep;
    println!("\nA flap among 11,664 hosts costs {flap} packets, and a sweep {sweep}");
    println!("Per cent          {}", Target::AtMost(1.0).judge(100.0 * flap as f64 / sweep as f64));
}

fn main() {
    println!("Bringing a subnet up\n\n  LIDs  switches  CPU seconds  peak MiB");
    // The small one first, as the peak is the whole process's.
    let [small, large] = HOSTS.map(bring_up);
    let tables = Target::AtMost(large.table_entries / small.table_entries);
    println!("\nGrowth of time    {}", tables.judge(large.seconds / small.seconds));
    println!("Growth of memory  {}", tables.judge(large.mebibytes / small.mebibytes));
    println!("Peak GiB          {}", Target::AtMost(2.0).judge(large.mebibytes / 1024.0));
    flap();
}
