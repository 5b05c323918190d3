//! The constants that trade one cost against another, each with its reason.

use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

// Waiting for work.

/// A shorter nap costs as much CPU as not sleeping.
pub(super) const SHORTEST_NAP: Nanos = 15 * MICROSECOND;
/// Bounds the delay of long work, and of a fault.
pub(super) const LONGEST_NAP: Nanos = 2 * MILLISECOND;
/// The shortest nap while work is not expected to end.
pub(super) const SHORTEST_EARLY_NAP: Nanos = 200 * MICROSECOND;
/// The longest that a task checks right after submitting long work: about what a deep sleep and the
/// wake-up from it cost.
pub(super) const LONGEST_FIRST_CHECK: Nanos = 100 * MICROSECOND;
/// A shorter first check catches little, and its yields cost more than it does.
pub(super) const SHORTEST_FIRST_CHECK: Nanos = 40 * MICROSECOND;
/// The longest that one poll goes on checking. On Tokio each yield wakes another worker, which
/// costs more than several queries.
pub(super) const LONGEST_CHECK: Nanos = 10 * MICROSECOND;
/// The same for a task that naps. It covers the lead and a little more, because a yield at the end
/// of the work adds 15 µs.
pub(super) const LONGEST_TASK_CHECK: Nanos = 40 * MICROSECOND;
/// A task yields before it first checks, so that it can submit whatever it is joining this work
/// with. Once that has shown that there is nothing else, it may skip the yield this many times.
pub(super) const SKIPPED_YIELDS: u8 = 31;
/// How long the poller stays away from a timeline whose task waits for itself, or that has just run
/// empty. Coming back unasked spares the next submission the cost of waking it.
pub(super) const BACKSTOP: Nanos = 400 * MICROSECOND;
/// The same when tasks nap, and so the poller is seldom needed. It then takes about 1% of a core.
pub(super) const REACTOR_BACKSTOP: Nanos = 4 * MILLISECOND;
/// Once tasks have seen this many submissions in a row end for themselves, the backstop grows.
pub(super) const OWN_WAITS: u8 = 8;
/// It is then this many times as long, which saves most of the poller's wake-ups.
pub(super) const BACKSTOP_GROWTH: Nanos = 4;
/// A task's nap while work that varies by milliseconds may end. Half of it is added to the delay,
/// and it takes a fifth to a quarter of a core.
pub(super) const TASK_NAP: Nanos = 40 * MICROSECOND;
/// Work that varies less gets shorter naps: this many over the range in which it may end.
pub(super) const NAPS_PER_RANGE: Nanos = 56;
/// Shortly before that range, a nap is longer by this share of the time that is left until it.
pub(super) const EARLY_NAP_SHARE: Nanos = 10;
/// From naps twice as long a core wakes slowly, so only very long work gets those near its end.
pub(super) const SHALLOW_NAP: Nanos = 100 * MICROSECOND;
/// Well before the end, a task's nap is this many times as long as it has waited. Each costs 20
/// to 80 µs of CPU, and helps only if work that has been regular ends far too soon.
pub(super) const EARLY_NAP_GROWTH: Nanos = 8;
/// The longest of those, though the last may be half as long again. Such an end, or a fault, is
/// noticed at most that late.
pub(super) const LONGEST_TASK_NAP: Nanos = 8 * MILLISECOND;
/// After work has ended far sooner than forecast, this many runs of it get no deep sleep. If that
/// happens at random, however often, under one run in 250 is then overslept.
pub(super) const WARY_RUNS: u8 = 100;
/// The naps of those runs: about the longest that are still shallow. They take 9% of a core.
pub(super) const WARY_NAP: Nanos = 150 * MICROSECOND;
/// How long before steady work should end a napping task begins to check: a shallow wake-up.
pub(super) const TASK_LEAD: Nanos = 30 * MICROSECOND;
/// How long before that its naps turn shallow, at most: a wake-up from a deep sleep.
pub(super) const LONGEST_APPROACH: Nanos = 500 * MICROSECOND;
/// Erratic work up to this long is checked without naps, which would add a tenth to its time.
pub(super) const CHECKED_WORK: Nanos = 400 * MICROSECOND;
/// The tasks of one `Gpu` that may nap at once. The poller serves more with fewer wake-ups.
pub(crate) const NAP_TIMERS: usize = 4;
/// A receiver's nap once items have stopped coming close together. Half of it is added to the
/// delay.
pub(super) const ITEM_NAP: Nanos = 30 * MICROSECOND;
/// After a long wait its naps are this share of that instead, which adds under 1% on average.
pub(super) const ITEM_NAP_SHARE: Nanos = 64;
/// A task that is late from a nap or a check by this much, and by twice its length, was kept waiting
/// for a worker.
pub(super) const LATE_TASK: Nanos = 60 * MICROSECOND;
/// Being late once counts as much as being on time this often. With over two outstanding the poller
/// helps out, so a hiccup changes nothing.
pub(super) const LATE_TASK_WEIGHT: u8 = 24;
/// A task that spins yields all the time, so this many in a row may be late. While any worker has
/// time, it takes the task over, and that is still quicker than the poller.
pub(super) const EXCUSED_YIELDS: u8 = 8;
/// No work is done sooner than this after it was submitted.
pub(crate) const QUICKEST_WORK: Nanos = 10 * MICROSECOND;
/// With this many submissions in flight, a worker likely has other tasks to run.
pub(super) const CROWD: usize = 3;
/// Where yielding first does not pay, it is still tried after this many submissions.
pub(super) const MOST_YIELDS_SKIPPED: u8 = 63;
/// The least that a submission keeps the device busy. A deep queue can do without the poller for
/// that long for each one in it.
pub(super) const LEAST_DEVICE_TIME: Nanos = 2 * MICROSECOND;
/// The durations that are remembered of each kind of work. Erratic work ends before all of them one
/// time in seventeen.
pub(super) const DURATIONS: usize = 16;
/// The latest of those, which are all that the poller goes by, so that a change is learned soon.
pub(super) const LATEST_DURATIONS: usize = 4;
/// A napping task goes by this many if they agree. With fewer, erratic work often looks steady, and
/// is overslept.
pub(super) const AGREEING_DURATIONS: usize = 8;
/// The kinds of work that a timeline remembers.
pub(super) const KINDS: usize = 8;
/// About the most submissions that the poller settles on one timeline before it serves the others.
pub(crate) const MOST_SETTLED: usize = 64;
/// A record that fails this often in a row will never succeed.
pub(crate) const RECORD_TRIES: u8 = 100;
/// A poller that has not moved for this long is stuck in a user's waker, and is replaced.
pub(crate) const WATCHDOG_PERIOD: Nanos = 100 * MILLISECOND;

// Waiting in line.

/// How long an offer stands at first, and the step in which a line looks at it.
pub(crate) const LINE_TICK: Nanos = MILLISECOND;
/// A waiter that came back too late for its offer gets this many times as long for the next.
pub(crate) const PATIENCE_GROWTH: u16 = 4;
/// The most ticks that an offer stands, and so that a sleeping future can hold up a line.
pub(crate) const MOST_PATIENCE: u16 = 1024;
/// Ticks between asking a first waiter that blocks smaller ones whether it is still polled.
pub(crate) const PROBE_TICKS: u8 = 5;
/// A pause waits this long for open closures. One that takes longer may be waiting for the call
/// that wants the pause.
pub(crate) const PAUSE_PATIENCE: Nanos = 1000 * MILLISECOND;
/// How often the poller looks for an idle moment, while a dropped module waits for one.
pub(crate) const IDLE_PERIOD: Nanos = 10 * MILLISECOND;
/// An offloaded closure has no limit, so it is charged at most this share of the device's room.
pub(crate) const OFFLOAD_SHARE: usize = 4;

// Sharing a worker.

/// A closure that holds its worker this long is counted and logged. A full closure of launches
/// takes a tenth of it.
pub(crate) const STALL: Nanos = 10 * MILLISECOND;
/// The most that one poll copies or zeroes, which takes a fraction of a millisecond.
pub(crate) const PIECE_BYTES: usize = 1 << 20;
/// Tokio gives each poll a budget of 128, so one piece uses it up.
pub(crate) const BYTES_PER_BUDGET: usize = PIECE_BYTES / 128;
/// The poller wakes a task that yielded and has not been polled for this long.
pub(crate) const YIELD_BACKSTOP: Nanos = MILLISECOND;
/// From this size on, an allocation is first checked against the free memory. The check takes
/// 25 µs, and a large allocation that fails takes 100 ms.
pub(crate) const CHECKED_ALLOCATION: usize = 32 << 20;
/// From this size on, an upload allocates off the workers. Growing takes a millisecond a GiB.
pub(crate) const OFFLOADED_ALLOCATION: usize = 256 << 20;

// Device memory.

/// A dropped buffer of this size is reused before its work ends. All smaller ones that fit in the
/// device's room add up to little.
pub(crate) const SMALLEST_SCRATCH: usize = 64 << 10;
/// Cached memory that was not needed for a whole period is returned, so within two of them.
pub(crate) const RELEASE_PERIOD: Nanos = 700 * MILLISECOND;

// Pinned memory.

/// The pieces that one transfer keeps in flight: enough that the bus never waits for the task.
pub(crate) const WINDOW: usize = 4;
/// The staging that all queues share: a window for each of four workers.
pub(crate) const STAGING_BYTES: usize = 4 * WINDOW * PIECE_BYTES;
/// A download up to this size stays in the cache, as its caller will likely read it next.
pub(crate) const CACHED_DOWNLOAD: usize = 4 << 20;
/// The pieces that a bulk transfer has waiting for each thread, so that none idles while the task
/// wakes.
pub(crate) const JOBS_PER_THREAD: usize = 2;
/// More threads than this cannot copy faster than the bus.
pub(crate) const DEFAULT_COPY_THREADS: usize = 16;
/// A scattered copy is cut into about this many spans, for the device's warps to share.
pub(crate) const SPANS_PER_COPY: u64 = 4096;
/// Each span costs the device a read across the bus, so shorter ranges are not cut.
pub(crate) const SMALLEST_SPAN: u64 = 16 << 10;
/// The most slots of each size that are kept for reuse. One poll may have to free them all.
pub(crate) const SPARE_SLOTS: usize = 1024;

// The `Gpu` as a whole.

/// The queues behind `Gpu::run`: half of the device's hardware queues, which leaves some for the
/// program's own streams.
pub(crate) const SHARED_QUEUES: usize = 4;
/// A thread of a pool ends after this long without a job. Starting one takes about 100 µs.
pub(crate) const THREAD_LINGER: Nanos = 100 * MILLISECOND;
/// How often a shutdown looks at its deadline. Short steps let its timer end soon after it does.
pub(crate) const SHUTDOWN_STEP: Nanos = 10 * MILLISECOND;
/// A shutdown stops waiting for transfers that have submitted nothing for this long, as their
/// futures may never be polled again.
pub(crate) const TRANSFER_PATIENCE: Nanos = 1000 * MILLISECOND;
