//! `hca-umad` on a kernel whose sysfs and whose answers the fuzzer writes.

mod kernel;

use std::collections::BTreeSet;
use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_umad::Umad;
use mad_core::driver::PortTables;
use mad_core::wire::{AttributeId, Class, DirectedPath, Lid, Mad, Method, Status};
use mad_core::{Address, AgentId, Event, Limits, MadService, Registration, SendId, SendOptions};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use self::kernel::{KERNEL, Kernel};
use crate::Edits;

const HEADER_LEN: usize = 64;
const VENDOR: Class = Class::new(0x33);
const SYSFS: [(&str, &str); 11] = [
    ("ibdev", "mlx5_0\n"),
    ("port", "1\n"),
    ("state", "4: ACTIVE\n"),
    ("lid", "0x7\n"),
    ("lid_mask_count", "0\n"),
    ("sm_lid", "0x1\n"),
    ("sm_sl", "0\n"),
    ("link_layer", "InfiniBand\n"),
    ("link_downed", "0\n"),
    ("0", "fe80:0000:0000:0000:0002:c900:0000:0101\n"),
    ("1", "0xffff\n"),
];

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    /// Those that come first are in place when the port is opened.
    Sysfs {
        file: u8,
        text: Vec<u8>,
    },
    Register {
        kind: u8,
        number: u8,
    },
    Unregister(u8),
    Send {
        agent: u8,
        kind: u8,
    },
    Cancel(u8),
    /// Gives back something that was written, as its response or with an error number.
    Answer {
        to: u8,
        status: u8,
        cut: u8,
        header: Edits,
        mad: Edits,
    },
}

fn with_kernel(change: impl FnOnce(&mut Kernel)) {
    KERNEL.with_borrow_mut(|kernel| change(kernel.as_mut().unwrap()));
}

fn write_sysfs(step: &Step) -> bool {
    let Step::Sysfs { file, text } = step else { return false };
    let (name, _) = SYSFS[usize::from(*file) % SYSFS.len()];
    with_kernel(|kernel| drop(kernel.sysfs.insert(name, text.clone())));
    true
}

fn pick<T: Clone>(items: &[T], index: u8) -> Option<T> {
    items.iter().rev().cycle().nth(index.into()).cloned()
}

fn send(port: &mut Umad, agent: AgentId, kind: u8) -> Option<SendId> {
    let options = |to| SendOptions::to(to).timeout(Duration::from_secs(600)).retries(1);
    let far = options(Address::gsi(Lid::new(9)));
    let mut get = Mad::new(VENDOR, 1, Method::GET, AttributeId::new(1));
    match kind % 4 {
        0 => {
            let path = DirectedPath::from_ports(&[1]).unwrap();
            let smp = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path);
            port.send(agent, &smp, options(Address::DIRECTED))
        }
        1 => port.send(agent, get.set_oui(1), far),
        2 => port.send_vectored(agent, get.set_oui(1), &[&[kind; 700]], far),
        _ => {
            let response = get.set_oui(1).response(Status::OK);
            port.send_vectored(agent, &response, &[&[kind; 700]], Address::gsi(Lid::new(9)).into())
        }
    }
    .ok()
}

fn take_events(port: &mut Umad, agents: &[AgentId], open: &mut BTreeSet<SendId>) {
    let _ = port.poll();
    for &agent in agents {
        while let Some(event) = port.next_event(agent) {
            if let Event::SendDone(done) = event {
                assert!(open.remove(&done.id()), "a send ends only once");
            }
        }
    }
}

pub(crate) fn run(script: &[Step]) {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join("umad0")).unwrap();
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let (umad, far) = rustix::net::socketpair(family, kind, SocketFlags::NONBLOCK, None).unwrap();
    let sysfs = SYSFS.into_iter().map(|(name, text)| (name, text.into())).collect();
    KERNEL.set(Some(Kernel { sysfs, class: File::open(&folder).unwrap(), umad, agent: 0 }));
    let start = script.iter().take_while(|step| write_sysfs(step)).count();
    let limits = Limits::SMALL.with_agents(5).with_sends(8).with_long_bytes(8192);
    match Umad::open_with("", limits) {
        Ok(mut port) => play(&mut port, &far.into(), &script[start..]),
        Err(error) => assert_ne!(start, 0, "{error}"),
    }
    KERNEL.set(None);
}

fn play(port: &mut Umad, far: &UnixDatagram, script: &[Step]) {
    let (mut agents, mut open, mut written) = (Vec::new(), BTreeSet::new(), Vec::new());
    for step in script {
        match *step {
            Step::Sysfs { file, .. } => {
                write_sysfs(step);
                let (index, mut tables) = (file / 128, port.tables());
                let _ = (tables.gid_at(1, index), tables.pkey_at(1, index.into()));
                let _ = port.name().attributes();
            }
            Step::Register { kind, number } => {
                with_kernel(|kernel| kernel.agent = (number % 4).into());
                let server = Registration::gsi().class(VENDOR, 1).oui(1).methods([Method::GET]);
                let kinds = [Registration::smi(), Registration::gsi().rmpp(1), server.rmpp(1)];
                agents.extend(port.register(kinds[usize::from(kind % 3)]));
            }
            Step::Unregister(agent) => _ = pick(&agents, agent).map(|it| port.unregister(it)),
            Step::Send { agent, kind } => {
                open.extend(pick(&agents, agent).and_then(|agent| send(port, agent, kind)));
            }
            Step::Cancel(send) => {
                _ = pick(&Vec::from_iter(open.iter().copied()), send).map(|it| port.cancel(it));
            }
            Step::Answer { to, status, cut, header, mad } => {
                let mut packet = pick(&written, to).unwrap_or([0; HEADER_LEN + Mad::LEN]);
                let status = [0, 0, libc::ETIMEDOUT, libc::EINVAL][usize::from(status % 4)];
                packet[4..8].copy_from_slice(&status.to_ne_bytes());
                packet[HEADER_LEN + 3] ^= u8::from(status == 0) << 7;
                header.apply(&mut packet[..HEADER_LEN]);
                mad.apply(&mut packet[HEADER_LEN..]);
                // It fails if the port has stopped reading.
                let _ = far.send(&packet[..packet.len() - usize::from(cut.saturating_sub(200))]);
            }
        }
        take_events(port, &agents, &mut open);
        let mut packet = [0; HEADER_LEN + Mad::LEN];
        while far.recv(&mut packet).is_ok() {
            written.push(packet);
        }
    }
    far.shutdown(Shutdown::Write).unwrap();
    (0..3).for_each(|_| take_events(port, &agents, &mut open));
    assert!(open.is_empty(), "a send outlived its card");
}
