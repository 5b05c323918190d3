//! All that meets cudarc's types, above the driver.

mod convert;
mod gpu;
mod guard;
mod signals;
mod slices;

pub use guard::{DeviceMut, DeviceRef};
pub use signals::{RawEvent, RawStream};
