//! One suite for both back ends: the simulator by default, the GPU with `CUDA_AWAIT_TEST_GPU=1`.
//!
//! Each folder checks one promise. `held` and `random_programs` try all operations together, and `rig` is what
//! all tests share. Tests that need a GPU are ignored; add `-- --include-ignored` to run them.

mod back_pressure;
mod cancelling;
mod commands;
mod guest;
mod held;
mod interop;
mod observing;
mod random_programs;
mod resolving;
mod rig;
mod urgent_work;
mod workers;
