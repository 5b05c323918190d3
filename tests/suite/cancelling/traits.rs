//! The auto traits of every public type.

use std::error::Error as StdError;
use std::marker::PhantomPinned;
use std::rc::Rc;

use cuda_await::*;
use futures::future::FusedFuture;
use static_assertions::{assert_impl_all, assert_not_impl_any};

macro_rules! shareable {
    ($($type:ty),* $(,)?) => {$(assert_impl_all!($type: Send, Sync, Unpin, std::fmt::Debug);)*};
}
shareable!(
    Gpu,
    GpuBuilder,
    Stats,
    DeviceMemory,
    MemoryBudget,
    BudgetStats,
    Grant,
    Partition,
    QueueStats,
    ShutdownReport,
    Queue,
    QueueBuilder,
    Priority,
    WaitPolicy,
    Module,
    Kernel,
    Graph,
    Fence,
    Error,
    ErrorKind,
    Refused<u8>,
    Dim,
    LaunchConfig,
    ByValue<u8>,
    DeviceBuffer<u8>,
    HostBuffer<u8>,
    View<'static, u8>,
    ViewMut<'static, u8>,
    Slot<u8>,
    Download<'static, u8>,
    Timing,
    Sender<std::cell::Cell<u8>>,
    Receiver<PhantomPinned>,
    StopHandle,
    Owned<std::cell::Cell<u8>>,
    RawBox<u8>,
    RawRef<'static, u8>,
    RawMut<'static, u8>,
    RawEvent,
    RawStream,
    GpuFuture<()>,
    Run<fn(), ()>,
    Submit<fn(), ()>,
    sim::Simulator,
    sim::Hold,
    sim::Launched,
    sim::Stream,
    sim::Event,
);

assert_impl_all!(Error: Clone, StdError, From<cudarc::driver::DriverError>);
assert_impl_all!(GpuFuture<()>: FusedFuture);
assert_impl_all!(Receiver<u8>: futures::stream::FusedStream);
assert_impl_all!(Sender<u8>: Clone);
assert_impl_all!(StopHandle: Clone);
assert_impl_all!(StopToken<'static>: Copy, Unpin);
assert_impl_all!(Offload<()>: Send, Unpin, FusedFuture);
assert_impl_all!(GpuFuture<PhantomPinned>: Unpin);
assert_impl_all!(Run<PhantomPinned, PhantomPinned>: Unpin);

assert_not_impl_any!(GpuFuture<()>: Clone);
assert_not_impl_any!(GpuFuture<&'static Rc<u8>>: Send);
assert_not_impl_any!(RawMut<'static, Rc<u8>>: Send);
assert_not_impl_any!(RawRef<'static, std::cell::Cell<u8>>: Send);
assert_not_impl_any!(HostBuffer<u8>: Clone, std::ops::Deref, AsRef<[u8]>);
assert_not_impl_any!(Owned<u8>: Clone, std::ops::Deref);
assert_not_impl_any!(DeviceBuffer<u8>: Clone);
assert_not_impl_any!(ViewMut<'static, u8>: Clone);
assert_not_impl_any!(Submission: Send, Sync);
assert_not_impl_any!(StopToken<'static>: Send, Sync);
assert_not_impl_any!(Receiver<u8>: Clone);
assert_not_impl_any!(DeviceRef<'static, u8>: Send, Sync);
assert_not_impl_any!(DeviceMut<'static, u8>: Send, Sync);
assert_not_impl_any!(View<'static, u8>: Target);
assert_not_impl_any!(&'static DeviceBuffer<u8>: Target);
assert_not_impl_any!(std::sync::Arc<DeviceBuffer<u8>>: Target);
// Its owner could free a borrowed foreign slice after a cancel.
assert_not_impl_any!(cudarc::driver::CudaSlice<u8>: Source);
assert_not_impl_any!(&'static [u8]: Source);
