//! A payload of any type.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use super::deliver::{Deliver, Done, Visit};
use crate::timeline::Access;
use crate::track::{Kept, Tracked};
use crate::{Error, Result};

/// A payload that holds any value, and keeps it out of reach while work may be using it.
///
/// Return it from a closure or give it to [`Gpu::when`](crate::Gpu::when), and `.await` hands the
/// value back. If the future is dropped first, the value is dropped after the work has ended, on a
/// background thread that has the context current. After a fault the value is leaked, as the device
/// may still be using it.
///
/// To use the value inside the closure as well, see [`Submission::own`](crate::Submission::own).
///
/// # Examples
///
/// ```
/// use cuda_await::Owned;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let name = gpu.run(|_| Ok(Owned::new(String::from("batch 7")))).await?;
/// assert_eq!(name, "batch 7");
/// # Ok(()) }
/// ```
pub struct Owned<T> {
    /// Owns the boxed value, and is shared with each submission that holds it.
    pub(crate) kept: Arc<Kept>,
    /// Points into a box that `kept` owns.
    pub(crate) value: NonNull<T>,
    /// Makes the type invariant in `T`, as `Submission::get_mut` gives out a `&mut T`.
    invariant: PhantomData<fn(T) -> T>,
}

// SAFETY: only `Send` values are wrapped.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: a shared reference gives no access to the value.
unsafe impl<T> Sync for Owned<T> {}

impl<T: Send + 'static> Owned<T> {
    /// Wraps `value` as a payload.
    ///
    /// The value is dropped in the ordinary way, so a `Box` with its own allocator is freed by that
    /// allocator. See [`Owned`] for an example.
    pub fn new(value: T) -> Self {
        let (kept, value) = Kept::new(value);
        Self {
            kept,
            value,
            invariant: PhantomData,
        }
    }
}

impl<T> Deliver for Owned<T> {
    type Output = T;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(&self.kept);
    }

    fn deliver(self, _: &Done) -> Result<T> {
        if self.kept.marks().graph_conflicts(Access::Write) {
            return Err(Error::invalid(
                "a payload that a graph holds cannot be delivered; drop the graph first",
            ));
        }
        self.kept.disown();
        // SAFETY: the box is now ours, and all work that could borrow from it has finished.
        Ok(*unsafe { Box::from_raw(self.value.as_ptr()) })
    }
}

impl<T> fmt::Debug for Owned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owned").finish_non_exhaustive()
    }
}
