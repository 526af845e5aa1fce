//! Both sides of librdmacm's `rping`, over RoCE v2. `node.rs` is what firmware would copy.
//!
//! In each round the client tells of a source, which the server reads, and then of a sink, to which
//! the server writes the text back.

mod interface;
mod node;
mod stream;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Parser};
use hca_soft::ethernet::smoltcp::phy::RawSocket;
use hca_soft::ethernet::{Ethernet, IpAddress};
use mad_core::driver::WorkId;
use mad_core::verbs::{Region, RemoteAddress, SendWork};

use self::interface::{Interface, Nic};
use self::node::{MESSAGE_LEN, Node};
use self::stream::Stream;

const ID: WorkId = WorkId::new(0);

#[derive(Parser)]
#[command(group(ArgGroup::new("side").required(true)), group(ArgGroup::new("nic").required(true)))]
struct Options {
    /// Serve one client
    #[arg(short, group = "side")]
    server: bool,
    /// Be the client
    #[arg(short, group = "side", requires = "own")]
    client: bool,
    /// The server's address
    #[arg(short)]
    address: IpAddr,
    /// The client's address
    #[arg(short = 'I')]
    own: Option<IpAddr>,
    /// The server's port
    #[arg(short, default_value_t = 7174)]
    port: u16,
    /// How many rounds the client makes; 0 is for ever
    #[arg(short = 'C', default_value_t = 0)]
    count: u64,
    /// The bytes of each ping
    #[arg(short = 'S', default_value_t = 64, value_parser = clap::value_parser!(u16).range(23..))]
    size: u16,
    /// Check the text that comes back
    #[arg(short = 'V')]
    validate: bool,
    /// Print each ping
    #[arg(short)]
    verbose: bool,
    /// The router to other subnets than the /24 or /64 of the own address
    #[arg(long)]
    gateway: Option<IpAddr>,
    /// Tag frames with this VLAN
    #[arg(long)]
    vlan: Option<u16>,
    /// Use this TAP device
    #[arg(long, group = "nic", value_name = "NAME")]
    tap: Option<String>,
    /// Use this interface, which must be promiscuous, through a packet socket
    #[arg(long, group = "nic", value_name = "NAME")]
    interface: Option<String>,
    /// Listen on this Unix socket for QEMU's `-netdev stream`
    #[arg(long, group = "nic", value_name = "FILE")]
    stream: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match (&options.tap, &options.interface, &options.stream) {
        (Some(name), ..) => run(Interface::tap(name)?, &options),
        (_, Some(name), _) => {
            let advice = "`ip link` lists them";
            run(Interface::open(name, "a packet socket", RawSocket::new, advice)?, &options)
        }
        (.., path) => run(Stream::accept(path.as_ref().context("no NIC is named")?)?, &options),
    }
}

fn run(nic: impl Nic, options: &Options) -> Result<()> {
    let own = options.own.filter(|_| options.client).unwrap_or(options.address);
    let (mut address, [.., a, b, c, d]) = match own {
        IpAddr::V4(ip) => (IpAddress::new(own, 24), ip.to_ipv6_mapped().octets()),
        IpAddr::V6(ip) => (IpAddress::new(own, 64), ip.octets()),
    };
    address = options.gateway.map_or(address, |router| address.gateway(router));
    address = options.vlan.map_or(address, |id| address.vlan(id));
    let mut link = Ethernet::new(nic, [2, 0, a, b, c, d]);
    link.set_addresses(&[address])?;

    let (mut node, server) = (Node::start(link)?, SocketAddr::new(options.address, options.port));
    let rounds = match options.server {
        true => node.accept(server).and_then(|()| serve(&mut node, options)),
        false => node.connect(server).and_then(|()| ping(&mut node, options)),
    };
    // After an error too, or the peer would wait for ever.
    let disconnected = node.disconnect();
    let rounds = rounds?;
    disconnected?;
    println!("{rounds} pings");
    Ok(())
}

fn advertise(node: &mut Node<impl Nic>, region: Region) -> Result<()> {
    let (at, len) = (region.remote(), region.size() as u32);
    let message = [&at.address().to_be_bytes()[..], &at.key().to_be_bytes(), &len.to_be_bytes()];
    node.send(&message.concat())?;
    node.receive()?.map(drop).context("the server has disconnected")
}

fn ping(node: &mut Node<impl Nic>, options: &Options) -> Result<u64> {
    let size = usize::from(options.size);
    let (source, sink) = (node.region(size)?, node.region(size)?);
    for round in (0..).take_while(|&round| options.count == 0 || round < options.count) {
        let letters = (b'A'..=b'z').cycle().skip(round as usize % 58);
        let mut text = format!("rdma-ping-{round}: ").into_bytes();
        text = text.into_iter().chain(letters).take(size - 1).chain([0]).collect();
        node.verbs().write_region(source, 0, &text)?;
        advertise(node, source)?;
        advertise(node, sink)?;
        let echo = node.contents(sink)?;
        ensure!(!options.validate || echo == text, "ping {round} came back changed");
        show(options, &echo);
    }
    Ok(options.count)
}

/// The place and the length that the client tells of; `None` once it has disconnected.
fn advertised(node: &mut Node<impl Nic>) -> Result<Option<(RemoteAddress, u32)>> {
    Ok(node.receive()?.map(|message| {
        let number = u128::from_be_bytes(message);
        (RemoteAddress::new((number >> 64) as u64, (number >> 32) as u32), number as u32)
    }))
}

fn serve(node: &mut Node<impl Nic>, options: &Options) -> Result<u64> {
    let (buffer, mut rounds) = (node.region(options.size.into())?, 0);
    while let Some((source, len)) = advertised(node)? {
        ensure!(len <= options.size.into(), "the client's pings have {len} bytes; give that as -S");
        node.run(SendWork::read(ID, &[buffer.segment(0, len)], source))?;
        let text = node.contents(buffer)?;
        show(options, &text);
        node.send(&[0; MESSAGE_LEN])?;

        let Some((sink, _)) = advertised(node)? else { bail!("the client has left in mid-ping") };
        let with_nul = text.iter().position(|&byte| byte == 0).map_or(len, |end| end as u32 + 1);
        node.run(SendWork::write(ID, &[buffer.segment(0, with_nul.min(len))], sink))?;
        node.send(&[0; MESSAGE_LEN])?;
        rounds += 1;
    }
    Ok(rounds)
}

fn show(options: &Options, text: &[u8]) {
    if options.verbose {
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        // The peer chose these bytes, so control characters must not reach the terminal.
        let text = String::from_utf8_lossy(text).replace(char::is_control, "\u{fffd}");
        println!("{}ping data: {text}", if options.server { "server " } else { "" });
    }
}
