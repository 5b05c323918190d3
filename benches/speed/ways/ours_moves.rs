//! This crate's owned transfers, file reads, scattered copies and fills.

use std::fs::File;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use cuda_await::{DeviceBuffer, HostBuffer, Queue};
use workloads::workload::Move;

use super::ours::Ours;
use crate::moves::{CHUNK, Checked, DATA, FILLER, LARGE, MEDIUM, cached_file, filled};
use crate::transfers::Transfer;

const BLOCK: usize = 16 << 10;

pub enum Mover {
    OwnedUp(Queue, Vec<u8>, DeviceBuffer<u8>),
    OwnedDown(Queue, DeviceBuffer<u8>, Vec<u8>),
    FileUp(Queue, Arc<File>, DeviceBuffer<u8>),
    Scatter(Scatter),
    Fill(Queue, DeviceBuffer<f64>),
}

impl Mover {
    pub async fn new(ours: &Ours, what: Move) -> Result<Self> {
        let queue = &ours.queues[0];
        let on = ours.queues[0].clone();
        Ok(match what {
            Move::OwnedUp => Self::OwnedUp(on, DATA.clone(), queue.alloc_zeroed(LARGE).await?),
            Move::OwnedDown => Self::OwnedDown(on, queue.upload(&DATA).await?, vec![0; LARGE]),
            Move::FileUp => {
                Self::FileUp(on, cached_file()?.into(), queue.alloc_zeroed(LARGE).await?)
            }
            Move::ScatterUp => Self::Scatter(Scatter::new(ours, on, true).await?),
            Move::ScatterDown => Self::Scatter(Scatter::new(ours, on, false).await?),
            Move::Fill => Self::Fill(on, queue.alloc_zeroed(MEDIUM / size_of::<f64>()).await?),
        })
    }
}

impl Transfer for Mover {
    async fn run(&mut self) -> Result<()> {
        match self {
            Self::OwnedUp(queue, from, to) => {
                *from = queue
                    .upload_owned_into(take(from), to)
                    .await
                    .map_err(|it| it.error)?;
            }
            Self::OwnedDown(queue, from, to) => {
                *to = queue
                    .download_owned_into(&*from, take(to))
                    .await
                    .map_err(|it| it.error)?;
            }
            Self::FileUp(queue, from, to) => queue.read_file(from, 0, to).await?,
            Self::Scatter(scatter) => scatter.submit().await?.await?,
            Self::Fill(queue, to) => queue.run(|s| s.fill(to, FILLER)).await?,
        }
        Ok(())
    }
}

impl Checked for Mover {
    fn bytes(&self) -> usize {
        match self {
            Self::OwnedUp(..) | Self::OwnedDown(..) | Self::FileUp(..) => LARGE,
            Self::Scatter(_) | Self::Fill(..) => MEDIUM,
        }
    }

    async fn is_intact(&mut self) -> Result<bool> {
        match self {
            Self::OwnedUp(queue, _, to) | Self::FileUp(queue, _, to) => {
                holds(queue, to, &DATA).await
            }
            Self::OwnedDown(_, _, to) => Ok(*to == *DATA),
            Self::Scatter(scatter) => scatter.is_intact().await,
            Self::Fill(queue, to) => {
                Ok(bytemuck::cast_slice::<_, u8>(&queue.download(&*to).await?) == filled())
            }
        }
    }
}

/// Whether `buffer` holds `expected`.
pub async fn holds(queue: &Queue, buffer: &DeviceBuffer<u8>, expected: &[u8]) -> Result<bool> {
    let mut received = vec![0; CHUNK.min(expected.len())];
    for (index, expected) in expected.chunks(CHUNK).enumerate() {
        let start = index * CHUNK;
        let received = &mut received[..expected.len()];
        queue
            .download_into(&buffer.slice(start..start + expected.len())?, received)
            .await?;
        if received != expected {
            return Ok(false);
        }
    }
    Ok(buffer.len() == expected.len())
}

/// Shuffled blocks, between pinned memory and the device.
pub struct Scatter {
    queue: Queue,
    upward: bool,
    host: HostBuffer<u8>,
    device: DeviceBuffer<u8>,
    ranges: Vec<(Range<usize>, usize)>,
}

impl Scatter {
    pub async fn new(ours: &Ours, queue: Queue, upward: bool) -> Result<Self> {
        let mut host = ours.gpu.host_buffer::<u8>(MEDIUM).await?;
        let mut device = queue.alloc_zeroed::<u8>(MEDIUM).await?;
        if upward {
            host.write().await?.copy_from_slice(&DATA[..MEDIUM]);
        } else {
            host.write().await?.fill(0);
            queue.upload_into(&DATA[..MEDIUM], &mut device).await?;
        }
        let mut rng = fastrand::Rng::with_seed(0xB10C);
        let [sources, targets] = [(); 2].map(|()| {
            let mut starts: Vec<_> = (0..MEDIUM).step_by(BLOCK).collect();
            rng.shuffle(&mut starts);
            starts
        });
        let ranges = sources
            .into_iter()
            .map(|start| start..start + BLOCK)
            .zip(targets)
            .collect();
        Ok(Self {
            queue,
            upward,
            host,
            device,
            ranges,
        })
    }

    pub async fn submit(&mut self) -> Result<cuda_await::GpuFuture<()>> {
        let ranges = self.ranges.iter().cloned();
        let submitted = self.queue.submit(|s| match self.upward {
            true => s.copy_ranges(&self.host, &mut self.device, ranges),
            false => s.copy_ranges(&self.device, &mut self.host, ranges),
        });
        Ok(submitted.await?)
    }

    pub async fn is_intact(&self) -> Result<bool> {
        let matches = |received: &[u8]| {
            self.ranges
                .iter()
                .all(|(from, to)| received[*to..to + BLOCK] == DATA[from.clone()])
        };
        Ok(match self.upward {
            true => matches(&self.queue.download(&self.device).await?),
            false => matches(self.host.read().await?),
        })
    }
}
