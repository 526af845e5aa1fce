//! What a libibumad program may ask of the server. `client.c` does the asking.

use crate::cap::Cap;

fn lab() -> Cap {
    lab_in(Cap::new())
}

fn lab_in(cap: Cap) -> Cap {
    cap.write("client.c", include_str!("client.c"));
    cap.run("cc -Wall -Wextra -Werror client.c -libumad -o client").succeeded();
    cap.run("hca-sim generate fat-tree --hosts 8 >fabric").succeeded();
    cap
}

/// What the client prints, once the server has shown that it still serves.
#[track_caller]
fn outcome(cap: &Cap, arguments: &str) -> String {
    let line = format!("hca-sim run fabric -- sh -c 'client {arguments} && client port 1'");
    let out = cap.run(&line).succeeded().out;
    out.strip_suffix("\ntaken\n").unwrap_or_else(|| panic!("{out}")).into()
}

#[test]
fn the_agents_of_an_open_port() {
    let cap = lab();
    assert_eq!(outcome(&cap, "agents 32"), "taken");
    assert_eq!(outcome(&cap, "agents 1000000"), "register after 32: Cannot allocate memory");
}

#[test]
fn the_sends_of_an_open_port() {
    let cap = lab();
    assert_eq!(outcome(&cap, "sends 65536"), "taken");
    for count in [65_537, 150_000] {
        let outcome = outcome(&cap, &format!("sends {count}"));
        assert_eq!(outcome, "refused after 65536: No buffer space available");
    }
}

#[test]
fn a_client_that_sends_for_ever_and_never_reads_is_dropped() {
    let line = "hca-sim run fabric -- client sends 1000000000";
    let out = lab().run(line).ended(0, "it has stopped reading").out;
    assert!(out.starts_with("send after") && out.ends_with("Input/output error\n"), "{out}");
}

#[test]
fn the_length_of_rmpp_messages() {
    let cap = lab();
    let messages = |bytes: usize, count: usize| outcome(&cap, &format!("message {bytes} {count}"));
    assert_eq!(messages(256 << 20, 1), "taken");
    for bytes in [(256 << 20) + 1, i32::MAX as usize] {
        assert_eq!(messages(bytes, 1), "send after 0: Invalid argument");
    }
    assert_eq!(messages(100 << 20, 4), "refused after 2: No buffer space available");
}

#[test]
fn a_client_that_leaves_long_messages_unread_is_dropped() {
    // The backlog alone takes half of the usual cap.
    let cap = lab_in(Cap::with_memory(1536));
    let run = cap.run("hca-sim run fabric -- client hoard 33554432");
    run.ended(0, "it has stopped reading, and 16 messages wait for it");
}

#[test]
fn a_server_with_no_memory_for_another_nodes_rmpp_refuses_and_goes_on() {
    let line = "hca-sim run fabric -- sh -c \
                'for n in 2 3 4 5 6 7 8 2; do SIM_HOST=host$n client message 1000 1; done'";
    let out = lab().run(line).ended(0, "the server has no memory").out;
    let outcomes: Vec<_> = out.lines().collect();
    assert_eq!(outcomes[0], "taken");
    assert_eq!(outcomes[6..], ["register after 0: Cannot allocate memory", "taken"]);
}

#[test]
fn the_ports_of_a_host() {
    let cap = lab();
    cap.write("fabric", "Hca 254 \"wide\"\n[1] \"s\"[1]\nSwitch 1 \"s\"\n");
    assert_eq!(outcome(&cap, "port 9"), "taken");
    for number in [10, 254, i32::MAX] {
        assert_eq!(outcome(&cap, &format!("port {number}")), "open after 0: Invalid argument");
    }
}

#[test]
fn a_server_with_no_descriptors_left_refuses_and_goes_on() {
    // The hard limit is the server's alone.
    let line = "mkfifo ready; (ulimit -n 64; exec hca-sim serve fabric >ready) & trap \"kill $!\" EXIT; \
                read <ready; hca-sim exec -- client opens 1000 && hca-sim exec -- client port 1";
    let out = lab().run(line).ended(0, "the server cannot open another port").out;
    assert!(out.ends_with("Too many open files in system\ntaken\n"), "{out}");
}

#[test]
fn a_name_that_is_too_long_for_a_request() {
    let line = "hca-sim run fabric -- env SIM_HOST=$(printf %0100000d 0) client port 1";
    let out = lab().run(line).succeeded().out;
    assert!(out.starts_with("open after 0"), "{out}");
}
