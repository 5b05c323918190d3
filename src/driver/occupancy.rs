//! How many blocks of a kernel fit on a multiprocessor, for every shape.
//!
//! The driver answers for one shape at a time, and waits for any load before it does. So all
//! answers are collected while the kernel itself is loaded. Threads and shared memory limit the
//! count independently, which makes two short tables enough.

use std::collections::HashMap;
use std::sync::Arc;

const WARP: u32 = 32;

/// Shares the tables among a module's kernels that need the same resources. Measuring takes twice
/// as long as loading a small kernel.
#[derive(Default)]
pub(crate) struct OccupancyCache(HashMap<[u32; 4], Arc<Occupancy>>);

impl OccupancyCache {
    /// Returns the tables for a kernel with these limits, and measures them if they are new. `ask`
    /// is as for [`Occupancy::measure`].
    pub(super) fn get(
        &mut self,
        registers: u32,
        max_threads: u32,
        max_bytes: u32,
        ask: impl Fn(u32, u32) -> u32,
    ) -> Arc<Occupancy> {
        // The answer for blocks of one thread is part of the key, because it reveals limits that no
        // attribute reports, such as the number of barriers.
        let tables = self.0.entry([registers, max_threads, max_bytes, ask(1, 0)]);
        let measure = || Arc::new(Occupancy::measure(max_threads, max_bytes, ask));
        Arc::clone(tables.or_insert_with(measure))
    }
}

/// One kernel's answers for every block size and amount of shared memory.
pub(crate) struct Occupancy {
    /// The blocks that fit with 1, 2, ... warps each, and no dynamic shared memory.
    blocks_by_warps: Vec<u32>,
    /// The most dynamic shared memory with which 1, 2, ... blocks fit.
    bytes_by_blocks: Vec<u32>,
}

impl Occupancy {
    /// Builds the tables. `ask(threads, bytes)` returns how many blocks fit with that many threads
    /// and bytes of dynamic shared memory each.
    fn measure(max_threads: u32, max_bytes: u32, ask: impl Fn(u32, u32) -> u32) -> Self {
        let threads = |warps: u32| (warps * WARP).min(max_threads);
        let all_warps = 1..=max_threads.div_ceil(WARP);
        let blocks_by_warps: Vec<_> = all_warps.map(|warps| ask(threads(warps), 0)).collect();
        // Take the block size of which most blocks fit, so that only shared memory limits the count
        // below. Then search for each count's most bytes by bisection.
        let sizes = blocks_by_warps.iter().copied().zip(1..);
        let (most_blocks, warps) = sizes.max().unwrap_or_default();
        let mut too_many = max_bytes + 1;
        let most_bytes = |blocks: u32| {
            let mut fits = 0;
            while too_many - fits > 1 {
                let bytes = fits.midpoint(too_many);
                if ask(threads(warps), bytes) >= blocks {
                    fits = bytes;
                } else {
                    too_many = bytes;
                }
            }
            fits
        };
        Self {
            bytes_by_blocks: (1..=most_blocks).map(most_bytes).collect(),
            blocks_by_warps,
        }
    }

    /// Returns how many blocks of this shape fit on one multiprocessor. `threads` must be from 1 to
    /// the kernel's limit.
    pub(crate) fn blocks(&self, threads: u32, bytes: u32) -> u32 {
        let by_bytes = self.bytes_by_blocks.partition_point(|&most| bytes <= most);
        self.blocks_by_warps[threads.div_ceil(WARP) as usize - 1].min(by_bytes as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_give_the_drivers_answer_for_every_shape() {
        for (max_threads, max_bytes, fixed) in [(1024, 9000, 100), (100, 500, 3000), (1, 0, 1)] {
            let driver = |threads: u32, bytes: u32| {
                assert!((1..=max_threads).contains(&threads) && bytes <= max_bytes);
                (64 / threads.div_ceil(WARP))
                    .min(10_000 / (fixed + bytes))
                    .min(32)
            };
            let tables = Occupancy::measure(max_threads, max_bytes, driver);
            for threads in [1, 32, 33, 65, 100, 700, 1024].map(|it| it.min(max_threads)) {
                for bytes in 0..=max_bytes {
                    let blocks = tables.blocks(threads, bytes);
                    assert_eq!(blocks, driver(threads, bytes), "{threads} {bytes}");
                }
            }
        }
    }
}
