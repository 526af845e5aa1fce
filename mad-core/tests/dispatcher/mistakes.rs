//! Sends that could only end in silence are refused, or given what they need.

use mad_core::wire::{Class, Gid, Lid, Method, Status};
use mad_core::*;

use crate::rig::*;

#[test]
fn retries_that_nothing_could_spend_are_refused() {
    let mut rig = Rig::new();
    let agent = rig.client();
    for options in [to_peer().retries(1), to_peer().retry_until_cancelled()] {
        assert_eq!(rig.port.send(agent, &get(), options), Err(Error::RetriesWithoutTimeout));
        rig.send(agent, 1, options.timeout(ms(1)));
        rig.send(agent, 2, options.retry_on_send_error());
    }
    assert_eq!(rig.port.open_sends(), 4);
}

#[test]
fn a_request_that_no_port_could_receive_is_refused() {
    let mut rig = Rig::new();
    let (gsi, smi) = (rig.client(), rig.port.register(Registration::smi()).unwrap());
    let smp = mad(Class::SUBNET_LID_ROUTED, Method::GET);
    for (agent, request, address) in [
        (gsi, get(), Address::gsi(Lid::UNASSIGNED)),
        (gsi, get(), Address::smi(PEER)),
        (smi, smp, Address::smi(Lid::UNASSIGNED)),
        (smi, smp, Address::gsi(PEER)),
    ] {
        assert_eq!(rig.port.send(agent, &request, address), Err(Error::BadAddress));
        rig.port.send(agent, &request.response(Status::OK), address).unwrap();
    }
    let by_gid =
        Route::to(Lid::UNASSIGNED).with_global(GlobalRoute::new(Gid::default(), Gid::default()));
    rig.port.send(gsi, &get(), Address::gsi(by_gid)).unwrap();
}
