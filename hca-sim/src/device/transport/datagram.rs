//! The unreliable datagram service, which QP0 and QP1 use too.

use std::borrow::Cow;

use mad_core::driver::{CompletionStatus, Interface, PortCounter, ReceiveInfo};
use mad_core::verbs::WorkKind;
use mad_core::wire::{Bth, Deth, Grh, Lid, Lrh, Opcode, PKey};

use super::memory::{gather, scatter};
use super::qp::Qp;
use super::{Action, Destination, Env, Piece, Queue, Send, Service};
use crate::device::chip::Arrival;
use crate::fault::Site;
use crate::packet::Packet;

/// Room for the headers that software adds to a raw packet's payload.
const RAW_HEADROOM: u64 = 128;

impl Qp {
    fn interface(&self) -> Option<Interface> {
        match self.service {
            Service::Management(_, interface) => Some(interface),
            _ => None,
        }
    }

    pub(super) fn send_datagram(
        &mut self,
        env: &mut Env<'_>,
        send: &Send,
    ) -> Result<(), CompletionStatus> {
        let port = self.port();
        let headroom = match send.action {
            Action::Datagram(_) if env.chip.has_port(port) => 0,
            Action::Raw { .. } if self.interface().is_some() => RAW_HEADROOM,
            Action::Invalid(status) => return Err(status),
            _ => return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR),
        };
        let mtu = env.chip.port(port).info.neighbor_mtu().bytes().unwrap_or(256);
        if send.len() > mtu as u64 + headroom {
            return Err(CompletionStatus::LOCAL_LENGTH_ERROR);
        }
        let data = match &send.pieces[..] {
            [Piece::Inline(bytes)] => Cow::Borrowed(&bytes[..]),
            pieces => Cow::Owned(gather(env.host, self.number, pieces, 0, send.len() as usize)?),
        };
        let (mut packet, exit_port) = match send.action {
            Action::Raw { management_lane, keeps_source } => {
                let mut packet = Packet::from_frame(data.into_owned())
                    .ok_or(CompletionStatus::LOCAL_LENGTH_ERROR)?;
                let source = match packet.lrh().source() {
                    source if keeps_source => source,
                    path_bits => env.chip.port(port).source_lid(path_bits.get() as u8),
                };
                let lane = if management_lane { Lrh::MANAGEMENT_LANE } else { 0 };
                packet.edit_lrh(|lrh| lrh.set_source(source).set_virtual_lane(lane));
                (packet, None)
            }
            Action::Datagram(to) => (self.address_datagram(env, send, &to, &data)?, to.exit_port),
            _ => return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR),
        };
        if self.interface().is_some()
            && env.chip.strike(port, Site::Send, Some(&mut packet)).is_some()
        {
            return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR);
        }
        env.chip.send(port, packet, exit_port);
        Ok(())
    }

    fn address_datagram(
        &mut self,
        env: &Env<'_>,
        send: &Send,
        to: &Destination,
        data: &[u8],
    ) -> Result<Packet, CompletionStatus> {
        let is_smp = self.interface() == Some(Interface::Smi);
        let pkey = match is_smp {
            true => Some(PKey::DEFAULT),
            false => {
                env.chip.pkey(self.port(), to.pkey_index.unwrap_or(self.attributes.pkey_index()))
            }
        };
        let mut bth = Bth::default();
        bth.set_opcode(
            send.immediate.map_or(Opcode::UD_SEND_ONLY, |_| Opcode::UD_SEND_ONLY_WITH_IMMEDIATE),
        )
        .set_solicited(send.solicited)
        .set_pkey(pkey.ok_or(CompletionStatus::LOCAL_QP_OPERATION_ERROR)?)
        .set_destination_qp(to.qpn)
        .set_psn(self.requester.take_psns(1).0);
        let mut deth = Deth::default();
        deth.set_qkey(to.qkey.or_own(self.attributes.qkey()))
            .set_source_qp(self.interface().map_or(self.number, Interface::qpn));
        let immediate = send.immediate.map(u32::to_be_bytes);
        let parts = [deth.as_bytes(), immediate.as_ref().map_or(&[], |bytes| bytes), data];

        let source = match to.route.lid() {
            Lid::PERMISSIVE if is_smp => Lid::PERMISSIVE,
            _ => env.chip.port(self.port()).source_lid(to.route.path_bits()),
        };
        let mut packet = Packet::assemble(source, &to.route, bth, &parts);
        if is_smp {
            packet.edit_lrh(|lrh| lrh.set_virtual_lane(Lrh::MANAGEMENT_LANE));
        }
        Ok(packet)
    }

    pub(super) fn receive_multicast(&mut self, env: &mut Env<'_>, arrival: &mut Arrival) {
        if self.service == Service::Ud && self.is_receiving(arrival) {
            self.receive_datagram(env, arrival);
        }
    }

    /// The P_Key index under which the packet is accepted; `None` if either key is wrong.
    fn check_keys(&self, env: &mut Env<'_>, packet: &Packet, deth: Deth) -> Option<u16> {
        let index = match self.interface() {
            // QP0 must work before there are partitions.
            Some(Interface::Smi) => return Some(0),
            Some(Interface::Gsi) => {
                env.chip.pkey_index(self.port(), packet.bth().pkey()).or_else(|| {
                    self.count_pkey_violation(env);
                    None
                })?
            }
            None => self.shares_partition(env, packet).then(|| self.attributes.pkey_index())?,
        };
        if deth.qkey() != self.attributes.qkey() {
            let info = &mut env.chip.port_mut(self.port()).info;
            info.set_qkey_violations(info.qkey_violations().saturating_add(1));
            return None;
        }
        Some(index)
    }

    pub(super) fn receive_datagram(&mut self, env: &mut Env<'_>, arrival: &mut Arrival) {
        let Some(deth) = arrival.packet.deth() else { return };
        let Some(pkey_index) = self.check_keys(env, &arrival.packet, deth) else { return };
        let Some(receive) = self.receives.front() else {
            if arrival.packet.is_management() {
                env.chip.port_mut(self.port()).count(PortCounter::Vl15Dropped, 1);
            }
            return;
        };
        let is_struck = self.interface().is_some()
            && env.chip.strike(self.port(), Site::Receive, Some(&mut arrival.packet)).is_some();

        let packet = &arrival.packet;
        let mut data = &packet.body()[Deth::LEN..];
        let mut immediate = None;
        if packet.bth().opcode() == Opcode::UD_SEND_ONLY_WITH_IMMEDIATE {
            let Some((value, rest)) = data.split_first_chunk() else { return };
            (immediate, data) = (Some(u32::from_be_bytes(*value)), rest);
        }
        let grh = packet.grh();
        let mut write = |offset, bytes| {
            scatter(env.host, (self.number, Queue::Receive), &receive.spans, offset, bytes)
        };
        let written = match is_struck {
            true => Err(CompletionStatus::LOCAL_PROTECTION_ERROR),
            false => write(Grh::LEN as u64, data)
                .and_then(|()| grh.as_ref().map_or(Ok(()), |grh| write(0, grh.as_bytes()))),
        };
        if let Err(status) = written {
            self.end_receive(env, status);
            return self.enter_error(env);
        }
        let info = ReceiveInfo::new(
            (Grh::LEN + data.len()) as u32,
            packet.lrh().source(),
            deth.source_qp(),
        )
        .with_pkey_index(pkey_index)
        .with_grh(grh.is_some());
        self.complete_receive(env, arrival, WorkKind::Receive, info, immediate);
    }
}
