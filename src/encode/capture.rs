//! Capturing commands into a graph, and replaying it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::cost::Cost;
use super::encoder::{Encoder, Mode};
use super::traffic::{Measure, Traffic};
use crate::admission::{DeviceRoom, MOST_PLACES};
use crate::driver::{Address, Capture, Extent, Graph};
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::{Access, Resource};
use crate::track::{Region, Tracked, Use};
use crate::{Error, Result};

/// What the commands of a capture use, each by its address.
#[derive(Default)]
pub(crate) struct Captured {
    tracked: BTreeMap<usize, Used>,
    held: HashMap<usize, Arc<dyn Resource>>,
    /// How many of the commands are copies of ours on the device.
    pub(super) copies: usize,
    /// What a replay adds to its queue's traffic, by `Measure`.
    pub(super) traffic: [usize; Measure::ALL.len()],
    /// What it has allocated, by size.
    allocated: HashMap<usize, Vec<Arc<Region>>>,
}

/// What a graph as a whole does with one resource.
struct Used {
    resource: Arc<dyn Tracked>,
    access: Access,
    /// It needs the contents that the resource has before a replay.
    reads: bool,
    /// It writes all of the resource anew.
    renews: bool,
}

impl Used {
    fn how(&self) -> Use {
        match self.access {
            Access::Read => Use::Read,
            Access::Write if self.reads => Use::Update,
            Access::Write if self.renews => Use::Overwrite,
            Access::Write => Use::Write,
        }
    }
}

impl Captured {
    pub(super) fn uses(&self) -> impl Iterator<Item = (&Arc<dyn Tracked>, Use)> + Clone {
        self.tracked.values().map(|it| (&it.resource, it.how()))
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Arc<dyn Resource>> {
        self.held.values()
    }

    pub(super) fn hold(&mut self, resource: Arc<dyn Resource>) {
        self.held.insert(Arc::as_ptr(&resource).addr(), resource);
    }

    pub(super) fn track(&mut self, resource: Arc<dyn Tracked>, how: Use) {
        let access = how.access();
        let used = self.tracked.entry(Arc::as_ptr(&resource).addr());
        let used = used.or_insert_with(|| {
            resource.marks().count_graphs(access, 1);
            Used {
                resource,
                access,
                reads: false,
                renews: false,
            }
        });
        if access > used.access {
            used.resource.marks().count_graphs(access, 1);
            used.resource.marks().count_graphs(used.access, -1);
            used.access = access;
        }
        used.reads |= !used.renews && matches!(how, Use::Read | Use::Update);
    }

    pub(super) fn renew(&mut self, region: &Arc<Region>) {
        let used = self.tracked.entry(Arc::as_ptr(region).addr());
        used.and_modify(|used| used.renews = true);
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        for used in self.tracked.values() {
            used.resource.marks().count_graphs(used.access, -1);
        }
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
        let engine = room.engine();
        let driver = room.engine().driver();
        let graph = room.paused(|| driver.instantiate(&capture));
        let destroyed = driver.destroy_capture(capture);
        let graph = graph?;
        let on_host = |(resource, how): (&Arc<dyn Tracked>, Use)| {
            let region = resource.as_region()?;
            let all = region.address()..region.address() + region.bytes() as Address;
            (region.storage().is_pinned() && !all.is_empty()).then_some((all, how.access()))
        };
        let replayable = Self {
            engine: Arc::clone(engine),
            cost: Cost::replay(&graph, captured.copies, engine.now()),
            nodes: graph.nodes,
            on_host: captured.uses().filter_map(on_host).collect(),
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
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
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
        for (resource, how) in captured.uses() {
            self.hold_unordered(Arc::clone(resource), how);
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
    /// made and dropped. Otherwise it comes from `allocate`. Each replay writes it, so it is zeroed
    /// only if other work reads it first.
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
        region.marks().set_blank();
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

    /// The graph has passed `require_replayable`. Its stop token's state, if it has one, is first
    /// set to the bytes that come with it.
    pub(crate) fn replay(
        &self,
        replayable: &Arc<Replayable>,
        stop_state: Option<(&Region, &[u8])>,
        traffic: &Arc<Traffic>,
    ) -> Result<()> {
        let priority = self.call(|driver, stream| driver.priority(stream))?;
        let cost = match replayable.priority.swap(priority, Relaxed) == priority {
            true => replayable.cost,
            false => replayable.cost.with_upload(replayable.nodes),
        };
        // Workers wait for a launch of a graph that they share, so it must not block.
        let before = self.timeline.room().used() + self.cost.get().places;
        let after = before + cost.places + usize::from(stop_state.is_some());
        if self.is_offloaded() && after / MOST_PLACES > before / MOST_PLACES {
            self.call(|driver, stream| driver.synchronize(stream))?;
        }
        let captured = &replayable.captured;
        captured
            .uses()
            .for_each(|(it, _)| it.marks().count_replay());
        self.hold(replayable);
        self.track_all(captured.uses())?;
        if let Some((state, bytes)) = stop_state {
            let state = Extent::new(state.address(), state.bytes(), true);
            // SAFETY: the graph holds the state, which has the size of the bytes.
            self.enqueue_part(Cost::plain(0), |driver, on| unsafe {
                driver.fill(state, bytes, on)
            })?;
        }
        for (measure, amount) in Measure::ALL.into_iter().zip(captured.traffic) {
            self.count_traffic(traffic, measure, amount);
        }
        self.enqueue(cost, |driver, stream| {
            let mut graph = replayable.graph.lock();
            let graph = graph.as_mut().expect("it is not dropped");
            // SAFETY: the submission holds the graph, and the graph all that it uses.
            unsafe { driver.launch_graph(graph, stream) }
        })?;
        let renewed = captured.tracked.values().filter(|used| used.renews);
        renewed
            .filter_map(|it| it.resource.as_region())
            .for_each(Region::renew);
        Ok(())
    }
}
