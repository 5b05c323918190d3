//! What a way must provide to run the spinning workloads.

use anyhow::Result;

/// The source of every kernel.
pub const PTX: &str = include_str!("kernels.ptx");

/// How many streams a bridge has. It creates them back to back, once, so that the driver spreads
/// them over its hardware queues alike for every way.
pub const STREAMS: usize = 8;

/// One of the two kernels that spin for a given time.
#[derive(Clone, Copy)]
pub enum Spinner {
    Main,
    Other,
}

/// One launch of a spinning kernel.
#[derive(Clone, Copy)]
pub struct Spin {
    pub kernel: Spinner,
    pub nanos: u64,
}

impl Spin {
    /// A launch of the main kernel.
    pub const fn lasting(nanos: u64) -> Self {
        Self {
            kernel: Spinner::Main,
            nanos,
        }
    }
}

/// A way for a task to wait for a kernel.
pub trait Bridge: Send + Sync + 'static {
    /// Launches `spin` on one of the [`STREAMS`] and resolves when it has finished.
    fn spin(&self, stream: usize, spin: Spin) -> impl Future<Output = Result<()>> + Send;
}
