//! Tracking which submissions use which memory.
//!
//! The device is never lent memory that the caller owns outright, because `mem::forget` could end
//! the borrow while the device still writes. Instead a [`Region`] of memory, or a [`Kept`] value,
//! is shared between its handle and each submission that uses it. It is freed when the last of them
//! lets go.
//!
//! Each such resource is [`Tracked`], and has [`Marks`]: for every timeline (a stream's
//! submissions, numbered by *position*), the last position that used the resource and the last that
//! wrote it. A conflicting use on another timeline becomes a wait on the device, and every way to
//! get a host slice checks the marks first.
//!
//! Marks also carry failure. A collective, or work on another `Gpu`, can fail while this `Gpu`
//! stays healthy. So memory that a submission writes after waiting for such work is marked with
//! that work, as a *source*. Whatever reads the memory then waits for the source too, and fails
//! with it, until all of the memory is overwritten.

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
