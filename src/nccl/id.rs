//! What the ranks of a communicator find each other by.

use std::fmt;

use crate::driver::cuda::PendingCall;
use crate::driver::nccl::IdBytes;
use crate::runtime::Role;
use crate::{Error, Gpu, Result};

/// The name of one communicator. It is NCCL's `ncclUniqueId`, and can be used once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(IdBytes);

impl Id {
    /// Makes a new id. The ranks meet through this process, so it must live until all have joined.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no `libnccl.so.2` of
    /// version 2.18 or later.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn new(gpu: &Gpu) -> Result<Self> {
        let pending = PendingCall::new();
        let made = gpu.engine().call(Role::Loader, |engine| {
            let _pending = pending;
            engine.driver().communicator_id()
        });
        made.await.map(Self)
    }

    /// Returns the bytes to pass to the other ranks.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    /// Takes the bytes that [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// Refuses any other number of them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong = |_| Error::invalid(format!("an id has 128 bytes, not {}", bytes.len()));
        bytes.try_into().map(Self).map_err(wrong)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").finish_non_exhaustive()
    }
}
