//! What the ranks of a communicator find each other by.

use std::fmt;

use crate::driver::cuda::PendingCall;
use crate::driver::nccl::IdBytes;
use crate::runtime::Role;
use crate::{Error, ErrorKind, Gpu, Result};

/// Marks the id of a world with receipts. NCCL's own id has a socket's address and then zeros, and
/// each 16 bytes of it are combined with these. So the id ends with them, and has no address that a
/// plain rank could join by.
const RECEIPTS: [u8; 16] = *b"cuda-await ranks";

/// The name of one communicator, which can be used once.
///
/// It also says which of two kinds the communicator is, so that its ranks cannot disagree:
///
/// | From | The ranks | If one aborts in the middle of a collective |
/// |---|---|---|
/// | [`new`](Self::new) | all use this crate | the others get an error |
/// | [`plain`](Self::plain), or any other NCCL program | may be any NCCL programs | the others get an error only if NCCL reports one, and may get wrong data |
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(IdBytes);

/// Adds the mark of a world with receipts, or removes it.
fn toggle_mark(bytes: IdBytes) -> IdBytes {
    std::array::from_fn(|index| bytes[index] ^ RECEIPTS[index % RECEIPTS.len()])
}

impl Id {
    /// Makes an id for ranks that all use this crate. Any other NCCL program fails to join with it.
    ///
    /// The ranks meet through this process, so it must live until all have joined.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no `libnccl.so.2` of
    /// version 2.23 or later.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn new(gpu: &Gpu) -> Result<Self> {
        let mut bytes = Self::plain(gpu).await?.0;
        // With this variable every process makes the same id by itself. The ranks also compare the
        // id's first bytes, so changing one keeps a plain rank out.
        bytes[0] ^= u8::from(std::env::var_os("NCCL_COMM_ID").is_some());
        let id = Self(toggle_mark(bytes));
        if !id.has_receipts() {
            let message = "this NCCL fills all of an id, so only `Id::plain` works with it";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(id)
    }

    /// Makes a plain `ncclUniqueId`, with which PyTorch or any other NCCL program can join too.
    ///
    /// Such a communicator has deadlines, and fails when NCCL reports a lost peer. But it cannot tell
    /// that its ranks are out of step, or that a peer aborted in the middle of a collective.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn plain(gpu: &Gpu) -> Result<Self> {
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

    pub(super) fn has_receipts(&self) -> bool {
        self.0.ends_with(&RECEIPTS)
    }

    /// The `ncclUniqueId`.
    pub(crate) fn for_nccl(&self) -> IdBytes {
        if self.has_receipts() {
            toggle_mark(self.0)
        } else {
            self.0
        }
    }

    /// Takes the bytes that [`as_bytes`](Self::as_bytes) gave, or another program's `ncclUniqueId`.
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
