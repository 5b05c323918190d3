//! Bringing the device to idleness, while each queue waits only about as long as its own work takes.
//!
//! First, what was in flight at the start ends. Nobody is held for that, as it may take minutes.
//! Meanwhile each queue shows its *depth*: how long its work stays in flight. Then the deepest queues
//! are closed until they are empty, then the next deepest, and at last admission is paused. If a
//! queue takes far longer than its depth, all are let go, and it starts again with that known.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::registry::Timelines;
use super::state::{Kind, Timeline};
use crate::admission::{Closed, DeviceRoom, PAUSE_PATIENCE, Pause};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

/// Queues that are less deep are not told apart, and are closed by the pause.
const SHALLOW: Nanos = MILLISECOND;
/// A drain looks again after a sixteenth of the depth that it waits for, within these bounds.
const SHORTEST_PERIOD: Nanos = 50 * MICROSECOND;
pub(crate) const LONGEST_PERIOD: Nanos = 8 * MILLISECOND;

/// Dropping it lets all queues go.
pub(crate) struct Drain {
    timelines: Arc<Timelines>,
    pause: Option<Pause<Arc<DeviceRoom>>>,
    closed: Vec<Closed>,
    /// By their timelines' addresses.
    queues: HashMap<usize, Seen>,
    step: Step,
}

enum Step {
    Start,
    Wait,
    /// The queues that are closed should be empty by this time.
    Close(Nanos),
}

#[derive(Default)]
struct Seen {
    timeline: Weak<Timeline>,
    depth: Nanos,
    /// The last position that the first step waits for.
    awaited: u64,
    is_closed: bool,
    /// The position before an open closure, and when that closure was first seen.
    open: Option<(u64, Nanos)>,
}

impl Seen {
    /// Returns the position of the oldest work that is in flight or about to be.
    fn look(&mut self, timeline: &Timeline, now: Nanos) -> Option<u64> {
        let is_open = timeline.room().has_open_closure();
        let state = timeline.state.lock();
        let same = self.open.filter(|&(last, _)| last == state.last);
        self.open = is_open.then(|| same.unwrap_or((state.last, now)));
        let opened = self.open.map(|(_, since)| since);
        // A closure that takes so long may be waiting for whoever wants the drain.
        let opened = opened.filter(|since| now < since + PAUSE_PATIENCE);
        let since = state.in_flight.front().map(|it| it.submitted).or(opened)?;
        self.depth = self.depth.max(now.saturating_sub(since));
        Some(state.first())
    }
}

impl Drain {
    pub(crate) fn new(timelines: &Arc<Timelines>) -> Self {
        Self {
            timelines: Arc::clone(timelines),
            pause: None,
            closed: Vec::new(),
            queues: HashMap::new(),
            step: Step::Start,
        }
    }

    /// Goes on as far as it can, and returns when to call again. With `None`, none of our work is in
    /// flight and admission is paused.
    pub(crate) fn advance(&mut self) -> Option<Nanos> {
        loop {
            let now = self.timelines.engine().now();
            let awaited_depth = self.look(now);
            match (&self.step, awaited_depth) {
                (&Step::Close(deadline), Some(_)) if now > deadline => self.let_go(),
                (_, Some(depth)) => {
                    return Some((depth / 16).clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
                }
                (_, None) if self.pause.is_some() => return None,
                (_, None) => self.close_deepest(now),
            }
        }
    }

    /// Returns the least depth of the queues that this step still waits for.
    fn look(&mut self, now: Nanos) -> Option<Nanos> {
        self.queues.retain(|_, it| it.timeline.strong_count() > 0);
        let mut least = None;
        for timeline in self.timelines.all() {
            let seen = self.queues.entry(Arc::as_ptr(&timeline).addr());
            let seen = seen.or_insert_with(|| Seen {
                timeline: Arc::downgrade(&timeline),
                ..Seen::default()
            });
            if let Step::Start = self.step {
                seen.awaited = timeline.last();
            }
            let Some(oldest) = seen.look(&timeline, now) else {
                continue;
            };
            let is_awaited = match self.step {
                Step::Start | Step::Wait => oldest <= seen.awaited,
                // Other code's work cannot be held back.
                Step::Close(_) if timeline.kind == Kind::Follower => false,
                Step::Close(_) => seen.is_closed || self.pause.is_some(),
            };
            if is_awaited {
                timeline.hurry(timeline.last());
                least = Some(seen.depth.min(least.unwrap_or(Nanos::MAX)));
            }
        }
        if let Step::Start = self.step {
            self.step = Step::Wait;
        }
        least
    }

    fn close_deepest(&mut self, now: Nanos) {
        let open = self.queues.values_mut().filter(|it| !it.is_closed);
        let open = open.filter_map(|seen| Some((seen.timeline.upgrade()?, seen)));
        let open: Vec<_> = open.filter(|(it, _)| it.kind == Kind::Stream).collect();
        let deepest = open.iter().map(|(_, seen)| seen.depth).max().unwrap_or(0);
        self.step = Step::Close(now + 2 * (deepest + SHALLOW));
        if deepest < SHALLOW {
            self.pause = Some(Pause::new(Arc::clone(self.timelines.room())));
            return;
        }
        for (timeline, seen) in open
            .into_iter()
            .filter(|(_, seen)| seen.depth >= deepest / 2)
        {
            self.closed.push(timeline.room().close());
            seen.is_closed = true;
        }
    }

    fn let_go(&mut self) {
        self.pause = None;
        self.closed.clear();
        for seen in self.queues.values_mut() {
            seen.is_closed = false;
        }
        self.step = Step::Start;
    }
}
