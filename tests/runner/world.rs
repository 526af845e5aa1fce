//! Software HCAs on a fabric, each under a runner on embassy's executor, in virtual time.
//!
//! A runner is woken only by a packet, its link or its deadline, so a lost wake-up hangs a test.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use embassy_executor::raw::TaskStorage;
use embassy_executor::{Executor, Spawner};
use embassy_futures::yield_now;
use hca_sim::topology::PortId;
use hca_sim::{Chip, Fabric, Packet, Topology};
use hca_soft::{Hca, InfiniBand, Phy, Tables};
use mad_core::cm::{Cm, CmSlot};
use mad_core::driver::Driver;
use mad_core::runner::{AsyncStack, Device, Resources};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::wire::{Gid, Guid};
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};

pub(crate) const PLACES: usize = 8;
const LONGEST_TEST: Duration = Duration::from_secs(600);

pub(crate) struct World {
    pub fabric: RefCell<Fabric>,
    spawner: Spawner,
    alarms: RefCell<Vec<(Instant, Waker)>>,
    /// Counts what has happened, so that time passes only when nothing does.
    activity: Rc<Cell<u64>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub stack: AsyncStack<'static>,
    pub port: PortId,
    pub gid: Gid,
}

/// Runs a test to its end.
pub(crate) fn run(test: impl AsyncFnOnce(&'static World) + 'static) {
    let is_done = &*Box::leak(Box::new(Cell::new(false)));
    let start = |spawner| {
        let mut fabric = Fabric::new(Topology::fat_tree(4).unwrap(), 1);
        fabric.bring_up().unwrap();
        let (fabric, alarms, activity) = (fabric.into(), RefCell::default(), Rc::default());
        let world = &*Box::leak(Box::new(World { fabric, spawner, alarms, activity }));
        world.spawn(world.pass_time());
        world.spawn(async move {
            test(world).await;
            is_done.set(true);
        });
    };
    Box::leak(Box::new(Executor::new())).run_until(start, || is_done.get());
}

impl World {
    pub(crate) fn spawn<F: Future + 'static>(&self, task: F) {
        let storage = Box::leak(Box::new(TaskStorage::new()));
        self.spawner.spawn(storage.spawn(|| task).unwrap());
    }

    pub(crate) fn now(&self) -> Instant {
        self.fabric.borrow().now()
    }

    fn poll_alarm(&self, cx: &Context<'_>, at: Instant) -> Poll<()> {
        if at <= self.now() {
            return Poll::Ready(());
        }
        self.alarms.borrow_mut().push((at, cx.waker().clone()));
        Poll::Pending
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        let end = self.now() + duration;
        poll_fn(|cx| self.poll_alarm(cx, end)).await;
    }

    async fn pass_time(&self) {
        loop {
            let before = self.activity.get();
            for _ in 0..8 {
                yield_now().await;
            }
            if self.activity.get() == before {
                let (mut fabric, mut alarms) = (self.fabric.borrow_mut(), self.alarms.borrow_mut());
                let (now, next) = (fabric.now(), alarms.iter().map(|&(at, _)| at).min());
                let limit = next.map_or(LONGEST_TEST, |at| at.since(now));
                fabric.run_until(limit, |_| self.activity.get() != before);
                assert!(fabric.now().since(Instant::ZERO) < LONGEST_TEST, "the test hangs");
                alarms.extract_if(.., |(at, _)| *at <= fabric.now()).for_each(|it| it.1.wake());
            }
        }
    }

    /// Gives a host a software HCA, and waits until that is Active.
    pub(crate) async fn host(&'static self, name: &str) -> Host {
        let port = self.fabric.borrow().find(name).unwrap();
        let gid = self.fabric.borrow().gid(port, 0).unwrap();
        let activity = self.activity.clone();
        let plug = move |chip| Tap {
            chip,
            is_up: false,
            inbox: VecDeque::new(),
            waker: None,
            activity: activity.clone(),
        };
        self.fabric.borrow_mut().plug(port, plug).unwrap();
        let cable = Cable { world: self, port, outgoing: Vec::new(), incoming: None };
        let link = InfiniBand::new(cable, Guid::new(gid.guid().get() - 1));
        let hca =
            Hca::new(link, Box::new(Tables::EMPTY), vec![0; 1 << 16], gid.guid().get() as u32);

        let arena = vec![0; Limits::DEFAULT.arena_len()];
        let stack = Stack::new([StackPort::new(PortConfig::new(1, Limits::DEFAULT), arena)])
            .with_sa(SaClient::new([SaSlot::EMPTY; 4]))
            .with_cm(Cm::new([CmSlot::EMPTY; 16], gid.guid().get()));
        let resources = Box::leak(Box::new(Resources::<_, _, PLACES>::new(stack, Board(hca))));
        let (stack, mut runner) = resources.start().unwrap();
        self.spawn(async move { runner.run().await });
        stack.active(1).await.unwrap();
        Host { stack, port, gid }
    }
}

/// What the fabric has in the host's place.
struct Tap {
    chip: Chip,
    is_up: bool,
    inbox: VecDeque<Packet>,
    waker: Option<Waker>,
    activity: Rc<Cell<u64>>,
}

impl Tap {
    fn interrupt(&mut self) {
        self.activity.update(|count| count + 1);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl hca_sim::Device for Tap {
    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    fn receive(&mut self, _: u8, packet: Packet) {
        self.inbox.push_back(packet);
        self.interrupt();
    }

    fn run(&mut self) -> bool {
        let has_changed = std::mem::replace(&mut self.is_up, self.chip.is_up(1)) != self.is_up;
        if has_changed {
            self.interrupt();
        }
        has_changed
    }
}

struct Cable {
    world: &'static World,
    port: PortId,
    outgoing: Vec<u8>,
    incoming: Option<Packet>,
}

impl Cable {
    fn with_tap<T>(&self, call: impl FnOnce(&mut Tap) -> T) -> T {
        call(self.world.fabric.borrow_mut().device_mut(self.port).unwrap())
    }
}

impl Phy for Cable {
    fn is_up(&self) -> bool {
        self.with_tap(|tap| tap.is_up)
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.outgoing.resize(len, 0);
        Some(&mut self.outgoing)
    }

    fn transmit(&mut self, len: usize) -> bool {
        self.with_tap(|tap| tap.chip.transmit(1, &self.outgoing[..len]))
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.incoming = self.with_tap(|tap| tap.inbox.pop_front());
        self.incoming.as_ref().map(Packet::as_bytes)
    }
}

struct Board(Hca<InfiniBand<Cable>, Box<Tables<16, 600, 16>>, Vec<u8>>);

impl Device for Board {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut self.0
    }

    fn now(&self) -> Instant {
        self.0.link().phy().world.now()
    }

    fn poll_wait(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        let world = self.0.link().phy().world;
        world.activity.update(|count| count + 1);
        if self.0.poll(world.now()) != 0 {
            return Poll::Ready(());
        }
        self.0.link().phy().with_tap(|tap| tap.waker = Some(cx.waker().clone()));
        let deadline = deadline.into_iter().chain(self.0.next_deadline()).min();
        deadline.map_or(Poll::Pending, |at| world.poll_alarm(cx, at))
    }
}
