//! Counting the graphs that use a resource, and their replays.
//!
//! A graph leaves no mark until it is replayed, but may be replayed at any time. So while a graph
//! uses a resource, its memory must not be split, reused or given away.

use super::Marks;
use crate::timeline::Access;

impl Marks {
    /// Adds `change` to the number of graphs that use the resource with this `access`.
    pub(crate) fn count_graphs(&self, access: Access, change: isize) {
        let mut state = self.state();
        state.unborrowed = true;
        let graphs = &mut state.graphs[access as usize];
        *graphs = graphs.saturating_add_signed(change);
    }

    /// Whether a capture has ever used the resource. The answer is right only for a `Kept` value,
    /// which nothing else makes `unborrowed`.
    pub(in crate::track) fn was_captured(&self) -> bool {
        self.state().unborrowed
    }

    pub(crate) fn count_replay(&self) {
        self.state().replays += 1;
    }

    /// How often a graph that uses the resource has been replayed.
    pub(crate) fn replayed(&self) -> u64 {
        self.state().replays
    }

    /// Whether the replay of some graph would conflict with `access`.
    pub(crate) fn graph_conflicts(&self, access: Access) -> bool {
        let [readers, writers] = self.state().graphs;
        writers > 0 || (readers > 0 && access == Access::Write)
    }
}
