//! The firmware's SMA and PMA, which get their MADs from the host through MAD_IFC.

use mad_core::GlobalRoute;
use mad_core::driver::{DriverError, Incoming, Interface, MadOutcome, PortEvent};
use mad_core::wire::{AttributeId, Class, Grh, Mad, Method, PortInfo, Status};

use super::cache::{PortCache, SmpData};
use crate::Result;
use crate::hca::Firmware;
use crate::hw::address::{HAS_GRH, grh_along};
use crate::hw::command::{self, MAD_DISCARDED, ReceiveDetails};

const MELLANOX_CLASSES: [Class; 2] = [Class::new(0x09), Class::new(0x0a)];
const FIRST_VENDOR_ATTRIBUTE: u16 = 0xff00;

fn smp_data(mad: &Mad) -> &SmpData {
    const OFFSET: usize = 64;
    let data = mad.as_bytes().get(OFFSET..).and_then(<[u8]>::first_chunk);
    data.unwrap_or(&[0; size_of::<SmpData>()])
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
        let grh = grh_along(&there).as_bytes().try_into().unwrap_or([0; Grh::LEN]);
        details.set(ReceiveDetails::GRH, grh);
    }
    *details
        .set(ReceiveDetails::LOCAL_QP, Interface::of(incoming.mad().class()).qpn().get())
        .set(ReceiveDetails::SOURCE_QP, source.qpn().get())
        .set(ReceiveDetails::SERVICE_LEVEL, route.service_level() << 4)
        .set(ReceiveDetails::GRH_AND_PATH_BITS, path)
        .set(ReceiveDetails::SOURCE_LID, source.lid().get())
        .set(ReceiveDetails::PKEY_INDEX, source.pkey_index())
}

/// Asks the firmware's SMA on the driver's own behalf, with no M_Key.
#[inline(never)]
pub(crate) fn get_attribute(
    firmware: &mut Firmware<'_>,
    port: u8,
    id: AttributeId,
    modifier: u32,
) -> Result<SmpData> {
    let mut mad = Mad::lid_routed_smp(Method::GET, id, modifier);
    let command = command::MAD_IFC.variant(command::SKIP_KEY_CHECKS).on(port.into());
    firmware.run_with(command, mad.as_bytes())?;
    firmware.read_outbox(mad.as_bytes_mut());
    if mad.status() != Status::OK {
        return Err(DriverError::Device("the firmware's SMA refused to describe its own port"));
    }
    Ok(*smp_data(&mad))
}

/// Offers the firmware a MAD that came to a port. `target` is the port that a Set would change,
/// whose cache this is.
pub(crate) fn process_mad(
    firmware: &mut Firmware<'_>,
    (port, target, cache): (u8, u8, &mut PortCache),
    incoming: &Incoming,
    reply: &mut Mad,
) -> Result<MadOutcome> {
    let (request, source_lid) = (incoming.mad(), incoming.source().lid());
    if !is_for_firmware(request) {
        return Ok(MadOutcome::Pass);
    }
    firmware.fill_inbox(request.as_bytes())?;
    firmware.write_inbox(Mad::LEN, &details_of(incoming).0);
    let command = command::MAD_IFC.variant(command::WITH_RECEIVE_DETAILS);
    let is_smp = request.class().is_subnet_management();
    match firmware.run(command.on(u32::from(source_lid.get()) << 16 | u32::from(port))) {
        // Passed on, an SMP with the wrong M_Key would get an answer, and it must get none.
        Err(DriverError::Command(_, MAD_DISCARDED)) if is_smp => return Ok(MadOutcome::Consumed),
        Err(DriverError::Command(_, MAD_DISCARDED)) => return Ok(MadOutcome::Pass),
        result => result?,
    }
    if request.method() == Method::TRAP_REPRESS {
        return Ok(MadOutcome::Consumed);
    }
    firmware.read_outbox(reply.as_bytes_mut());
    if is_smp && request.method() == Method::SET && reply.status() == Status::OK {
        let attribute = request.attribute_id();
        cache.snoop(attribute, request.modifier(), smp_data(reply));
        // The other port's clients are not this SM's.
        if attribute == AttributeId::PORT_INFO
            && target == port
            && request.attribute::<PortInfo>().client_reregister()
        {
            cache.events.raise(PortEvent::ClientReregister);
        }
    }
    if let Some(mut smp) = reply.directed_mut() {
        smp.set_returning(true);
    }
    Ok(MadOutcome::Reply)
}
