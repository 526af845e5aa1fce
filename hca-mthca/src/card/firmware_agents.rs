//! The firmware's SMA and PMA, which get their MADs from the host through MAD_IFC.

use mad_core::driver::{DriverError, Incoming, Interface, MadOutcome, MadQp, PortEvent};
use mad_core::wire::{AttributeId, Class, Grh, Lid, Mad, Method, PortInfo, Status};
use mad_core::{Address, GlobalRoute, Route};

use super::Card;
use crate::Result;
use crate::hw::address::{HAS_GRH, grh_along};
use crate::hw::command::{self, MAD_DISCARDED, ReceiveDetails};

/// The attribute of an SMP.
pub(super) type SmpData = [u8; 64];

const MELLANOX_CLASSES: [Class; 2] = [Class::new(0x09), Class::new(0x0a)];
const FIRST_VENDOR_ATTRIBUTE: u16 = 0xff00;

fn smp_data(mad: &Mad) -> SmpData {
    const OFFSET: usize = 64;
    mad.as_bytes()
        .get(OFFSET..)
        .and_then(<[u8]>::first_chunk)
        .copied()
        .unwrap_or([0; size_of::<SmpData>()])
}

fn is_for_firmware(mad: &Mad) -> bool {
    let (class, attribute) = (mad.class(), mad.attribute_id());
    if class.is_subnet_management() {
        matches!(mad.method(), Method::GET | Method::SET | Method::TRAP_REPRESS)
            && attribute != AttributeId::SM_INFO
            && attribute.get() < FIRST_VENDOR_ATTRIBUTE
    } else {
        matches!(mad.method(), Method::GET | Method::SET)
            && (class == Class::PERFORMANCE || MELLANOX_CLASSES.contains(&class))
    }
}

/// What the firmware needs to check a key, and to report a wrong one.
fn details_of(incoming: &Incoming) -> ReceiveDetails {
    let (source, mut details) = (incoming.source(), ReceiveDetails::ZERO);
    let (route, mut path) = (source.route(), source.route().path_bits());
    if let Some(back) = route.global() {
        let there = GlobalRoute::new(back.remote(), back.local())
            .with_flow_label(back.flow_label())
            .with_traffic_class(back.traffic_class());
        path |= HAS_GRH;
        details.set(
            ReceiveDetails::GRH,
            grh_along(&there).as_bytes().try_into().unwrap_or([0; Grh::LEN]),
        );
    }
    *details
        .set(ReceiveDetails::LOCAL_QP, Interface::of(incoming.mad().class()).qpn().get())
        .set(ReceiveDetails::SOURCE_QP, source.qpn().get())
        .set(ReceiveDetails::SERVICE_LEVEL, route.service_level() << 4)
        .set(ReceiveDetails::GRH_AND_PATH_BITS, path)
        .set(ReceiveDetails::SOURCE_LID, source.lid().get())
        .set(ReceiveDetails::PKEY_INDEX, source.pkey_index())
}

impl Card<'_> {
    /// Asks the firmware's SMA on the driver's own behalf, with no M_Key.
    #[inline(never)]
    pub(super) fn get_attribute(
        &mut self,
        port: u8,
        id: AttributeId,
        modifier: u32,
    ) -> Result<SmpData> {
        let mut mad = Mad::lid_routed_smp(Method::GET, id, modifier);
        let command = command::MAD_IFC.variant(command::SKIP_KEY_CHECKS).on(port.into());
        self.run_with(command, mad.as_bytes())?;
        self.read_outbox(mad.as_bytes_mut());
        if mad.status() != Status::OK {
            return Err(DriverError::Device("the firmware's SMA refused to describe its own port"));
        }
        Ok(smp_data(&mad))
    }

    pub(crate) fn process_mad(
        &mut self,
        port: u8,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> Result<MadOutcome> {
        let (request, source_lid) = (incoming.mad(), incoming.source().lid());
        if request.method() == Method::TRAP && source_lid == Lid::UNASSIGNED {
            return self.forward_trap(port, request).map(|()| MadOutcome::Consumed);
        }
        if !is_for_firmware(request) {
            return Ok(MadOutcome::Pass);
        }
        self.port_index(port)?;
        self.fill_inbox(request.as_bytes())?;
        self.write_inbox(Mad::LEN as u32, &details_of(incoming).0);
        let command = command::MAD_IFC.variant(command::WITH_RECEIVE_DETAILS);
        let is_smp = request.class().is_subnet_management();
        match self.run_with_inbox(command.on(u32::from(source_lid.get()) << 16 | u32::from(port))) {
            // Passed on, an SMP with the wrong M_Key would get an answer, and it must get none.
            Err(DriverError::Command(_, MAD_DISCARDED)) if is_smp => {
                return Ok(MadOutcome::Consumed);
            }
            Err(DriverError::Command(_, MAD_DISCARDED)) => return Ok(MadOutcome::Pass),
            result => result?,
        }
        if request.method() == Method::TRAP_REPRESS {
            return Ok(MadOutcome::Consumed);
        }
        self.read_outbox(reply.as_bytes_mut());
        if is_smp && request.method() == Method::SET && reply.status() == Status::OK {
            self.snoop(port, request, &smp_data(reply))?;
        }
        if let Some(mut smp) = reply.directed_mut() {
            smp.set_returning(true);
        }
        Ok(MadOutcome::Reply)
    }

    /// With no SM to tell, the trap is dropped.
    #[cold]
    fn forward_trap(&mut self, port: u8, trap: &Mad) -> Result {
        let (lid, level) = self.port(port)?.sm_lid_and_level;
        if !lid.is_unicast() {
            return Ok(());
        }
        let interface = Interface::of(trap.class());
        let sm = Address::new(
            Route::to(lid).with_service_level(level),
            interface.qpn(),
            interface.qkey(),
        );
        self.send_trap(MadQp::new(port, interface), trap, &sm)
    }

    /// The card has no events for what the SM sets, so they come from the Sets that succeed.
    /// `now` is the reply's data, which has what the firmware kept.
    #[inline(never)]
    fn snoop(&mut self, port: u8, request: &Mad, now: &SmpData) -> Result {
        let (attribute, modifier) = (request.attribute_id(), request.modifier());
        match attribute {
            AttributeId::PORT_INFO => {
                // The modifier may name the other port, whose clients are not this SM's.
                let named = Some(modifier as u8).filter(|&named| self.port_index(named).is_ok());
                let record = self.port(named.unwrap_or(port))?;
                let before = *record;
                record.update(&PortInfo::from_prefix(now).unwrap_or_default());
                for (has_happened, event) in [
                    (record.lid_and_lmc != before.lid_and_lmc, PortEvent::LidChanged),
                    (record.gid_prefix != before.gid_prefix, PortEvent::GidChanged),
                    (record.sm_lid_and_level != before.sm_lid_and_level, PortEvent::SmChanged),
                    (
                        named.is_none_or(|named| named == port)
                            && request.attribute::<PortInfo>().client_reregister(),
                        PortEvent::ClientReregister,
                    ),
                ] {
                    if has_happened {
                        record.events.raise(event);
                    }
                }
            }
            AttributeId::PKEY_TABLE => {
                self.store_table_block(port, attribute, modifier & 0xffff, now);
                self.port(port)?.events.raise(PortEvent::PKeyChanged);
            }
            AttributeId::GUID_INFO if self.store_table_block(port, attribute, modifier, now) => {
                self.port(port)?.events.raise(PortEvent::GidChanged);
            }
            _ => {}
        }
        Ok(())
    }
}
