//! Moving data between the device and memory or files that the device cannot reach.
//!
//! A transfer goes through pinned staging, a piece at a time, so the device never sees the caller's
//! memory. Its pieces are submitted only inside its future's `poll`. So once the future is dropped
//! or forgotten, nothing new touches the buffer that it borrowed.
//!
//! A borrowed slice is copied to and from staging in `poll` too, for the same reason. What a
//! transfer owns, and files, are copied by threads of ours instead.

mod borrowed;
mod bulk;
mod file;
mod owned;
mod pieces;
