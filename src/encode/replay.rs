//! Making a graph of a capture, and replaying it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::captured::{Captured, EitherCopy};
use super::cost::Cost;
use super::encoder::Encoder;
use super::traffic::{Measure, Traffic};
use crate::admission::MOST_PLACES;
use crate::driver::{Address, Capture, Command, Driver, Extent, Graph};
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::{Access, GraphReservation, Point, Resource, Timelines};
use crate::track::{Region, Tracked, Use};
use crate::{Error, Result};

/// An instantiated graph, with all the resources that it uses.
pub(crate) struct Replayable {
    engine: Arc<Engine>,
    /// Locked while the graph is launched, as several queues may replay it. Only `drop` takes it
    /// out.
    instance: Mutex<Option<Instance>>,
    cost: Cost,
    nodes: usize,
    /// The host memory that the graph uses, which each replay must borrow.
    on_host: Vec<(Range<Address>, Access)>,
    /// The priority of the stream that the graph was last launched on.
    priority: AtomicI32,
    captured: Captured,
}

struct Instance {
    graph: Graph,
    /// Kept while `either_copies` names its nodes.
    capture: Option<Capture>,
    either_copies: Vec<EitherCopy>,
    reservation: Option<GraphReservation>,
}

/// A capture that is yet to be made a graph.
pub(crate) struct Uninstantiated {
    engine: Arc<Engine>,
    /// Taken by `instantiate`, or else destroyed.
    parts: Option<(Capture, Captured)>,
}

impl Drop for Uninstantiated {
    fn drop(&mut self) {
        if let Some((capture, captured)) = self.parts.take() {
            self.engine.defer(Role::Loader, |engine| {
                let _outlives_the_capture = captured;
                engine.driver().destroy_capture(capture)
            });
        }
    }
}

/// A replay holds the graph's tracked resources directly. It holds the others through the graph,
/// which therefore passes these calls on to them.
impl Resource for Replayable {
    fn depend_on(&self, sources: &[Point], access: Access) {
        self.captured
            .held()
            .for_each(|held| held.depend_on(sources, access));
    }
    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        self.captured
            .held()
            .for_each(|held| held.leak(engine, cause, access));
    }
}

impl Uninstantiated {
    pub(crate) fn new(engine: &Arc<Engine>, capture: Capture, captured: Captured) -> Self {
        Self {
            engine: Arc::clone(engine),
            parts: Some((capture, captured)),
        }
    }

    /// Reserves room for the graph in the driver's store of graphs. Returns `None` if the `Gpu` has
    /// too little set aside. It runs on the loader thread.
    pub(crate) fn reserve(&self, timelines: &Timelines) -> Result<Option<GraphReservation>> {
        let (capture, captured) = self.parts.as_ref().expect("it is not instantiated");
        let nodes = self.engine.driver().count_nodes(capture)?;
        Ok(nodes.and_then(|nodes| timelines.chains()?.lend(nodes.max(captured.places))))
    }

    /// Makes a graph of the capture. *Stalls*, unless there is a `reservation`.
    pub(crate) fn instantiate(
        mut self,
        reservation: Option<GraphReservation>,
    ) -> Result<Replayable> {
        let (capture, mut captured) = self.parts.take().expect("it is instantiated once");
        let engine = &self.engine;
        let driver = engine.driver();
        let on_host = |(resource, how): (&Arc<dyn Tracked>, Use)| {
            let region = resource.as_region()?;
            let all = region.address()..region.address() + region.bytes() as Address;
            (region.storage().is_pinned() && !all.is_empty()).then_some((all, how.access()))
        };
        let on_host: Vec<_> = captured.uses().filter_map(on_host).collect();
        let graph =
            require_held(&**driver, &capture, &on_host).and_then(|()| driver.instantiate(&capture));
        let either_copies = std::mem::take(&mut captured.either_copies);
        let (capture, destroyed) = if graph.is_ok() && !either_copies.is_empty() {
            (Some(capture), Ok(()))
        } else {
            (None, driver.destroy_capture(capture))
        };
        let graph = graph?;
        let replayable = Replayable {
            engine: Arc::clone(engine),
            cost: Cost::replay(&graph, captured.copies, engine.now()),
            nodes: graph.nodes,
            on_host,
            priority: 0.into(),
            instance: Mutex::new(Some(Instance {
                graph,
                capture,
                either_copies,
                reservation,
            })),
            captured,
        };
        destroyed.map(|()| replayable)
    }
}

/// Fails if a capture uses other host memory than `held`. cudarc's safe calls copy any slice, and a
/// replay would go on using it after its borrow has ended.
fn require_held(
    driver: &dyn Driver,
    capture: &Capture,
    held: &[(Range<Address>, Access)],
) -> Result<()> {
    for used in driver.captured_host_memory(capture)? {
        let covers = |(range, access): &(Range<Address>, Access)| {
            range.start <= used.start
                && used.end() <= range.end
                && (*access == Access::Write || !used.write)
        };
        if !held.iter().any(covers) {
            return Err(Error::invalid(format!(
                "the capture {} {} bytes of host memory that the graph does not hold; copy with \
                 `Submission::copy` and a `HostBuffer`, or outside the graph",
                if used.write { "writes" } else { "reads" },
                used.bytes
            )));
        }
    }
    Ok(())
}

impl Drop for Replayable {
    fn drop(&mut self) {
        // Every replay held this, and the driver waits for any that was given up.
        if let Some(Instance {
            graph,
            capture,
            reservation,
            ..
        }) = self.instance.get_mut().take()
        {
            let green = self.captured.green.take();
            self.engine.defer(Role::Loader, |engine| {
                let _outlive_the_graph = (reservation, green);
                let driver = engine.driver();
                let destroyed = driver.destroy_graph(graph);
                destroyed.and(capture.map_or(Ok(()), |capture| driver.destroy_capture(capture)))
            });
        }
    }
}

impl Encoder {
    /// Fails unless this encoder may replay the graph. `lent` is the memory that the caller has
    /// borrowed for the replay, which must include every host buffer that the graph uses.
    pub(crate) fn require_replayable(
        &self,
        replayable: &Replayable,
        lent: &[Extent],
    ) -> Result<()> {
        self.require_own(&replayable.engine, "graph")?;
        self.refuse_in_graph("another graph")?;
        let captured_in = replayable.captured.green.as_ref();
        if captured_in.map(Arc::as_ptr) != self.timeline.green().map(Arc::as_ptr) {
            return Err(Error::invalid(format!(
                "the graph would run on the multiprocessors that it was captured on, and queue {:?} \
                 has others; capture a graph for each partition",
                self.timeline.name()
            )));
        }
        for (host, access) in &replayable.on_host {
            // Only a borrow proves that the host has no slice that the replay would race with.
            let borrows = |extent: &Extent| {
                extent.bytes > 0
                    && host.contains(&extent.start)
                    && (extent.write || *access == Access::Read)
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

    /// Launches a graph that has passed `require_replayable`.
    ///
    /// If the graph has a stop token, `stop_state` is the token's device memory and the bytes to
    /// set it to before the launch.
    pub(crate) fn replay(
        &self,
        replayable: &Arc<Replayable>,
        stop_state: Option<(&Region, &[u8])>,
        traffic: &Arc<Traffic>,
    ) -> Result<()> {
        let priority = self.call(|driver, stream| driver.priority(stream))?;
        let cost = if replayable.priority.swap(priority, Relaxed) == priority {
            replayable.cost
        } else {
            replayable.cost.with_upload(replayable.nodes)
        };
        // An offloaded closure has no limit, so its launch could block on a full launch queue. It
        // would hold the graph's lock meanwhile, which workers may need. So it waits for its stream
        // here, with no lock held.
        let before = self.timeline.room().used() + self.cost.get().places;
        let after = before + cost.places + usize::from(stop_state.is_some());
        if self.is_offloaded() && after / MOST_PLACES > before / MOST_PLACES {
            self.call(|driver, stream| driver.synchronize(stream))?;
        }
        let captured = &replayable.captured;
        captured
            .uses()
            .for_each(|(resource, _)| resource.marks().count_replay());
        self.hold(replayable);
        self.note_may_fill_device(traffic);
        captured
            .waves
            .inspect(|&waves| self.note_fills_device(traffic, waves));
        self.track_all(captured.uses())?;
        if let Some((state, bytes)) = stop_state {
            let state = Extent::new(state.address(), state.bytes(), true);
            // SAFETY: the graph holds the state, which has the size of the bytes.
            self.enqueue_part(Cost::plain(0), |driver, on| unsafe {
                driver.issue(Command::fill(state, bytes), on)
            })?;
        }
        let mut amounts = captured.traffic;
        self.enqueue(cost, |driver, stream| {
            let mut instance = replayable.instance.lock();
            let instance = instance.as_mut().expect("it is not dropped");
            for copy in &mut instance.either_copies {
                let is_kernel = self.avoids_copy_engine(traffic, copy.direction);
                // SAFETY: the instance keeps the capture.
                unsafe { copy.choose(driver, &mut instance.graph, is_kernel) }?;
                amounts[copy.direction as usize] += if is_kernel { 0 } else { copy.bytes };
            }
            for (measure, amount) in Measure::ALL.into_iter().zip(amounts) {
                self.count_traffic(traffic, measure, amount);
            }
            // SAFETY: the submission holds the graph, and the graph all that it uses.
            unsafe { driver.launch_graph(&mut instance.graph, stream) }
        })?;
        captured.renewed().for_each(Region::renew);
        Ok(())
    }
}
