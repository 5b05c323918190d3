//! Device memory, allocated in stream order.
//!
//! Memory comes back only when no submission holds it, so it can be freed on any stream. That is
//! done on the memory thread, as the last holder may be the poller or a destructor on a worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::{Address, Driver, StreamRef};
use crate::encode::{Cost, Encoder};
use crate::forecast::tuning::CHECKED_ALLOCATION;
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;
use crate::timeline::{Timeline, Timelines};
use crate::track::{Region, Storage};
use crate::{Error, ErrorKind, Result};

pub(crate) struct DevicePool {
    /// Its stream carries only frees.
    service: Arc<Timeline>,
    /// Virtual GPUs, and Windows in TCC mode, have no pools. There each free waits for the device.
    stream_ordered: bool,
    returned: Mutex<Vec<Address>>,
    /// Locked while freeing, so that whoever is short of memory can wait for the frees under way.
    freeing: Mutex<Vec<Address>>,
}

impl DevicePool {
    /// Blocks: a pool's first allocation takes milliseconds.
    pub(super) fn open(timelines: &Timelines) -> Result<Arc<Self>> {
        const NOT_SUPPORTED: u32 = 801;
        let driver = timelines.engine().driver();
        let pool = Self {
            service: timelines.create("memory".into(), false, 1)?,
            stream_ordered: match driver.create_pool() {
                Err(error) if error.driver_code() == Some(NOT_SUPPORTED) => false,
                created => created.map(|()| true)?,
            },
            returned: Mutex::new(Vec::new()),
            freeing: Mutex::new(Vec::new()),
        };
        let first = driver.allocate(1, pool.service.stream())?;
        pool.returned.lock().push(first);
        pool.free_returned().map(|()| Arc::new(pool))
    }

    /// Uninitialised memory, which exists from this point of the submission on.
    pub(super) fn allocate(
        self: &Arc<Self>,
        encoder: &Encoder,
        bytes: usize,
    ) -> Result<Arc<Region>> {
        encoder.refuse_in_graph("an allocation")?;
        let allocate =
            |driver: &dyn Driver, stream: StreamRef<'_>| self.find(driver, bytes, stream);
        let address = match bytes {
            0 => Ok(0),
            _ => encoder.enqueue(Cost::plain(1), allocate),
        };
        let during =
            |error: Error| error.during(format_args!("allocating {bytes} bytes on the device"));
        // SAFETY: the driver has just allocated it.
        let region = unsafe { self.adopt(address.map_err(during)?, bytes) };
        encoder.hold_and_mark(Arc::clone(&region) as _);
        Ok(region)
    }

    /// Before it fails, it frees what the memory thread has not got to yet. The driver is slow to
    /// refuse a large allocation, so that is asked for at most once, and only if it should fit.
    fn find(&self, driver: &dyn Driver, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        let catch_up = || {
            self.stream_ordered
                .then(|| self.free_returned())
                .transpose()
        };
        if bytes < CHECKED_ALLOCATION {
            return driver
                .allocate(bytes, stream)
                .or_else(|error| match error.kind() {
                    ErrorKind::OutOfMemory => {
                        catch_up().and_then(|_| driver.allocate(bytes, stream))
                    }
                    _ => Err(error),
                });
        }
        let available = catch_up().and_then(|_| driver.available_memory())?;
        if available < bytes {
            const OUT_OF_MEMORY: u32 = 2;
            let detail = format_args!("only {available} bytes are free");
            return Err(Error::driver("the allocation", OUT_OF_MEMORY).with_detail(detail));
        }
        driver.allocate(bytes, stream)
    }

    /// Takes on the duty to free device memory.
    ///
    /// # Safety
    ///
    /// The driver allocated the memory, and nothing else will free it.
    pub(crate) unsafe fn adopt(self: &Arc<Self>, address: Address, bytes: usize) -> Arc<Region> {
        self.engine()
            .counters
            .device_bytes
            .fetch_add(bytes, Relaxed);
        // SAFETY: the caller's promise.
        Arc::new(unsafe { Region::new(address, bytes, Arc::clone(self) as _) })
    }

    /// The context is bound. Without stream order, this is one of our threads.
    fn free_returned(&self) -> Result<()> {
        let (driver, stream) = (self.engine().driver(), self.service.stream());
        // SAFETY: no submission holds memory that was returned.
        let free = |address| unsafe { driver.free(address, stream) };
        let free_all = || {
            let mut freeing = self.freeing.lock();
            std::mem::swap(&mut *freeing, &mut *self.returned.lock());
            freeing.drain(..).map(free).fold(Ok(()), Result::and)
        };
        match self.stream_ordered {
            true => free_all(),
            false => self.service.room().device().paused(free_all),
        }
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.free_returned()?;
        let driver = self.engine().driver();
        driver.synchronize(self.service.stream())?;
        driver.trim()
    }
}

impl Storage for DevicePool {
    fn engine(&self) -> &Arc<Engine> {
        self.service.engine()
    }

    fn is_pinned(&self) -> bool {
        false
    }

    fn take_back(self: Arc<Self>, region: &Region) {
        let engine = Arc::clone(self.engine());
        engine
            .counters
            .device_bytes
            .fetch_sub(region.bytes(), Relaxed);
        let mut returned = self.returned.lock();
        returned.push(region.address());
        let first = returned.len() == 1;
        drop(returned);
        if first {
            engine.defer(Role::Memory, move |_| self.free_returned());
        }
    }
}
