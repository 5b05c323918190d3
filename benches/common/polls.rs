//! Timing a future's polls.

use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

/// Gives the future's output and its longest poll, which includes any plain calls that it made.
pub async fn longest_poll<T>(future: impl Future<Output = T>) -> (T, Duration) {
    let mut future = pin!(future);
    let mut longest = Duration::ZERO;
    let timed = poll_fn(|cx| {
        let start = Instant::now();
        let poll = future.as_mut().poll(cx);
        longest = longest.max(start.elapsed());
        poll
    });
    (timed.await, longest)
}
