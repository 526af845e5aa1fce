//! One poll. It cuts the arena into tables only for a step that has work.

use super::arena::Tables;
use super::device::Status;
use super::dispatcher::{Dispatcher, State};
use crate::driver::{Completions, Driver, DriverError, Interface, ReceiveBuffer};

/// Says how much it did.
#[inline]
pub(super) fn poll(
    state: &mut State,
    storage: &mut [u8],
    driver: &mut dyn Driver,
    budget: usize,
) -> Option<usize> {
    let (tables, inbox) = state.layout.cut_inbox(storage)?;
    let mut work = 0;
    // Completions come before timers, so a response within the budget beats its timeout.
    state.device.has_more = false;
    if state.device.status() == Status::Open
        || Dispatcher::new(state, tables).as_mut()?.reopen(driver)
    {
        work = take_batch(state, tables, inbox, driver, budget);
        if state.device.has_more {
            work = drain(state, tables, inbox, driver, budget, work);
        }
    }
    let is_quiet = state.device.is_quiet() && state.sends.is_quiet();
    let event = if is_quiet { driver.poll_event(state.device.number()) } else { None };
    if !is_quiet || event.is_some() {
        work = work
            .wrapping_add(Dispatcher::new(state, tables).as_mut()?.attend(driver, event, budget));
    }
    Some(work.wrapping_add(post(state, tables, driver, budget)))
}

/// Posts up to `budget` sends on each QP, and says how many left their queues.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(super) fn post(
    state: &mut State,
    tables: &mut [u8],
    driver: &mut dyn Driver,
    budget: usize,
) -> usize {
    let mut work = 0usize;
    for interface in [Interface::Smi, Interface::Gsi] {
        let mut left = budget;
        while state.sends.qp(interface).sends.next().is_some() && left != 0 {
            match post_batch(state, tables, interface, left, driver) {
                0 => break,
                count => (left, work) = (left.wrapping_sub(count), work.wrapping_add(count)),
            }
        }
    }
    work
}

/// Handles one batch of at most `most` completions, and says how many.
#[cfg_attr(target_pointer_width = "64", inline(always))]
fn take_batch(
    state: &mut State,
    tables: &mut [u8],
    inbox: &mut [ReceiveBuffer],
    driver: &mut dyn Driver,
    most: usize,
) -> usize {
    let batch = &mut Completions::over(inbox, most);
    let result = driver.poll_cq(state.device.number(), batch);
    if batch.len() != 0 {
        complete(state, tables, driver, batch);
    }
    if let Err(error) = &result {
        fail(state, tables, driver, error);
    }
    batch.len()
}

/// Goes on after a batch that was full, and says how many completions there were in all.
#[inline(never)]
fn drain(
    state: &mut State,
    tables: &mut [u8],
    inbox: &mut [ReceiveBuffer],
    driver: &mut dyn Driver,
    budget: usize,
    mut done: usize,
) -> usize {
    while done < budget && core::mem::take(&mut state.device.has_more) {
        done =
            done.wrapping_add(take_batch(state, tables, inbox, driver, budget.wrapping_sub(done)));
    }
    done
}

#[inline(never)]
fn complete(
    state: &mut State,
    tables: &mut [u8],
    driver: &mut dyn Driver,
    batch: &mut Completions<'_>,
) {
    state.device.has_more = batch.room() == 0;
    if let Some(dispatcher) = &mut Dispatcher::cut(state, tables) {
        dispatcher.complete_all(driver, batch);
    }
}

#[cold]
fn fail(state: &mut State, tables: &mut [u8], driver: &mut dyn Driver, error: &DriverError) {
    state.device.has_more = false;
    if let Some(dispatcher) = &mut Dispatcher::new(state, tables) {
        dispatcher.fail_device(driver, error);
    }
}

#[inline(never)]
fn post_batch(
    state: &mut State,
    tables: &mut [u8],
    interface: Interface,
    most: usize,
    driver: &mut dyn Driver,
) -> usize {
    let Some(Tables { slots, counts, .. }) = state.layout.cut(tables) else { return 0 };
    let (now, qp) = (state.sends.now, state.sends.qp(interface));
    let mut error = None;
    if qp.may_post(now)
        && let count @ 1.. = qp.post(driver, (slots, counts), most, &mut error)
    {
        return count;
    }
    Dispatcher::new(state, tables)
        .as_mut()
        .map_or(0, |it| it.take_refusal(driver, interface, error.as_ref()))
}
