//! The driver's pools of stream-ordered device memory.
//!
//! A pool takes memory from the system in steps of 32 MiB, and can give a step back only when all of
//! it is free. So small buffers that live long, among large ones that do not, would keep the whole
//! device. Once the first pool has grown, smaller sizes therefore each get a pool of their own.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::status::call;
use crate::driver::{Address, PoolSize, StreamRef};
use crate::error::code::NOT_SUPPORTED;
use crate::{Error, ErrorKind, Result};

/// The largest allocation of each further pool. Larger ones stay in the first.
const SIZE_TIERS: [usize; 7] = [
    4 << 10,
    16 << 10,
    64 << 10,
    256 << 10,
    1 << 20,
    4 << 20,
    16 << 20,
];

/// Until the first pool has this much, it serves all sizes, which spares a small program a step of
/// each other pool.
const SHARED_UP_TO: usize = 256 << 20;

/// `CUmemAccess_flags`.
const NO_ACCESS: i32 = 0;
const READ_WRITE: i32 = 3;

/// One of the driver's memory pools, set to keep all freed memory until it is trimmed.
///
/// The crate does not use the device's default pool, so that the program's settings for that pool
/// stay as they are.
pub(super) struct Pool {
    raw: usize,
    /// The other devices that have access to it.
    peers: Mutex<Vec<sys::CUdevice>>,
}

impl Pool {
    pub(super) fn create(device: sys::CUdevice) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let mut kept = u64::MAX;
        let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: zero is the default of every property. The location's fields are named differently
        // across cudarc's bindings, but always begin with a type and a device, of 32 bits each.
        unsafe {
            let mut properties = mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let properties = properties.as_mut_ptr();
            let kept = (&raw mut kept).cast();
            let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
            let location = (&raw mut (*properties).location).cast::<[i32; 2]>();
            location.write([on_device, device]);
            (*properties).allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            call!(cuMemPoolCreate(&mut raw, properties))?;
            call!(cuMemPoolSetAttribute(raw, threshold, kept))
                .inspect_err(|_| _ = sys::cuMemPoolDestroy(raw))?;
        }
        Ok(Self {
            raw: raw as usize,
            peers: Mutex::default(),
        })
    }

    pub(super) fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        let mut start = 0;
        // SAFETY: the pool and the stream are borrowed.
        unsafe {
            call!(cuMemAllocFromPoolAsync(
                &mut start,
                bytes,
                self.raw as _,
                stream.0 as _
            ))
        }?;
        Ok(start)
    }

    fn size(&self) -> Result<PoolSize> {
        // SAFETY: the pool is borrowed.
        unsafe { size(self.raw as _) }
    }

    fn peers(&self) -> MutexGuard<'_, Vec<sys::CUdevice>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets another device read and write the pool's memory.
    pub(super) fn admit(&self, peer: sys::CUdevice) -> Result<()> {
        self.peers().push(peer);
        self.set_access(peer, READ_WRITE)
    }

    fn set_access(&self, device: sys::CUdevice, flags: i32) -> Result<()> {
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        let access = [on_device, device, flags];
        // SAFETY: the pool is borrowed. An access is a location and its flags, of 32 bits each.
        unsafe { call!(cuMemPoolSetAccess(self.raw as _, access.as_ptr().cast(), 1)) }
    }

    /// Destroys the pool, after taking each peer's access away. The driver reuses a pool's handle,
    /// and the next pool would otherwise inherit the access without its mappings.
    pub(super) fn destroy(self) {
        // One call for each, as the driver refuses a whole list for one bad entry.
        self.peers()
            .iter()
            .for_each(|&peer| _ = self.set_access(peer, NO_ACCESS));
        // SAFETY: the pool is owned. The driver keeps it until its last allocation is freed.
        unsafe { sys::cuMemPoolDestroy(self.raw as _) };
    }
}

/// All pools of one context.
pub(super) struct Pools {
    device: sys::CUdevice,
    /// Serves large allocations, and all others until it has grown to [`SHARED_UP_TO`].
    first: Pool,
    /// The pool for each of [`SIZE_TIERS`]. Each is made when it is first needed, and is `None` if
    /// the driver refused it.
    tiers: [OnceLock<Option<Pool>>; SIZE_TIERS.len()],
}

impl Pools {
    /// Makes the first pool, and checks that it can allocate. `stream` must be idle.
    ///
    /// A pool reserves far more addresses than the device has memory, when it is made or first
    /// used. Under a limit on address space, as from `ulimit -v`, only plain allocation works. This
    /// then fails with the same code as on a device that has no pools.
    pub(super) fn open(device: sys::CUdevice, stream: StreamRef<'_>) -> Result<Self> {
        let try_out = |first: Pool| {
            let on = stream.0 as _;
            // SAFETY: the stream is borrowed, and nothing uses the byte.
            let free = |start| unsafe {
                call!(cuMemFreeAsync(start, on)).and_then(|()| call!(cuStreamSynchronize(on)))
            };
            if let Err(error) = first.allocate(1, stream).and_then(free) {
                first.destroy();
                return Err(error);
            }
            Ok(Self {
                device,
                first,
                tiers: Default::default(),
            })
        };
        match Pool::create(device).and_then(try_out) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                tracing::warn!(
                    target: "cuda_await",
                    "no memory pool can be had, perhaps under `ulimit -v`, so frees wait for the device"
                );
                Err(Error::driver("making a memory pool", NOT_SUPPORTED))
            }
            opened => opened,
        }
    }

    fn all(&self) -> impl Iterator<Item = &Pool> {
        let tiers = self.tiers.iter().filter_map(|tier| tier.get()?.as_ref());
        std::iter::once(&self.first).chain(tiers)
    }

    /// Allocates from the pool for this size, or from any other if the device is out of memory.
    pub(super) fn allocate(&self, bytes: usize, stream: StreamRef<'_>) -> Result<Address> {
        let tier = SIZE_TIERS.iter().position(|&largest| bytes <= largest);
        let own = match tier.map(|tier| &self.tiers[tier]) {
            Some(tier) if tier.get().is_some() || self.first.size()?.reserved >= SHARED_UP_TO => {
                tier.get_or_init(|| self.create_tier().ok()).as_ref()
            }
            _ => None,
        };
        let preferred = own.unwrap_or(&self.first);
        let allocated = preferred.allocate(bytes, stream);
        if allocated
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        {
            // The device has no step left for this pool, but another may have a hole.
            let may_fit = |pool: &&Pool| {
                pool.raw != preferred.raw && pool.size().is_ok_and(|size| size.cached >= bytes)
            };
            let mut others = self.all().filter(may_fit);
            return others
                .find_map(|pool| pool.allocate(bytes, stream).ok())
                .map_or(allocated, Ok);
        }
        allocated
    }

    /// Makes a further pool, which the first pool's peers can also reach.
    fn create_tier(&self) -> Result<Pool> {
        let pool = Pool::create(self.device)?;
        // A refusal is harmless: without direct access, the driver copies through the host.
        self.first
            .peers()
            .iter()
            .for_each(|&peer| _ = pool.admit(peer));
        Ok(pool)
    }

    pub(super) fn admit(&self, peer: sys::CUdevice) -> Result<()> {
        self.all().try_for_each(|pool| pool.admit(peer))
    }

    pub(super) fn size(&self) -> Result<PoolSize> {
        self.all().try_fold(PoolSize::default(), |all, pool| {
            let size = pool.size()?;
            Ok(PoolSize {
                reserved: all.reserved + size.reserved,
                cached: all.cached + size.cached,
            })
        })
    }

    /// Trims one pool after another, until they have about `bytes` together.
    pub(super) fn trim(&self, bytes: usize) -> Result<()> {
        for pool in self.all() {
            let excess = self.size()?.reserved.saturating_sub(bytes);
            let keep = pool.size()?.reserved.saturating_sub(excess);
            // SAFETY: the pool is borrowed.
            unsafe { call!(cuMemPoolTrimTo(pool.raw as _, keep)) }?;
        }
        Ok(())
    }

    /// Returns the unused bytes in these pools and in the device's default pool. The driver takes
    /// such memory back when it runs short.
    pub(super) fn cached(&self) -> Result<usize> {
        let mut default = ptr::null_mut();
        // SAFETY: the default pool lives as long as its device.
        let theirs = unsafe {
            // Under a limit on address space, the default pool may not exist. It then holds
            // nothing.
            match call!(cuDeviceGetDefaultMemPool(&mut default, self.device)) {
                Ok(()) => size(default)?.cached,
                Err(_) => 0,
            }
        };
        Ok(self.size()?.cached + theirs)
    }

    pub(super) fn destroy(self) {
        let tiers = self.tiers.into_iter().filter_map(|tier| tier.into_inner()?);
        tiers.chain([self.first]).for_each(Pool::destroy);
    }
}

/// Returns how much memory a pool holds.
///
/// # Safety
///
/// The pool is live.
unsafe fn size(pool: sys::CUmemoryPool) -> Result<PoolSize> {
    let get = |name| {
        let mut bytes = 0_u64;
        // SAFETY: the caller's promise. Both attributes have 64 bits.
        unsafe { call!(cuMemPoolGetAttribute(pool, name, (&raw mut bytes).cast())) }?;
        Ok::<_, Error>(bytes as usize)
    };
    let reserved = get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let cached = reserved.saturating_sub(get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
    Ok(PoolSize { reserved, cached })
}
