//! A node's MAD layer, which has no room for an SA client or a CM until a caller reaches it.

use std::cell::RefCell;

use mad_core::cm::Cm;
use mad_core::driver::Driver;
use mad_core::sa::SaClient;
use mad_core::{Counter, Error, Instant, Stack, StackPort};

use super::firmware::NodeStack;
use crate::arena::Arena;

pub(crate) enum MadLayer {
    /// In a cell, since even a stack that is only read borrows its ports mutably.
    Ports(RefCell<Box<[StackPort<Arena>]>>),
    Stack(Box<NodeStack>),
}

impl MadLayer {
    pub(super) fn open(
        now: Instant,
        driver: &mut dyn Driver,
        mut ports: Vec<StackPort<Arena>>,
    ) -> Result<Self, Error> {
        Stack::new(&mut ports[..]).open(now, driver)?;
        Ok(Self::Ports(RefCell::new(ports.into())))
    }

    #[inline]
    pub(crate) fn stack(&mut self) -> &mut NodeStack {
        match self {
            Self::Stack(stack) => stack,
            Self::Ports(_) => self.grow(),
        }
    }

    #[cold]
    fn grow(&mut self) -> &mut NodeStack {
        if let Self::Ports(ports) = self {
            let stack = Stack::new(ports.take().into_vec()).with_sa(SaClient::new(Vec::new()));
            *self = Self::Stack(Box::new(stack.with_cm(Cm::new(Vec::new(), 0))));
        }
        self.stack()
    }

    #[inline(never)]
    pub(super) fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        match self {
            Self::Ports(ports) => Stack::new(&mut **ports.get_mut()).poll(now, driver, budget),
            Self::Stack(stack) => stack.poll(now, driver, budget),
        }
    }

    #[inline]
    pub(super) fn next_deadline(&mut self) -> Option<Instant> {
        match self {
            Self::Ports(ports) => Stack::new(&mut **ports.get_mut()).next_deadline(),
            Self::Stack(stack) => stack.next_deadline(),
        }
    }

    /// The sum over its ports.
    pub(super) fn total(&self, counter: Counter) -> u64 {
        let of = |port: &mad_core::Port<Arena>| port.counter(counter);
        match self {
            Self::Ports(ports) => Stack::new(&mut **ports.borrow_mut()).ports().map(of).sum(),
            Self::Stack(stack) => stack.ports().map(of).sum(),
        }
    }
}
