//! [`StreamCalls`] on the simulated device.

use crate::Result;
use crate::driver::sim::command::Command;
use crate::driver::sim::context::Simulated;
use crate::driver::sim::issue::call_name;
use crate::driver::{self, Context, Extent, GreenContext, Stream, StreamCalls, StreamRef};

impl StreamCalls for Simulated {
    fn create_stream(&self, high_priority: bool) -> Result<Stream> {
        self.call("cuStreamCreate", |state| {
            Ok(Stream::created(
                state.streams.create(self.id(), high_priority),
                None,
            ))
        })
    }

    fn create_green_stream(&self, green: &GreenContext, high_priority: bool) -> Result<Stream> {
        let stream = self.create_stream(high_priority)?;
        self.on_stream("cuGreenCtxStreamCreate", stream.borrow(), |state, index| {
            state.streams.all[index].green = Some(green.raw);
            Ok(())
        })?;
        Ok(stream)
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.on_stream("cuStreamDestroy", stream.borrow(), |state, index| {
            state.streams.all[index].destroyed = true;
            Ok(())
        })
    }

    fn stream_id(&self, stream: StreamRef<'_>) -> Result<u64> {
        self.call("cuStreamGetId", |_| Ok(stream.0 as u64))
    }

    fn priority(&self, stream: StreamRef<'_>) -> Result<i32> {
        self.call("cuStreamGetPriority", |state| {
            let index = state.stream(stream, None)?;
            Ok(-i32::from(state.streams.all[index].high_priority))
        })
    }

    fn is_capturing(&self, stream: StreamRef<'_>) -> Result<bool> {
        self.call("cuStreamIsCapturing", |state| {
            let index = state.stream(stream, None)?;
            Ok(state.streams.all[index].captured_by.is_some())
        })
    }

    fn query_stream(&self, stream: StreamRef<'_>) -> Result<bool> {
        self.call("cuStreamQuery", |state| {
            let index = state.stream(stream, None)?;
            Ok(state.streams.all[index].pending.is_empty())
        })
    }

    /// Returns at once. No launch by one of the crate's threads waits here either.
    fn synchronize(&self, _stream: StreamRef<'_>) -> Result<()> {
        self.call("cuStreamSynchronize", |_| Ok(()))
    }

    unsafe fn issue(&self, command: driver::Command<'_>, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream(call_name(&command.operation), stream, |state, index| {
            let command = state.accept(command, false)?;
            let places = command.places();
            state.enqueue(index, command, places)
        })
    }

    unsafe fn copy_peer(
        &self,
        to: (Extent, Context),
        from: (Extent, Context),
        on: StreamRef<'_>,
    ) -> Result<()> {
        self.submit("cuMemcpyPeerAsync", on, Command::Copy(to.0, from.0))
    }
}
