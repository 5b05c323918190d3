//! Whether a resource's contents can be used: the work that they were made from, and whether they
//! must first be zeroed.

use super::{Finished, Marks};
use crate::timeline::Point;

impl Marks {
    /// Notes that the contents are wrong if any of `sources` fails.
    pub(crate) fn add_sources(&self, sources: &[Point]) {
        let mut finished = Finished::new();
        let mut state = self.state();
        for point in sources {
            let mark = state.mark_of(point.timeline.progress(), &mut finished);
            mark.source = mark.source.max(point.position);
        }
        drop(state);
    }

    /// Replaces the resource's sources with those of all the `others`. It locks one resource at a
    /// time.
    pub(crate) fn set_sources_from<'a>(&self, others: impl Iterator<Item = &'a Self>) {
        let sources: Vec<_> = others
            .flat_map(|other| other.state().marks.clone())
            .collect();
        let mut finished = Finished::new();
        let mut state = self.state();
        state.marks.iter_mut().for_each(|mark| mark.source = 0);
        for theirs in &sources {
            let mark = state.mark_of(&theirs.progress, &mut finished);
            mark.source = mark.source.max(theirs.source);
        }
        drop(state);
    }

    /// Notes that all of the resource has been overwritten, so that it no longer depends on its
    /// sources or needs zeroing.
    pub(crate) fn renew(&self) {
        let mut state = self.state();
        state.blank = false;
        state.marks.iter_mut().for_each(|mark| mark.source = 0);
    }

    /// Whether `renew` would change anything.
    pub(in crate::track) fn needs_renewal(&self) -> bool {
        let state = self.state();
        state.blank || state.marks.iter().any(|mark| mark.source > 0)
    }

    /// Has the first submission that needs the contents zero them. Two readers on different threads
    /// could both try to, so the resource also becomes `unborrowed`.
    pub(crate) fn set_blank(&self) {
        let mut state = self.state();
        state.blank = true;
        state.unborrowed = true;
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.state().blank
    }
}
