//! One suite for both back ends: the simulator by default, the GPU with `CUDA_AWAIT_TEST_GPU=1`.
//!
//! Tests that need a GPU are ignored; add `-- --include-ignored` to run them.

mod adopting;
mod allocating;
mod bad_input;
mod blocking;
mod cancelling;
mod combinators;
mod compiling;
mod composing;
mod executors;
mod exiting;
mod failing_calls;
mod fairness;
mod faults;
mod foreign_work;
#[cfg(unix)]
mod forking;
mod graphs;
mod guards;
mod guest;
mod held;
mod napping;
mod observing;
mod offloading;
mod overload;
mod pausing;
mod payloads;
mod random_programs;
mod results;
mod rig;
mod shutdown;
mod subscribers;
mod test_kit;
mod traits;
mod transfers;
mod with_cudarc;
