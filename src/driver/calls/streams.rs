//! The driver's calls for streams, and single commands on them.

use crate::Result;
use crate::driver::{Command, Context, Extent, GreenContext, Stream, StreamRef};

pub(crate) trait StreamCalls {
    /// *Stalls.*
    fn create_stream(&self, high_priority: bool) -> Result<Stream>;

    /// *Stalls.*
    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream>;

    fn destroy_stream(&self, stream: Stream) -> Result<()>;

    /// A number that no other stream ever has. The stream is not being captured.
    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64>;

    fn priority(&self, stream: StreamRef<'_>) -> Result<i32>;

    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool>;

    /// Whether all of its work has ended. The stream is not being captured.
    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool>;

    /// *Blocks.*
    fn synchronize(&self, stream: StreamRef<'_>) -> Result<()>;

    /// Puts one command on a stream by itself.
    unsafe fn issue(&self, command: Command<'_>, stream: StreamRef<'_>) -> Result<()>;

    /// Copies device memory of any contexts.
    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()>;
}
