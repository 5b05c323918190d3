//! loom models of the handover between a channel's receiver and the poller.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use loom::future::block_on;

use super::ring::Ring;
use super::shared::Channel;
use crate::WaitPolicy::Sleep;
use crate::encode::Encoder;
use crate::models::rig::{Rig, model, spawn, take_turn};
use crate::runtime::{Engine, Timer};
use crate::timeline::{Timeline, Trace};
use crate::track::{Region, Storage};

/// Ordinary memory that stands in for the ring's pinned memory.
struct Heap(Arc<Engine>, Vec<AtomicU64>);

impl Storage for Heap {
    fn engine(&self) -> &Arc<Engine> {
        &self.0
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn take_back(self: Arc<Self>, _: &Region) {}
}

/// Makes a channel with room for one byte.
fn channel(rig: &Rig) -> Arc<Channel> {
    let words = (0..128).map(|_| AtomicU64::new(0)).collect();
    let heap = Arc::new(Heap(Arc::clone(&rig.engine), words));
    // SAFETY: the storage has that many bytes.
    let region = Arc::new(unsafe { Region::new(heap.1.as_ptr() as u64, 1024, heap) });
    Channel::new(Ring::of::<u8>(Arc::clone(&region), region.into(), 1))
}

/// Does what giving a sender to a kernel does. The work is never seen to end.
fn begin_work(channel: &Arc<Channel>, timeline: &Arc<Timeline>) {
    let encoder = Encoder::live(timeline, take_turn(timeline), Trace::default()).unwrap();
    encoder.mark(&channel.marks);
    channel.work_began();
    encoder.commit().unwrap();
}

/// Publishes the first item, as a kernel would.
fn send(channel: &Channel) {
    let (_, lap, arrived) = channel.ring.layout.cell(0);
    // SAFETY: the channel holds the ring.
    unsafe { &*lap }.store(arrived, Release);
}

/// Fires the channel's timer as the poller would, if it is scheduled.
fn look(channel: &Arc<Channel>) {
    if channel.is_scheduled() {
        Arc::clone(channel).fire(&channel.engine().schedule);
    }
}

/// Waits for an item, and returns `false` if the stream ends instead. A lost wake-up shows as a
/// deadlock.
fn receive(channel: &Arc<Channel>) -> bool {
    block_on(poll_fn(|cx| channel.poll_item(cx))).unwrap()
}

#[test]
fn an_item_of_new_work_against_the_receiver_going_to_sleep() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(9);
        let channel = channel(&rig);
        let other = Arc::clone(&channel);
        let receiver = spawn(move || receive(&other));
        begin_work(&channel, &timeline);
        look(&channel);
        send(&channel);
        look(&channel);
        assert!(receiver.join().unwrap());
    });
}

#[test]
fn the_last_sender_against_the_receiver_going_to_sleep() {
    model(|| {
        let rig = Rig::new(Sleep, 9);
        let timeline = rig.timeline(9);
        let channel = channel(&rig);
        begin_work(&channel, &timeline);
        let other = Arc::clone(&channel);
        let receiver = spawn(move || receive(&other));
        look(&channel);
        channel.senders_gone();
        assert!(!receiver.join().unwrap());
    });
}
