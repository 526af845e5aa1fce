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
fn one_node_after_another_has_room_for_long_messages() {
    let line = "hca-sim run fabric -- sh -c \
                'for n in 1 2 3 4 5 6 7 8; do SIM_HOST=host$n client message 200000000 1; done'";
    assert_eq!(lab().run(line).succeeded().out, "taken\n".repeat(8));
}

#[test]
fn the_longest_message_arrives() {
    // The client has it twice, and the server at each end and in the client's queue.
    let cap = Cap::with_memory(2048);
    cap.write("client.c", include_str!("../../hca-sim-cli/tests/server/client.c"));
    cap.write("fabric", "Hca 2 \"a\"\n[1] \"s\"[1] 4xNDR\n[2] \"s\"[2] 4xNDR\nSwitch 2 \"s\"\n");
    cap.run("cc -pthread client.c -libumad -o client").succeeded();
    cap.run(&format!("hca-sim run fabric -- client transfer {}", (256 << 20) - 40)).succeeded();
}

#[test]
fn a_server_with_no_memory_for_a_long_message_refuses_and_goes_on() {
    let line = "hca-sim run fabric -- sh -c 'client message 200000000 1; client message 1000 1'";
    let out = lab_in(Cap::with_memory(384)).run(line).ended(0, "the server has no memory").out;
    assert_eq!(out, "refused after 0: No buffer space available\ntaken\n");
}

#[test]
fn a_server_with_no_memory_to_take_a_message_in_refuses_and_goes_on() {
    let line = "mkfifo ready; (ulimit -v 100000; exec hca-sim serve fabric >ready) & trap \"kill $!\" EXIT; \
                read <ready; hca-sim exec -- sh -c 'client message 200000000 1 && client port 1'";
    let out = lab().run(line).ended(0, "the server has no memory for a program's message").out;
    assert_eq!(out, "send after 0: Cannot allocate memory\ntaken\n");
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
    let out = lab().run(line).ended(0, "hca-sim: the server").out;
    // libibumad makes that of every failed `open`.
    assert!(out.ends_with("Input/output error\ntaken\n"), "{out}");
}

#[test]
fn a_name_that_is_too_long_for_a_request() {
    let line = "hca-sim run fabric -- env SIM_HOST=$(printf %0100000d 0) client port 1";
    let out = lab().run(line).succeeded().out;
    assert!(out.starts_with("open after 0"), "{out}");
}
