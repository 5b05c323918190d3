//! One suite for both back ends: the simulator by default, the GPU with `CUDA_AWAIT_TEST_GPU=1`.
//!
//! Tests that need a GPU are ignored; add `-- --include-ignored` to run them.

mod adopting;
mod allocating;
mod allocator;
mod arguments;
mod bad_input;
mod bad_parts;
mod blocking;
mod budgets;
mod cancelling;
mod chains;
mod channels;
#[cfg(all(feature = "nccl", unix))]
mod collectives;
mod combinators;
mod compiling;
mod composing;
mod device_memory;
mod exclusive;
mod executors;
mod exiting;
mod failed_sources;
mod failing_calls;
mod fairness;
mod faults;
mod files;
mod finding_kernels;
mod footprint;
mod foreign_work;
#[cfg(unix)]
mod forking;
mod graph_memory;
mod graphs;
mod guards;
mod guest;
mod held;
#[cfg(target_os = "linux")]
mod ipc;
mod large_closures;
mod launching;
mod libraries;
mod library_calls;
mod loading;
mod napping;
mod observing;
mod offloading;
mod other_compilers;
mod overload;
mod owned_transfers;
mod partitions;
mod parts;
mod pausing;
mod payloads;
mod peers;
mod pinned_memory;
mod plain_slices;
mod priority;
mod priority_copies;
mod priority_memory;
mod queue_stats;
mod random_programs;
mod raw_memory;
mod results;
mod rig;
mod scattering;
mod sharing;
mod shutdown;
mod stopping;
mod subscribers;
mod test_kit;
mod traits;
mod transfers;
mod variables;
mod with_cudarc;
