//! A context on the simulated device, and how its calls reach the device.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::command::Command;
use super::device::Device;
use super::state::State;
use super::streams::Capture;
use crate::driver::{Address, CaptureMode, StreamRef};
use crate::{Error, Result};

/// One context on a simulated device. Its address is its handle.
pub(crate) struct Simulated {
    pub(super) device: Arc<Device>,
    /// Whether `create_pool` has succeeded, which makes allocations stream-ordered.
    pub(super) has_pool: AtomicBool,
}

impl Simulated {
    /// Makes a context, and starts the device's thread if this is the first.
    pub(crate) fn open(device: &Arc<Device>) -> Result<Arc<Self>> {
        let mut state = device.0.lock();
        state.clock.notice_runtime();
        if !state.started {
            let shared = Arc::clone(&device.0);
            let thread = std::thread::Builder::new().name("gpu-simulator".into());
            thread.spawn(move || shared.serve()).map_err(Error::other)?;
            state.started = true;
        }
        Ok(Self::new(device))
    }

    /// Makes a context without starting the device's thread. Until `open` starts it, nothing runs
    /// and every event reads as complete, which is what the loom models need.
    pub(crate) fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self {
            device: Arc::clone(device),
            has_pool: false.into(),
        })
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    /// Makes the driver call `name`: counts and checks it, and then runs `call` under the device's
    /// lock.
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.device.0.lock();
        state.enter(name, Some(self.id()))?;
        call(&mut state)
    }

    /// Makes a driver call on a stream of this context, and then wakes the device's thread. `call`
    /// gets the stream's index.
    pub(super) fn on_stream<T>(
        &self,
        name: &'static str,
        stream: StreamRef<'_>,
        call: impl FnOnce(&mut State, usize) -> Result<T>,
    ) -> Result<T> {
        let value = self.call(name, |state| {
            let index = state.stream(stream, Some(self.id()))?;
            let value = call(state, index);
            state.clock.notice_runtime();
            self.device.0.stir(state);
            value
        });
        self.device.0.launched.notify_waiters();
        value
    }

    /// Enqueues `command`, as the driver call `name`.
    pub(crate) fn submit(
        &self,
        name: &'static str,
        stream: StreamRef<'_>,
        command: Command,
    ) -> Result<()> {
        let places = command.places();
        self.on_stream(name, stream, |state, index| {
            state.enqueue(index, command, places)
        })
    }

    /// Starts a capture in any mode. The crate's own are always relaxed, but other code's need not
    /// be.
    pub(crate) fn begin_capture_in(&self, stream: StreamRef<'_>, mode: CaptureMode) -> Result<()> {
        const NAME: &str = "cuStreamBeginCapture";
        self.on_stream(NAME, stream, |state, index| {
            if state.streams.all[index].captured_by.is_some() {
                return Err(Error::driver(NAME, 900));
            }
            state.streams.all[index].captured_by = Some(index);
            let capture = Capture {
                mode,
                thread: std::thread::current().id(),
                commands: Vec::new(),
                broken: false,
            };
            state.streams.captures.insert(index, capture);
            Ok(())
        })
    }

    /// Frees memory at once, so the host must have seen all work on it end.
    pub(super) fn free_now(&self, name: &'static str, address: Address) -> Result<()> {
        self.call(name, |state| {
            let freed = state.memory.free(address, None, &state.streams);
            freed.map_err(|what| state.rules.violation(what))
        })
    }

    /// Destroys a capture or a graph. Its commands may own a test's closures, so they are dropped
    /// after the lock is released.
    pub(super) fn destroy_any_graph(&self, name: &'static str, handle: usize) -> Result<()> {
        let commands = self.call(name, |state| {
            let commands = state.code.graphs.remove(&handle);
            commands.ok_or_else(|| state.rules.violation("use after free of a graph"))
        });
        commands.map(drop)
    }
}
