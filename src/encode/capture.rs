//! Capturing commands into a graph, and replaying it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::cost::Cost;
use super::encoder::{Encoder, Mode};
use crate::admission::{DeviceRoom, MOST_PLACES};
use crate::driver::{Address, Capture, Extent, Graph};
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::{Access, Resource};
use crate::track::{Region, Tracked};
use crate::{Error, Result};

/// What the commands of a capture use, each by its address.
#[derive(Default)]
pub(crate) struct Captured {
    tracked: HashMap<usize, (Arc<dyn Tracked>, Access)>,
    held: HashMap<usize, Arc<dyn Resource>>,
    /// How many of the commands are copies of ours on the device.
    pub(super) copies: usize,
    /// What it has allocated, by size.
    allocated: HashMap<usize, Vec<Arc<Region>>>,
}

impl Captured {
    pub(super) fn uses(&self) -> impl Iterator<Item = (&Arc<dyn Tracked>, Access)> {
        self.tracked.values().map(|(it, access)| (it, *access))
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Arc<dyn Resource>> {
        self.held.values()
    }

    pub(super) fn hold(&mut self, resource: Arc<dyn Resource>) {
        self.held.insert(Arc::as_ptr(&resource).addr(), resource);
    }

    pub(super) fn track(&mut self, resource: Arc<dyn Tracked>, access: Access) {
        let (key, marks) = (Arc::as_ptr(&resource).addr(), resource.marks());
        let before = self.tracked.get(&key).map(|known| known.1);
        if before < Some(access) {
            marks.count_graphs(access, 1);
            before.inspect(|&before| marks.count_graphs(before, -1));
            self.tracked.insert(key, (resource, access));
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        self.uses()
            .for_each(|(it, access)| it.marks().count_graphs(access, -1));
    }
}

/// A graph, with all that it uses.
pub(crate) struct Replayable {
    engine: Arc<Engine>,
    /// Locked while it is launched, and taken only by `drop`.
    graph: Mutex<Option<Graph>>,
    cost: Cost,
    nodes: usize,
    /// The host buffers that it uses.
    on_host: Vec<(Range<Address>, Access)>,
    /// That of the stream that it was last launched on.
    priority: AtomicI32,
    captured: Captured,
}

/// A replay holds what is tracked for itself, and the rest through this.
impl Resource for Replayable {
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        self.captured
            .held()
            .for_each(|it| it.leak(engine, cause, access));
    }
}

impl Replayable {
    /// Runs on one of our threads.
    pub(crate) fn new(room: &DeviceRoom, capture: Capture, captured: Captured) -> Result<Self> {
        let (engine, driver) = (room.engine(), room.engine().driver());
        let graph = room.paused(|| driver.instantiate(&capture));
        let destroyed = driver.destroy_capture(capture);
        let graph = graph?;
        let replayable = Self {
            engine: Arc::clone(engine),
            cost: Cost::replay(&graph, captured.copies, engine.now()),
            nodes: graph.nodes,
            on_host: captured
                .uses()
                .filter_map(|(it, access)| Some((it.on_host()?, access)))
                .collect(),
            priority: 0.into(),
            graph: Mutex::new(Some(graph)),
            captured,
        };
        destroyed.map(|()| replayable)
    }
}

impl Drop for Replayable {
    fn drop(&mut self) {
        // Every replay held this, and the driver waits for any that was given up.
        if let Some(graph) = self.graph.get_mut().take() {
            let destroy = |engine: &Arc<Engine>| engine.driver().destroy_graph(graph);
            self.engine.defer(Role::Loader, destroy);
        }
    }
}

impl Encoder {
    /// Sends what follows into a graph. Nothing has been enqueued yet.
    pub(crate) fn begin_capture(mut self) -> Result<Self> {
        let begun = self.call(|_, _| self.timeline.begin_capture());
        begun.inspect_err(|_| self.discard("rejected"))?;
        if let Mode::Live(turn) = std::mem::replace(&mut self.mode, Mode::Closed) {
            self.mode = Mode::Capture(turn, Box::default());
        }
        Ok(self)
    }

    pub(crate) fn end_capture(mut self) -> Result<(Capture, Captured)> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let (capture, captured) = self.stop_capture();
        self.discard("captured");
        Ok((capture?, captured))
    }

    /// Ends a capture that failed. If other code has used its resources on a side stream, the
    /// encoder stays open, to cover that as a live submission.
    pub(super) fn abandon_capture(&mut self) {
        self.leak_if_uncovered();
        let (capture, captured) = self.stop_capture();
        if let Ok(capture) = capture {
            let destroy = |engine: &Arc<Engine>| engine.driver().destroy_capture(capture);
            self.engine().defer(Role::Loader, destroy);
        }
        if !self.has_side_streams.get() {
            return self.discard("rejected");
        }
        self.cost.take();
        for (resource, access) in captured.uses() {
            _ = self.hold_for(Arc::clone(resource), access);
        }
        let held = captured.held().map(|it| (Arc::clone(it), Access::Read));
        self.held.get_mut().extend(held);
    }

    fn stop_capture(&mut self) -> (Result<Capture>, Captured) {
        let capture = self.call(|driver, stream| driver.end_capture(stream));
        let Mode::Capture(turn, captured) = std::mem::replace(&mut self.mode, Mode::Closed) else {
            unreachable!("the encoder is capturing");
        };
        self.mode = Mode::Live(turn);
        (capture, captured.into_inner())
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.captured().is_some()
    }

    /// Memory for a capture. A graph runs in order, so it may be that of a buffer that this capture
    /// made and dropped. Otherwise it comes from `allocate`.
    pub(crate) fn scratch(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Arc<Region>>,
    ) -> Result<Arc<Region>> {
        let captured = self.captured().expect("the encoder is capturing");
        let Captured {
            allocated, tracked, ..
        } = &mut *captured.borrow_mut();
        let earlier = allocated.entry(bytes).or_default();
        // Temporaries are dropped soon, so only the latest few are looked at.
        let mut latest = (0..earlier.len()).rev().take(16);
        let dropped = latest.find(|&index| {
            let in_this_graph = tracked.contains_key(&Arc::as_ptr(&earlier[index]).addr());
            earlier[index].marks().reclaim(in_this_graph.into())
        });
        let region = dropped.map_or_else(allocate, |index| Ok(earlier.remove(index)))?;
        earlier.push(Arc::clone(&region));
        Ok(region)
    }

    /// `lent` is the memory that the caller has borrowed for this replay.
    pub(crate) fn require_replayable(
        &self,
        replayable: &Replayable,
        lent: &[Extent],
    ) -> Result<()> {
        self.require_own(&replayable.engine, "graph")?;
        self.refuse_in_graph("another graph")?;
        for (host, access) in &replayable.on_host {
            // Only a borrow proves that the host has no slice that the replay would race with.
            let borrows = |it: &Extent| {
                it.bytes > 0 && host.contains(&it.start) && (it.write || *access == Access::Read)
            };
            if !lent.iter().any(borrows) {
                let how = [
                    "reads a host buffer; lend it as `&`",
                    "writes a host buffer; lend it as `&mut`",
                ];
                let message = format!("the graph {} to `replay_with`", how[*access as usize]);
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }

    /// The graph has passed `require_replayable`.
    pub(crate) fn replay(&self, replayable: &Arc<Replayable>) -> Result<()> {
        for (resource, access) in replayable.captured.uses() {
            resource.marks().count_replay();
            self.track(Arc::clone(resource), access)?;
        }
        self.hold(replayable);
        let priority = self.call(|driver, stream| driver.priority(stream))?;
        let cost = match replayable.priority.swap(priority, Relaxed) == priority {
            true => replayable.cost,
            false => replayable.cost.with_upload(replayable.nodes),
        };
        self.enqueue(cost, |driver, stream| {
            // Workers wait for the graph's lock, so it must not be held while a launch blocks.
            let pending = self.timeline.room().used() + self.cost.get().places;
            let before = pending - cost.places;
            if self.is_offloaded() && pending / MOST_PLACES > before / MOST_PLACES {
                driver.synchronize(stream)?;
            }
            let mut graph = replayable.graph.lock();
            let graph = graph.as_mut().expect("it is not dropped");
            // SAFETY: the submission holds the graph, and the graph all that it uses.
            unsafe { driver.launch_graph(graph, stream) }
        })
    }
}
