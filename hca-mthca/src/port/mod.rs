//! One port: its link, and the queues that carry its MADs while it is open.

pub(crate) mod agents;
mod cache;
mod queues;
mod special_qp;

use mad_core::driver::{
    Completions, DeviceEvent, DriverError, Interface, PortEvent, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::Notify;
use mad_core::verbs::provider::require;
use mad_core::wire::{AttributeId, Capabilities, GuidInfo, Mad, PKeyTable, PortInfo};
use mad_core::{Address, Route};

use self::cache::PortCache;
use self::queues::{MadQueues, slots_of};
use self::special_qp::BAD_PKEY_INDEX;
use crate::Result;
use crate::hca::{Hca, Zone};
use crate::hw::command::{self, InitIb, SetIb};
use crate::hw::entries::Subject;
use crate::hw::query::Limits;
use crate::queue::{Purpose, Slot, TRAP_SLOTS};

const NOT_OPEN: DriverError = DriverError::Invalid("the port is not open");

/// Each method that takes `slots` gets the port's own.
pub(crate) struct Port {
    pub number: u8,
    pub cache: PortCache,
    queues: Option<MadQueues>,
    is_link_started: bool,
    /// QP0 is in RTR at the card and in INIT for the caller, because the link did not start.
    awaits_link: bool,
}

impl Port {
    /// Puts a closed port in its place. It is large, so this has a stack frame to itself.
    #[inline(never)]
    pub(crate) fn add<'a>(
        place: &'a mut Option<Self>,
        number: u8,
        limits: &Limits,
    ) -> &'a mut Self {
        let cache = PortCache::new(limits);
        place.insert(Self {
            number,
            cache,
            queues: None,
            is_link_started: false,
            awaits_link: false,
        })
    }

    pub(crate) fn query(&mut self, hca: &mut Hca<'_>) -> Result<PortInfo> {
        let (id, port) = (AttributeId::PORT_INFO, self.number);
        let data = agents::get_attribute(&mut hca.firmware, port, id, port.into())?;
        let info = PortInfo::from_prefix(&data).unwrap_or_default();
        self.cache.addresses = (&info).into();
        Ok(info)
    }

    /// Fills the cache.
    pub(crate) fn load(&mut self, hca: &mut Hca<'_>) -> Result {
        self.query(hca)?;
        let Limits { pkeys, guids, .. } = hca.setup.limits;
        for (id, blocks) in [
            (AttributeId::PKEY_TABLE, pkeys.div_ceil(PKeyTable::ENTRIES as u8)),
            (AttributeId::GUID_INFO, guids.div_ceil(GuidInfo::ENTRIES as u8)),
        ] {
            for block in 0..blocks.into() {
                let data = agents::get_attribute(&mut hca.firmware, self.number, id, block)?;
                self.cache.store(id, block, &data);
            }
        }
        Ok(())
    }

    pub(crate) fn modify_capabilities(
        &mut self,
        hca: &mut Hca<'_>,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result {
        let capabilities = self.query(hca)?.capabilities().union(set).difference(clear);
        let mut change = SetIb::ZERO;
        change.set(SetIb::CAPABILITIES, capabilities.bits());
        hca.firmware.run_with(command::SET_IB.on(self.number.into()), &change.0)
    }

    /// Gives the depths that it has granted.
    #[inline(never)]
    pub(crate) fn open(
        &mut self,
        hca: &mut Hca<'_>,
        zone: &Zone,
        wanted: QueueDepths,
        room: QueueDepths,
    ) -> Result<QueueDepths> {
        require(self.queues.is_none(), "the port is open already")?;
        // All four queues must fit one CQ.
        let Limits { queue_depth, cq_entries, .. } = hca.setup.limits;
        let most = queue_depth.min(cq_entries / 4).saturating_sub(TRAP_SLOTS) as usize;
        let depths = QueueDepths::new(
            wanted.send().min(room.send()).min(most) as u16,
            wanted.receive().min(room.receive()).min(most) as u16,
        );
        MadQueues::create(&mut self.queues, hca, (zone, self.number), depths)
            .inspect_err(|_| self.close(hca))?;
        Ok(depths)
    }

    /// It works on a card that has failed too.
    #[inline(never)]
    pub(crate) fn close(&mut self, hca: &mut Hca<'_>) {
        let Some(MadQueues { qps: [smi, gsi], .. }) = &mut self.queues else { return };
        gsi.pair.destroy(hca);
        smi.pair.destroy(hca);
        self.stop_link(hca);
        if let Some(queues) = self.queues.take() {
            queues.cq.destroy(hca);
        }
    }

    fn start_link(&mut self, hca: &mut Hca<'_>) -> Result {
        if !self.is_link_started {
            let Limits { mtu, width, lanes, guids, pkeys, .. } = hca.setup.limits;
            let link = u32::from(mtu) << 12 | u32::from(width) << 8 | u32::from(lanes) << 4;
            let mut init = InitIb::ZERO;
            init.set(InitIb::LINK, link)
                .set(InitIb::GUIDS, guids.into())
                .set(InitIb::PKEYS, pkeys.into());
            hca.firmware.run_with(command::INIT_IB.on(self.number.into()), &init.0)?;
            self.is_link_started = true;
        }
        // The port may have started afresh, with default tables.
        self.load(hca)
    }

    /// A link that stays up harms no memory, and the next stop tries again.
    fn stop_link(&mut self, hca: &mut Hca<'_>) {
        self.awaits_link = false;
        if self.is_link_started {
            let command = command::CLOSE_IB.on(self.number.into());
            self.is_link_started = hca.firmware.run(command).is_err();
        }
    }

    /// Gives the QP's new state. The link is up only while QP0 can receive.
    pub(crate) fn modify_qp(
        &mut self,
        hca: &mut Hca<'_>,
        interface: Interface,
        attributes: &QpAttributes,
    ) -> Result<QpState> {
        let qp = self.queues.as_mut().ok_or(NOT_OPEN)?.qp(interface);
        let change = attributes.check(interface.qp_type(), qp.state)?;
        self.cache.pkey(change.pkey_index().unwrap_or(0)).ok_or(BAD_PKEY_INDEX)?;
        let (is_smi, to) = (interface == Interface::Smi, change.to());
        // If the card's QP0 is in RTR already, only software uses what INIT sets on it.
        if !(is_smi && self.awaits_link && matches!(to, QpState::Init | QpState::Rtr)) {
            qp.command(hca, &change)?;
        }
        if is_smi && to == QpState::Rtr {
            // The QP cannot be moved back, so after a failure a repeat takes up the work here.
            self.awaits_link = true;
            self.start_link(hca)?;
            self.awaits_link = false;
        }
        let queues = self.queues.as_mut().ok_or(NOT_OPEN)?;
        queues.qp(interface).record(&change);
        if to == QpState::Reset {
            let qpn = queues.qp(interface).pair.settings.qpn;
            queues.cq.clean(hca, qpn, &mut |_, _| {});
        }
        if is_smi && matches!(to, QpState::Reset | QpState::Error) {
            self.stop_link(hca);
        }
        hca.bus().ensure_running().map(|()| to)
    }

    pub(crate) fn post_send(
        &mut self,
        hca: &mut Hca<'_>,
        (interface, slots): (Interface, &mut [Slot]),
        sends: &[SendRequest<'_>],
        purpose: Purpose,
    ) -> Result<usize> {
        hca.bus().ensure_running()?;
        let qp = self.queues.as_mut().ok_or(NOT_OPEN)?.qp(interface);
        qp.post_sends(hca, (slots_of(interface, slots), &self.cache), sends, purpose)
    }

    /// Sends one of the firmware's traps to the SM. With no SM it is dropped.
    #[cold]
    pub(crate) fn forward_trap(
        &mut self,
        hca: &mut Hca<'_>,
        slots: &mut [Slot],
        trap: &Mad,
    ) -> Result {
        let ((lid, level), from) =
            (self.cache.addresses.sm_lid_and_level, Interface::of(trap.class()));
        if lid.is_unicast() {
            let sm =
                Address::new(Route::to(lid).with_service_level(level), from.qpn(), from.qkey());
            let send = SendRequest::new(WorkId::default(), trap, &sm);
            self.post_send(hca, (from, slots), &[send], Purpose::Trap)?;
        }
        Ok(())
    }

    pub(crate) fn post_recv(
        &mut self,
        hca: &mut Hca<'_>,
        (interface, slots): (Interface, &mut [Slot]),
        ids: &[WorkId],
    ) -> Result<usize> {
        hca.bus().ensure_running()?;
        let qp = self.queues.as_mut().ok_or(NOT_OPEN)?.qp(interface);
        qp.post_receives(hca, slots_of(interface, slots), ids)
    }

    pub(crate) fn poll_cq(
        &mut self,
        hca: &mut Hca<'_>,
        slots: &mut [Slot],
        batch: &mut Completions<'_>,
    ) -> Result {
        self.queues.as_mut().ok_or(NOT_OPEN)?.poll(hca, slots, batch)
    }

    pub(crate) fn arm(&mut self, hca: &mut Hca<'_>) -> Result {
        hca.bus().ensure_running()?;
        self.queues.as_mut().map(|queues| queues.cq.arm(hca, Notify::Any)).ok_or(NOT_OPEN)
    }

    /// Says whether the event is of this port or its queues.
    pub(crate) fn on_event(&mut self, hca: &mut Hca<'_>, subject: Subject, kind: u8) -> bool {
        match subject {
            Subject::Port { number, is_active } if number == self.number => {
                self.cache.events.raise(if is_active {
                    PortEvent::Active
                } else {
                    PortEvent::Down
                });
                true
            }
            _ => self.queues.as_mut().is_some_and(|queues| queues.on_event(hca, subject, kind)),
        }
    }

    /// Says whether a QP has failed since the last call.
    pub(crate) fn take_failure(&mut self, interface: Interface) -> bool {
        self.queues
            .as_mut()
            .is_some_and(|queues| core::mem::take(&mut queues.qp(interface).has_failed))
    }

    pub(crate) fn poll_event(&mut self) -> Option<DeviceEvent> {
        let failed = [Interface::Smi, Interface::Gsi].into_iter().find(|&qp| self.take_failure(qp));
        failed
            .map(DeviceEvent::QpFailed)
            .or_else(|| self.cache.events.take().map(DeviceEvent::Port))
    }
}
