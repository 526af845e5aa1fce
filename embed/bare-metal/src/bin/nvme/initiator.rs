//! As much of an NVMe over Fabrics host as reads a block. It runs on any stack.

use core::fmt;
use core::net::SocketAddr;

use mad_core::cm::{Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::runner::{self, AsyncStack, Connection};
use mad_core::verbs::{Cq, Qp, QpConfig, ReceiveWork, Region, SendWork, Verbs};
use mad_core::wire::PathRecord;

/// Identify's data, and the largest block that this reads.
pub const DATA_LEN: usize = 4096;
const COMMAND_LEN: usize = 64;
const COMPLETION_LEN: usize = 16;
/// What one queue allocates.
pub const QUEUE_BYTES: usize = DATA_LEN + COMMAND_LEN + COMPLETION_LEN;

const HOST_NQN: &str = "nqn.2014-08.org.nvmexpress:uuid:00000000-0000-4000-8000-000000000001";
const MAX_NQN_LEN: usize = 223;
const NAMESPACE: u32 = 1;
/// The least that an admin queue may have.
const QUEUE_ENTRIES: u16 = 32;
const ANY_CONTROLLER: u16 = 0xffff;

const READ: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const FABRICS: u8 = 0x7f;
const PROPERTY_SET: u8 = 0x00;
const CONNECT: u8 = 0x01;
const PROPERTY_GET: u8 = 0x04;
const USES_SGL: u8 = 0x40;
const KEYED_SGL: u8 = 0x40;

const CONFIGURATION: u32 = 0x14;
/// With entries of 64 and 16 bytes.
const ENABLE: u32 = 0x0046_0001;
const STATUS: u32 = 0x1c;
const READY: u32 = 1 << 0;
const FATAL: u32 = 1 << 1;

pub enum Error {
    Stack(runner::Error),
    Work(CompletionStatus),
    /// What was asked, and the target's status.
    Refused(&'static str, u16),
    Other(&'static str),
}

impl From<runner::Error> for Error {
    fn from(error: runner::Error) -> Self {
        Self::Stack(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stack(error) => error.fmt(f),
            Self::Work(status) => write!(f, "a work request has failed: {status}"),
            Self::Refused(name, status) => {
                write!(f, "the target ended {name} with status {status:#x}")
            }
            Self::Other(cause) => f.write_str(cause),
        }
    }
}

pub struct Target<'a> {
    pub source: SocketAddr,
    pub address: SocketAddr,
    pub path: PathRecord,
    pub nqn: &'a str,
}

/// A submission queue entry. NVMe's numbers are little-endian.
struct Command([u8; COMMAND_LEN]);

impl Command {
    fn new(opcode: u8) -> Self {
        Self([0; _]).with(0, &[opcode, USES_SGL])
    }

    fn fabrics(kind: u8) -> Self {
        Self::new(FABRICS).with(4, &[kind])
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }
}

/// A pair of NVMe queues, which is one RC connection. It has one command open at a time.
struct Queue<'a> {
    stack: AsyncStack<'a>,
    connection: Connection<'a>,
    qp: Qp,
    cq: Cq,
    /// The command, and then its completion.
    capsules: Region,
    /// The target reads and writes this.
    data: Region,
}

impl<'a> Queue<'a> {
    /// Gives the controller's id too.
    async fn connect(
        stack: AsyncStack<'a>,
        target: &Target<'_>,
        id: u16,
        controller: u16,
    ) -> Result<(Self, u16), Error> {
        let make = |verbs: &mut dyn Verbs| {
            let (pd, cq) = (verbs.alloc_pd()?, verbs.create_cq(2)?);
            let config = QpConfig::new(QpType::Rc, pd, cq).with_send_depth(1).with_receive_depth(1);
            let remote = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
            let capsules =
                verbs.alloc_region(pd, COMMAND_LEN + COMPLETION_LEN, Access::LOCAL_WRITE)?;
            let data = verbs.alloc_region(pd, DATA_LEN, remote)?;
            verbs.write_region(data, 0, &1u128.to_be_bytes())?;
            verbs.write_region(data, 16, &controller.to_le_bytes())?;
            verbs.write_region(data, 256, target.nqn.as_bytes())?;
            verbs.write_region(data, 512, HOST_NQN.as_bytes())?;
            Ok((verbs.create_qp(&config)?, cq, capsules, data))
        };
        let (qp, cq, capsules, data) = stack.with_verbs(make)?;

        let last_entry = QUEUE_ENTRIES - 1;
        let words = [0, id, QUEUE_ENTRIES, last_entry, controller].map(u16::to_le_bytes);
        let request = Request::ip(target.source, target.address, &target.path)
            .parameters(Parameters::new().private_data(words.as_flattened()));
        let connection = Connection::connect(stack, qp, &request, &[]).await?;

        let queue = Self { stack, connection, qp, cq, capsules, data };
        let connect = Command::fabrics(CONNECT)
            .with(42, &id.to_le_bytes())
            .with(44, &last_entry.to_le_bytes());
        let controller = queue.execute("Connect", connect, 1024).await?;
        Ok((queue, controller as u16))
    }

    /// Lends the target `data_len` bytes of the data, and gives the first word of its completion.
    async fn execute(
        &self,
        name: &'static str,
        command: Command,
        data_len: usize,
    ) -> Result<u32, Error> {
        let remote = self.data.remote();
        let command = command
            .with(24, &remote.address().to_le_bytes())
            .with(32, &data_len.to_le_bytes()[..3])
            .with(35, &remote.key().to_le_bytes())
            .with(39, &[KEYED_SGL]);
        self.stack.with_verbs(|verbs| {
            let out = [self.capsules.segment(0, COMMAND_LEN as u32)];
            let back = [self.capsules.segment(COMMAND_LEN, COMPLETION_LEN as u32)];
            verbs.write_region(self.capsules, 0, &command.0)?;
            verbs.post_recv(self.qp, &[ReceiveWork::new(WorkId::default(), &back)])?;
            verbs.post_send(self.qp, &[SendWork::send(WorkId::default(), &out)])
        })?;
        for _ in 0..2 {
            match self.stack.next_completion(self.cq).await?.status() {
                CompletionStatus::SUCCESS => {}
                status => return Err(Error::Work(status)),
            }
        }
        let mut completion = [0; COMPLETION_LEN];
        self.stack
            .with_verbs(|verbs| verbs.read_region(self.capsules, COMMAND_LEN, &mut completion))?;
        let [a, b, c, d, .., low, high] = completion;
        // The lowest bit is the phase, and the highest five are advice.
        match u16::from_le_bytes([low, high]) >> 1 & 0x7ff {
            0 => Ok(u32::from_le_bytes([a, b, c, d])),
            status => Err(Error::Refused(name, status)),
        }
    }

    fn read_data(&self, into: &mut [u8]) -> Result<(), Error> {
        Ok(self.stack.with_verbs(|verbs| verbs.read_region(self.data, 0, into))?)
    }
}

async fn enable(admin: &Queue<'_>) -> Result<(), Error> {
    let property = |kind, offset: u32| Command::fabrics(kind).with(44, &offset.to_le_bytes());
    let enable = property(PROPERTY_SET, CONFIGURATION).with(48, &ENABLE.to_le_bytes());
    admin.execute("Property Set", enable, 0).await?;
    loop {
        match admin.execute("Property Get", property(PROPERTY_GET, STATUS), 0).await? {
            status if status & FATAL != 0 => return Err(Error::Other("the controller has failed")),
            status if status & READY != 0 => return Ok(()),
            _ => {}
        }
    }
}

/// Reads one block of the first namespace.
pub async fn read_block<'a>(
    stack: AsyncStack<'_>,
    target: &Target<'_>,
    block: u64,
    buffer: &'a mut [u8; DATA_LEN],
) -> Result<&'a [u8], Error> {
    if target.nqn.len() > MAX_NQN_LEN {
        return Err(Error::Other("an NQN has at most 223 bytes"));
    }
    let (admin, controller) = Queue::connect(stack, target, 0, ANY_CONTROLLER).await?;
    enable(&admin).await?;

    let of_namespace = |opcode| Command::new(opcode).with(4, &NAMESPACE.to_le_bytes());
    admin.execute("Identify", of_namespace(IDENTIFY), DATA_LEN).await?;
    admin.read_data(buffer)?;
    // The format in use, and in its entry the exponent of the block's size.
    let exponent = buffer[128 + 4 * usize::from(buffer[26] & 0xf) + 2];
    if !(9..=DATA_LEN.ilog2()).contains(&exponent.into()) {
        return Err(Error::Other("the first namespace is absent, or has blocks above 4,096 bytes"));
    }
    let buffer = &mut buffer[..1 << exponent];

    let (io, _) = Queue::connect(stack, target, 1, controller).await?;
    io.execute("Read", of_namespace(READ).with(40, &block.to_le_bytes()), buffer.len()).await?;
    io.read_data(buffer)?;
    io.connection.disconnect().await?;
    admin.connection.disconnect().await?;
    Ok(buffer)
}
