//! The attributes that are a block of a table: decodes the modifier and checks its bounds.

use super::responder::Target;
use crate::driver::{Block, PortEvent};
use crate::wire::field::copy_prefix;
use crate::wire::{
    AttributeId, GuidInfo, LinearForwardingTable, Mad, MulticastForwardingTable, PKeyTable, Status,
    VlArbitrationTable,
};

pub(super) fn answer(
    target: &mut Target<'_>,
    request: &Mad,
    reply: &mut Mad,
) -> Result<(), Status> {
    let block = locate(target, request)?;
    if target.is_set {
        let data = reply.smp_data_mut();
        copy_prefix(data, request.smp_data());
        if let Block::Guids { index: 0, .. } = block {
            // The first GUID is the manufacturer's.
            copy_prefix(data, &target.node.port_guid().get().to_be_bytes());
        }
        target.device.write_block(block, data)?;
        data.fill(0);
        match block {
            Block::Guids { port, .. } => target.device.raise(port, PortEvent::GidChanged),
            Block::PKeys { port, .. } if port == target.port => {
                target.device.raise(port, PortEvent::PKeyChanged);
            }
            _ => {}
        }
    }
    target.device.read_block(block, reply.smp_data_mut())
}

/// The block's number, if it starts within a table of `capacity` entries.
fn within(index: u32, entries: usize, capacity: impl Into<usize>) -> Result<u16, Status> {
    let index = u16::try_from(index).ok();
    let capacity = capacity.into();
    index
        .filter(|&index| usize::from(index).saturating_mul(entries) < capacity)
        .ok_or(Status::INVALID_FIELD)
}

fn locate(target: &Target<'_>, request: &Mad) -> Result<Block, Status> {
    let modifier = request.modifier();
    // An adapter's tables are those of the port that the SMP came to, whatever the modifier says.
    let port_in = |field: u32| target.port_numbered(if target.is_switch() { field } else { 0 });
    let (upper, lower) = (modifier >> 16, modifier & 0xffff);
    Ok(match request.attribute_id() {
        AttributeId::GUID_INFO => {
            let capacity = target.device.port_info(target.port).guid_capacity();
            Block::Guids {
                port: target.port,
                index: within(modifier, GuidInfo::ENTRIES, capacity)?,
            }
        }
        AttributeId::PKEY_TABLE => {
            let port = port_in(upper)?;
            let capacity = match port == target.port {
                true => target.node.partition_capacity(),
                false => target.switch_info()?.partition_enforcement_capacity(),
            };
            Block::PKeys { port, index: within(lower, PKeyTable::ENTRIES, capacity)? }
        }
        AttributeId::SL_TO_VL_TABLE => Block::SlToVl {
            input: if target.is_switch() { port_in(lower >> 8)? } else { 0 },
            output: port_in(lower & 0xff)?,
        },
        AttributeId::VL_ARBITRATION_TABLE => {
            let port = port_in(lower)?;
            let info = target.device.port_info(port);
            let (first, capacity) = match upper {
                ..=2 => (1, info.vl_arbitration_low_capacity()),
                _ => (3, info.vl_arbitration_high_capacity()),
            };
            within(upper.wrapping_sub(first), VlArbitrationTable::ENTRIES, capacity.min(64))?;
            Block::VlArbitration { port, index: upper as u16 }
        }
        AttributeId::LINEAR_FORWARDING_TABLE => {
            let capacity = target.switch_info()?.linear_capacity();
            Block::LinearForwarding {
                index: within(modifier, LinearForwardingTable::ENTRIES, capacity)?,
            }
        }
        AttributeId::MULTICAST_FORWARDING_TABLE => {
            let capacity = target.switch_info()?.multicast_capacity();
            let ports = usize::from(target.node.port_count()).saturating_add(1);
            Block::MulticastForwarding {
                index: within(modifier & 0x1ff, MulticastForwardingTable::ENTRIES, capacity)?,
                position: within(modifier >> 28, 16, ports)? as u8,
            }
        }
        AttributeId::MLNX_EXT_PORT_INFO => {
            Block::MlnxExtPortInfo { port: target.named_port(request)? }
        }
        _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
    })
}
