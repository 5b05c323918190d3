//! Green contexts. Multiprocessors are counted, but blocks do not compete for them.

use super::state::State;
use crate::Result;
use crate::driver::GreenContext;

/// As on an H100.
pub(super) const MULTIPROCESSORS: u32 = 132;

fn multiprocessors(whole: Option<&GreenContext>) -> u32 {
    whole.map_or(MULTIPROCESSORS, |green| green.multiprocessors)
}

impl State {
    /// Returns the sizes that can be split off `whole`. Their granularity depends on the compute
    /// capability.
    pub(super) fn split_sizes(&self, whole: Option<&GreenContext>) -> Vec<u32> {
        let (least, step) = match self.code.capability {
            Some(..80) => (2, 2),
            Some(..90) => (4, 2),
            _ => (8, 8),
        };
        (least..multiprocessors(whole)).step_by(step).collect()
    }

    pub(super) fn split(&mut self, whole: Option<&GreenContext>, size: u32) -> [GreenContext; 2] {
        self.green_contexts += 2;
        [size, multiprocessors(whole) - size].map(|multiprocessors| GreenContext {
            raw: self.new_handle(),
            multiprocessors,
        })
    }

    /// Destroys a green context. It is a violation if a stream or a chain of it still exists.
    pub(super) fn destroy_green(&mut self, green: GreenContext) -> Result<()> {
        self.green_contexts -= 1;
        let mut streams = self.streams.all.iter();
        let has_chain = self
            .code
            .chains
            .values()
            .any(|chain| chain.green == Some(green.raw));
        if has_chain || streams.any(|stream| stream.green == Some(green.raw) && !stream.destroyed) {
            return Err(self.rules.violation("use after free of a green context"));
        }
        Ok(())
    }
}
