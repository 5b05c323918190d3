//! The driver's calls for streams, and single commands on them.

use crate::Result;
use crate::driver::{Command, Context, Extent, GreenContext, Stream, StreamRef};

/// Creates and inspects streams, and enqueues single commands on them.
pub(crate) trait StreamCalls {
    /// Creates a stream that does not synchronize with the default stream. *Stalls.*
    fn create_stream(&self, high_priority: bool) -> Result<Stream>;

    /// Creates a stream whose kernels run only on the multiprocessors of `green`. *Stalls.*
    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream>;

    /// Destroys a stream that this driver created. If other code still holds cudarc's view of the
    /// stream, that is put off until the view is gone.
    fn destroy_stream(&self, stream: Stream) -> Result<()>;

    /// Returns a number that no other stream ever has, whereas handles are reused. The stream must
    /// not be in a capture.
    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64>;

    /// Returns the stream's priority. Lower numbers are more urgent.
    fn priority(&self, stream: StreamRef<'_>) -> Result<i32>;

    /// Returns whether the stream is being captured into a graph.
    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool>;

    /// Returns whether all of the stream's work has ended. The stream must not be in a capture.
    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool>;

    /// Waits until all of the stream's work has ended. *Blocks.*
    fn synchronize(&self, stream: StreamRef<'_>) -> Result<()>;

    /// Enqueues one command by itself, not as a node of a chain.
    ///
    /// # Safety
    ///
    /// The command's memory and kernel must stay valid until the device has finished with them.
    unsafe fn issue(&self, command: Command<'_>, stream: StreamRef<'_>) -> Result<()>;

    /// Enqueues a copy of device memory, whose two sides may be in different contexts.
    ///
    /// # Safety
    ///
    /// Both sides must stay allocated until the copy has ended.
    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()>;
}
