//! Capturing commands into a graph.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::encoder::{Encoder, Mode};
use super::traffic::{EitherCopy, Measure};
use crate::Result;
use crate::driver::Capture;
use crate::runtime::{Engine, Role};
use crate::timeline::{Access, Resource, SharedGreen};
use crate::track::{Region, Tracked, Use};

/// What the commands of a capture use, each by its address.
#[derive(Default)]
pub(crate) struct Captured {
    tracked: BTreeMap<usize, Used>,
    held: HashMap<usize, Arc<dyn Resource>>,
    /// How many of the commands are copies of ours on the device.
    pub(super) copies: usize,
    /// What a replay adds to its queue's traffic, by `Measure`.
    pub(super) traffic: [usize; Measure::ALL.len()],
    /// The fewest waves of blocks that one of its kernels has, of those that fill the device.
    pub(super) waves: Option<u64>,
    /// What its commands would take of the launch queue one by one.
    pub(super) places: usize,
    pub(super) either_copies: Vec<EitherCopy>,
    /// A graph keeps to the multiprocessors that it was captured on, wherever it is launched.
    pub(super) green: Option<Arc<SharedGreen>>,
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

    /// The regions that it writes anew.
    pub(super) fn renewed(&self) -> impl Iterator<Item = &Region> {
        let renewed = self.tracked.values().filter(|used| used.renews);
        renewed.filter_map(|used| used.resource.as_region())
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

impl Encoder {
    /// Sends what follows into a graph. Nothing has been enqueued yet.
    pub(crate) fn begin_capture(mut self) -> Result<Self> {
        let begun = self.call(|_, _| self.timeline.begin_capture());
        begun.inspect_err(|_| self.discard("rejected"))?;
        if let Mode::Live(turn) = std::mem::replace(&mut self.mode, Mode::Closed) {
            let mut captured = Box::<RefCell<Captured>>::default();
            captured.get_mut().green = self.timeline.green().cloned();
            self.mode = Mode::Capture(turn, captured);
        }
        Ok(self)
    }

    pub(crate) fn end_capture(mut self) -> Result<(Capture, Captured)> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let (capture, mut captured) = self.stop_capture();
        captured.places = self.cost.get().places;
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
        self.places.take();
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
}
