//! The 64 bytes that libibumad puts before a MAD.

use std::time::Duration;

use mad_core::wire::{Gid, Lid, QKey, Qpn};
use mad_core::{Address, GlobalRoute, Route};
use rustix::io::Errno;
use zerocopy::byteorder::{big_endian, native_endian};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Header {
    agent: native_endian::U32,
    status: native_endian::U32,
    timeout_ms: native_endian::U32,
    retries: native_endian::U32,
    /// With this header.
    length: native_endian::U32,
    qpn: big_endian::U32,
    qkey: big_endian::U32,
    lid: big_endian::U16,
    service_level: u8,
    path_bits: u8,
    has_grh: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: big_endian::U32,
    pkey_index: native_endian::U16,
    reserved: [u8; 6],
}

const _: () = assert!(Header::LEN == 64);

impl Header {
    pub(super) const LEN: usize = size_of::<Self>();

    /// The header of a message that came from `source` to the GID with this index.
    pub(super) fn received(agent: usize, source: Address, gid_index: u8, length: usize) -> Self {
        let route = source.route();
        let mut header = Self {
            agent: (agent as u32).into(),
            length: ((Self::LEN + length) as u32).into(),
            qpn: source.qpn().get().into(),
            lid: route.lid().get().into(),
            service_level: route.service_level(),
            path_bits: route.path_bits(),
            pkey_index: source.pkey_index().into(),
            ..Self::new_zeroed()
        };
        if let Some(global) = route.global() {
            header.has_grh = 1;
            header.gid_index = gid_index;
            header.hop_limit = global.hop_limit();
            header.traffic_class = global.traffic_class();
            header.gid = global.remote().octets();
            header.flow_label = global.flow_label().into();
        }
        header
    }

    /// The header with which a failed send goes back, with this much of its MAD.
    pub(super) fn failed(self, status: Errno, length: usize) -> Self {
        Self {
            status: status.raw_os_error().cast_unsigned().into(),
            length: ((Self::LEN + length) as u32).into(),
            ..self
        }
    }

    pub(super) fn agent(&self) -> usize {
        self.agent.get() as usize
    }

    /// The bytes that follow; `None` if the length does not even cover the header.
    pub(super) fn message_len(&self) -> Option<usize> {
        (self.length.get() as usize).checked_sub(Self::LEN)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.get().into())
    }

    pub(super) fn retries(&self) -> u16 {
        self.retries.get().try_into().unwrap_or(u16::MAX)
    }

    /// Where a send goes; `None` if it names a GID that the port lacks. As in Linux, its Q_Key is
    /// the queue pair's own whatever the header says.
    pub(super) fn destination(
        &self,
        qkey: QKey,
        own_gid: impl FnOnce(u8) -> Option<Gid>,
    ) -> Option<Address> {
        let mut route = Route::to(Lid::new(self.lid.get()))
            .with_service_level(self.service_level)
            .with_path_bits(self.path_bits);
        if self.has_grh != 0 {
            route = route.with_global(
                GlobalRoute::new(own_gid(self.gid_index)?, Gid::from_octets(self.gid))
                    .with_flow_label(self.flow_label.get() & 0xf_ffff)
                    .with_traffic_class(self.traffic_class)
                    .with_hop_limit(self.hop_limit),
            );
        }
        let qpn = Qpn::new(self.qpn.get() & 0xff_ffff);
        Some(Address::new(route, qpn, qkey).with_pkey_index(self.pkey_index.get()))
    }
}
