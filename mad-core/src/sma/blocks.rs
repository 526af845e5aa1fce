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
    port: u8,
    request: &Mad,
    reply: &mut Mad,
) -> Result<(), Status> {
    let block = locate(target, port, request)?;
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
            Block::Guids { .. } => target.device.raise(port, PortEvent::GidChanged),
            Block::PKeys { .. } if port == target.port => {
                target.device.raise(port, PortEvent::PKeyChanged);
            }
            _ => {}
        }
    }
    target.device.read_block(block, reply.smp_data_mut())
}

/// The block of this port that an SMP names, if it starts within its table.
fn locate(target: &Target<'_>, port: u8, request: &Mad) -> Result<Block, Status> {
    let modifier = request.modifier();
    let (upper, index) = ((modifier >> 16) as u16, modifier as u16);
    let info = target.device.port_info(port);
    // With the block's place in its table, the entries in a block, and those in the table.
    let (block, place, entries, capacity) = match request.attribute_id() {
        AttributeId::GUID_INFO => {
            (Block::Guids { port, index }, modifier, GuidInfo::ENTRIES, info.guid_capacity().into())
        }
        AttributeId::PKEY_TABLE => {
            let capacity = match port == target.port {
                true => target.node.partition_capacity(),
                false => target.switch_info()?.partition_enforcement_capacity(),
            };
            (Block::PKeys { port, index }, index.into(), PKeyTable::ENTRIES, capacity)
        }
        AttributeId::SL_TO_VL_TABLE => {
            let input = if target.is_switch() { (index >> 8) as u8 } else { 0 };
            let ports = u16::from(target.node.port_count()).wrapping_add(1);
            (Block::SlToVl { input, output: port }, input.into(), 1, ports)
        }
        AttributeId::VL_ARBITRATION_TABLE => {
            let (first, capacity) = match upper {
                ..=2 => (1, info.vl_arbitration_low_capacity()),
                _ => (3, info.vl_arbitration_high_capacity()),
            };
            let (block, place) =
                (Block::VlArbitration { port, index: upper }, upper.wrapping_sub(first));
            (block, place.into(), VlArbitrationTable::ENTRIES, capacity.min(64).into())
        }
        AttributeId::LINEAR_FORWARDING_TABLE => {
            let capacity = target.switch_info()?.linear_capacity();
            (Block::LinearForwarding { index }, modifier, LinearForwardingTable::ENTRIES, capacity)
        }
        AttributeId::MULTICAST_FORWARDING_TABLE => {
            let capacity = target.switch_info()?.multicast_capacity();
            let (index, position) = (index & 0x1ff, (modifier >> 28) as u8);
            if position > target.node.port_count() / 16 {
                return Err(Status::INVALID_FIELD);
            }
            let block = Block::MulticastForwarding { index, position };
            (block, index.into(), MulticastForwardingTable::ENTRIES, capacity)
        }
        AttributeId::MLNX_EXT_PORT_INFO => return Ok(Block::MlnxExtPortInfo { port }),
        _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
    };
    let is_within = place.saturating_mul(entries as u32) < capacity.into();
    if is_within { Ok(block) } else { Err(Status::INVALID_FIELD) }
}
