//! Whether workers are too busy for a task to wait for itself, judged by how late it comes back.

use super::policy::WaitPolicy;
use super::tuning::{EXCUSED_YIELDS, LATE_TASK, LATE_TASK_WEIGHT};
use crate::sync::Nanos;

/// What a task that waits for itself does until its next poll.
#[derive(Clone, Copy)]
pub(crate) enum Away {
    Nap(Nanos),
    /// It checks for this long, and yields.
    Check(Nanos),
}

#[derive(Default)]
pub(super) struct Lateness {
    /// Rises when a task is late. Any other poll lowers it, so a task that has left the waiting to
    /// the poller tries again in time.
    score: u8,
    late_yields_in_a_row: u8,
    /// How many of those do not count.
    excused_yields: u8,
    /// Where the task is, and when it is late.
    away: Option<(Away, Nanos)>,
}

impl Lateness {
    pub(super) fn new(policy: WaitPolicy) -> Self {
        let spins = policy == WaitPolicy::Spin;
        Self {
            excused_yields: if spins { EXCUSED_YIELDS } else { 0 },
            ..Self::default()
        }
    }

    pub(super) fn workers_are_busy(&self) -> bool {
        self.score > 2 * LATE_TASK_WEIGHT
    }

    /// The task was polled, and goes `away` if it waits for itself.
    pub(super) fn polled(&mut self, now: Nanos, away: Option<Away>) {
        if matches!(self.away, Some((Away::Check(_), overdue)) if now <= overdue) {
            self.late_yields_in_a_row = 0;
        }
        self.end_wait(now);
        self.away = away.map(|away| {
            let (Away::Nap(time) | Away::Check(time)) = away;
            (away, now + time + LATE_TASK.max(2 * time))
        });
    }

    /// A check that saw the work end made no yield, so being on time says nothing about yields.
    pub(super) fn end_wait(&mut self, now: Nanos) {
        let late = match self.away.take() {
            Some((Away::Nap(_), overdue)) => now > overdue,
            Some((Away::Check(_), overdue)) if now > overdue => {
                self.late_yields_in_a_row = self.late_yields_in_a_row.saturating_add(1);
                self.late_yields_in_a_row > self.excused_yields
            }
            _ => false,
        };
        self.score = if late {
            self.score.saturating_add(LATE_TASK_WEIGHT)
        } else {
            self.score.saturating_sub(1)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::MICROSECOND;

    /// Whether workers ever count as busy, when the task comes back after each of these `gaps`.
    fn is_ever_busy(policy: WaitPolicy, away: Away, gaps: &[Nanos]) -> bool {
        let (mut lateness, mut now) = (Lateness::new(policy), 0);
        gaps.iter().cycle().take(1000).any(|gap| {
            now += gap * MICROSECOND;
            lateness.polled(now, Some(away));
            lateness.workers_are_busy()
        })
    }

    #[test]
    fn bursts_of_lateness_count_unless_the_task_spins() {
        use WaitPolicy::{Adaptive, Reactor, Spin};
        let (nap, check) = (Away::Nap(15 * MICROSECOND), Away::Check(10 * MICROSECOND));
        let bursts = [20, 300, 300, 300, 300];
        assert!(is_ever_busy(Reactor, nap, &bursts));
        assert!(is_ever_busy(Adaptive, check, &bursts));
        assert!(!is_ever_busy(Spin, check, &bursts));
        assert!(is_ever_busy(Spin, check, &[300]));
        let hiccups = [[20; 30].as_slice(), &[300]].concat();
        assert!(!is_ever_busy(Reactor, nap, &hiccups));
    }
}
