//! Binding a thread to the context, and leaving its context and capture mode as they were.

use std::marker::PhantomData;

use super::{Context, Driver};
use crate::Result;

/// A `CUstreamCaptureMode`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub(crate) u32);

impl CaptureMode {
    pub(crate) const GLOBAL: Self = Self(0);
    pub(crate) const RELAXED: Self = Self(2);
}

/// Keeps this thread in relaxed capture mode.
///
/// Otherwise a query or an allocation here would destroy a global-mode capture on any other thread.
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

/// What a thread had before it was bound, for an owner that cannot borrow the driver.
#[derive(Clone, Copy)]
pub(crate) struct Saved {
    context: Context,
    mode: CaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl Saved {
    pub(crate) fn bind(driver: &dyn Driver) -> Result<Self> {
        Ok(Self {
            context: driver.swap_context(driver.context())?,
            mode: driver.swap_capture_mode(CaptureMode::RELAXED),
            _this_thread: PhantomData,
        })
    }

    pub(crate) fn restore(self, driver: &dyn Driver) {
        driver.swap_capture_mode(self.mode);
        // This fails only if the previous context was destroyed meanwhile.
        let _ = driver.swap_context(self.context);
    }
}

/// Keeps the driver's context current on this thread, in relaxed capture mode.
pub(crate) struct Bound<'a>(&'a dyn Driver, Saved);

impl<'a> Bound<'a> {
    pub(crate) fn new(driver: &'a dyn Driver) -> Result<Self> {
        Ok(Self(driver, Saved::bind(driver)?))
    }
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        self.1.restore(self.0);
    }
}
