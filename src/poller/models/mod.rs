//! loom models of the races in this module, one for each. They run the code that ships.

mod rig;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use loom::future::block_on;
use loom::thread::{JoinHandle, spawn};

use super::WaitPolicy::{Adaptive, Sleep, Spin};
use super::{Engine, Lane, Room, Timer, Turn, Waiter, Watcher};
use crate::{Error, ErrorKind};
use rig::{Rig, Tally, commit, model, sweep, take_turn, wait_for_turn};

fn spawn_sweeps(engine: &Arc<Engine>, count: usize) -> JoinHandle<()> {
    let engine = Arc::clone(engine);
    spawn(move || (0..count).for_each(|_| sweep(&engine)))
}

fn room_used(lane: &Lane) -> usize {
    lane.room().inspect(Room::used)
}

#[test]
fn completion_against_poll() {
    for policy in [Sleep, Adaptive] {
        model(move || {
            let (rig, released) = (Rig::new(policy, 9), Arc::<Tally>::default());
            let lane = rig.lane(1);
            let point = commit(take_turn(&lane), Some(released.clone())).unwrap();
            let poller = spawn_sweeps(&rig.engine, 1);
            block_on(Watcher::new(point)).unwrap();
            assert_eq!(
                (released.get(), room_used(&lane), rig.engine.in_flight()),
                (1, 0, 0)
            );
            poller.join().unwrap();
            assert_eq!(released.get(), 1);
        });
    }
}

#[test]
fn completion_against_drop() {
    model(|| {
        let (rig, released) = (Rig::new(Sleep, 9), Arc::<Tally>::default());
        let (lane, (wakes, waker)) = (rig.lane(1), Tally::waker());
        let point = commit(take_turn(&lane), Some(released.clone())).unwrap();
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

#[test]
fn completion_against_the_early_wake() {
    model(|| {
        let (rig, released) = (Rig::new(Spin, 9), Arc::<Tally>::default());
        let lane = rig.lane(2);
        commit(take_turn(&lane), None).unwrap();
        let point = commit(take_turn(&lane), Some(released.clone())).unwrap();
        // Its task goes to sleep behind the first, and is roused once that is settled.
        let (engine, mut watcher, (_, waker)) =
            (rig.engine.clone(), Watcher::new(point), Tally::waker());
        assert!(
            Pin::new(&mut watcher)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        lane.settle(1, None);
        rig.delay();
        let poller = spawn_sweeps(&engine, 2);
        block_on(watcher).unwrap();
        assert_eq!((released.get(), room_used(&lane)), (1, 0));
        poller.join().unwrap();
    });
}

#[test]
fn submission_against_the_poller_going_to_sleep() {
    model(|| {
        // Under this policy work is due at once, so a poller that sleeps on has missed it.
        let rig = Rig::new(Spin, 9);
        let (lane, schedule) = (rig.lane(2), Arc::clone(&rig.engine.schedule));
        let poller = spawn(move || {
            let mut shift = schedule.begin_shift();
            schedule.sweep(&mut shift);
            while schedule.sleep(&shift) {
                schedule.sweep(&mut shift);
                loom::thread::yield_now();
            }
        });
        commit(take_turn(&lane), None).unwrap();
        // A task behind the oldest work never checks for itself.
        block_on(Watcher::new(commit(take_turn(&lane), None).unwrap())).unwrap();
        rig.engine.schedule.exit();
        poller.join().unwrap();
    });
}

#[test]
fn the_turn_passes_on() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let lane = rig.lane(9);
        let (turn, other) = (take_turn(&lane), Arc::clone(&lane));
        let rival = spawn(move || drop(wait_for_turn(&other).unwrap()));
        commit(turn, None).unwrap();
        commit(wait_for_turn(&lane).unwrap(), None).unwrap();
        rival.join().unwrap();
        assert_eq!((room_used(&lane), lane.last()), (2, 2));
    });
}

#[test]
fn room_passes_on_from_a_waiter_that_leaves() {
    for same_queue in [true, false] {
        model(move || {
            let rig = Rig::new(Sleep, 1);
            let (first, (_, waker)) = (rig.lane(1), Tally::waker());
            let second = if same_queue {
                first.clone()
            } else {
                rig.lane(1)
            };
            commit(take_turn(&first), None).unwrap();
            let mut leaver = Waiter::default();
            assert!(
                Turn::poll_take(&second, &mut leaver, &mut Context::from_waker(&waker))
                    .is_pending()
            );
            let (finisher, left) = (first.clone(), second.clone());
            let others = spawn(move || {
                finisher.settle(1, None);
                left.room().leave(&mut leaver);
            });
            drop(wait_for_turn(&first).unwrap());
            others.join().unwrap();
            assert_eq!(room_used(&first) + room_used(&second), 0);
        });
    }
}

#[test]
fn a_waiter_is_overtaken_at_most_once_and_an_unclaimed_offer_passes_on() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let (lane, (wakes, waker)) = (rig.lane(9), Tally::waker());
        let poll =
            |waiter: &mut _| Turn::poll_take(&lane, waiter, &mut Context::from_waker(&waker));
        let (turn, mut first, mut second) =
            (take_turn(&lane), Waiter::default(), Waiter::default());
        assert!(poll(&mut first).is_pending() && poll(&mut second).is_pending());
        drop(turn);
        let overtaker = take_turn(&lane);
        assert!(poll(&mut first).is_pending());
        drop(overtaker);
        assert!(Turn::try_take(&lane).unwrap().is_none() && poll(&mut second).is_pending());
        assert_eq!(wakes.get(), 2);

        (0..2).for_each(|_| _ = Arc::clone(lane.room()).tick());
        assert_eq!(wakes.get(), 3);
        assert!(matches!(poll(&mut second), Poll::Ready(Ok(_))));
        assert!(matches!(poll(&mut first), Poll::Ready(Ok(_))));
    });
}

#[test]
fn a_task_keeps_its_futures_in_order_and_a_waiter_keeps_its_place_between_takes() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let (lane, (_, waker)) = (rig.lane(9), Tally::waker());
        let poll =
            |waiter: &mut _| Turn::poll_take(&lane, waiter, &mut Context::from_waker(&waker));
        let (turn, mut first, mut second) =
            (take_turn(&lane), Waiter::default(), Waiter::default());
        assert!(poll(&mut first).is_pending());
        drop(turn);
        assert!(poll(&mut second).is_pending());
        // A transfer that finds no staging gives its turn back, and asks again later.
        for _ in 0..2 {
            assert!(matches!(poll(&mut first), Poll::Ready(Ok(_))));
        }
        assert_eq!(lane.room().waiting(), 1);
    });
}

#[test]
fn shutdown_against_submission() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let lane = rig.lane(1);
        let submitter = spawn(move || commit(wait_for_turn(&lane)?, None).map(drop));
        rig.engine.close();
        let drained = rig.engine.in_flight() == 0;
        match submitter.join().unwrap() {
            Ok(()) => assert!(!drained, "the shutdown missed a submission"),
            Err(error) => assert_eq!(
                (error.kind(), rig.engine.in_flight()),
                (ErrorKind::Shutdown, 0)
            ),
        }
    });
}

#[test]
fn a_fault_against_waiters() {
    for for_room in [true, false] {
        model(move || {
            let rig = Rig::new(Sleep, 9);
            let (lane, engine) = (rig.lane(1), rig.engine.clone());
            let point = commit(take_turn(&lane), None).unwrap();
            let poller = spawn(move || {
                engine.fail(Error::new(ErrorKind::Faulted, ""));
                sweep(&engine);
            });
            assert!(if for_room {
                wait_for_turn(&lane).is_err()
            } else {
                block_on(Watcher::new(point)).is_err()
            });
            poller.join().unwrap();
        });
    }
}
