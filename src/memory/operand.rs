//! What commands accept as memory.

use std::sync::Arc;

use bytemuck::Pod;

use crate::encode::Operand;

/// Memory that the device can read.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`View`](crate::View), [`ViewMut`](crate::ViewMut),
/// [`Slot`](crate::Slot), references and `Arc`s of these, and cudarc's `Arc<CudaSlice<T>>`.
#[diagnostic::on_unimplemented(
    message = "the device cannot safely read `{Self}`",
    note = "copy a plain slice with `Queue::upload`; put a `CudaSlice` in an `Arc`, \
            or convert it with `Gpu::adopt_slice`"
)]
pub trait Source {
    /// The type of its elements.
    type Element: Pod;

    #[doc(hidden)]
    fn operand(&self) -> Operand<'_>;
}

/// Memory that the device can write.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`ViewMut`](crate::ViewMut), [`Slot`](crate::Slot), and
/// mutable references to these.
#[diagnostic::on_unimplemented(
    message = "the device cannot safely write `{Self}`",
    note = "fill a plain slice with `Queue::download_into`; \
            convert a `CudaSlice` with `Gpu::adopt_slice`"
)]
pub trait Target: Source {}

impl<S: Source> Source for &S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for &mut S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for Arc<S> {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Target> Target for &mut S {}
