//! Making the driver's context current on a thread, and restoring what the thread had before.
//!
//! CUDA keeps a current context and a stream capture mode for each thread. The crate makes calls on
//! its users' threads, so it sets both for the duration of its calls and then puts them back. A
//! thread in that state is called *bound*. No guard here is `Send`, as each must be undone on the
//! thread that made it.

use std::marker::PhantomData;

use super::{Context, Driver};
use crate::Result;

/// A `CUstreamCaptureMode`, which says whose graph captures a thread's calls can break.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub(crate) u32);

impl CaptureMode {
    /// The mode that every thread starts in.
    pub(crate) const GLOBAL: Self = Self(0);
    /// The mode in which a thread may query and allocate while captures are under way.
    pub(crate) const RELAXED: Self = Self(2);
}

/// Keeps this thread in relaxed capture mode until it is dropped.
///
/// In any other mode, a query or an allocation could destroy a graph capture that other code is
/// making.
pub(crate) struct RelaxedCapture<'a> {
    driver: &'a dyn Driver,
    previous: CaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl<'a> RelaxedCapture<'a> {
    pub(crate) fn new(driver: &'a dyn Driver) -> Self {
        Self {
            driver,
            previous: driver.swap_capture_mode(CaptureMode::RELAXED),
            _this_thread: PhantomData,
        }
    }
}

impl Drop for RelaxedCapture<'_> {
    fn drop(&mut self) {
        self.driver.swap_capture_mode(self.previous);
    }
}

/// The context and capture mode that a thread had before it was bound.
///
/// This is [`Bound`] without the destructor, for an owner that cannot borrow the driver. The owner
/// must call `restore`.
#[derive(Clone, Copy)]
pub(crate) struct SavedBinding {
    context: Context,
    mode: CaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl SavedBinding {
    /// Makes the driver's context current, in relaxed capture mode.
    pub(crate) fn bind(driver: &dyn Driver) -> Result<Self> {
        Ok(Self {
            context: driver.swap_context(driver.context())?,
            mode: driver.swap_capture_mode(CaptureMode::RELAXED),
            _this_thread: PhantomData,
        })
    }

    /// Gives the thread its earlier context and capture mode back.
    pub(crate) fn restore(self, driver: &dyn Driver) {
        driver.swap_capture_mode(self.mode);
        // This fails only if the previous context was destroyed meanwhile.
        let _ = driver.swap_context(self.context);
    }
}

/// Keeps the driver's context current on this thread, in relaxed capture mode.
pub(crate) struct Bound<'a>(&'a dyn Driver, SavedBinding);

impl<'a> Bound<'a> {
    pub(crate) fn new(driver: &'a dyn Driver) -> Result<Self> {
        Ok(Self(driver, SavedBinding::bind(driver)?))
    }
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        self.1.restore(self.0);
    }
}
