//! Addresses as umad's header has them.

use mad_core::Address;
use mad_core::driver::{Completions, DriverError, ReceiveInfo};
use mad_core::wire::{Gid, Grh, Lid, Qpn};

use crate::Tables;
use crate::abi::Header;

impl Header {
    pub(crate) fn to(address: &Address, tables: &Tables) -> Result<Self, DriverError> {
        let route = address.route();
        let mut header = Self {
            qpn: address.qpn().get().into(),
            qkey: address.qkey().get().into(),
            lid: route.lid().get().into(),
            service_level: route.service_level(),
            path_bits: route.path_bits(),
            pkey_index: address.pkey_index(),
            ..Self::default()
        };
        if let Some(global) = route.global() {
            let mut gids = (0..=u8::MAX).map_while(|index| Some((index, tables.gid(index)?)));
            let own = gids.find(|(_, gid)| *gid == global.local());
            header.gid_index = own.ok_or(DriverError::Invalid("the port lacks the source GID"))?.0;
            (header.has_grh, header.gid) = (1, global.remote().octets());
            (header.hop_limit, header.traffic_class) = (global.hop_limit(), global.traffic_class());
            header.flow_label = global.flow_label().into();
        }
        Ok(header)
    }

    /// The sender of a MAD that was read, as a device would tell it.
    pub(crate) fn source(&self, tables: &Tables) -> (ReceiveInfo, Grh) {
        let (lid, qpn) = (Lid::new(self.lid.get()), Qpn::new(self.qpn.get()));
        let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, lid, qpn)
            .with_pkey_index(self.pkey_index)
            .with_service_level(self.service_level)
            .with_path_bits(self.path_bits)
            .with_grh(self.has_grh != 0);
        let mut grh = Grh::default();
        if self.has_grh != 0 {
            grh.set_source(Gid::from_octets(self.gid))
                .set_destination(tables.gid(self.gid_index).unwrap_or_default())
                .set_flow_label(self.flow_label.get())
                .set_traffic_class(self.traffic_class);
        }
        (info, grh)
    }
}
