//! `hca-sim guest`, and guests that reset, die or misbehave.

use std::io::{Read, Write};
use std::os::unix::fs::FileExt;

use mad_core::wire::PortState;

use crate::qemu::{BAR0, Qemu, RAM, RAM_LEN};
use crate::rig::{Process, Rig, wait_for};

/// `alpha` has the manager. The other links end at a host, whose port a test can look at.
const FABRIC: &str = r#"
Hca 1 "alpha"
[1] "edge"[1]

Hca 1 "bravo"
[1] "bravo's peer"[1]

Hca 1 "charlie"
[1] "charlie's peer"[1]

Hca 1 "bravo's peer"

Hca 1 "charlie's peer"

Hca 3 "wide"
[1] "edge"[2]

Switch 8 "edge"
"#;

fn serve() -> (Rig, Process) {
    let rig = Rig::with(FABRIC);
    let server = rig.serve("");
    (rig, server)
}

#[track_caller]
fn await_link(rig: &Rig, node: &str, state: PortState) {
    let peer = format!("{node}'s peer");
    wait_for(&format!("{state:?}"), || (rig.port_state(&peer, 1) == state).then_some(()));
}

fn guest_with_a_link(rig: &Rig, node: &str) -> Qemu {
    let mut qemu = Qemu::attach(rig, node);
    await_link(rig, node, PortState::DOWN);
    qemu.open_port();
    await_link(rig, node, PortState::INITIALIZE);
    qemu
}

fn card_count(rig: &Rig, name: &str) -> u64 {
    let counts = rig.start("ctl card bravo").succeed();
    serde_json::from_str::<serde_json::Value>(&counts).unwrap()[name].as_u64().unwrap()
}

#[test]
fn the_card_has_32_bit_bars_and_counts_its_accesses() {
    let (rig, _server) = serve();
    let mut qemu = Qemu::attach(&rig, "bravo");
    qemu.config_write(0x14, !0);
    let config = [0, 0x10, 0x14, 0x20].map(|offset| qemu.config_read(offset));
    assert_eq!(config, [0x5a44_15b3, BAR0, 0, 0xc000_0008]);
    assert_eq!(qemu.command(1, 0, 0), 0);
    let counts = ["mmio_writes", "mmio_reads", "commands", "breaches"];
    assert_eq!(counts.map(|name| card_count(&rig, name)), [7, 1, 1, 0]);
    assert!(rig.start("ctl card alpha").exit_with(1).contains("has no Tavor"));
}

#[test]
fn a_guest_that_goes_wrong_takes_only_its_own_link_down() {
    type Mishap = fn(&mut Qemu);
    let (rig, server) = serve();
    let mut bystander = guest_with_a_link(&rig, "charlie");
    let mishaps: [(Mishap, &str); 8] = [
        (|qemu| qemu.send(7, &[]), ""),
        (|qemu| qemu.write(BAR0 + 0xf_0010, 1), ""),
        (|qemu| qemu.proxy.shutdown(std::net::Shutdown::Both).unwrap(), ""),
        (|qemu| qemu.send(99, &[]), "the unknown command 99"),
        (|qemu| qemu.send(5, &[0; 8]), "a message cut short"),
        (|qemu| qemu.proxy.write_all(&[0xff; 16]).unwrap(), "a message of 18446744073709551615"),
        (|qemu| qemu.share(3 * RAM_LEN), "is not in the file"),
        (|qemu| qemu.qtest_answer("FAIL"), "answered an interrupt with \"FAIL\""),
    ];
    for (mishap, complaint) in mishaps {
        let mut qemu = guest_with_a_link(&rig, "bravo");
        mishap(&mut qemu);
        await_link(&rig, "bravo", PortState::DOWN);
        assert!(server.output().contains(complaint), "{}", server.output());
        assert_eq!(rig.port_state("charlie's peer", 1), PortState::INITIALIZE);
        assert_eq!(rig.port_state("alpha", 1), PortState::ACTIVE);
        assert_eq!(bystander.command(0x31, 0, 0), 0);
    }
    assert_eq!(server.output().matches("dropped the guest on \"bravo\"").count(), 5);
}

#[test]
fn dma_stays_inside_the_guests_memory() {
    const QUERY_FW: u32 = 4;
    let (rig, server) = serve();
    let mut qemu = Qemu::attach(&rig, "bravo");
    assert_eq!(qemu.command(1, 0, 0), 0);
    let last = RAM + RAM_LEN - 256;
    for outside in [0, RAM - 1, last + 1, RAM + RAM_LEN, 0xfee0_0000, u64::MAX - 8] {
        assert_eq!(qemu.command(QUERY_FW, 0, outside), 1, "{outside:#x}");
    }
    let mut whole = Vec::new();
    qemu.file.read_to_end(&mut whole).unwrap();
    assert!(whole == [0; 3 * RAM_LEN as usize]);
    assert_eq!(server.output().matches("\"bravo\": dma-outside-memory: QUERY_FW").count(), 6);

    assert_eq!(qemu.command(QUERY_FW, 0, last), 0);
    let mut major_version = [0];
    qemu.file.read_exact_at(&mut major_version, 2 * RAM_LEN - 256 + 3).unwrap();
    assert_eq!(major_version, [3]);

    // A file that shrinks would fault a server that had mapped it.
    qemu.file.set_len(0).unwrap();
    assert_eq!(qemu.command(7, 0, RAM), 1);
    assert_eq!(qemu.read(0x1234), !0);
}

#[test]
fn an_access_ends_only_when_its_interrupt_has_arrived() {
    let (rig, _server) = serve();
    let mut qemu = guest_with_a_link(&rig, "bravo");
    let start = std::time::Instant::now();
    qemu.start_interrupt(63);
    assert_eq!(qemu.qtest_command(), "set_irq_in /apic unnamed-gpio-in 12 1\n");
    // A QEMU that is stopping never answers, and must not wait for ever.
    qemu.reply();
    assert!(start.elapsed().as_secs() >= 1);
    qemu.qtest_answer("OK");
    qemu.start_write(BAR0 + 0xf_00d8, 1 << 31);
    assert_eq!(qemu.qtest_command(), "set_irq_in /apic unnamed-gpio-in 12 0\n");
    qemu.qtest_answer("OK");
    qemu.reply();

    let mut qemu = guest_with_a_link(&rig, "charlie");
    for (at, word) in (BAR0 + 0x8_2000..).step_by(4).zip([0xfee0_1000u32, 0, 0x41, 0]) {
        qemu.write(at, word.swap_bytes());
    }
    qemu.config_write(0x40, 1 << 31);
    qemu.start_interrupt(128);
    assert_eq!(qemu.qtest_command(), "writel 0xfee01000 0x41\n");
}

#[test]
fn a_node_that_cannot_be_the_card_is_refused_with_the_reason() {
    let (rig, _server) = serve();
    let _guest = Qemu::attach(&rig, "bravo");
    let mut program = std::os::unix::net::UnixStream::connect(rig.socket()).unwrap();
    program.write_all(b"hca-sim/2\topen\tumad0\tcharlie\n").unwrap();
    // Reading the answer would close the descriptors that come with it, and so the port.
    rustix::net::recv(&program, &mut [0], rustix::net::RecvFlags::PEEK).unwrap();
    for (line, reason) in [
        ("guest --node alpha -- true", "the built-in subnet manager runs on the node"),
        ("guest --node edge -- true", "not a host"),
        ("guest --node wide -- true", "two ports"),
        ("guest --node bravo -- true", "another guest has it"),
        ("guest --node charlie -- true", "a program is attached to it"),
        ("guest --node nobody -- true", "nobody"),
        ("guest --node charlie -- no-such-qemu", "qemu-system-x86"),
        ("guest --node charlie -- true -M virt", "use microvm, pc or q35"),
        ("guest --node charlie -- true -accel tcg,thread=multi", "thread=single"),
        ("guest --node charlie -- true -accel tcg -smp 2", "thread=single"),
        ("guest --node charlie -- true -M accel=tcg -smp cores=2", "thread=single"),
        ("guest --node charlie -- true -enable-kvm -smp 1,maxcpus=4", "thread=single"),
        (
            "guest --node charlie -- true -M memory-backend=m -object memory-backend-ram,id=m,share=on",
            "share=on",
        ),
        (
            "guest --node charlie -- true -M memory-backend=m -object memory-backend-file,id=m",
            "share=on",
        ),
        (
            "guest --node charlie -- true -M memory-backend=m -object memory-backend-memfd,id=m,share=off",
            "share=on",
        ),
        (
            "guest --node charlie -- true -M memory-backend=m -object memory-backend-memfd,id=m,hugetlb=on",
            "huge pages",
        ),
        ("exec --node bravo -- true", "is a guest's card"),
    ] {
        let output = rig.start(line).exit_with(1);
        assert!(output.contains(reason), "{line}: {output}");
    }
    assert!(rig.ask("open\t1\tbravo").contains("is a guest's card"));
}

#[test]
fn qemu_gets_the_arguments_that_it_lacks() {
    let (rig, _server) = serve();
    for (given, present, absent) in [
        ("", "-machine microvm,pcie=on", "-append"),
        ("", "size=512M,share=on -machine memory-backend=hca-sim-ram -m 512M", "q35"),
        ("-m 64", "size=64M,", "512"),
        ("--m slots=1,size=2G", "size=2G,share", "512"),
        ("-append quiet", "-append reboot=t ", "-append quiet"),
        ("-M q35 -append quiet", "-append quiet -accel tcg,thread=single", "microvm"),
        ("-smp 2", "-accel tcg,thread=single", "kvm"),
        ("-smp 2 -accel tcg,thread=single", "-smp 2", "kvm"),
        ("-M memory-backend=m -object memory-backend-file,id=m,share=on", "qtest", "memfd"),
        ("-enable-kvm", "-device x-pci-proxy-dev", "tcg"),
        ("-machine pc,memory-backend=own", "-object qtest", "memfd"),
    ] {
        let output = rig.start(&format!("guest --node bravo -- echo {given}")).succeed();
        assert!(output.contains(present) && !output.contains(absent), "{given}: {output}");
    }
}
