//! `mad_core::runner`, on embassy's executor.

mod connections;
mod logging;
mod requests;
mod world;

use std::time::Duration;

use embassy_futures::select::{Either, select};
use world::World;

const SECOND: Duration = Duration::from_secs(1);

/// Drops a future that has not ended within this time.
async fn within<T>(world: &World, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    match select(future, world.sleep(limit)).await {
        Either::First(result) => Some(result),
        Either::Second(()) => None,
    }
}
