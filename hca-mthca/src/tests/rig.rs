//! Steps that many tests share.

#![expect(clippy::result_large_err, reason = "the error carries the mock")]
#![expect(unsafe_code, reason = "it starts the driver and reaches its platform")]

use std::vec;
use std::vec::Vec;

use mad_core::Route;
use mad_core::driver::{
    Completion, Completions, Driver, DriverError, Interface, MadQp, QueueDepths, ReceiveBuffer,
};
use mad_core::qp::{
    Access, AckTimeout, Psn, QpAttributes, QpType, RetryCount, RnrRetryCount, RnrTimer, management,
    rc, ud,
};
use mad_core::verbs::{Cq, Pd, Qp, QpConfig, Verbs, WorkCompletion};
use mad_core::wire::{Lid, Mtu, QKey, Qpn};

use super::mock::{Mock, be};
use crate::{Mthca, Profile, StartError};

pub(super) type Hca = Mthca<Mock, Vec<u8>>;

pub(super) const DEPTHS: QueueDepths = QueueDepths::new(4, 4);
pub(super) const PROFILE: Profile = Profile::DEFAULT.with_mad_depths(DEPTHS);
pub(super) const QP0: MadQp = MadQp::new(1, Interface::Smi);
pub(super) const QP1: MadQp = MadQp::new(1, Interface::Gsi);

pub(super) fn start_in(
    mock: Mock,
    profile: Profile,
    len: usize,
) -> Result<Hca, StartError<Mock, Vec<u8>>> {
    // SAFETY: a vector keeps its bytes.
    unsafe { Mthca::start(mock, profile, vec![0xa5; len]) }
}

pub(super) fn start(mock: Mock, profile: Profile) -> Result<Hca, StartError<Mock, Vec<u8>>> {
    start_in(mock, profile, profile.arena_len())
}

pub(super) fn started() -> Hca {
    start(Mock::new(), PROFILE).unwrap()
}

pub(super) fn mock(hca: &mut Hca) -> &mut Mock {
    // SAFETY: no test replaces it.
    unsafe { hca.platform_mut() }
}

pub(super) fn open(hca: &mut Hca, port: u8) -> Result<(), DriverError> {
    hca.open_port(port, QueueDepths::DEFAULT)?;
    for interface in [Interface::Smi, Interface::Gsi] {
        let steps: [QpAttributes; 3] = [
            management::ResetToInit::new(0, interface.qkey()).into(),
            management::InitToRtr::new().into(),
            management::RtrToRts::new(Psn::new(0)).into(),
        ];
        for step in &steps {
            Driver::modify_qp(hca, MadQp::new(port, interface), step)?;
        }
    }
    Ok(())
}

pub(super) fn opened() -> Hca {
    let mut hca = started();
    open(&mut hca, 1).unwrap();
    hca
}

/// A QP in RTS with four sends and four receives, in a new domain and on a new CQ.
pub(super) fn ready_qp(hca: &mut Hca, qp_type: QpType) -> Result<(Pd, Cq, Qp), DriverError> {
    let (pd, cq) = (hca.alloc_pd()?, hca.create_cq(8)?);
    let config = QpConfig::new(qp_type, pd, cq).with_send_depth(4).with_receive_depth(4);
    let qp = hca.create_qp(&config.with_max_segments(2).with_max_inline(16))?;
    let (psn, route) = (Psn::new(0), Route::to(Lid::new(9)));
    let steps: [QpAttributes; 3] = match qp_type {
        QpType::Ud => [
            ud::ResetToInit::new(1, 0, QKey::new(7)).into(),
            ud::InitToRtr::new().into(),
            ud::RtrToRts::new(psn).into(),
        ],
        _ => [
            rc::ResetToInit::new(1, 0, Access::NONE).into(),
            rc::InitToRtr::new(route, Mtu::BYTES_1024, Qpn::new(5), psn, 1, RnrTimer::new(1))
                .into(),
            rc::RtrToRts::new(
                psn,
                AckTimeout::new(9),
                RetryCount::new(7),
                RnrRetryCount::new(7),
                1,
            )
            .into(),
        ],
    };
    steps.iter().try_for_each(|step| Verbs::modify_qp(hca, qp, step))?;
    Ok((pd, cq, qp))
}

/// The offset and the words of each doorbell since the last call.
pub(super) fn doorbells(hca: &mut Hca) -> Vec<(u32, u32, u32)> {
    let rung = mock(hca).doorbells.drain(..);
    rung.map(|(offset, value)| (offset - 0x2000, (value >> 32) as u32, value as u32)).collect()
}

/// The address of the WQE that the last doorbell named.
pub(super) fn last_wqe(hca: &Hca) -> u32 {
    (hca.platform().doorbells.last().unwrap().1 >> 32) as u32 & !0x3f
}

pub(super) fn cqn_of(hca: &Hca, qpn: u32) -> u32 {
    be(&hca.platform().qps[&qpn], 0x84, 4) as u32
}

pub(super) fn read_wqe(hca: &mut Hca, qpn: u32, address: u32, len: u64) -> Vec<u8> {
    let key = be(&hca.platform().qps[&qpn], 0x74, 4) as u32;
    mock(hca).read(key, address.into(), len)
}

pub(super) fn entry(words: [u32; 8]) -> [u8; 32] {
    words.map(u32::to_be_bytes).as_flattened().try_into().unwrap()
}

pub(super) const SENT: u32 = 0x0a80_0000;
pub(super) const SEND_FAILED: u32 = 0xff00_0000;
pub(super) const RECEIVED: u32 = 0x6400_0000;

/// Writes a CQE with these words 4 to 7, from LID 0x21.
pub(super) fn complete(hca: &mut Hca, qpn: u32, [w4, count, wqe, last]: [u32; 4]) {
    let cqn = cqn_of(hca, qpn);
    mock(hca).produce(cqn, entry([qpn, 0, 1, 0x21, w4, count, wqe, last]));
}

pub(super) fn raise(hca: &mut Hca, kind: u32, object: u32) {
    mock(hca).produce(0, entry([kind << 16, object, 0, 0, 0, 0, 0, 0]));
}

/// Polls port 1 with room for one completion.
pub(super) fn poll_one(hca: &mut Hca) -> Result<Option<(Completion, Vec<u8>)>, DriverError> {
    let mut buffer = [ReceiveBuffer::default()];
    let mut batch = Completions::new(&mut buffer, 1);
    Driver::poll_cq(hca, 1, &mut batch)?;
    Ok(batch.iter().next().map(|(completion, bytes)| (*completion, bytes.to_vec())))
}

pub(super) fn poll_data(hca: &mut Hca, cq: Cq) -> Result<Vec<WorkCompletion>, DriverError> {
    let mut into = [WorkCompletion::default(); 16];
    Verbs::poll_cq(hca, cq, &mut into).map(|count| into[..count].to_vec())
}
