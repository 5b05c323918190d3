//! Stream-ordered device memory.
//!
//! Memory comes back only when no work holds it, so it can be freed on any stream. That is done on
//! the memory thread, as the last holder may be the poller or a destructor on a worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::{Allocation, Home};
use crate::driver::Address;
use crate::poller::{Engine, Lane, Thread, Work};
use crate::sync::Mutex;
use crate::{ErrorKind, Result};

pub(crate) struct DevicePool {
    /// Its stream carries only frees.
    service: Arc<Lane>,
    returned: Mutex<Vec<Address>>,
    /// Locked while freeing, so that whoever is short of memory can wait for the frees under way.
    freeing: Mutex<Vec<Address>>,
}

impl DevicePool {
    /// Blocks: a pool's first allocation takes milliseconds.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let service = Lane::create(engine, "memory".into(), false, 1)?;
        let (driver, stream) = (engine.driver(), service.stream());
        // SAFETY: the stream is live, and nothing uses the memory.
        unsafe { driver.free(driver.allocate(1, stream)?, stream) }?;
        Ok(Arc::new(Self {
            service,
            returned: Mutex::new(Vec::new()),
            freeing: Mutex::new(Vec::new()),
        }))
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.service.engine()
    }

    /// Uninitialised memory, which exists from this point of `work` on.
    pub(super) fn allocate(self: &Arc<Self>, work: &Work, bytes: usize) -> Result<Arc<Allocation>> {
        work.refuse_in_graph("an allocation")?;
        if bytes == 0 {
            return Ok(self.adopt(0, 0));
        }
        let address = work.enqueue(1, |driver, stream| {
            // SAFETY: the stream is live.
            let allocate = || unsafe { driver.allocate(bytes, stream) };
            allocate().or_else(|error| match error.kind() {
                ErrorKind::OutOfMemory => self.free_returned().and_then(|()| allocate()),
                _ => Err(error),
            })
        });
        let address = address.map_err(|error| {
            error.during(format_args!("allocating {bytes} bytes on the device"))
        })?;
        let allocation = self.adopt(address, bytes);
        work.hold(Arc::clone(&allocation) as _);
        Ok(allocation)
    }

    /// Takes on the duty to free device memory.
    pub(super) fn adopt(self: &Arc<Self>, address: Address, bytes: usize) -> Arc<Allocation> {
        let counters = &self.engine().counters;
        counters.device_bytes.fetch_add(bytes, Relaxed);
        let home = Home::Device(Arc::clone(self));
        Arc::new(Allocation::new(address, bytes, home))
    }

    /// Stops counting memory that is no longer in a buffer.
    pub(super) fn forget(&self, bytes: usize) {
        let counters = &self.engine().counters;
        counters.device_bytes.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn take_back(self: &Arc<Self>, address: Address, bytes: usize) {
        self.forget(bytes);
        let mut returned = self.returned.lock();
        returned.push(address);
        let first = returned.len() == 1;
        drop(returned);
        if first {
            let pool = Arc::clone(self);
            self.engine()
                .defer(Thread::Memory, move |_| pool.free_returned());
        }
    }

    /// The context is bound.
    fn free_returned(&self) -> Result<()> {
        let mut freeing = self.freeing.lock();
        std::mem::swap(&mut *freeing, &mut *self.returned.lock());
        let (driver, stream) = (self.engine().driver(), self.service.stream());
        // SAFETY: no work holds memory that was returned.
        let free = |address| unsafe { driver.free(address, stream) };
        freeing.drain(..).map(free).fold(Ok(()), Result::and)
    }

    /// Blocks.
    pub(super) fn trim(&self) -> Result<()> {
        self.free_returned()?;
        // SAFETY: the stream is live.
        unsafe { self.engine().driver().trim(self.service.stream()) }
    }
}
