//! Seeded random histories of the gate's state, with no lock, thread or device.

use std::collections::VecDeque;

use fastrand::Rng;

use super::Survey;
use super::rule::{Decision, IN_USE, MOST_DEVICE_PLACES};
use super::state::{Class, Limits, Load, QueueId, State};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};

const HARDWARE_QUEUES: usize = 8;
const STEPS: usize = 3000;

/// Queues that always want to submit, on a device that finishes their work in a random order.
struct History {
    rng: Rng,
    now: Nanos,
    state: State,
    in_flight: Vec<VecDeque<Load>>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut state = State::new(HARDWARE_QUEUES);
        let device_room = rng.choice([4, 64, 2048]).unwrap();
        let count = rng.usize(1..30);
        for _ in 0..count {
            let class = if rng.u32(..8) == 0 {
                Class::High
            } else {
                Class::Normal
            };
            state.add(Limits {
                class,
                room: rng.choice([1, 8, 128]).unwrap(),
                device_room,
            });
        }
        Self {
            rng,
            now: 0,
            state,
            in_flight: vec![VecDeque::new(); count],
        }
    }

    /// One queue asks, or finishes a submission. Returns the queue and its decision if it asked.
    fn step(&mut self) -> Option<(QueueId, Decision)> {
        self.now += self.rng.u64(..200 * MICROSECOND);
        let id = self.rng.usize(..self.in_flight.len());
        if self.rng.u32(..5) < 2 {
            let load = self.in_flight[id].pop_front()?;
            self.state.finish(id, load, self.now);
            return None;
        }
        let decision = self.state.decision(id, 0, self.now);
        let places = self.rng.usize(1..10);
        if decision == Decision::Go {
            let load = Load {
                places,
                device_places: places,
                submitted: self.now,
            };
            self.state.open(id, self.now);
            self.state.close(id, Some(load));
            self.in_flight[id].push_back(load);
        } else {
            self.state
                .refuse(id, 0, decision != Decision::WaitForOwnWork);
        }
        Some((id, decision))
    }
}

fn histories() -> impl Iterator<Item = History> {
    (0..60).map(History::new)
}

#[test]
fn an_idle_queue_never_waits_outside_an_exclusive_section() {
    for mut history in histories() {
        for _ in 0..STEPS {
            if let Some((id, decision)) = history.step() {
                assert!(decision == Decision::Go || !history.in_flight[id].is_empty());
                assert!(history.state.places < MOST_DEVICE_PLACES);
            }
        }
    }
}

#[test]
fn a_queue_waits_for_no_more_than_its_own_work_takes() {
    for mut history in histories() {
        (0..STEPS).for_each(|_| _ = history.step());
        // From here on only one queue's work ends, and all others keep what they have.
        for id in history.state.waiting.clone() {
            let mut state = history.state.clone();
            history.in_flight[id]
                .iter()
                .for_each(|&load| state.finish(id, load, history.now));
            assert!(
                state
                    .decide(None, history.now)
                    .any(|it| it == (id, Decision::Go))
            );
        }
    }
}

#[test]
fn adding_an_idle_high_queue_changes_no_decision() {
    for (mut without, mut with) in histories().zip(histories()) {
        with.state.add(Limits {
            class: Class::High,
            room: 128,
            device_room: 2048,
        });
        (0..STEPS).for_each(|_| assert_eq!(without.step(), with.step()));
    }
}

#[test]
fn beside_a_high_queue_in_use_a_backlog_grows_only_while_it_leaves_that_a_hardware_queue() {
    let mut rationed = 0;
    for mut history in histories() {
        let classes: Vec<_> = history
            .state
            .queues
            .iter()
            .map(|(_, it)| it.limits.class)
            .collect();
        let high: Vec<_> = (0..classes.len())
            .filter(|&id| classes[id] == Class::High)
            .collect();
        for &id in &high {
            history.state.open(id, 0);
            history.state.close(id, None);
        }
        for _ in 0..STEPS {
            let Some((id, decision)) = history.step() else {
                continue;
            };
            rationed += usize::from(decision == Decision::WaitForHardwareQueue);
            let busy = (0..classes.len())
                .filter(|it| !high.contains(it) && !history.in_flight[*it].is_empty());
            let has_grown =
                decision == Decision::Go && !high.contains(&id) && history.in_flight[id].len() > 1;
            assert!(
                !has_grown
                    || high.is_empty()
                    || busy.count() + high.len().min(4) <= HARDWARE_QUEUES
            );
        }
        assert!(history.now < IN_USE);
    }
    assert!(rationed > 1000);
}

#[test]
fn a_drain_ends_with_nothing_in_flight_and_every_queue_held() {
    for mut history in histories() {
        (0..STEPS / 10).for_each(|_| _ = history.step());
        history.state.join_drain(history.now);
        while history
            .state
            .advance_drain(&Survey::default(), history.now)
            .is_some()
        {
            history.step();
            assert!(history.now < 60_000 * MILLISECOND);
        }
        assert!(history.in_flight.iter().all(VecDeque::is_empty));
        for id in 0..history.in_flight.len() {
            assert_eq!(
                history.state.decision(id, 0, history.now),
                Decision::WaitForSection
            );
        }
    }
}
