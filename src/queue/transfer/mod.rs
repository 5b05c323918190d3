//! Moving data between the device and memory or files that the device cannot reach.
//!
//! A transfer goes through pinned staging memory in *pieces* of up to 1 MiB, each a submission of
//! its own. So the device never sees the caller's memory. Pieces are submitted only inside the
//! future's `poll`. Once the future is dropped or forgotten, nothing new touches the buffer that it
//! borrowed.
//!
//! | File | Job |
//! |---|---|
//! | `pieces` | What all transfers share: taking staging, and submitting pieces. |
//! | `borrowed` | Borrowed slices. They too are touched only inside `poll`, so the calling task copies them. |
//! | `bulk` | Transfers whose pieces the crate's copy threads fill or empty, several at a time. |
//! | `owned`, `file` | The bulk transfers of owned values, and of files. |
//!
//! A future may hold staging and never be polled again. So while others wait for staging, the pool
//! takes pieces back from futures that do not respond to a wake-up. A transfer that finds a piece
//! gone starts again from that piece, which is safe because its source is still there.

mod borrowed;
mod bulk;
mod file;
mod owned;
mod pieces;
