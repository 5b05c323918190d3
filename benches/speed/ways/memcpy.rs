//! One thread's `memcpy`: the yardstick for copying a plain slice through pinned staging.

use std::hint::black_box;

use anyhow::Result;

use crate::transfers::{BYTES, Bulk, Transfer, payload};

pub struct Memcpy {
    source: Vec<u8>,
    target: Vec<u8>,
}

impl Memcpy {
    pub fn new() -> Self {
        Self {
            source: payload(),
            target: vec![0; BYTES],
        }
    }
}

impl Transfer for Memcpy {
    async fn run(&mut self) -> Result<()> {
        black_box(&mut self.target).copy_from_slice(black_box(&self.source));
        Ok(())
    }
}

impl Bulk for Memcpy {
    async fn received(self) -> Result<Vec<u8>> {
        Ok(self.target)
    }
}
