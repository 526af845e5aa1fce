//! All of `hca-soft` that is generic, on hardware that may do anything.

use core::hint::black_box;

use hca_soft::ethernet::smoltcp::phy::Device;
use hca_soft::packet::SoftCrc;
use hca_soft::transport::Arrival;
use hca_soft::{Link, Phy, Tables};
use mad_core::driver::Driver;

use crate::dispatcher::Bytes;
use crate::roce::{self, Nic};

type InfiniBand = hca_soft::InfiniBand<[Opaque; 2]>;
type Ethernet = hca_soft::ethernet::Ethernet<Nic, Bytes>;
type Hca = hca_soft::Hca<InfiniBand, &'static mut Tables<4, 64, 4, 2>, Bytes>;
type Packet = hca_soft::packet::Packet<Bytes>;

pub(crate) fn reach() {
    roce::reach();
    reach![
        Hca::new,
        Hca::link,
        Hca::link_mut,
        Hca::poll,
        Hca::next_deadline,
        as_driver,
        InfiniBand::new,
        InfiniBand::with_crc::<SoftCrc>,
        InfiniBand::set_description,
        InfiniBand::set_port_guid,
        InfiniBand::set_mtu,
        InfiniBand::set_rate,
        InfiniBand::phy,
        InfiniBand::phy_mut,
        Ethernet::sharing::<Bytes>,
        Ethernet::with_crc::<SoftCrc>,
        Ethernet::set_up,
        Ethernet::counters,
        Ethernet::device,
        Ethernet::device_mut,
        <Ethernet as Device>::receive,
        as_link,
        Packet::parse,
        Packet::as_bytes,
        Packet::lrh,
        Packet::grh,
        Packet::bth,
        Packet::transport,
        Packet::mad,
        Packet::mad_mut,
        Packet::into_inner,
        Packet::check_crcs,
        Packet::frame,
        Packet::as_bytes_mut,
        Packet::set_lrh,
        Packet::transport_mut,
        Packet::seal,
        Packet::build,
        Arrival::of_packet as fn(_, _, &'static Packet, _) -> _,
    ];
}

fn as_driver(hca: &mut Hca) -> &mut dyn Driver {
    hca
}

fn as_link(link: &mut Ethernet) -> &mut dyn Link {
    link
}

struct Opaque;

impl Phy for Opaque {
    fn is_up(&self) -> bool {
        black_box(true)
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        black_box((len, None)).1
    }

    fn transmit(&mut self, len: usize) -> bool {
        black_box((len, true)).1
    }

    fn receive(&mut self) -> Option<&[u8]> {
        black_box(None)
    }
}
