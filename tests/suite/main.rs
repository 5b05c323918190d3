//! One suite for both back ends: the simulator by default, the GPU with `CUDA_AWAIT_TEST_GPU=1`.
//!
//! Tests that need a GPU are ignored; add `-- --include-ignored` to run them.

mod bad_input;
mod cancelling;
mod combinators;
mod composing;
mod exiting;
mod failing_calls;
mod faults;
mod foreign_work;
mod graphs;
mod guards;
mod guest;
mod observing;
mod offloading;
mod overload;
mod payloads;
mod random_programs;
mod results;
mod rig;
mod shutdown;
mod test_kit;
mod traits;
mod with_cudarc;
