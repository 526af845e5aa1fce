//! Connections and completions.

use embassy_futures::join::join;
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpState, QpType};
use mad_core::runner::{Connection, Error, Listener, Sa};
use mad_core::sa::Query;
use mad_core::verbs::*;
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{PathRecord, ServiceId};

use crate::world::{Host, PLACES, World, run};
use crate::{SECOND, within};

const SERVICE: ServiceId = ServiceId::new(0x1234);
const REJECTED: Error = Error::NotEstablished(CmEventKind::Rejected(RejectReason::CONSUMER));

#[derive(Clone, Copy)]
struct End {
    host: Host,
    qp: Qp,
    cq: Cq,
    region: Region,
}

impl End {
    fn new(host: Host) -> Self {
        let make = |verbs: &mut dyn Verbs| {
            let (pd, cq) = (verbs.alloc_pd()?, verbs.create_cq(32)?);
            let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq))?;
            Ok(Self { host, qp, cq, region: verbs.alloc_region(pd, 8, Access::LOCAL_WRITE)? })
        };
        host.stack.with_verbs(make).unwrap()
    }

    async fn connect(self, path: PathRecord) -> Result<Connection<'static>, Error> {
        let request =
            Request::new(SERVICE, &path).parameters(Parameters::new().private_data(b"hello"));
        let segments = [self.region.all()];
        Connection::connect(
            self.host.stack,
            self.qp,
            &request,
            &[ReceiveWork::new(WorkId::new(1), &segments)],
        )
        .await
    }

    async fn accept(self, listener: &mut Listener<'static>) -> Result<Connection<'static>, Error> {
        let request = listener.next_request().await?;
        assert!(request.event().private_data().starts_with(b"hello"));
        let (parameters, segments) =
            (Parameters::new().private_data(b"welcome"), [self.region.all()]);
        request.accept(self.qp, &parameters, &[ReceiveWork::new(WorkId::new(1), &segments)]).await
    }

    async fn completion(self) -> WorkCompletion {
        self.host.stack.next_completion(self.cq).await.unwrap()
    }

    fn state(self) -> QpState {
        self.host.stack.with_verbs(|verbs| verbs.query_qp(self.qp)).unwrap().state()
    }
}

async fn ends(world: &'static World) -> (End, End, PathRecord, Listener<'static>) {
    let (client, server) = (world.host("host2").await, world.host("host3").await);
    let path = Sa::new(client.stack, 1).get(&Query::path_to_gid(server.gid)).await.unwrap();
    (End::new(client), End::new(server), path, Listener::bind(server.stack, SERVICE).unwrap())
}

async fn assert_no_slot_is_left(world: &World, end: End, listeners: usize) {
    world.sleep(100 * SECOND).await;
    assert_eq!(end.host.stack.with_cm(|cm, _| Ok(cm.slots_in_use())), Ok(listeners));
}

#[test]
fn two_tasks_connect_send_and_disconnect_again_and_again() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        world.spawn(async move {
            loop {
                let mut connection = server.accept(&mut listener).await.unwrap();
                assert_eq!(server.completion().await.kind(), Some(WorkKind::Receive));
                let add_one =
                    |verbs: &mut dyn Verbs| verbs.region_bytes(server.region).map(|it| it[7] += 1);
                server.host.stack.with_verbs(add_one).unwrap();
                let segments = [server.region.all()];
                let echo = [SendWork::send(WorkId::new(2), &segments)];
                server.host.stack.with_verbs(|verbs| verbs.post_send(server.qp, &echo)).unwrap();
                assert_eq!(server.completion().await.id(), WorkId::new(2));
                assert_eq!(connection.closed().await, Ok(CmEventKind::Disconnected));
                connection.disconnect().await.unwrap();
            }
        });
        for round in 0..2 * PLACES as u64 {
            let connection = client.connect(path).await.unwrap();
            assert!(connection.private_data().starts_with(b"welcome"));
            let stack = client.host.stack;
            let posted = stack.with_verbs(|verbs| {
                verbs.write_region(client.region, 0, &round.to_be_bytes())?;
                verbs
                    .post_send(client.qp, &[SendWork::send(WorkId::new(2), &[client.region.all()])])
            });
            assert_eq!(posted, Ok(1));
            for _ in 0..2 {
                assert_eq!(client.completion().await.status(), CompletionStatus::SUCCESS);
            }
            let answer = stack.with_verbs(|verbs| Ok(verbs.region_bytes(client.region)?[7]));
            assert_eq!(answer, Ok(round as u8 + 1));
            connection.disconnect().await.unwrap();
            world.sleep(SECOND).await;
        }
        assert_no_slot_is_left(world, client, 0).await;
        assert_no_slot_is_left(world, server, 1).await;
    });
}

#[test]
fn a_request_is_rejected_by_a_call_and_by_dropping_it_or_its_listener() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        let reject = async { listener.next_request().await.unwrap().reject(b"no").unwrap() };
        assert_eq!(join(client.connect(path), reject).await.0.err(), Some(REJECTED));
        let ignore = async { drop(listener.next_request().await) };
        assert_eq!(join(End::new(client.host).connect(path), ignore).await.0.err(), Some(REJECTED));
        let close = async {
            world.sleep(SECOND).await;
            drop(listener);
        };
        assert_eq!(join(End::new(client.host).connect(path), close).await.0.err(), Some(REJECTED));
        assert_no_slot_is_left(world, server, 0).await;
    });
}

#[test]
fn a_dropped_connect_is_withdrawn_and_gives_its_receives_back() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        assert!(within(world, SECOND, client.connect(path)).await.is_none());
        assert_eq!(client.completion().await.status(), CompletionStatus::FLUSHED);
        world.sleep(SECOND).await;
        assert!(within(world, 100 * SECOND, listener.next_request()).await.is_none());

        let (ours, theirs) = join(client.connect(path), server.accept(&mut listener)).await;
        drop(ours.unwrap());
        assert_eq!(theirs.unwrap().closed().await, Ok(CmEventKind::Disconnected));
        assert_eq!([client, server].map(End::state), [QpState::Error; 2]);
        assert_no_slot_is_left(world, client, 0).await;
    });
}

#[test]
fn requests_that_find_no_place_come_again() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        let other = world.host("host4").await;
        let other_path =
            Sa::new(other.stack, 1).get(&Query::path_to_gid(server.host.gid)).await.unwrap();
        for (host, path) in [(client.host, path), (other, other_path)].repeat(PLACES / 2 + 2) {
            world.spawn(async move { drop(End::new(host).connect(path).await.unwrap()) });
        }
        world.sleep(SECOND).await;
        for _ in 0..PLACES + 4 {
            let mut connection = End::new(server.host).accept(&mut listener).await.unwrap();
            assert_eq!(connection.closed().await, Ok(CmEventKind::Disconnected));
        }
        assert_no_slot_is_left(world, server, 1).await;
    });
}

#[test]
fn a_pulled_cable_ends_the_wait_for_a_completion_and_the_connection() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        let (ours, _theirs) = join(client.connect(path), server.accept(&mut listener)).await;
        world.fabric.borrow_mut().link_down(server.host.port);
        let segments = [client.region.all()];
        let work = [SendWork::send(WorkId::new(2), &segments)];
        client.host.stack.with_verbs(|verbs| verbs.post_send(client.qp, &work)).unwrap();
        assert_eq!(client.completion().await.status(), CompletionStatus::RETRIES_EXCEEDED);
        assert_eq!(ours.unwrap().closed().await, Ok(CmEventKind::QpError));
    });
}

#[test]
fn a_peers_bad_write_is_an_asynchronous_event() {
    run(async |world| {
        let (client, server, path, mut listener) = ends(world).await;
        let _both = join(client.connect(path), server.accept(&mut listener)).await;
        let segments = [client.region.all()];
        let work = [SendWork::write(WorkId::new(2), &segments, server.region.remote())];
        client.host.stack.with_verbs(|verbs| verbs.post_send(client.qp, &work)).unwrap();
        assert_eq!(
            server.host.stack.next_async_event().await,
            Ok(AsyncEvent::AccessError(server.qp))
        );
    });
}
