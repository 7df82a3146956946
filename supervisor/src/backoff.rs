//! When to start a worker again, and when to give up.

use std::time::Duration;

pub const CRASH_LOOP_LENGTH: u32 = 8;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const PROVEN_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Backoff {
    failures_in_a_row: u32,
}

impl Backoff {
    /// The wait before the next start, or `None` for a crash loop.
    ///
    /// `served` is how long the worker was known to work, if it ever became ready. A ready worker
    /// that is killed from outside shows no fault of its own.
    pub fn after_death(
        &mut self,
        served: Option<Duration>,
        from_outside: bool,
    ) -> Option<Duration> {
        if served.is_some_and(|time| from_outside || time >= PROVEN_AFTER) {
            self.failures_in_a_row = 0;
        }
        self.failures_in_a_row += 1;
        match self.failures_in_a_row {
            1 => Some(Duration::ZERO),
            CRASH_LOOP_LENGTH.. => None,
            failures => Some(FIRST_DELAY * (1 << (failures - 2))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_crashes_wait_ever_longer_and_then_end_the_daemon() {
        for served in [None, Some(Duration::from_secs(1))] {
            let mut backoff = Backoff::default();
            let delays = std::iter::from_fn(|| backoff.after_death(served, false));
            let delays: Vec<_> = delays.map(|delay| delay.as_millis()).collect();
            assert_eq!(delays, [0, 50, 100, 200, 400, 800, 1600]);
        }
    }

    #[test]
    fn outside_kills_and_rare_crashes_are_no_loop() {
        for (served, from_outside) in [(Duration::ZERO, true), (PROVEN_AFTER, false)] {
            let mut backoff = Backoff::default();
            for _ in 0..1000 {
                assert_eq!(backoff.after_death(Some(served), from_outside), Some(Duration::ZERO));
            }
        }
    }
}
