//! This crate's transfers, through its public interface.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cuda_await::{DeviceBuffer, HostBuffer, LaunchConfig, Queue};
use workloads::workload::Route;

use super::ours::Ours;
use crate::transfers::{BYTES, Bulk, Transfer, payload};

/// The kernel writes a result slot.
pub struct Scalar {
    ours: Arc<Ours>,
    sent: u32,
}

impl Scalar {
    pub fn new(ours: &Arc<Ours>) -> Self {
        let ours = Arc::clone(ours);
        Self { ours, sent: 0 }
    }
}

impl Transfer for Scalar {
    async fn run(&mut self) -> Result<()> {
        self.sent += 1;
        let ours = &*self.ours;
        let sent = self.sent;
        let received = ours.queues[0].run(|s| {
            let mut slot = s.slot::<u32>()?;
            // SAFETY: the kernel takes an address and a `u32`, and writes one `u32` there.
            unsafe { s.launch(&ours.store, LaunchConfig::new(1, 1), (&mut slot, sent)) }?;
            Ok(slot)
        });
        ensure!(received.await? == sent, "a wrong value arrived");
        Ok(())
    }
}

pub struct Copier {
    queue: Queue,
    device: DeviceBuffer<u8>,
    host: HostSide,
}

enum HostSide {
    PinnedSource(HostBuffer<u8>),
    PinnedTarget(HostBuffer<u8>),
    PlainSource(Vec<u8>),
    PlainTarget(Vec<u8>),
}

impl Copier {
    pub async fn new(ours: &Ours, route: Route) -> Result<Self> {
        let queue = ours.queues[0].clone();
        let device = match route {
            Route::PinnedUp | Route::SliceUp => queue.run(|s| s.alloc_zeroed::<u8>(BYTES)).await?,
            Route::PinnedDown | Route::SliceDown => queue.upload(&payload()).await?,
        };
        let host = match route {
            Route::PinnedUp => {
                let mut host = ours.gpu.host_buffer::<u8>(BYTES).await?;
                host.write().await?.copy_from_slice(&payload());
                HostSide::PinnedSource(host)
            }
            Route::PinnedDown => HostSide::PinnedTarget(ours.gpu.host_buffer(BYTES).await?),
            Route::SliceUp => HostSide::PlainSource(payload()),
            Route::SliceDown => HostSide::PlainTarget(vec![0; BYTES]),
        };
        Ok(Self {
            queue,
            device,
            host,
        })
    }
}

impl Transfer for Copier {
    async fn run(&mut self) -> Result<()> {
        let queue = &self.queue;
        let device = &mut self.device;
        match &mut self.host {
            HostSide::PinnedSource(host) => queue.run(|s| s.copy(&*host, device)).await?,
            HostSide::PinnedTarget(host) => queue.run(|s| s.copy(&*device, host)).await?,
            HostSide::PlainSource(host) => queue.upload_into(host, device).await?,
            HostSide::PlainTarget(host) => queue.download_into(&*device, host).await?,
        }
        Ok(())
    }
}

impl Bulk for Copier {
    async fn received(self) -> Result<Vec<u8>> {
        Ok(match self.host {
            HostSide::PinnedSource(_) | HostSide::PlainSource(_) => {
                self.queue.download(&self.device).await?
            }
            HostSide::PinnedTarget(host) => host.read().await?.to_vec(),
            HostSide::PlainTarget(host) => host,
        })
    }
}
