//! The crate is a good guest in a process that has other CUDA code.

mod adopting;
mod exiting;
mod footprint;
mod neighbours;
mod subscribers;
