//! The cases of QP0 and QP1.

use mad_core::driver::{
    Completion, CompletionStatus, Completions, DriverError, Interface, MadQp, QueueDepths,
    ReceiveBuffer, SendRequest, WorkId,
};
use mad_core::qp::{AttributeMask, Psn, QpAttributes, QpState, ToError, ToReset, management};
use mad_core::wire::{AttributeId, Class, Gid, Grh, Lid, Mad, Method, PortState, QKey, Qpn};
use mad_core::{Address, GlobalRoute, Route};
use zerocopy::IntoBytes;

use super::Rig;
use super::check::{Failure, Outcome, patiently};

cases![
    a_port_opens_once_and_again_after_closing,
    illegal_transitions_are_explained_and_change_nothing,
    posts_are_refused_before_their_state,
    a_mad_arrives_whole_with_its_source,
    a_grh_arrives_ahead_of_the_mad,
    the_qkey_is_checked_and_bit_31_selects_the_own,
    a_mad_with_no_receive_is_dropped,
    queues_are_finite_and_complete_in_order,
    a_send_error_flushes_what_follows_until_sqe_is_left,
    err_flushes_everything,
    reset_discards_work_and_completions,
];

const DEPTHS: QueueDepths = QueueDepths::new(8, 16);
const RECEIVE_IDS: u64 = 1000;

/// An open port.
pub(super) struct Bench<'a> {
    pub(super) rig: &'a mut dyn Rig,
    pub(super) depths: QueueDepths,
    interfaces: &'static [Interface],
    pub(super) lid: Lid,
    pub(super) gid: Gid,
}

pub(super) fn numbered_mad(interface: Interface, id: u64) -> Mad {
    let class =
        if interface == Interface::Smi { Class::SUBNET_LID_ROUTED } else { Class::new(0x09) };
    let mut mad = Mad::new(class, 1, Method::SEND, AttributeId::new(0xfff0));
    mad.set_tid(id)
        .payload_mut()
        .iter_mut()
        .zip(id..)
        .for_each(|(byte, value)| *byte = value as u8);
    mad
}

impl<'a> Bench<'a> {
    fn open(rig: &'a mut dyn Rig) -> Outcome<Self> {
        let port = rig.port();
        let opened = rig.driver().open_port(port, DEPTHS)?;
        let interfaces: &[_] =
            if opened.has_smi() { &[Interface::Smi, Interface::Gsi] } else { &[Interface::Gsi] };
        Ok(Self {
            rig,
            depths: opened.depths(),
            interfaces,
            lid: Lid::UNASSIGNED,
            gid: Gid::default(),
        })
    }

    /// With both QPs in RTS and the port Active.
    pub(super) fn active(rig: &'a mut dyn Rig) -> Outcome<Self> {
        let mut bench = Self::open(rig)?;
        bench.interfaces.iter().try_for_each(|&interface| bench.take_to_rts(interface))?;
        bench.gid = bench.rig.activate();
        let port = bench.rig.port();
        let attributes = bench.rig.driver().query_port(port)?;
        expect_eq!(attributes.state(), PortState::ACTIVE);
        bench.lid = attributes.lid();
        Ok(bench)
    }

    fn qp(&self, interface: Interface) -> MadQp {
        MadQp::new(self.rig.port(), interface)
    }

    pub(super) fn modify(
        &mut self,
        interface: Interface,
        change: impl Into<QpAttributes>,
    ) -> Result<(), DriverError> {
        let (qp, attributes) = (self.qp(interface), change.into());
        patiently(self.rig, |rig| rig.driver().modify_qp(qp, &attributes))
    }

    fn take_to_rts(&mut self, interface: Interface) -> Outcome {
        self.modify(interface, management::ResetToInit::new(0, interface.qkey()))?;
        self.modify(interface, management::InitToRtr::new())?;
        Ok(self.modify(interface, management::RtrToRts::new(Psn::new(0)))?)
    }

    fn own_address(&self, interface: Interface) -> Address {
        Address::new(Route::to(self.lid), interface.qpn(), interface.qkey())
    }

    pub(super) fn post_sends(
        &mut self,
        interface: Interface,
        to: Address,
        ids: impl Iterator<Item = u64>,
    ) -> Result<usize, DriverError> {
        let mads: Vec<_> = ids.map(|id| (WorkId::new(id), numbered_mad(interface, id))).collect();
        let requests: Vec<_> =
            mads.iter().map(|(id, mad)| SendRequest::new(*id, mad, &to)).collect();
        let qp = self.qp(interface);
        self.rig.driver().post_send(qp, &requests)
    }

    fn send(&mut self, interface: Interface, ids: std::ops::Range<u64>) -> Outcome {
        expect_eq!(
            self.post_sends(interface, self.own_address(interface), ids.clone()),
            Ok(ids.count())
        );
        Ok(())
    }

    pub(super) fn post_receives(
        &mut self,
        interface: Interface,
        count: usize,
    ) -> Result<usize, DriverError> {
        let (qp, ids): (_, Vec<_>) =
            (self.qp(interface), (RECEIVE_IDS..).take(count).map(WorkId::new).collect());
        self.rig.driver().post_recv(qp, &ids)
    }

    /// All completions, taken in batches of one and of three in turn.
    pub(super) fn drain(&mut self) -> Outcome<Vec<(Completion, Vec<u8>)>> {
        self.rig.settle();
        let (port, mut all) = (self.rig.port(), Vec::new());
        for room in [1, 3].into_iter().cycle().take(10_000) {
            let mut buffers = [ReceiveBuffer::default(); 3];
            buffers.as_mut_bytes().fill(0xee);
            let mut batch = Completions::new(&mut buffers, room);
            self.rig.driver().poll_cq(port, &mut batch)?;
            all.extend(batch.iter().map(|(completion, buffer)| (*completion, buffer.to_vec())));
            if batch.room() != 0 {
                return Ok(all);
            }
        }
        Err(Failure::new("the completion queue never empties"))
    }

    /// The ids and statuses of the sends, and of the receives.
    pub(super) fn drain_statuses(&mut self) -> Outcome<[Vec<(u64, CompletionStatus)>; 2]> {
        let all = self
            .drain()?
            .into_iter()
            .map(|(completion, _)| (completion.id().get(), completion.status()));
        let (sends, receives) = all.partition(|&(id, _)| id < RECEIVE_IDS);
        Ok([sends, receives])
    }

    /// Sends one MAD into one receive, and gives the receive's completion and buffer.
    fn loop_back(&mut self, interface: Interface, to: Address) -> Outcome<(Completion, Vec<u8>)> {
        expect_eq!(self.post_receives(interface, 1), Ok(1));
        expect_eq!(self.post_sends(interface, to, 5..6), Ok(1));
        let (mut received, sent): (Vec<_>, Vec<_>) =
            self.drain()?.into_iter().partition(|(c, _)| c.receive().is_some());
        expect_eq!(
            sent.iter().map(|(c, _)| *c).collect::<Vec<_>>(),
            [Completion::sent(WorkId::new(5))]
        );
        expect_eq!(received.len(), 1);
        let (completion, buffer) = received.remove(0);
        expect_eq!(completion.id().get(), RECEIVE_IDS);
        expect_eq!(Mad::from_prefix(&buffer[Grh::LEN..]), Some(numbered_mad(interface, 5)));
        Ok((completion, buffer))
    }
}

fn with_status(
    ids: std::ops::Range<u64>,
    status: CompletionStatus,
) -> Vec<(u64, CompletionStatus)> {
    ids.map(|id| (id, status)).collect()
}

fn a_port_opens_once_and_again_after_closing(rig: &mut dyn Rig) -> Outcome {
    let port = rig.port();
    expect_eq!(rig.driver().open_port(255, DEPTHS), Err(DriverError::NoSuchPort(255)));
    for _ in 0..3 {
        let mut bench = Bench::active(rig)?;
        expect_match!(bench.rig.driver().open_port(port, DEPTHS), Err(_));
        bench.loop_back(Interface::Gsi, bench.own_address(Interface::Gsi))?;
        // It must be able to close with work posted, and none of it may show later.
        bench.post_receives(Interface::Gsi, 4)?;
        bench.send(Interface::Gsi, 0..2)?;
        rig.driver().close_port(port);
        // What is on the cable comes back while the port is closed.
        rig.settle();
    }
    Ok(())
}

fn illegal_transitions_are_explained_and_change_nothing(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::open(rig)?;
    let to_init = QpAttributes::new().state(QpState::Init).pkey_index(0);
    let mut explain = |change: QpAttributes| match bench.modify(Interface::Gsi, change) {
        Err(DriverError::Transition(error)) => Some((error.missing(), error.surplus())),
        _ => None,
    };
    expect_eq!(explain(to_init), Some((AttributeMask::QKEY, AttributeMask::NONE)));
    expect_eq!(
        explain(to_init.qkey(QKey::GSI).port(1)),
        Some((AttributeMask::NONE, AttributeMask::PORT))
    );
    expect_match!(explain(management::RtrToRts::new(Psn::new(0)).into()), Some(_));
    expect_match!(explain(ToError::new().into()), Some(_));
    bench.take_to_rts(Interface::Gsi)
}

fn posts_are_refused_before_their_state(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::open(rig)?;
    let anywhere = Address::gsi(Lid::new(1));
    expect_match!(bench.post_receives(Interface::Gsi, 1), Err(_));
    bench.modify(Interface::Gsi, management::ResetToInit::new(0, QKey::GSI))?;
    expect_eq!(bench.post_receives(Interface::Gsi, 1), Ok(1));
    bench.modify(Interface::Gsi, management::InitToRtr::new())?;
    expect_match!(bench.post_sends(Interface::Gsi, anywhere, 0..1), Err(_));
    expect_eq!(bench.drain()?, []);
    Ok(())
}

fn a_mad_arrives_whole_with_its_source(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    for &interface in bench.interfaces {
        let service_level = if interface == Interface::Gsi { 3 } else { 0 };
        let route = Route::to(bench.lid).with_service_level(service_level);
        let (completion, _) =
            bench.loop_back(interface, Address::new(route, interface.qpn(), interface.qkey()))?;
        let info = completion.receive().copied().unwrap_or_default();
        expect_eq!(info.length() as usize, Completions::BUFFER_LEN);
        expect_eq!((info.source_lid(), info.source_qp()), (bench.lid, interface.qpn()));
        expect_eq!(
            (info.service_level(), info.pkey_index(), info.has_grh()),
            (service_level, 0, false)
        );
    }
    Ok(())
}

fn a_grh_arrives_ahead_of_the_mad(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    let global =
        GlobalRoute::new(bench.gid, bench.gid).with_flow_label(0xabcde).with_traffic_class(9);
    let (completion, buffer) =
        bench.loop_back(Interface::Gsi, Address::gsi(Route::to(bench.lid).with_global(global)))?;
    expect_eq!(completion.receive().map(|info| info.has_grh()), Some(true));
    expect_eq!(Grh::from_prefix(&buffer).map(|grh| GlobalRoute::back_along(&grh)), Some(global));
    Ok(())
}

fn the_qkey_is_checked_and_bit_31_selects_the_own(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    let with_qkey = |qkey| Address::new(Route::to(bench.lid), Qpn::GSI, QKey::new(qkey));
    let (own, wrong) = (with_qkey(0x8000_0000), with_qkey(0x1234));
    bench.loop_back(Interface::Gsi, own)?;
    bench.post_receives(Interface::Gsi, 1)?;
    bench.post_sends(Interface::Gsi, wrong, 0..1)?;
    expect_eq!(bench.drain_statuses()?, [with_status(0..1, CompletionStatus::SUCCESS), vec![]]);
    Ok(())
}

fn a_mad_with_no_receive_is_dropped(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    bench.send(Interface::Gsi, 0..1)?;
    expect_eq!(bench.drain_statuses()?, [with_status(0..1, CompletionStatus::SUCCESS), vec![]]);
    bench.loop_back(Interface::Gsi, bench.own_address(Interface::Gsi)).map(drop)
}

fn queues_are_finite_and_complete_in_order(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    let own = bench.own_address(Interface::Gsi);
    let receives = bench.post_receives(Interface::Gsi, 500)?;
    expect_eq!((bench.depths.receive()..500).contains(&receives), true);
    expect_match!(bench.post_receives(Interface::Gsi, 1), Ok(0) | Err(_));

    // Three times round, so that the rings wrap.
    for _ in 0..3 {
        let sends = bench.post_sends(Interface::Gsi, own, 0..500)?;
        expect_eq!((bench.depths.send()..500).contains(&sends), true);
        bench.rig.settle();
        // A send keeps its place until its completion is polled.
        expect_match!(bench.post_sends(Interface::Gsi, own, 0..1), Ok(0) | Err(_));
        let [sent, received] = bench.drain_statuses()?;
        expect_eq!(sent, with_status(0..sends as u64, CompletionStatus::SUCCESS));
        expect_eq!(received.len(), sends.min(receives));
        expect_eq!(bench.post_receives(Interface::Gsi, 500), Ok(received.len()));
    }
    Ok(())
}

fn a_send_error_flushes_what_follows_until_sqe_is_left(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    for &interface in bench.interfaces {
        bench.rig.fail_next_send();
        // One to the port's own LID need not reach the hardware.
        let other = Route::to(Lid::new(bench.lid.get() ^ 0x100));
        let to = Address::new(other, interface.qpn(), interface.qkey());
        expect_eq!(bench.post_sends(interface, to, 0..3), Ok(3));
        bench.send(interface, 3..4)?;
        let [sent, _] = bench.drain_statuses()?;
        expect_match!(sent.first(), Some((0, _)));
        expect_eq!(
            [CompletionStatus::SUCCESS, CompletionStatus::FLUSHED].contains(&sent[0].1),
            false
        );
        expect_eq!(sent[1..], with_status(1..4, CompletionStatus::FLUSHED)[..]);

        bench.send(interface, 4..6)?;
        expect_eq!(bench.drain_statuses()?, [with_status(4..6, CompletionStatus::FLUSHED), vec![]]);
        bench.modify(interface, management::SqeToRts::new())?;
        bench.loop_back(interface, bench.own_address(interface))?;
    }
    Ok(())
}

fn err_flushes_everything(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    bench.post_receives(Interface::Gsi, 5)?;
    bench.modify(Interface::Gsi, ToError::new())?;
    bench.send(Interface::Gsi, 0..2)?;
    let flushed =
        [0..2, RECEIVE_IDS..RECEIVE_IDS + 5].map(|ids| with_status(ids, CompletionStatus::FLUSHED));
    expect_eq!(bench.drain_statuses()?, flushed);
    expect_match!(bench.modify(Interface::Gsi, management::RtsToRts::new()), Err(_));
    Ok(())
}

fn reset_discards_work_and_completions(rig: &mut dyn Rig) -> Outcome {
    let mut bench = Bench::active(rig)?;
    bench.post_receives(Interface::Gsi, 5)?;
    bench.send(Interface::Gsi, 0..2)?;
    bench.rig.settle();
    // The other QP shares the completion queue, and keeps what it has there.
    let kept = if bench.interfaces.contains(&Interface::Smi) { 10..12 } else { 0..0 };
    if !kept.is_empty() {
        bench.send(Interface::Smi, kept.clone())?;
    }
    bench.rig.settle();
    bench.modify(Interface::Gsi, ToReset::new())?;
    expect_eq!(bench.drain_statuses()?, [with_status(kept, CompletionStatus::SUCCESS), vec![]]);
    bench.take_to_rts(Interface::Gsi)?;
    bench.loop_back(Interface::Gsi, bench.own_address(Interface::Gsi)).map(drop)
}
