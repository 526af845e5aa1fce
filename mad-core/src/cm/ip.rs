//! Services by IP address and port, as Linux's RDMA CM names them.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::error::check_len;
use super::options::Target;
use super::{CmError, Request};
use crate::wire::ServiceId;
use crate::wire::field::copy_prefix;

/// The start of a request's private data: two versions, the source port, and both addresses.
pub(super) const HEADER_LEN: usize = 36;

/// A range of 65,536 ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("rdma_port_space", "RDMA_PS_TCP"))]
#[non_exhaustive]
pub enum PortSpace {
    /// For RC connections.
    Tcp,
    /// For UD services.
    Udp,
    /// For UD services that share IPoIB's multicast groups.
    Ipoib,
    /// For any type of QP.
    Ib,
}

impl PortSpace {
    /// The service id of one of its ports.
    pub const fn service(self, port: u16) -> ServiceId {
        let prefix: u64 = match self {
            Self::Tcp => 0x0106,
            Self::Udp => 0x0111,
            Self::Ipoib => 0x0002,
            Self::Ib => 0x013f,
        };
        ServiceId::new(prefix << 16 | port as u64)
    }
}

/// A request's whole private data, in a message that has room for `N` bytes.
pub(super) fn private_data<const N: usize>(request: &Request<'_>) -> Result<[u8; N], CmError> {
    let (mut data, mut start) = ([0; N], 0);
    if let (Some(source), Target::Ip(destination, _)) = (&request.source, &request.target) {
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(CmError::MixedIpVersions);
        }
        let ([high, low], version) =
            (source.port().to_be_bytes(), if source.is_ipv4() { 0x40 } else { 0x60 });
        copy_prefix(&mut data, &[0, version, high, low]);
        for (at, address) in [(4usize, source), (20, destination)] {
            // IPv4 follows twelve zeros here, where a GID has `ffff`.
            let mut put = |at: usize, octets: &[u8]| {
                copy_prefix(data.get_mut(at..).unwrap_or_default(), octets);
            };
            match address {
                SocketAddr::V4(address) => put(at.wrapping_add(12), &address.ip().octets()),
                SocketAddr::V6(address) => put(at, &address.ip().octets()),
            }
        }
        start = HEADER_LEN;
    }
    let rest = data.get_mut(start..).unwrap_or_default();
    check_len(request.parameters.private_data, rest.len())?;
    copy_prefix(rest, request.parameters.private_data);
    Ok(data)
}

/// The source and the destination, if the header is sound.
pub(super) fn read_header(data: &[u8], service: ServiceId) -> Option<(SocketAddr, SocketAddr)> {
    let (&[0, version, high, low], addresses) = data.split_first_chunk()? else { return None };
    let (source, rest) = addresses.split_first_chunk()?;
    let ip = |octets: &[u8; 16]| match version >> 4 {
        4 => octets.last_chunk().map(|&last: &[u8; 4]| IpAddr::V4(Ipv4Addr::from(last))),
        6 => Some(IpAddr::V6(Ipv6Addr::from(*octets))),
        _ => None,
    };
    Some((
        SocketAddr::new(ip(source)?, u16::from_be_bytes([high, low])),
        SocketAddr::new(ip(rest.first_chunk()?)?, service.get() as u16),
    ))
}
