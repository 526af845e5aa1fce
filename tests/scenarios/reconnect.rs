//! A client finds a service by its name and connects, before and after its server reboots.

use std::time::Duration;

use hca_sim::{DriverKind, Fabric, Topology};
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::verbs::{Qp, QpConfig, Verbs};
use mad_core::wire::{ServiceId, ServiceRecord};
use mad_core::{qp::QpType, sa::Query};

on_both_drivers![a_client_reconnects_to_a_rebooted_server];

fn new_qp(verbs: &mut dyn Verbs) -> Qp {
    let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(8).unwrap());
    verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap()
}

fn a_client_reconnects_to_a_rebooted_server(driver: DriverKind) {
    let mut fabric = Fabric::new(Topology::fat_tree(3).unwrap(), 1).with_driver(driver);
    let [client, server] = ["host2", "host3"].map(|name| fabric.find(name).unwrap());
    let (mut id, limit) = (0, Duration::from_secs(5));
    fabric.run_firmware(server, move |_, stack, _| {
        id += 1; // Another for each life, which the client can only learn from the SA.
        let mut service = ServiceRecord::new(ServiceId::new(id), "echo");
        stack.cm().listen(ServiceId::new(id)).unwrap();
        move |now, stack, driver| {
            service.take_if(|service| stack.sa().register_service(1, service.set_lease(2)).is_ok());
            let event = stack.cm().next_event()?;
            if event.kind() == CmEventKind::Request {
                let qp = new_qp(driver.verbs().unwrap());
                stack.cm().accept(driver, event.id(), qp, &Parameters::new()).unwrap();
            }
            Some(now)
        }
    });
    fabric.bring_up().unwrap();

    for life in 1..=2 {
        fabric.run_for(limit);
        fabric.sa(client).get(1, &Query::service_named("echo").unwrap()).unwrap();
        let service: ServiceRecord = fabric.next_sa_event(client, limit).unwrap().record().unwrap();
        assert_eq!(service.service(), ServiceId::new(life));
        fabric.sa(client).get(1, &Query::path_to_gid(service.gid())).unwrap();
        let path = fabric.next_sa_event(client, limit).unwrap().record().unwrap();

        // The first try may meet the old QP's number again, which ends the stale connection.
        assert!((0..2).any(|_| {
            let (qp, (cm, driver)) = (new_qp(fabric.verbs(client)), fabric.cm_and_driver(client));
            let id = cm.connect(driver, qp, &Request::new(service.service(), &path)).unwrap();
            std::iter::from_fn(|| fabric.next_cm_event(client, limit))
                .any(|event| (event.id(), event.kind()) == (id, CmEventKind::Established))
        }));
        fabric.reboot(server).unwrap();
    }
}
