//! Small requests of high priority, beside a batch of normal priority.
//!
//! A request takes a host buffer and fills it, uploads it, runs an empty kernel and downloads it.
//! Its delay covers all of that. Requests start on time whether or not the last has ended.

mod nvrtc;
pub mod ours;
mod ours_batch;
mod plan;
pub mod raw;
mod raw_batch;
mod stream;
mod window;
