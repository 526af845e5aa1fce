//! The attributes that a modern device answers, beyond those of `mad-core`'s SMA and PMA.

use mad_core::Pma;
use mad_core::driver::{Incoming, MadOutcome};
use mad_core::wire::{
    Attribute, AttributeId, Class, ClassPortInfo, Mad, Method, PortCounters, PortInfo, Status,
};

use super::Chip;
use crate::counter::{self, EXTENDED_ERRORS, Field};
use crate::topology::LinkSpeed;

const PMA_CLASS_VERSION: u8 = 1;
const PORT_INFO_EXTENDED: AttributeId = AttributeId::new(0x33);
/// Its capability for the fields of forward error correction, and their codes.
const HAS_FEC_MODE: u32 = 1;
const NO_FEC: u16 = 0;
const REED_SOLOMON: u16 = 2;

impl Chip {
    /// Answers a MAD that came to an end port, or passes it on to the SMA and the PMA.
    #[inline]
    pub(crate) fn process_mad(
        &mut self,
        own: u8,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        let request = incoming.mad();
        let answer = match (request.class(), request.attribute_id()) {
            _ if ![Method::GET, Method::SET].contains(&request.method()) => None,
            (Class::PERFORMANCE, _) if request.class_version() != PMA_CLASS_VERSION => None,
            (Class::PERFORMANCE, ClassPortInfo::ID) if request.method() == Method::GET => {
                Pma::respond(self, own, incoming, reply);
                let mut info: ClassPortInfo = reply.attribute();
                Some(*reply.set_attribute(info.set_capabilities2(EXTENDED_ERRORS)))
            }
            (Class::PERFORMANCE, PortCounters::ID) => None,
            (Class::PERFORMANCE, attribute) => {
                counter::fields(attribute).map(|fields| self.answer_counters(own, request, &fields))
            }
            (class, PORT_INFO_EXTENDED) if class.is_subnet_management() => {
                self.answer_port_info_extended(own, request)
            }
            _ => None,
        };
        let Some(answer) = answer else { return MadOutcome::Pass };
        *reply = answer;
        MadOutcome::Reply
    }

    /// Ports are selected as [`Pma`] has it.
    fn answer_counters(&mut self, own: u8, request: &Mad, fields: &[Field]) -> Mad {
        let (header, is_set) =
            (request.attribute::<PortCounters>(), request.method() == Method::SET);
        let (is_switch, count) = (self.is_switch(), self.node.port_count());
        let ports = match header.port_select() {
            PortCounters::ALL_PORTS => 1..=count,
            0 if !is_switch => own..=own,
            port if port == own || port <= count && (is_switch || !is_set) => port..=port,
            _ => return request.response(Status::INVALID_FIELD),
        };
        let mut answer = request.response(Status::OK);
        let attribute = &mut answer.as_bytes_mut()[PortCounters::OFFSET..];
        // Only PortCountersExtended has a CounterSelect2, and enough counters to reach it.
        let select = u32::from_be_bytes([6, 7, 2, 3].map(|byte| attribute[byte]));
        for field in fields {
            let mut sum = 0u64;
            for port in ports.clone() {
                let counters = &mut self.port_mut(port).counters;
                if is_set && select >> field.select & 1 != 0 && (is_switch || port == own) {
                    counters.set(field.counter, 0);
                }
                sum = sum.saturating_add(counters.get(field.counter));
            }
            field.write(attribute, sum);
        }
        answer
    }

    /// A link has one mode for each speed, so a Set changes nothing. An SMP that lacks the M_Key is
    /// left to the SMA, which counts it.
    fn answer_port_info_extended(&self, own: u8, request: &Mad) -> Option<Mad> {
        let port = match u8::try_from(request.modifier()) {
            Ok(0) => own,
            Ok(port) if self.has_port(port) => port,
            _ => return None,
        };
        let is_allowed = [own, self.end_port(port)].into_iter().all(|port| {
            let info = &self.port(port).info;
            request.smp().is_some_and(|smp| [0, smp.m_key()].contains(&info.m_key()))
                || request.method() == Method::GET && info.m_key_protection() < 2
        });
        (is_allowed && request.class_version() == Mad::SMP_CLASS_VERSION).then_some(())?;

        let port = self.port(port);
        let mode = |speed| if speed >= LinkSpeed::Edr { REED_SOLOMON } else { NO_FEC };
        let mut data = HAS_FEC_MODE.to_be_bytes().to_vec();
        data.extend(mode(port.rate.speed()).to_be_bytes());
        for speed in [LinkSpeed::Fdr, LinkSpeed::Edr, LinkSpeed::Hdr, LinkSpeed::Ndr] {
            let modes = u16::from(port.supported.speed() >= speed) << mode(speed);
            // Those that are supported, and those that are enabled.
            data.extend([modes.to_be_bytes(); 2].as_flattened());
        }
        let mut answer = request.response(Status::OK);
        data.resize(PortInfo::LEN, 0);
        answer.as_bytes_mut()[PortInfo::OFFSET..][..data.len()].copy_from_slice(&data);
        Some(answer)
    }
}
