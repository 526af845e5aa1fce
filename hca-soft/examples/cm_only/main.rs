//! The connection manager alone, over a QP that is not ours: `cm_only TAP ADDRESS:PORT`.
//!
//! It accepts a librdmacm client, and prints what `gateware.rs` would write to the QP's registers.

mod gateware;
#[path = "../rping/interface.rs"]
mod interface;

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;

use hca_soft::ethernet::{Ethernet, IpAddress};
use mad_core::Instant;

use self::gateware::Firmware;
use self::interface::{Interface, Nic};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [tap, address] = &arguments[..] else {
        return Err("usage: cm_only TAP ADDRESS:PORT".into());
    };
    let address: SocketAddr = address.parse()?;
    let mut link = Ethernet::new(Interface::tap(tap)?, [2, 0, 0, 0, 0, 1]);
    link.set_addresses(&[IpAddress::new(address.ip(), 24)])?;
    let mut firmware = Firmware::start(link, address.port(), RandomState::new().hash_one(()))?;

    let started = std::time::Instant::now();
    loop {
        let (now, before) = (Instant::ZERO + started.elapsed(), firmware.registers);
        let deadline = firmware.poll(now);
        if firmware.registers != before {
            println!("{:?}", firmware.registers);
        }
        firmware.hca.link().device().wait(deadline.map(|at| at.since(now)))?;
    }
}
