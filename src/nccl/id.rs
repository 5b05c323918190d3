use std::fmt;

use crate::driver::cuda::PendingCall;
use crate::driver::nccl::IdBytes;
use crate::runtime::Role;
use crate::{Error, ErrorKind, Gpu, Result};

/// The mark of an id whose communicator uses receipts.
///
/// NCCL's own id holds a socket address followed by zeros. Every 16 bytes of it are XORed with this
/// mark. So a marked id ends with the mark itself, and has no address through which a plain rank
/// could join by mistake.
const RECEIPTS: [u8; 16] = *b"cuda-await ranks";

/// Identifies one communicator, so that its ranks can find each other.
///
/// One rank makes the id, and passes its [bytes](Self::as_bytes) to the others by any means, such
/// as a file or a socket. An id can be used for only one communicator.
///
/// The id also says which of two kinds the communicator is, so that its ranks cannot disagree:
///
/// | Made by | The ranks | If a rank aborts in the middle of a collective |
/// |---|---|---|
/// | [`new`](Self::new) | all use this crate | the others get an error |
/// | [`plain`](Self::plain), or any other NCCL program | may be any NCCL programs | the others get an error only if NCCL reports one, and may get wrong data |
///
/// # Examples
///
/// ```
/// use cuda_await::nccl::Id;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// // On one rank:
/// let id = Id::new(&gpu).await?;
/// let message = id.as_bytes().to_vec();
///
/// // On each of the others:
/// assert_eq!(Id::from_bytes(&message)?, id);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(IdBytes);

/// Adds the `RECEIPTS` mark to an id, or removes it from a marked one.
fn toggle_mark(bytes: IdBytes) -> IdBytes {
    std::array::from_fn(|index| bytes[index] ^ RECEIPTS[index % RECEIPTS.len()])
}

impl Id {
    /// Makes an id for a communicator whose ranks all use this crate.
    ///
    /// Such a communicator detects a peer that aborted or is out of step. Any other NCCL program
    /// fails to join with this id. The ranks meet through the calling process, so it must live
    /// until all have joined.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if there is no `libnccl.so.2` of version
    ///   2.23 or later, or if that NCCL's ids leave no room for this crate's mark, so that only
    ///   [`plain`](Self::plain) works.
    /// - [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` has faulted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::{Communicator, Id};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let id = Id::new(&gpu).await?;
    /// let alone = Communicator::join(&queue, id, 0, 1).await?;
    /// assert_eq!(alone.ranks(), 1);
    /// # alone.close().await?;
    /// # Ok(()) }
    /// ```
    pub async fn new(gpu: &Gpu) -> Result<Self> {
        let mut bytes = Self::plain(gpu).await?.0;
        // If `NCCL_COMM_ID` is set, every process can make the same id by itself, so hiding the
        // address is not enough. The ranks also compare the id's first bytes, so changing one keeps
        // a plain rank out.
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
    /// Such a communicator has deadlines, and fails when NCCL reports a lost peer. But it cannot
    /// tell that its ranks are out of step, or that a peer aborted in the middle of a collective.
    /// Prefer [`new`](Self::new) if all ranks use this crate.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if there is no `libnccl.so.2` of version
    ///   2.23 or later.
    /// - [`Faulted`](crate::ErrorKind::Faulted) if the `Gpu` has faulted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::Id;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let id = Id::plain(&gpu).await?;
    /// // Another program can pass these bytes to `ncclCommInitRank`.
    /// let unique_id: [u8; 128] = *id.as_bytes();
    /// assert_eq!(Id::from_bytes(&unique_id)?, id);
    /// # Ok(()) }
    /// ```
    pub async fn plain(gpu: &Gpu) -> Result<Self> {
        let pending = PendingCall::new();
        let made = gpu.engine().call(Role::Loader, |engine| {
            let _pending = pending;
            engine.driver().communicator_id()
        });
        made.await.map(Self)
    }

    /// Returns the id's bytes, which the other ranks pass to [`from_bytes`](Self::from_bytes). See
    /// [`Id`] for an example.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    /// Returns whether the id came from `Id::new`, so that its ranks exchange receipts.
    pub(super) fn has_receipts(&self) -> bool {
        self.0.ends_with(&RECEIPTS)
    }

    /// Returns the `ncclUniqueId`, without this crate's mark.
    pub(crate) fn for_nccl(&self) -> IdBytes {
        if self.has_receipts() {
            toggle_mark(self.0)
        } else {
            self.0
        }
    }

    /// Rebuilds an id from the result of [`as_bytes`](Self::as_bytes), or from another program's
    /// `ncclUniqueId`.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) unless there are exactly 128
    /// bytes. Their contents are not checked.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::Id;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let message = Id::new(&gpu).await?.as_bytes().to_vec();
    /// assert!(Id::from_bytes(&message).is_ok());
    /// assert!(Id::from_bytes(&message[..64]).is_err());
    /// # Ok(()) }
    /// ```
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
