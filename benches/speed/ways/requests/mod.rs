//! Whole requests, and `wide`, in each way.

pub mod blocking;
pub mod cudarc;
pub mod graph;
pub mod kinds;
pub mod ours;
mod product;
pub mod wide;
