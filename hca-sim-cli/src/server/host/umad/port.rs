//! One open `/dev/infiniband/umadN`: its sends, and its other system calls.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::{Context, Result};
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::driver::Interface;
use mad_core::wire::{Class, Mad};
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::MAX_MESSAGE_LEN;
use super::agents::{Agents, RegRequest};
use super::channel::Channel;
use super::header::Header;
use super::rings::{Rings, SLOT_LEN};
use crate::output::warning;
use crate::server::host::abi::read;
use crate::server::host::socket::{Answer, Call, DeviceSocket, Operation};

const REGISTER_AGENT: u64 = 1;
const UNREGISTER_AGENT: u64 = 2;
const ENABLE_PKEY: u64 = 3;
const REGISTER_AGENT2: u64 = 4;
const OWN_RMPP: u32 = 1;

/// `struct ib_user_mad_reg_req`.
#[derive(FromBytes)]
#[repr(C, packed)]
struct OldRegistration {
    _id: u32,
    methods: [usize; 16 / size_of::<usize>()],
    qpn: u8,
    class: u8,
    class_version: u8,
    oui: [u8; 3],
    rmpp_version: u8,
}

/// `struct ib_user_mad_reg_req2`.
#[derive(FromBytes)]
#[repr(C)]
struct Registration {
    _id: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    flags: u32,
    methods: [u64; 2],
    oui: u32,
    rmpp_version: u8,
}

fn interface(qpn: u32) -> Result<Interface, Errno> {
    [Interface::Smi, Interface::Gsi].get(qpn as usize).copied().ok_or(Errno::INVAL)
}

pub(super) struct OpenPort {
    pub(super) channel: Channel,
    pub(super) agents: Agents,
    /// For each process that comes to use the descriptor.
    rings_file: OwnedFd,
    /// Whether headers have it. The first registration settles that.
    has_pkey_index: bool,
    has_registered: bool,
}

impl OpenPort {
    pub(super) fn new(port: PortId, socket: Rc<DeviceSocket>) -> Result<Self, Errno> {
        let (rings, rings_file) = Rings::new()?;
        let (channel, agents) = (Channel::new(rings, socket), Agents::new(port));
        Ok(Self { channel, agents, rings_file, has_pkey_index: false, has_registered: false })
    }

    /// Gives the MAD layer what the program has sent, and says whether there was anything.
    pub(super) fn take_sends(&mut self, fabric: &mut Fabric) -> Result<bool> {
        let (count, mut slot) = (self.channel.rings.waiting()?, [0; SLOT_LEN]);
        for _ in 0..count {
            self.channel.rings.take(&mut slot);
            let (header, mad) = Header::ref_from_prefix(&slot).expect("a slot has a header");
            let message = header.message_len().and_then(|len| mad.get(..len));
            let message = message.filter(|message| message.len() >= Mad::HEADER_LEN);
            let message = message.context("it sent a message of an impossible length")?;
            self.agents.send(fabric, &mut self.channel, header, message);
        }
        if count != 0 {
            self.channel.rings.release();
        }
        Ok(count != 0)
    }

    pub(super) fn call(&mut self, fabric: &mut Fabric, call: &mut Call) -> Result<Answer, Errno> {
        match call.operation {
            Operation::Doorbell | Operation::Flush => Ok(Answer::default()),
            Operation::Map => Ok(rustix::io::fcntl_dupfd_cloexec(&self.rings_file, 0)
                .map_err(|_| Errno::NFILE)?
                .into()),
            Operation::TakeLong => self.channel.take_long(call.argument as u32).map(Answer::from),
            Operation::SendLong => {
                let file = call.given.take().ok_or(Errno::NFILE)?;
                self.send_long(fabric, &read(&call.bytes)?, &file.into())
            }
            Operation::Ioctl => {
                let outcome = self.ioctl(fabric, call.argument, &call.bytes);
                let [agents, rmpp_agents] = self.agents.masks();
                self.channel.rings.show([agents, rmpp_agents, self.has_pkey_index.into()]);
                outcome
            }
            Operation::Write => Err(Errno::INVAL),
        }
    }

    fn send_long(
        &mut self,
        fabric: &mut Fabric,
        header: &Header,
        file: &File,
    ) -> Result<Answer, Errno> {
        let len = header.message_len().filter(|len| (Mad::LEN..=MAX_MESSAGE_LEN).contains(len));
        let mut message = u8::new_vec_zeroed(len.ok_or(Errno::INVAL)?).map_err(|_| {
            warning!("the server has no memory for a program's message");
            Errno::NOMEM
        })?;
        file.read_exact_at(&mut message, 0).map_err(|_| Errno::FAULT)?;
        self.agents.send(fabric, &mut self.channel, header, &message);
        Ok(Answer::default())
    }

    fn ioctl(&mut self, fabric: &mut Fabric, number: u64, bytes: &[u8]) -> Result<Answer, Errno> {
        let request = match number {
            ENABLE_PKEY if self.has_registered => return Err(Errno::INVAL),
            ENABLE_PKEY => {
                self.has_pkey_index = true;
                return Ok(Answer::default());
            }
            UNREGISTER_AGENT => {
                let was_there = self.agents.unregister(fabric, read::<u32>(bytes)? as usize);
                return was_there.then(Answer::default).ok_or(Errno::INVAL);
            }
            REGISTER_AGENT => {
                let old: OldRegistration = read(bytes)?;
                let words = { old.methods }.into_iter().rev();
                RegRequest {
                    interface: interface(old.qpn.into())?,
                    class: Class::new(old.class),
                    class_version: old.class_version,
                    oui: u32::from_be_bytes([0, old.oui[0], old.oui[1], old.oui[2]]),
                    rmpp_version: old.rmpp_version,
                    runs_own_rmpp: false,
                    methods: words.fold(0, |mask, word| mask << usize::BITS | word as u128),
                }
            }
            REGISTER_AGENT2 => {
                let new: Registration = read(bytes)?;
                if new.flags & !OWN_RMPP != 0 {
                    // It is told which flags there are.
                    let bytes = [&bytes[..12], OWN_RMPP.as_bytes()].concat();
                    return Ok(Answer { error: Some(Errno::INVAL), bytes, ..Answer::default() });
                }
                RegRequest {
                    interface: interface(new.qpn)?,
                    class: Class::new(new.class),
                    class_version: new.class_version,
                    oui: new.oui,
                    rmpp_version: new.rmpp_version,
                    runs_own_rmpp: new.flags & OWN_RMPP != 0,
                    methods: u128::from(new.methods[1]) << 64 | u128::from(new.methods[0]),
                }
            }
            _ => return Err(Errno::NOTTY),
        };
        let agent = self.agents.register(fabric, &request)?;
        self.has_pkey_index |= !self.has_registered && number == REGISTER_AGENT2;
        self.has_registered = true;
        Ok(Answer::with(&(agent as u32)))
    }
}
