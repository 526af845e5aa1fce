//! Shares one port's membership of a group among its members.
//!
//! The SA knows ports, not their users, so one member's leaving must not take away what another
//! has joined for. The members of a group talk to the SA in turn, and each says only what the
//! others do not already cover.

use super::query::member;
use super::slot::{Kind, SaSlot};
use crate::driver::{PortEvent, PortTables};
use crate::wire::{Gid, Guid, JoinState, McMemberRecord, Method, Selector};

/// What the other members of a group have.
#[derive(Default)]
struct Others {
    is_busy: bool,
    joined_as: JoinState,
    /// What those that are being withdrawn have still to give up.
    leaving_as: JoinState,
    /// One of them that has the group's record.
    joined: Option<u32>,
}

impl SaSlot {
    fn granted(&self) -> Option<McMemberRecord> {
        self.answer.as_ref().map(|answer| answer.mad().attribute())
    }

    /// The MGID and the member's port; `None` until it has an MGID. The port goes by
    /// its GUID, as its prefix may change between two joins.
    fn group(&self) -> Option<(Gid, Guid)> {
        if self.kind != Kind::Membership || !self.is_open() {
            return None;
        }
        let asked: McMemberRecord = self.request.attribute();
        let mgid = self.granted().unwrap_or(asked).group();
        (mgid != Gid::default()).then(|| (mgid, asked.port_gid().guid()))
    }

    /// Gives a join of an MGID of zeros one that is new: a transient one that ends in the member's
    /// GUID. If the SA were to choose, each retry would make another group, and one whose answer
    /// is lost could never be left.
    pub(super) fn choose_mgid(&mut self, random: u32) {
        const TRANSIENT: u64 = 0xff10 << 48;
        const LINK_LOCAL: u8 = 2;
        let mut record: McMemberRecord = self.request.attribute();
        if record.group() == Gid::default() {
            let scope = if self.mask() & member::SCOPE == 0 { LINK_LOCAL } else { record.scope() };
            let prefix = TRANSIENT | u64::from(scope) << 48 | u64::from(random);
            self.request
                .set_attribute(record.set_group(Gid::new(prefix, record.port_gid().guid())));
        }
    }

    fn mask(&self) -> u64 {
        self.request.sa().map_or(0, |header| header.component_mask())
    }

    fn join_state(&self) -> JoinState {
        self.request.attribute::<McMemberRecord>().join_state()
    }

    fn partition_index(&self, tables: &mut dyn PortTables) -> Option<u16> {
        tables.pkey_index(self.port, self.granted()?.pkey()).ok()?
    }

    pub(super) fn note_partition(&mut self, tables: &mut dyn PortTables) {
        if self.kind == Kind::Membership {
            self.standing.pkey_index = self.partition_index(tables);
        }
    }

    pub(super) fn is_membership_ended_by(
        &self,
        change: PortEvent,
        tables: &mut dyn PortTables,
    ) -> bool {
        match change {
            PortEvent::Down | PortEvent::LidChanged | PortEvent::ClientReregister => true,
            // A link that falls while its port is closed for recovery raises no Down.
            PortEvent::Active => true,
            PortEvent::PKeyChanged => self.partition_index(tables) != self.standing.pkey_index,
            _ => false,
        }
    }

    fn write_leave(&mut self, mgid: Gid, state: JoinState) {
        let mut record: McMemberRecord = self.request.attribute();
        self.request.set_attribute(record.set_group(mgid).set_join_state(state));
        if let Some(mut header) = self.request.set_method(Method::DELETE).sa_mut() {
            header.set_component_mask(member::GROUP | member::PORT_GID | member::JOIN_STATE);
        }
    }

    fn would_accept(&self, group: &McMemberRecord) -> bool {
        let asked: McMemberRecord = self.request.attribute();
        let mask = self.mask();
        let equalities = [
            (member::QKEY, asked.qkey() == group.qkey()),
            (member::LID, asked.lid() == group.lid()),
            (member::TRAFFIC_CLASS, asked.traffic_class() == group.traffic_class()),
            (member::PKEY, asked.pkey().partition() == group.pkey().partition()),
            (member::SERVICE_LEVEL, asked.service_level() == group.service_level()),
            (member::FLOW_LABEL, asked.flow_label() == group.flow_label()),
            (member::HOP_LIMIT, asked.hop_limit() == group.hop_limit()),
            (member::SCOPE, asked.scope() == group.scope()),
        ];
        let comparisons = [
            (member::MTU_SELECTOR, asked.mtu_selector(), group.mtu().cmp(&asked.mtu())),
            (member::RATE_SELECTOR, asked.rate_selector(), group.rate().cmp(&asked.rate())),
            (
                member::LIFE_SELECTOR,
                asked.packet_life_selector(),
                group.packet_life().cmp(&asked.packet_life()),
            ),
        ];
        equalities.iter().all(|&(bit, is_equal)| mask & bit == 0 || is_equal)
            && comparisons.iter().all(|&(bit, selector, order)| match selector {
                _ if mask & bit == 0 || mask & bit << 1 == 0 => true,
                Selector::GREATER_THAN => order.is_gt(),
                Selector::LESS_THAN => order.is_lt(),
                Selector::EXACTLY => order.is_eq(),
                _ => true,
            })
    }
}

fn others_in(slots: &[SaSlot], index: u32, group: (Gid, Guid)) -> Others {
    let mut others = Others::default();
    for (other, slot) in (0..u32::MAX).zip(slots) {
        if other != index && slot.group() == Some(group) {
            others.is_busy |= slot.standing.has_turn;
            if slot.standing.has_been_in_force {
                others.joined_as |= slot.join_state();
                others.joined = Some(other);
            } else if slot.standing.is_withdrawing {
                others.leaving_as |= slot.join_state();
            }
        }
    }
    others
}

/// What a member that is first in the outbox is to do.
pub(super) enum Turn {
    Send,
    Wait,
    /// The others keep all that it would give up.
    HasLeft,
    /// The others have all that it asks for, and it has their record.
    HasJoined,
    Conflict,
}

/// Decides for one of the slots in use, and completes its request or its answer.
#[inline(never)]
pub(super) fn take_turn(slots: &mut [SaSlot], index: u32) -> Option<Turn> {
    let slot = slots.get(index as usize)?;
    let (group, state, is_leaving) =
        (slot.group(), slot.join_state(), slot.standing.is_withdrawing);
    let others = group.map(|group| others_in(slots, index, group)).unwrap_or_default();
    let covered = others.joined_as | if is_leaving { others.leaving_as } else { JoinState::NONE };
    let uncovered = state.difference(covered);
    Some(match (group, others.joined) {
        _ if others.is_busy => Turn::Wait,
        (Some((mgid, _)), _) if is_leaving && !uncovered.is_empty() => {
            slots.get_mut(index as usize)?.write_leave(mgid, uncovered);
            Turn::Send
        }
        _ if is_leaving => Turn::HasLeft,
        (_, Some(joined)) if uncovered.is_empty() => {
            let [slot, joined] = slots.get_disjoint_mut([index as usize, joined as usize]).ok()?;
            if !joined.granted().is_some_and(|group| slot.would_accept(&group)) {
                return Some(Turn::Conflict);
            }
            slot.answer.clone_from(&joined.answer);
            Turn::HasJoined
        }
        _ => Turn::Send,
    })
}
