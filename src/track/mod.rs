//! Who uses which memory.
//!
//! The device is never lent memory that the caller owns outright, since `mem::forget` would end the
//! borrow while the device still writes. A [`Region`] of memory, or a [`Kept`] value, is shared
//! between its handle and each submission that uses it, and is freed when the last lets go.
//!
//! Each has [`Marks`]: for every timeline, the last position that used it and the last that wrote
//! it. A use on another timeline becomes a wait on the device, and every way to a host slice checks
//! the marks first.
//!
//! Marks also carry failure. A collective, or work on another `Gpu`, can fail while this one stays
//! healthy, so what a submission writes after waiting for such work is marked with it, as a *source*.
//! Whatever reads the memory then waits for the source in turn, and fails with it, until all is
//! written anew.

mod kept;
mod layout;
mod marks;
mod region;
mod tracked;

pub(crate) use kept::Kept;
pub(crate) use layout::{ALIGNMENT, PAGE, byte_size, cast_len};
pub(crate) use marks::{Marked, Marks, Obstacle, Use, User};
pub(crate) use region::{BufferRegion, Recycler, Region, Storage};
pub(crate) use tracked::Tracked;
