//! The attribute that a trap carries.

use super::field::{Field, Span, copy_prefix};
use super::{Capabilities, Gid, Lid, Mad};

code! {
    /// What a generic subnet management notice reports.
    pub struct TrapNumber(u16) {
        PORT_IN_SERVICE = 64, "port in service";
        PORT_OUT_OF_SERVICE = 65, "port out of service";
        GROUP_CREATED = 66, "multicast group created";
        GROUP_DELETED = 67, "multicast group deleted";
        LINK_STATE_CHANGED = 128, "link state changed";
        CAPABILITIES_CHANGED = 144, "capabilities changed";
        BAD_M_KEY = 256, "bad M_Key";
        BAD_PKEY = 257, "bad P_Key";
        BAD_QKEY = 258, "bad Q_Key";
        /// Only in a subscription.
        ANY = 0xffff, "any";
    }
}

wire_struct! {
    /// A report of an event, as an SMP carries it.
    pub struct Notice[64] {
        /// Whether the specification defines it, rather than a vendor.
        0 + 1 => is_generic, set_generic: bool;
        /// 0 fatal, 1 urgent, 2 security, 3 subnet management, 4 informational.
        1 + 7 => severity, set_severity: u8;
        /// The [`NodeType`](super::NodeType) of the issuer; for a vendor's notice, its OUI.
        8 + 24 => producer, set_producer: u32;
        /// What happened; for a vendor's notice, the device id.
        32 + 16 => trap_number, set_trap_number: TrapNumber;
        /// The LID of the port that issued it.
        48 + 16 => issuer, set_issuer: Lid;
        /// Alternates between the notices of a queue.
        64 + 1 => toggle, set_toggle: bool;
        /// The notices left in the queue.
        65 + 15 => count, set_count: u16;
        other 80 + 432;
    }
}

attribute!(Notice, NOTICE);

const DETAILS_OFFSET: usize = 10;
const URGENT: u8 = 1;
const SECURITY: u8 = 2;
const INFORMATIONAL: u8 = 4;
/// Trap 256's DRNotice and DRPathTruncated, which share a byte with DRHopCount.
const DIRECTED_ROUTE: u8 = 0x80;
const PATH_TRUNCATED: u8 = 0x40;
/// Its return path has 30 entries, and as in the SMP the first is unused.
const MAX_NOTICE_HOPS: u8 = 29;

impl Notice {
    pub(crate) const ZERO: Self = Self([0; Self::LEN]);

    /// Trap 128: a link of the switch with this LID went up or down.
    pub fn link_state_changed(switch: Lid) -> Self {
        *Self::generic(URGENT, TrapNumber::LINK_STATE_CHANGED).set_detail(0, switch)
    }

    /// Trap 144: the port with this LID now has these capabilities.
    pub fn capabilities_changed(port: Lid, capabilities: Capabilities) -> Self {
        *Self::generic(INFORMATIONAL, TrapNumber::CAPABILITIES_CHANGED)
            .set_detail(2, port)
            .set_detail(6, capabilities)
    }

    /// Trap 256: this SMP came from `source` with the wrong M_Key.
    pub(crate) fn bad_m_key(source: Lid, smp: &Mad) -> Self {
        let mut notice = Self::generic(SECURITY, TrapNumber::BAD_M_KEY);
        notice.set_detail(2, source).set_detail(6, smp.method()).set_detail(8, smp.attribute_id());
        // The modifier and the M_Key, which are neighbours in the SMP too.
        notice.copy_detail(10, smp.as_bytes().get(20..32).unwrap_or_default());
        if let Some(route) = smp.directed() {
            let hops = route.hop_count().min(MAX_NOTICE_HOPS);
            let truncated = if hops < route.hop_count() { PATH_TRUNCATED } else { 0 };
            notice.set_detail(4, route.source());
            notice.set_detail(23, DIRECTED_ROUTE | truncated | hops);
            notice.copy_detail(24, route.return_path().get(..=hops.into()).unwrap_or_default());
        }
        notice
    }

    /// The port or the group that one of the notices 64 to 67 is about.
    pub fn gid(&self) -> Option<Gid> {
        let is_about_gid = self.is_generic() && (64..=67).contains(&self.trap_number().get());
        is_about_gid.then(|| Gid::read(self.details(), Span { offset: 48, width: Gid::BITS }))
    }

    /// The bytes whose meaning depends on the trap number.
    pub fn details(&self) -> &[u8] {
        self.0.get(DETAILS_OFFSET..).unwrap_or_default()
    }

    /// [`Notice::details`], to change in place.
    pub fn details_mut(&mut self) -> &mut [u8] {
        self.0.get_mut(DETAILS_OFFSET..).unwrap_or_default()
    }

    fn generic(severity: u8, number: TrapNumber) -> Self {
        *Self::default().set_generic(true).set_severity(severity).set_trap_number(number)
    }

    fn copy_detail(&mut self, byte: usize, bytes: &[u8]) {
        copy_prefix(self.details_mut().get_mut(byte..).unwrap_or_default(), bytes);
    }

    fn set_detail<F: Field>(&mut self, byte: usize, value: F) -> &mut Self {
        value.write(self.details_mut(), Span { offset: byte.wrapping_mul(8), width: F::BITS });
        self
    }
}
