//! What one run of a case measures.

use std::time::{Duration, Instant};

/// The cost of one operation.
pub struct Cost {
    pub operation: &'static str,
    pub value: f64,
    pub unit: &'static str,
}

impl Cost {
    /// The time for each of `count` operations that took `time` in all.
    pub fn each(operation: &'static str, time: Duration, count: usize) -> Self {
        Self {
            operation,
            value: time.as_secs_f64() * 1e9 / count as f64,
            unit: "ns",
        }
    }

    /// The same, for operations that began at `start` and have just ended.
    pub fn since(operation: &'static str, start: Instant, count: usize) -> Self {
        Self::each(operation, start.elapsed(), count)
    }
}
