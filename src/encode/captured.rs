//! What a capture has collected: all that its graph must keep alive, and that each replay must mark
//! and count.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::traffic::Measure;
use crate::Result;
use crate::driver::{Driver, Graph, Node};
use crate::timeline::{Access, Resource, SharedGreen};
use crate::track::{Region, Tracked, Use};

/// What the commands of a capture use, each by its address.
#[derive(Default)]
pub(crate) struct Captured {
    pub(super) tracked: BTreeMap<usize, Used>,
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
    pub(super) allocated: HashMap<usize, Vec<Arc<Region>>>,
}

/// What a graph as a whole does with one resource.
pub(super) struct Used {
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
        self.tracked
            .values()
            .map(|used| (&used.resource, used.how()))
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

/// A copy that a graph has twice, for the engine and as a kernel. Each replay enables one.
pub(super) struct EitherCopy {
    pub(super) direction: Measure,
    pub(super) bytes: usize,
    pub(super) by_engine: Node,
    pub(super) by_kernel: Node,
    /// Which is enabled, if only one is.
    pub(super) is_kernel: Option<bool>,
}

impl EitherCopy {
    /// # Safety
    ///
    /// The graph was made of this copy's capture, which has not been destroyed.
    pub(super) unsafe fn choose(
        &mut self,
        driver: &dyn Driver,
        graph: &mut Graph,
        is_kernel: bool,
    ) -> Result<()> {
        if self.is_kernel.take() != Some(is_kernel) {
            // SAFETY: the caller's promise.
            unsafe {
                driver.enable(graph, self.by_kernel, is_kernel)?;
                driver.enable(graph, self.by_engine, !is_kernel)?;
            }
        }
        self.is_kernel = Some(is_kernel);
        Ok(())
    }
}
