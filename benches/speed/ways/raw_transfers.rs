//! The transfers of the way `blocking`: enqueue, then synchronize.

use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{result, sys};
use workloads::workload::Route;

use super::driver::Driver;
use crate::transfers::{BYTES, Bulk, Transfer, payload};

/// The kernel writes device memory, which is copied to pinned memory that is kept for the purpose.
pub struct Scalar {
    device: DeviceMemory,
    host: PinnedMemory,
    sent: u32,
}

impl Scalar {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        Ok(Self {
            device: DeviceMemory::new(driver, size_of::<u32>())?,
            host: PinnedMemory::new(driver, size_of::<u32>())?,
            sent: 0,
        })
    }
}

impl Transfer for Scalar {
    async fn run(&mut self) -> Result<()> {
        self.sent += 1;
        // SAFETY: the memory has room for a `u32`, and `download` waits for the stream.
        unsafe { self.device.driver.store(0, self.device.address, self.sent) }?;
        let received = self.host.bytes();
        self.device.download(received)?;
        ensure!(received == self.sent.to_ne_bytes(), "a wrong value arrived");
        Ok(())
    }
}

pub struct Copier {
    upward: bool,
    device: DeviceMemory,
    host: HostMemory,
}

pub enum HostMemory {
    Pinned(PinnedMemory),
    Plain(Vec<u8>),
}

impl HostMemory {
    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pinned(pinned) => pinned.bytes(),
            Self::Plain(plain) => plain,
        }
    }
}

impl Copier {
    pub fn new(driver: &'static Driver, route: Route) -> Result<Self> {
        let mut device = DeviceMemory::new(driver, BYTES)?;
        let mut host = match route {
            Route::PinnedUp | Route::PinnedDown => {
                HostMemory::Pinned(PinnedMemory::new(driver, BYTES)?)
            }
            Route::SliceUp | Route::SliceDown => HostMemory::Plain(vec![0; BYTES]),
        };
        let upward = matches!(route, Route::PinnedUp | Route::SliceUp);
        if upward {
            host.bytes().copy_from_slice(&payload());
        } else {
            device.upload(&payload())?;
        }
        Ok(Self {
            upward,
            device,
            host,
        })
    }
}

impl Transfer for Copier {
    async fn run(&mut self) -> Result<()> {
        if self.upward {
            self.device.upload(self.host.bytes())
        } else {
            self.device.download(self.host.bytes())
        }
    }
}

impl Bulk for Copier {
    async fn received(mut self) -> Result<Vec<u8>> {
        if self.upward {
            self.host.bytes().fill(0);
            self.device.download(self.host.bytes())?;
        }
        Ok(self.host.bytes().to_vec())
    }
}

/// Device memory that is used only on the first stream.
pub struct DeviceMemory {
    pub driver: &'static Driver,
    pub address: sys::CUdeviceptr,
    pub len: usize,
}

impl DeviceMemory {
    pub fn new(driver: &'static Driver, len: usize) -> Result<Self> {
        driver.bind()?;
        // SAFETY: any bytes that the memory holds are valid `u8`s.
        let address = unsafe { result::malloc_sync(len) }?;
        Ok(Self {
            driver,
            address,
            len,
        })
    }

    pub fn upload(&mut self, source: &[u8]) -> Result<()> {
        assert_eq!(source.len(), self.len);
        // SAFETY: the lengths match, and `source` stays borrowed until the stream is done.
        unsafe { result::memcpy_htod_async(self.address, source, self.driver.stream(0)?) }?;
        self.driver.synchronize(0)
    }

    pub fn download(&self, target: &mut [u8]) -> Result<()> {
        assert_eq!(target.len(), self.len);
        // SAFETY: the lengths match, and `target` stays borrowed until the stream is done.
        unsafe { result::memcpy_dtoh_async(target, self.address, self.driver.stream(0)?) }?;
        self.driver.synchronize(0)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: this value owns the memory, and every use of it was waited for. On an error it
        // leaks.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// Owns its bytes, which are initialised.
pub struct PinnedMemory(NonNull<[u8]>);

// SAFETY: it owns plain bytes, like a `Box<[u8]>`.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    pub fn new(driver: &Driver, len: usize) -> Result<Self> {
        driver.bind()?;
        // SAFETY: the memory is initialised below, before anything reads it.
        let start = unsafe { result::malloc_host(len, 0) }?;
        let start = NonNull::new(start.cast::<u8>()).context("the driver gave a null pointer")?;
        // SAFETY: the allocation is `len` bytes long.
        unsafe { start.write_bytes(0, len) };
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are owned and initialised, and the device touches them only while a
        // copy borrows this slice.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: this value owns the memory, and no copy borrows it. On an error it leaks.
        let _ = unsafe { result::free_host(self.0.as_ptr().cast()) };
    }
}
