//! MADs, and requests to the SA.

use std::cell::Cell;
use std::rc::Rc;

use embassy_futures::join::{join, join_array};
use mad_core::runner::{Error, Requester, Responder, Sa};
use mad_core::sa::{Query, SaFailure};
use mad_core::wire::*;
use mad_core::{Address, Registration, SendFailure, SendOptions};

use crate::world::{Host, PLACES, World, run};
use crate::{SECOND, within};

const CLASS: Class = Class::new(0x32);

fn vendor() -> Registration {
    Registration::gsi().class(CLASS, 1).oui(1).rmpp(1)
}

fn get(modifier: u32) -> Mad {
    *Mad::new(CLASS, 1, Method::GET, AttributeId::new(1)).set_modifier(modifier)
}

async fn to(host: Host) -> SendOptions {
    let lid = host.stack.active(1).await.unwrap().lid();
    SendOptions::to(Address::gsi(lid)).timeout(SECOND / 10).retries(2)
}

/// Answers with as many bytes as the modifier says, each of which is its low byte.
fn serve(world: &World, host: Host) {
    let mut agent = Responder::register(host.stack, 1, vendor().methods([Method::GET])).unwrap();
    world.spawn(async move {
        loop {
            let request = agent.next_request().await.unwrap();
            match request.mad().modifier() {
                len @ 1000.. => {
                    let data = vec![len as u8; len as usize];
                    agent.with_port(|port, id| port.reply_long(id, &request, &[&data])).unwrap();
                }
                _ => agent.reply(&request, &request.mad().response(Status::OK)).unwrap(),
            }
        }
    });
}

#[test]
fn requests_at_once_each_get_their_own_response() {
    run(async |world| {
        let (client, server) = (world.host("host2").await, world.host("host3").await);
        serve(world, server);
        let (agent, options) =
            (Requester::register(client.stack, 1, vendor()).unwrap(), to(server).await);
        let ask = async |len: usize| {
            let mut message = vec![0; 40 + len];
            let response =
                agent.request_into(&get(len as u32), options, &mut message).await.unwrap();
            assert_eq!(response.mad().modifier() as usize, len);
            if len >= 1000 {
                assert_eq!(
                    (response.message_len(), &message[40..]),
                    (40 + len, &vec![len as u8; len][..])
                );
            }
        };
        join_array([1, 1001, 1002, 2, 30_003, 1004].map(ask)).await;
    });
}

#[test]
fn a_request_ends_with_its_failure_and_one_that_is_dropped_is_not_repeated() {
    run(async |world| {
        let (client, server) = (world.host("host2").await, world.host("host3").await);
        let mut silent =
            Responder::register(server.stack, 1, vendor().methods([Method::GET])).unwrap();
        let heard = Rc::new(Cell::new(0));
        let count = heard.clone();
        world.spawn(async move {
            while silent.next_request().await.is_ok() {
                count.update(|count| count + 1);
            }
        });
        let (agent, options) =
            (Requester::register(client.stack, 1, vendor()).unwrap(), to(server).await);
        let timed_out = Err(Error::SendFailed(SendFailure::TimedOut));
        assert_eq!((agent.request(&get(0), options).await, heard.take()), (timed_out, 3));

        for _ in 0..2 * PLACES {
            assert_eq!(within(world, SECOND / 20, agent.request(&get(0), options)).await, None);
        }
        world.sleep(SECOND).await;
        assert_eq!(heard.get(), 2 * PLACES);

        let no_timeout = agent.request(&get(0), Address::gsi(Lid::new(1)).into()).await;
        assert_eq!(no_timeout, Err(mad_core::Error::NoTimeout.into()));
    });
}

#[test]
fn a_handle_that_is_dropped_frees_its_methods_and_its_place() {
    run(async |world| {
        let stack = world.host("host2").await.stack;
        for _ in 0..50 {
            let agent = Responder::register(stack, 1, vendor().methods([Method::GET])).unwrap();
            // Even while the stack is lent, when no other call can be made.
            let nested = stack.with_verbs(|_| {
                drop(agent);
                Ok(stack.with_verbs(|_| Ok(())))
            });
            assert_eq!(nested, Ok(Err(Error::Nested)));
            world.sleep(SECOND).await;
        }
        let register = || Requester::register(stack, 1, vendor());
        let _all = [(); PLACES].map(|()| register().unwrap());
        assert_eq!(register().err(), Some(Error::Full));
    });
}

#[test]
fn the_sa_gives_records_and_tables_at_once() {
    run(async |world| {
        let (client, peer) = (world.host("host2").await, world.host("host3").await);
        let sa = Sa::new(client.stack, 1);
        let count_nodes = async || {
            let mut nodes = 0;
            sa.get_table(&Query::<NodeRecord>::all(), |_| nodes += 1).await.map(|()| nodes)
        };
        let to_peer = Query::path_to_gid(peer.gid);
        let (tables, path) = join(join(count_nodes(), count_nodes()), sa.get(&to_peer)).await;
        let nodes = world.fabric.borrow().topology().nodes().len();
        assert_eq!((tables, path.unwrap().destination_gid()), ((Ok(nodes), Ok(nodes)), peer.gid));

        let absent = sa.get(&Query::node_with_lid(Lid::new(999))).await;
        assert_eq!(absent, Err(SaFailure::Refused(Status::SA_NO_RECORDS).into()));

        // More than the client has slots. A table that nobody took would hold up the rest.
        for _ in 0..10 {
            assert_eq!(within(world, SECOND / 1_000_000_000, count_nodes()).await, None);
            assert_eq!(count_nodes().await, Ok(nodes));
        }
    });
}

#[test]
fn a_service_and_a_membership_last_until_they_are_dropped() {
    run(async |world| {
        let sa = Sa::new(world.host("host2").await.stack, 1);
        let (id, mgid) = (ServiceId::new(7), Gid::new(0xff12_601b_ffff_0000, Guid::new(7)));
        let service = sa.register_service(&ServiceRecord::new(id, "echo").unwrap()).await.unwrap();
        let group = Query::group(mgid).keys(PKey::DEFAULT, QKey::new(1));
        let (member, record) = sa.join(&group, JoinState::FULL_MEMBER).await.unwrap();
        assert!(record.lid().is_multicast());
        let held = async || {
            let mut count = 0;
            sa.get_table(&Query::service_with_id(id), |_| count += 1).await.unwrap();
            sa.get_table(&Query::group(mgid), |_| count += 1).await.unwrap();
            count
        };
        assert_eq!(held().await, 2);
        drop(service);
        assert_eq!(within(world, SECOND, member.lost()).await, None);
        world.sleep(SECOND).await;
        assert_eq!(held().await, 0);
    });
}
