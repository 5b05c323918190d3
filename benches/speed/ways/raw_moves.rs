//! What the way `blocking` does in place of owned transfers, file reads, scattered copies and
//! fills.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::Result;
use cudarc::driver::result;
use workloads::workload::Move;

use super::driver::Driver;
use super::raw_transfers::{DeviceMemory, HostMemory, PinnedMemory};
use crate::moves::{CHUNK, Checked, DATA, FILLER, LARGE, MEDIUM, cached_file, filled};
use crate::transfers::Transfer;

pub struct Mover {
    device: DeviceMemory,
    step: Step,
}

enum Step {
    Upload(HostMemory),
    Download(HostMemory),
    /// Through a pinned buffer, which is faster than a plain one.
    Read(File, PinnedMemory),
    Fill,
}

impl Mover {
    pub fn new(driver: &'static Driver, what: Move) -> Result<Self> {
        let len = match what {
            Move::OwnedUp | Move::OwnedDown | Move::FileUp => LARGE,
            Move::ScatterUp | Move::ScatterDown | Move::Fill => MEDIUM,
        };
        let mut device = DeviceMemory::new(driver, len)?;
        let pinned = |len| PinnedMemory::new(driver, len);
        let step = match what {
            Move::OwnedUp => Step::Upload(HostMemory::Plain(DATA.clone())),
            Move::OwnedDown => Step::Download(HostMemory::Plain(vec![0; len])),
            Move::FileUp => Step::Read(cached_file()?, pinned(CHUNK)?),
            Move::ScatterUp => {
                let mut host = pinned(len)?;
                host.bytes().copy_from_slice(&DATA[..len]);
                Step::Upload(HostMemory::Pinned(host))
            }
            Move::ScatterDown => Step::Download(HostMemory::Pinned(pinned(len)?)),
            Move::Fill => Step::Fill,
        };
        match step {
            Step::Download(_) => device.upload(&DATA[..len])?,
            // The memory may still hold the same bytes from an earlier workload.
            _ => fill(&mut device, 0.0)?,
        }
        Ok(Self { device, step })
    }
}

impl Transfer for Mover {
    async fn run(&mut self) -> Result<()> {
        let device = &mut self.device;
        match &mut self.step {
            Step::Upload(host) => device.upload(host.bytes()),
            Step::Download(host) => device.download(host.bytes()),
            Step::Read(file, chunk) => {
                file.rewind()?;
                for start in (0..device.len).step_by(CHUNK) {
                    file.read_exact(chunk.bytes())?;
                    let to = device.address + start as u64;
                    let stream = device.driver.stream(0)?;
                    // SAFETY: the length is a multiple of a chunk, and the stream is waited for.
                    unsafe { result::memcpy_htod_async(to, &*chunk.bytes(), stream) }?;
                    device.driver.synchronize(0)?;
                }
                Ok(())
            }
            Step::Fill => fill(device, FILLER),
        }
    }
}

impl Checked for Mover {
    fn bytes(&self) -> usize {
        self.device.len
    }

    async fn is_intact(&mut self) -> Result<bool> {
        let sent = &DATA[..self.device.len];
        match &mut self.step {
            Step::Download(host) => Ok(host.bytes() == sent),
            Step::Upload(_) | Step::Read(..) => holds(&self.device, sent),
            Step::Fill => holds(&self.device, &filled()),
        }
    }
}

fn fill(device: &mut DeviceMemory, value: f64) -> Result<()> {
    let count = u32::try_from(device.len / size_of::<f64>())?;
    // SAFETY: the memory has room for that many, and the stream is waited for.
    unsafe { device.driver.fill(0, device.address, count, value) }?;
    device.driver.synchronize(0)
}

fn holds(device: &DeviceMemory, expected: &[u8]) -> Result<bool> {
    assert_eq!(expected.len(), device.len);
    device.driver.bind()?;
    let mut received = vec![0_u8; CHUNK];
    for (index, expected) in expected.chunks(CHUNK).enumerate() {
        let from = device.address + (index * CHUNK) as u64;
        let received = &mut received[..expected.len()];
        // SAFETY: the range is within the memory, which no work is using.
        unsafe { result::memcpy_dtoh_sync(received, from) }?;
        if received != expected {
            return Ok(false);
        }
    }
    Ok(true)
}
