//! loom models of the races between tasks and the crate's own threads.
//!
//! Each model sets up one race on the code that ships, and loom runs it in every order of its
//! threads' steps, up to a bound on preemptions. `rig.rs` builds an engine that starts no threads,
//! so a model plays the poller or the loader itself. A lost wake-up shows as a deadlock, which loom
//! reports.
//!
//! `.ci/check-models` runs the models. A plain `cargo test` leaves them out.

pub(crate) mod rig;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use loom::future::block_on;
use loom::sync::atomic::{AtomicBool, Ordering::SeqCst};
use loom::thread::JoinHandle;

use crate::WaitPolicy::{Adaptive, Sleep, Spin};
use crate::runtime::{Engine, Phase};
use crate::timeline::{Timeline, Watcher};
use crate::{Error, ErrorKind};
use rig::{Rig, Tally, commit, model, spawn, submit, sweep, take_turn, wait_for_turn, waiter};

/// Plays the poller for `count` sweeps, on a thread of its own.
fn spawn_sweeps(engine: &Arc<Engine>, count: usize) -> JoinHandle<()> {
    let engine = Arc::clone(engine);
    spawn(move || (0..count).for_each(|_| sweep(&engine)))
}

fn room_used(timeline: &Timeline) -> usize {
    timeline.room().used()
}

/// Whether the task or the poller settles the work, its resources and its room are returned once,
/// and before the future resolves.
#[test]
fn completion_against_poll() {
    for policy in [Sleep, Adaptive] {
        model(move || {
            let rig = Rig::new(policy, 9);
            let released = Arc::<Tally>::default();
            let timeline = rig.timeline(1);
            let point = submit(&timeline, Some(&released));
            let poller = spawn_sweeps(&rig.engine, 1);
            block_on(Watcher::new(point)).unwrap();
            assert_eq!(
                (
                    released.get(),
                    room_used(&timeline),
                    rig.engine.health.in_flight()
                ),
                (1, 0, 0)
            );
            poller.join().unwrap();
            assert_eq!(released.get(), 1);
        });
    }
}

/// A future that is dropped while its work is being settled leaves no waker behind.
#[test]
fn completion_against_drop() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let released = Arc::<Tally>::default();
        let timeline = rig.timeline(1);
        let (wakes, waker) = Tally::waker();
        let point = submit(&timeline, Some(&released));
        let mut dropped = Watcher::new(point.clone());
        assert!(
            Pin::new(&mut dropped)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        let poller = spawn_sweeps(&rig.engine, 1);
        point.cancel();
        drop((dropped, waker));
        block_on(Watcher::new(point)).unwrap();
        poller.join().unwrap();
        assert_eq!((released.get(), Arc::strong_count(&wakes)), (1, 1));
    });
}

/// The poller wakes a task to check for itself, while either of them may settle the work.
#[test]
fn completion_against_the_early_wake() {
    model(|| {
        let rig = Rig::new(Spin, 9);
        let released = Arc::<Tally>::default();
        let timeline = rig.timeline(2);
        submit(&timeline, None);
        let point = submit(&timeline, Some(&released));
        // The second submission's task sleeps behind the first, and is woken once that is settled.
        let engine = rig.engine.clone();
        let mut watcher = Watcher::new(point);
        let (_, waker) = Tally::waker();
        assert!(
            Pin::new(&mut watcher)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        timeline.settle(1, None);
        rig.delay();
        let poller = spawn_sweeps(&engine, 2);
        block_on(watcher).unwrap();
        assert_eq!((released.get(), room_used(&timeline)), (1, 0));
        poller.join().unwrap();
    });
}

/// A task whose work is not the oldest stores its waker while the poller settles the whole queue.
#[test]
fn a_task_behind_other_work_against_the_poller() {
    model(|| {
        let rig = Rig::new(Adaptive, 9);
        let released = Arc::<Tally>::default();
        let timeline = rig.timeline(9);
        let [_, point, _] = [(); 3].map(|()| submit(&timeline, Some(&released)));
        let poller = spawn_sweeps(&rig.engine, 1);
        block_on(Watcher::new(point)).unwrap();
        poller.join().unwrap();
        sweep(&rig.engine);
        assert_eq!((released.get(), room_used(&timeline)), (3, 0));
    });
}

/// A poller that is about to sleep does not miss a new deadline.
#[test]
fn submission_against_the_poller_going_to_sleep() {
    model(|| {
        // Under this policy work is due at once, so a poller that sleeps on has missed it.
        let rig = Rig::new(Spin, 9);
        let timeline = rig.timeline(2);
        let schedule = Arc::clone(&rig.engine.schedule);
        let poller = spawn(move || {
            let mut shift = schedule.begin_shift();
            schedule.sweep(&mut shift);
            while schedule.sleep(&shift) {
                schedule.sweep(&mut shift);
                loom::thread::yield_now();
            }
        });
        submit(&timeline, None);
        // A task behind the oldest work never checks for itself.
        block_on(Watcher::new(submit(&timeline, None))).unwrap();
        rig.engine.schedule.exit();
        poller.join().unwrap();
    });
}

/// A replaced poller that wakes up does not make its sleeping successor look awake.
#[test]
fn a_relieved_poller_against_its_successors_sleep() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let schedule = Arc::clone(&rig.engine.schedule);
        let old = schedule.begin_shift();
        let successor = Arc::clone(&schedule);
        let relieved = spawn(move || _ = schedule.sleep(&old));
        let (began, has_begun) = loom::sync::mpsc::channel();
        let successor = spawn(move || {
            let shift = successor.begin_shift();
            began.send(()).unwrap();
            assert!(successor.sleep(&shift));
        });
        has_begun.recv().unwrap();
        relieved.join().unwrap();
        // If the old poller has marked the new one awake, this wakes nobody.
        rig.engine.schedule.sweep_by(0);
        successor.join().unwrap();
    });
}

/// A call that is made in a pause never overlaps a worker's closure.
#[test]
fn a_pause_against_a_closure() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let in_driver = Arc::new(AtomicBool::new(false));
        let timeline = rig.timeline(9);
        let gate = Arc::clone(rig.timelines.gate());
        let flag = Arc::clone(&in_driver);
        let loader =
            spawn(move || gate.paused(|| [true, false].map(|value| flag.store(value, SeqCst))));
        let turn = wait_for_turn(&timeline).unwrap();
        assert!(!in_driver.load(SeqCst));
        drop(turn);
        loader.join().unwrap();
    });
}

/// Two tasks that compete for a queue's turn both get it.
#[test]
fn the_turn_passes_on() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(9);
        let turn = take_turn(&timeline);
        let other = Arc::clone(&timeline);
        let rival = spawn(move || drop(wait_for_turn(&other).unwrap()));
        commit(&timeline, turn, None).unwrap();
        commit(&timeline, wait_for_turn(&timeline).unwrap(), None).unwrap();
        rival.join().unwrap();
        assert_eq!((room_used(&timeline), timeline.last()), (2, 2));
    });
}

/// A waiter that is dropped just as room comes free does not take the wake-up with it.
#[test]
fn room_passes_on_from_a_waiter_that_leaves() {
    for same_queue in [true, false] {
        model(move || {
            let rig = Rig::new(Sleep, 1);
            let first = rig.timeline(1);
            let (_, waker) = Tally::waker();
            let second = if same_queue {
                first.clone()
            } else {
                rig.timeline(9)
            };
            submit(&first, None);
            if !same_queue {
                submit(&second, None);
            }
            let mut leaver = waiter();
            assert!(
                second
                    .room()
                    .poll_turn(&mut leaver, 0, &mut Context::from_waker(&waker))
                    .is_pending()
            );
            let finisher = first.clone();
            let others = spawn(move || {
                finisher.settle(1, None);
                drop(leaver);
            });
            drop(wait_for_turn(&first).unwrap());
            others.join().unwrap();
            assert_eq!(room_used(&first), 0);
        });
    }
}

#[test]
fn the_gate_wakes_a_queue_when_another_gives_room_back() {
    model(|| {
        let rig = Rig::new(Sleep, 2);
        let [first, second] = [(); 2].map(|()| rig.timeline(9));
        submit(&first, None);
        submit(&second, None);
        let finisher = spawn(move || first.settle(1, None));
        drop(wait_for_turn(&second).unwrap());
        finisher.join().unwrap();
        assert_eq!(room_used(&second), 1);
    });
}

/// The exclusive section at the end of a drain never overlaps a closure.
#[test]
fn a_drain_against_a_closure() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let is_exclusive = Arc::new(AtomicBool::new(false));
        let timeline = rig.timeline(9);
        let (gate, flag) = (
            Arc::clone(rig.timelines.gate().shared()),
            Arc::clone(&is_exclusive),
        );
        let loader = spawn(move || {
            let mut section = gate.drain();
            while section.advance("").is_some() {
                loom::thread::yield_now();
            }
            [true, false]
                .into_iter()
                .for_each(|it| flag.store(it, SeqCst));
        });
        let turn = wait_for_turn(&timeline).unwrap();
        assert!(!is_exclusive.load(SeqCst));
        drop(turn);
        loader.join().unwrap();
    });
}

#[test]
fn a_waiter_is_overtaken_at_most_once_and_an_unclaimed_offer_passes_on() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(9);
        let (wakes, waker) = Tally::waker();
        let poll = |waiter: &mut _| {
            timeline
                .room()
                .poll_turn(waiter, 0, &mut Context::from_waker(&waker))
        };
        let turn = take_turn(&timeline);
        let mut first = waiter();
        let mut second = waiter();
        assert!(poll(&mut first).is_pending() && poll(&mut second).is_pending());
        drop(turn);
        let overtaker = take_turn(&timeline);
        assert!(poll(&mut first).is_pending());
        drop(overtaker);
        assert!(timeline.room().try_turn().unwrap().is_none() && poll(&mut second).is_pending());
        assert_eq!(wakes.get(), 2);

        (0..2).for_each(|_| _ = timeline.room().line().tick());
        assert_eq!(wakes.get(), 3);
        assert!(matches!(poll(&mut second), Poll::Ready(Ok(_))));
        assert!(matches!(poll(&mut first), Poll::Ready(Ok(_))));
    });
}

#[test]
fn a_task_keeps_its_futures_in_order_and_a_waiter_keeps_its_place_between_takes() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(9);
        let (_, waker) = Tally::waker();
        let poll = |waiter: &mut _| {
            timeline
                .room()
                .poll_turn(waiter, 0, &mut Context::from_waker(&waker))
        };
        let turn = take_turn(&timeline);
        let mut first = waiter();
        let mut second = waiter();
        assert!(poll(&mut first).is_pending());
        drop(turn);
        assert!(poll(&mut second).is_pending());
        // A transfer that finds no staging gives its turn back, and asks again later.
        for _ in 0..2 {
            assert!(matches!(poll(&mut first), Poll::Ready(Ok(_))));
        }
        assert_eq!(timeline.room().line().waiting(), 1);
    });
}

/// A submission that races with a shutdown is either refused, or counted by the shutdown.
#[test]
fn shutdown_against_submission() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(1);
        let submitter = spawn(move || commit(&timeline, wait_for_turn(&timeline)?, None).map(drop));
        rig.engine.close(Phase::Draining);
        let drained = rig.engine.health.in_flight() == 0;
        match submitter.join().unwrap() {
            Ok(()) => assert!(!drained, "the shutdown missed a submission"),
            Err(error) => assert_eq!(
                (error.kind(), rig.engine.health.in_flight()),
                (ErrorKind::Shutdown, 0)
            ),
        }
    });
}

/// A fault reaches a task that is just starting to wait, whether for room or for its work.
#[test]
fn a_fault_against_waiters() {
    for for_room in [true, false] {
        model(move || {
            let rig = Rig::new(Sleep, 9);
            let timeline = rig.timeline(1);
            let engine = rig.engine.clone();
            let point = submit(&timeline, None);
            let poller = spawn(move || {
                engine.fail(Error::new(ErrorKind::Faulted, ""));
                sweep(&engine);
            });
            assert!(if for_room {
                // The fault gives the room back, so a turn may still come. Its submission is then refused.
                wait_for_turn(&timeline)
                    .and_then(|turn| commit(&timeline, turn, None))
                    .is_err()
            } else {
                block_on(Watcher::new(point)).is_err()
            });
            poller.join().unwrap();
        });
    }
}
