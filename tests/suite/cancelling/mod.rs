//! Cancelling is always safe, and memory is reused only once its work is done.

mod allocator;
mod device_memory;
mod drops;
mod graph_memory;
mod parts;
mod payloads;
mod raw_memory;
mod traits;
