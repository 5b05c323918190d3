//! Hands out the blocks of the paged cache.
//!
//! The crate does not order uses of the cache, so this does. A block is freed as soon as its
//! sequence leaves, though a step in flight may still use it, and its next owner waits for that
//! step on the device.

use std::sync::{Arc, Mutex};

use cuda_await::Fence;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// As in kernels.cu.
pub const BLOCK_TOKENS: usize = 16;

pub struct Cache {
    /// A permit for each free block, so that sequences wait their turn.
    permits: Arc<Semaphore>,
    free: Mutex<Free>,
}

struct Free {
    blocks: Vec<u32>,
    /// The last step that may be using any of them.
    last_use: Option<Fence>,
}

/// The blocks of one sequence. Dropping them frees them.
pub struct Blocks {
    pub table: Vec<u32>,
    /// What the first pass over them must wait for.
    pub after: Option<Fence>,
    cache: Arc<Cache>,
    _permit: OwnedSemaphorePermit,
}

impl Cache {
    pub fn new(blocks: usize) -> Arc<Self> {
        Arc::new(Self {
            permits: Arc::new(Semaphore::new(blocks)),
            free: Mutex::new(Free {
                blocks: (0..blocks as u32).collect(),
                last_use: None,
            }),
        })
    }

    pub fn free_blocks(&self) -> usize {
        self.permits.available_permits()
    }

    /// Waits for all the blocks that a sequence may come to need, so that none stalls halfway.
    pub async fn reserve(self: &Arc<Self>, tokens: usize) -> Blocks {
        let count = tokens.div_ceil(BLOCK_TOKENS);
        let permit = Arc::clone(&self.permits)
            .acquire_many_owned(count as u32)
            .await;
        let mut free = self.free.lock().unwrap();
        let rest = free.blocks.len() - count;
        Blocks {
            table: free.blocks.split_off(rest),
            after: free.last_use.clone(),
            cache: Arc::clone(self),
            _permit: permit.expect("the semaphore is never closed"),
        }
    }
}

impl Blocks {
    /// Frees blocks that steps up to `last_step` may be using.
    pub fn free_after(self, last_step: Fence) {
        self.cache.free.lock().unwrap().last_use = Some(last_step);
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        self.cache
            .free
            .lock()
            .unwrap()
            .blocks
            .append(&mut self.table);
    }
}
