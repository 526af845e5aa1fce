//! `--sm opensm`, a scenario under a monitor, and a fabric's copy.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use hca_sim::topology::Topology;

use crate::SMALL;
use crate::lab::{Lab, field};
use crate::process::{Process, hca_sim, wait_for};

#[test]
fn the_server_runs_opensm_and_starts_it_again_with_its_host() {
    let mut lab = Lab::serve_file(SMALL, "--sm opensm");
    let links = lab.topology.links().count();
    assert_eq!(lab.run("delta", "saquery LR").matches("LinkRecord dump").count(), 2 * links);
    lab.ctl("reboot alpha");
    lab.await_active(links, "");
    lab.ctl("stop");
    assert!(lab.server.wait().success());

    // The exec comes first, and still finds the subnet up.
    let early = lab.start("delta", "ibstat");
    let options = "-R updn -f 'my log'";
    let _server =
        Process::start(lab.hca_sim().args(["serve", "topology", "--opensm-options", options]));
    assert_eq!(field(&early.succeed(), "State"), "Active");
    assert!(fs::read_to_string(lab.directory.path().join("my log")).unwrap().contains("updn"));

    let mut wrong = Process::start(lab.hca_sim().args([
        "run",
        "topology",
        "--opensm-options",
        "--nonsense",
        "--",
        "true",
    ]));
    assert!(
        wrong.wait().code() == Some(1) && wrong.output().contains("--nonsense"),
        "{}",
        wrong.output()
    );
}

/// The value of a metric of InfiniBand, once the exporter answers.
fn scrape(address: &str, metric: &str) -> Option<f64> {
    let (mut exporter, mut page) = (TcpStream::connect(address).ok()?, String::new());
    exporter
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| exporter.read_to_string(&mut page))
        .ok()?;
    let line =
        page.lines().find(|line| line.starts_with(&format!("node_infiniband_{metric}{{")))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[test]
fn node_exporter_sees_errors_rise_and_the_rate_fall() {
    let mut lab = Lab::serve_file(SMALL, "");
    lab.ctl("stop");
    lab.server.wait();
    lab.write(
        "scenario",
        "0 traffic leaf1 1 10G\n0 errors alpha 1 0.0001\n8s degrade alpha 1 1xEDR\n",
    );
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let exporter = format!(
        "exec prometheus-node-exporter --path.sysfs=$HCA_SIM_SYSFS --web.listen-address={address} \
         --collector.disable-defaults --collector.infiniband"
    );
    let mut run = lab.hca_sim();
    run.args(
        "run topology --sm opensm --scenario scenario -- setpriv --pdeathsig KILL sh -c".split(' '),
    );
    let mut run = Process::start(run.arg(exporter));
    let mut await_metric = |metric: &str, is_wanted: &dyn Fn(f64) -> bool| {
        wait_for(metric, || {
            run.assert_running();
            scrape(&address, metric).filter(|&value| is_wanted(value))
        })
    };
    assert_eq!(await_metric("rate_bytes_per_second", &|_| true), 12.5e9);
    for metric in ["port_errors_received_total", "port_data_received_bytes_total"] {
        let first = await_metric(metric, &|value| value > 0.0);
        await_metric(metric, &|value| value > first);
    }
    assert_eq!(await_metric("rate_bytes_per_second", &|rate| rate < 12.5e9), 3.125e9);
}

/// The tools print nodes as their answers come, and a slow link's may be overtaken.
fn sorted_output(lab: &Lab, line: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(lab.attempt("", line).lines().map(String::from));
    lines.sort();
    lines
}

#[test]
fn the_tools_say_the_same_of_a_copy() {
    let lab = Lab::serve(Topology::fat_tree(40).unwrap(), "");
    let guid = |node| lab.run(node, "ibstat --port_list").trim().to_owned();
    let (full, limited) = (guid("host2"), guid("host40"));
    lab.write(
        "partitions",
        &format!("Default=0x7fff,ipoib : ALL=full;\nblue=0x12 : {full}=full, {limited}=limited;\n"),
    );
    let settings =
        "m_key 0x5ec2e7c0ffee\nsweep_interval 0\nqos_sl2vl 3,2,1,0,3,2,1,0,3,2,1,0,3,2,1,0";
    let _opensm = lab.bring_up(settings, "-Q -R ftree,no_fallback");
    for command in [
        "degrade host7 1 2xFDR",
        "counter leaf2 3 SymbolErrorCounter 70000",
        "counter host9 1 PortRcvErrors 5",
    ] {
        lab.ctl(command);
    }
    lab.await_active(lab.topology.links().count(), "");

    let json = lab.run("", &format!("{} discover --device hcasim0 --state", hca_sim().display()));
    assert!(!json.to_lowercase().contains("5ec2e7c0ffee"));
    let [bare, adopted] = ["--sm none", ""].map(|options| Lab::serve_file(&json, options));
    let (leaf, host) = (lab.lid("leaf1"), lab.lid("host40"));
    for (line, shown) in [
        ("dump_fts".to_owned(), "host40"),
        ("iblinkinfo".into(), "Could be 4X"),
        ("ibqueryerrors --details --skip-sl".into(), "SymbolErrorCounter == 70000"),
        (format!("smpquery pkeys {host}"), "0x0012"),
        (format!("smpquery pkeys {leaf} 2"), "0x8012"),
        (format!("smpquery sl2vl {leaf} 2"), "| 3| 2| 1| 0"),
        (format!("smpquery vlarb {leaf} 2"), "WEIGHT"),
        (format!("smpquery switchinfo {leaf}"), "LinearFdbTop"),
        (format!("smpquery portinfo {leaf} 2"), "Active"),
    ] {
        let original = sorted_output(&lab, &line);
        assert!(original.iter().any(|line| line.contains(shown)), "{original:?}");
        for copy in [&bare, &adopted] {
            assert_eq!(sorted_output(copy, &line), original, "{line}");
        }
    }
    // Without --skip-sl it needs an SA.
    assert_eq!(sorted_output(&adopted, "ibqueryerrors"), sorted_output(&lab, "ibqueryerrors"));
}
