//! Polls briefly for a client's next message, since sleeping costs more than a round trip.

use std::time::{Duration, Instant};

/// Policy: long enough for a sleeping client to wake and send again.
const SPIN: Duration = Duration::from_micros(50);
const MAX_PAUSE: u32 = 63;

#[derive(Default)]
pub(super) struct BusyPoll {
    pause: u32,
    skips_left: u32,
}

impl BusyPoll {
    /// Whether there came to be input. Each failure halves how often it tries, so that it does not
    /// keep a CPU from the client that it waits for.
    pub(super) fn wait(&mut self, has_input: impl Fn() -> bool) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if has_input() {
                self.pause = 0;
                return true;
            }
            std::hint::spin_loop();
        }
        self.pause = (self.pause * 2 + 1).min(MAX_PAUSE);
        self.skips_left = self.pause;
        false
    }
}
