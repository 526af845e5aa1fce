use hca_sim::DriverKind;
use hca_sim::conformance::{self, Rig, SimRig};
use mad_core::Address;
use mad_core::driver::*;
use mad_core::qp::{Psn, QpAttributes, management};
use mad_core::wire::{Gid, Lid, Mad, QKey};

on_both_drivers![the_suite_passes, the_drivers_record_does_not_follow_the_hardware_into_sqe];

fn the_suite_passes(driver: DriverKind) {
    let report = conformance::run(|| SimRig::new(driver));
    assert!(report.passed(), "{report}");
    assert!(report.cases().any(|case| case == "atomics_give_the_old_value"));
    assert!(report.cases().any(|case| case == "a_gap_is_answered_with_one_nak"));
}

#[test]
fn the_software_hca_passes() {
    let report = conformance::run(|| SimRig::plug(hca_sim::SoftHca::new));
    assert!(report.passed(), "{report}");
    assert!(report.cases().any(|case| case == "qps_share_a_queue_and_are_polled_in_any_order"));
}

fn the_drivers_record_does_not_follow_the_hardware_into_sqe(driver: DriverKind) {
    let (mut rig, qp) = (SimRig::new(driver), MadQp::new(1, Interface::Gsi));
    rig.driver().open_port(1, QueueDepths::new(4, 4)).unwrap();
    let bring_up: [QpAttributes; 3] = [
        management::ResetToInit::new(0, QKey::GSI).into(),
        management::InitToRtr::new().into(),
        management::RtrToRts::new(Psn::new(0)).into(),
    ];
    bring_up.iter().for_each(|step| rig.driver().modify_qp(qp, step).unwrap());
    rig.fail_next_send();
    let (mad, to) = (Mad::default(), Address::gsi(Lid::new(1)));
    assert_eq!(rig.driver().post_send(qp, &[SendRequest::new(WorkId::new(1), &mad, &to)]), Ok(1));
    rig.settle();
    let mut buffer = [ReceiveBuffer::default()];
    let mut batch = Completions::new(&mut buffer, 1);
    rig.driver().poll_cq(1, &mut batch).unwrap();
    assert_ne!(batch.iter().next().unwrap().0.status(), CompletionStatus::SUCCESS);

    assert!(rig.driver().modify_qp(qp, &management::RtsToRts::new().into()).is_err());
    assert_eq!(rig.driver().modify_qp(qp, &management::SqeToRts::new().into()), Ok(()));
}

/// A third party's driver for MADs alone, whose mistake is to hide flushed sends.
struct HidesFlushes(SimRig);

impl Driver for HidesFlushes {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.0.driver().open_port(port, depths)
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.0.driver().query_port(port)
    }

    fn close_port(&mut self, port: u8) {
        self.0.driver().close_port(port);
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        self.0.driver().modify_qp(qp, attributes)
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        self.0.driver().post_send(qp, sends)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.0.driver().post_recv(qp, ids)
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        while batch.room() > 0 {
            let mut buffer = [ReceiveBuffer::default()];
            let mut one = Completions::new(&mut buffer, 1);
            self.0.driver().poll_cq(port, &mut one)?;
            let Some((completion, bytes)) = one.iter().next() else { break };
            if completion.status() != CompletionStatus::FLUSHED {
                batch.push(*completion).unwrap().copy_from_slice(bytes);
            }
        }
        Ok(())
    }
}

impl Rig for HidesFlushes {
    fn driver(&mut self) -> &mut dyn Driver {
        self
    }

    fn activate(&mut self) -> Gid {
        self.0.activate()
    }

    fn settle(&mut self) {
        self.0.settle();
    }

    fn fail_next_send(&mut self) {
        self.0.fail_next_send();
    }
}

#[test]
fn the_suite_finds_a_third_partys_mistake() {
    let report = conformance::run(|| HidesFlushes(SimRig::new(DriverKind::Sim)));
    let failed: Vec<_> = report.failures().map(|(case, _)| case).collect();
    assert_eq!(
        failed,
        ["a_send_error_flushes_what_follows_until_sqe_is_left", "err_flushes_everything"]
    );
    assert!(report.to_string().contains("no peer bad_crcs_are_dropped"), "{report}");
}
