//! The ways that programs wait for a kernel without a bridge.

use std::ffi::c_void;

use anyhow::Result;
use cudarc::driver::result;
use tokio::sync::oneshot;
use workloads::bridge::{Bridge, Spin};

use super::driver::Driver;

/// Blocks the worker.
pub struct Blocking(pub &'static Driver);

impl Bridge for Blocking {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        self.0.spin(stream, spin)?;
        self.0.synchronize(stream)
    }
}

/// Blocks a thread of Tokio's blocking pool.
pub struct SpawnBlocking(pub &'static Driver);

impl Bridge for SpawnBlocking {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        let driver = self.0;
        let task = tokio::task::spawn_blocking(move || {
            driver.spin(stream, spin)?;
            driver.synchronize(stream)
        });
        task.await?
    }
}

/// Puts a thread of Tokio's blocking pool to sleep.
pub struct SleepingThread(pub &'static Driver);

impl Bridge for SleepingThread {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        let driver = self.0;
        let task = tokio::task::spawn_blocking(move || {
            driver.spin(stream, spin)?;
            driver.sleep_until_done(stream)
        });
        task.await?
    }
}

/// Has the driver's own thread send on a channel.
pub struct HostFunc(pub &'static Driver);

impl Bridge for HostFunc {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        self.0.spin(stream, spin)?;
        let done = self.signal_after(stream)?;
        Ok(done.await?)
    }
}

impl HostFunc {
    fn signal_after(&self, stream: usize) -> Result<oneshot::Receiver<()>> {
        unsafe extern "C" fn signal(sender: *mut c_void) {
            // SAFETY: this is the box made below, and the driver calls a host function once.
            let sender = unsafe { Box::from_raw(sender.cast::<oneshot::Sender<()>>()) };
            // The receiver is gone only if the benchmark has already failed.
            let _ = sender.send(());
        }

        let stream = self.0.stream(stream)?;
        let (sender, receiver) = oneshot::channel::<()>();
        let sender = Box::into_raw(Box::new(sender));
        // SAFETY: the stream is never destroyed; `signal` takes over the box and calls no CUDA.
        unsafe { result::stream::launch_host_function(stream, signal, sender.cast()) }?;
        Ok(receiver)
    }
}
