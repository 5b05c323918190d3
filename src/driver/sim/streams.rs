//! Streams, events, and the order that they put commands in.
//!
//! Order is tracked with vector clocks. Each stream knows, for other streams, the last command that
//! is sure to end before its own next command starts. Recording an event copies that knowledge, and
//! waiting for the event merges it into the waiting stream. Once the host has seen an event done,
//! its commands are *observed*: they come before all later commands of every stream.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use smallvec::SmallVec;

use super::command::Command;
use crate::driver::{CaptureMode, StreamRef};

/// A point in a stream: the end of its first `count` commands.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) stream: usize,
    pub(super) count: u64,
}

/// A vector clock: for some streams, the position that is known to have been reached.
pub(super) type Before = SmallVec<[Position; 4]>;

/// A command that is on a stream, and has not finished.
pub(super) struct Pending {
    pub(super) command: Command,
    /// The command's number in the order of arrival among all streams. The oldest that can run goes
    /// first.
    pub(super) arrival: u64,
    /// The entries that the command takes in the driver's launch queue.
    pub(super) places: usize,
    /// It is a chain's node after the first, and so needs no hardware queue of its own.
    pub(super) continues_chain: bool,
}

/// How far the first pending command is with its duration.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Progress {
    #[default]
    NotStarted,
    /// The duration ends at this real time.
    Until(Instant),
    /// A task is sleeping through the duration on Tokio's paused clock.
    OnPausedClock,
    Elapsed,
}

#[derive(Default)]
pub(super) struct StreamState {
    pub(super) context: usize,
    pub(super) high_priority: bool,
    pub(super) green: Option<usize>,
    pub(super) destroyed: bool,
    pub(super) pending: VecDeque<Pending>,
    pub(super) places_taken: usize,
    /// How many commands the stream has ever been given.
    pub(super) enqueued: u64,
    /// How many of its commands have finished.
    pub(super) done: u64,
    /// The host has seen this many commands end.
    observed: u64,
    /// The work of other streams that ends before this stream's next command starts.
    before: Before,
    pub(super) progress: Progress,
    /// How often the twin of the first pending command has been called.
    pub(super) steps: u64,
    /// Whether a hold's step has let the stream's current submission through.
    pub(super) passing: bool,
    /// The stream whose capture this one is part of.
    pub(super) captured_by: Option<usize>,
}

/// A stream capture that is under way.
pub(super) struct Capture {
    pub(super) mode: CaptureMode,
    pub(super) thread: std::thread::ThreadId,
    pub(super) commands: Vec<Command>,
    /// Whether a forbidden call has spoilt the capture, so that ending it fails.
    pub(super) broken: bool,
}

#[derive(Default)]
pub(super) struct EventState {
    pub(super) context: usize,
    pub(super) timed: bool,
    /// Where the event was last recorded. `None` if it never was, or if that was in a capture.
    pub(super) recorded: Option<Position>,
    /// All that has ended once the event is done.
    pub(super) before: Before,
    pub(super) captured_by: Option<usize>,
    /// When a timed event happened.
    pub(super) stamp: Option<tokio::time::Instant>,
}

#[derive(Default)]
pub(super) struct Streams {
    /// Indexed by handle, less `FIRST_HANDLE`. Handles are never used twice.
    pub(super) all: Vec<StreamState>,
    /// The indices of the streams that have pending commands.
    pub(super) active: Vec<usize>,
    pub(super) events: HashMap<usize, EventState>,
    /// The captures under way, by the index of the stream on which each began.
    pub(super) captures: HashMap<usize, Capture>,
    pub(super) places_taken: usize,
    arrivals: u64,
}

/// Lower handles name the default streams.
const FIRST_HANDLE: usize = 16;

impl Streams {
    pub(super) fn create(&mut self, context: usize, high_priority: bool) -> usize {
        self.all.push(StreamState {
            context,
            high_priority,
            ..StreamState::default()
        });
        self.all.len() - 1 + FIRST_HANDLE
    }

    pub(super) fn index(&self, stream: StreamRef<'_>) -> Option<usize> {
        let index = stream.0.checked_sub(FIRST_HANDLE)?;
        (!self.all.get(index)?.destroyed).then_some(index)
    }

    /// Where the next command of a stream will be.
    pub(super) fn next(&self, stream: usize) -> Position {
        let count = self.all[stream].enqueued + 1;
        Position { stream, count }
    }

    pub(super) fn push(&mut self, index: usize, command: Command, places: usize) {
        let stream = &mut self.all[index];
        if stream.enqueued == stream.done {
            self.active.push(index);
        }
        self.arrivals += 1;
        stream.enqueued += 1;
        stream.places_taken += places;
        self.places_taken += places;
        stream.pending.push_back(Pending {
            command,
            arrival: self.arrivals,
            places,
            continues_chain: false,
        });
    }

    /// Puts back a launch that has another step, to run after all that can run now.
    pub(super) fn repeat(&mut self, index: usize, launch: Pending) {
        self.arrivals += 1;
        let stream = &mut self.all[index];
        let arrival = self.arrivals;
        (stream.progress, stream.passing) = (Progress::NotStarted, false);
        stream.steps += 1;
        stream.pending.push_front(Pending { arrival, ..launch });
    }

    /// Notes that the stream's first command has ended, and gives back its `places`.
    pub(super) fn finish(&mut self, index: usize, places: usize) {
        let stream = &mut self.all[index];
        stream.done += 1;
        (stream.progress, stream.steps) = (Progress::NotStarted, 0);
        stream.places_taken -= places;
        self.places_taken -= places;
        if stream.enqueued == stream.done {
            self.active.retain(|&other| other != index);
            if stream.destroyed {
                stream.pending = VecDeque::new();
            }
        }
    }

    pub(super) fn is_observed(&self, position: Position) -> bool {
        self.all[position.stream].observed >= position.count
    }

    /// Whether `position` is sure to end before the next command of `stream` starts.
    pub(super) fn is_before(&self, position: Position, stream: usize) -> bool {
        let covers =
            |known: &Position| known.stream == position.stream && known.count >= position.count;
        position.stream == stream
            || self.is_observed(position)
            || self.all[stream].before.iter().any(covers)
    }

    /// Makes the next command of `stream` wait for `at`, which comes after all of `before`.
    pub(super) fn wait(&mut self, stream: usize, at: Position, before: &Before) {
        self.merge(stream, before);
        self.push(stream, Command::Wait(at.stream, at.count), 0);
    }

    /// All that ends before the next command of `stream` starts.
    pub(super) fn clock(&self, stream: usize) -> Before {
        let count = self.all[stream].enqueued;
        let mut clock = self.all[stream].before.clone();
        clock.push(Position { stream, count });
        clock
    }

    /// Adds `more` to what the stream comes after, and forgets positions that the host has seen
    /// end.
    fn merge(&mut self, stream: usize, more: &Before) {
        let mut before = std::mem::take(&mut self.all[stream].before);
        for position in more.iter().filter(|position| position.stream != stream) {
            match before
                .iter_mut()
                .find(|known| known.stream == position.stream)
            {
                Some(known) => known.count = known.count.max(position.count),
                None => before.push(*position),
            }
        }
        before.retain(|position| !self.is_observed(*position));
        self.all[stream].before = before;
    }

    /// Notes that the host has seen all of `clock` end.
    pub(super) fn observe(&mut self, clock: &Before) {
        for position in clock {
            let observed = &mut self.all[position.stream].observed;
            *observed = position.count.max(*observed);
        }
    }
}
