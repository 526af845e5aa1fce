//! What the SA client puts on the wire for ports and subnets that the simulator does not have.

use mad_core::driver::{DriverError, PortTables};
use mad_core::sa::{Query, SaClient, SaEventKind, SaSlot};
use mad_core::wire::*;
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

const OWN: Gid = Gid::new(0xfec0 << 48, Guid::new(7));

struct Tables;

impl PortTables for Tables {
    fn gid_at(&mut self, _: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        Ok((index == 0).then_some(OWN))
    }

    fn pkey_at(&mut self, _: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        Ok((index == 0).then_some(PKey::DEFAULT))
    }
}

fn attached(requires_grh: bool) -> (Rig, SaClient<[SaSlot; 2]>) {
    const CLIENT: SaClient<[SaSlot; 2]> = SaClient::new([SaSlot::EMPTY; 2]);
    let mut mock = Mock::default();
    mock.attributes = mock.attributes.with_sm_lid(PEER).with_grh_required(requires_grh);
    let (mut rig, mut sa) = (Rig::with(mock, PortConfig::new(1, Limits::DEFAULT)), CLIENT);
    sa.attach(&mut rig.port).unwrap();
    (rig, sa)
}

fn run(rig: &mut Rig, sa: &mut SaClient<[SaSlot; 2]>) {
    rig.run();
    sa.poll(rig.now, &mut rig.port, &mut Tables, 16);
    rig.run();
}

#[test]
fn a_port_that_requires_a_grh_reaches_the_sa_by_its_well_known_gid() {
    let (mut rig, mut sa) = attached(true);
    sa.get(1, &Query::path_to_lid(PEER)).unwrap();
    run(&mut rig, &mut sa);
    let route = rig.mock.wire[0].address.route();
    let (global, sa_gid) =
        (route.global().unwrap(), Gid::new(0xfec0 << 48, Guid::new(0x0200_0000_0000_0002)));
    assert_eq!((route.lid(), global.local(), global.remote()), (PEER, OWN, sa_gid));

    let (grh, answer) =
        (*Grh::default().set_destination(OWN), rig.last_sent().response(Status::OK));
    rig.mock.receive(Gsi, from_peer(Gsi), Some(grh), &answer);
    run(&mut rig, &mut sa);
    assert_eq!(sa.next_event().unwrap().kind(), SaEventKind::Answered);
}

#[test]
fn the_sa_key_goes_on_each_request_once_it_is_given() {
    let (mut rig, mut sa) = attached(false);
    for key in [0, 0x0123_4567_89ab_cdef] {
        sa.set_sa_key(key);
        sa.get(1, &Query::path_to_lid(PEER)).unwrap();
        run(&mut rig, &mut sa);
        assert_eq!(rig.last_sent().as_bytes()[36..44], key.to_be_bytes());
    }
    assert!(!format!("{sa:x?}").contains("abcdef"));
}
