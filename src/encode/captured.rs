//! What a capture has collected: all that its graph must keep alive, and that each replay must mark
//! and count.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::traffic::Measure;
use crate::Result;
use crate::driver::{Driver, Graph, Node};
use crate::timeline::{Access, Resource, SharedGreen};
use crate::track::{Region, Tracked, Use};

/// The resources and the totals of a capture's commands.
#[derive(Default)]
pub(crate) struct Captured {
    /// The resources whose uses are ordered, by address. A replay locks their marks in this order.
    pub(super) tracked: BTreeMap<usize, Used>,
    /// The resources that only need to stay alive, by address.
    held: HashMap<usize, Arc<dyn Resource>>,
    /// How many of the commands are our copies within the device.
    pub(super) copies: usize,
    /// What a replay adds to its queue's traffic, by `Measure`.
    pub(super) traffic: [usize; Measure::ALL.len()],
    /// Among the kernels that fill the device, the fewest waves of blocks. `None` if no kernel
    /// does.
    pub(super) waves: Option<u64>,
    /// The launch-queue places that the commands would take if they were issued one by one.
    pub(super) places: usize,
    /// The copies whose route is chosen at each replay.
    pub(super) either_copies: Vec<EitherCopy>,
    /// The partition that the graph was captured in. A graph keeps to those multiprocessors,
    /// wherever it is launched.
    pub(super) green: Option<Arc<SharedGreen>>,
    /// The regions that the capture has allocated, by size, for `Encoder::scratch` to reuse.
    pub(super) allocated: HashMap<usize, Vec<Arc<Region>>>,
}

/// What a graph as a whole does with one resource.
pub(super) struct Used {
    resource: Arc<dyn Tracked>,
    access: Access,
    /// Whether the graph reads the contents that the resource had before the replay.
    reads: bool,
    /// Whether the graph overwrites all of the resource.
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
    /// Each tracked resource, with what a replay does to it, in the order of their addresses.
    pub(super) fn uses(&self) -> impl Iterator<Item = (&Arc<dyn Tracked>, Use)> + Clone {
        self.tracked
            .values()
            .map(|used| (&used.resource, used.how()))
    }

    /// The regions that the graph overwrites whole.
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

    /// Adds one command's use to what the graph does with `resource`.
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

    /// Notes that a command has overwritten all of `region`. Later reads in the graph then do not
    /// depend on the earlier contents.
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

/// A copy that a graph contains twice: as a node for the copy engine, and as a kernel. Each replay
/// enables one of the two.
pub(super) struct EitherCopy {
    pub(super) direction: Measure,
    pub(super) bytes: usize,
    pub(super) by_engine: Node,
    pub(super) by_kernel: Node,
    /// Which node is enabled. `None` before the first replay, when both are, and after a failed
    /// switch.
    pub(super) is_kernel: Option<bool>,
}

impl EitherCopy {
    /// Enables the kernel's node or the engine's, and disables the other.
    ///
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
