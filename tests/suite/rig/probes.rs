//! Ways to see polls, drops and errors.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use cuda_await::{ErrorKind, Queue, Refused, Result, Submission};

/// A hang fails the test after this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Counts the drops of its tokens.
#[derive(Clone, Default)]
pub struct Drops(Arc<Mutex<Vec<String>>>);

pub struct Token(Drops);

impl Drops {
    pub fn token(&self) -> Token {
        Token(self.clone())
    }

    pub fn count(&self) -> usize {
        self.threads().len()
    }

    /// The name of the thread of each drop.
    pub fn threads(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        let thread = std::thread::current().name().unwrap_or_default().to_owned();
        self.0.0.lock().unwrap().push(thread);
    }
}

/// Polls once, with a waker that does nothing, and whatever the task's budget is.
#[track_caller]
pub fn assert_pending(future: &mut (impl Future + Unpin)) {
    let mut future = tokio::task::unconstrained(future);
    let poll = Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll.is_pending(), "it resolved");
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it succeeded");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
}

/// The value that an `InvalidInput` error with these `words` gave back.
#[track_caller]
pub fn given_back<T, U>(result: Result<T, Refused<U>>, words: &str) -> U {
    let Refused { error, value, .. } = result.err().expect("it succeeded");
    assert_error(Err::<(), _>(error), ErrorKind::InvalidInput, words);
    value
}

/// A closure that keeps its thread for long enough to count as a stall.
pub fn stall(_: &Submission) -> Result<()> {
    std::thread::sleep(Duration::from_millis(11));
    Ok(())
}

/// Waits for another thread to make `actual` give `expected`.
pub async fn eventually<T: PartialEq + Debug>(expected: T, mut actual: impl FnMut() -> T) {
    let start = Instant::now();
    while actual() != expected {
        assert!(
            start.elapsed() < PATIENCE,
            "{:?} never became {expected:?}",
            actual()
        );
        tokio::task::yield_now().await;
        std::thread::yield_now();
    }
}

/// Repeats `request` until some of its commands go in a chain, and returns how many did.
pub async fn until_chained(
    queue: &Queue,
    mut request: impl AsyncFnMut() -> Result<()>,
) -> Result<u64> {
    let start = Instant::now();
    loop {
        let before = queue.stats().chained;
        request().await?;
        match queue.stats().chained - before {
            0 => assert!(start.elapsed() < PATIENCE, "it never went as a chain"),
            chained => return Ok(chained),
        }
        std::thread::yield_now();
    }
}

/// Turns a hang into a failure. A future that is ready only because the timer woke it has hung.
pub async fn promptly<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("it hung"),
        output = future => output,
    }
}

/// Bytes with no period, so that a piece in the wrong place shows.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
