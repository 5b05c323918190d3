//! Every future resolves, truthfully.

mod channels;
#[cfg(all(feature = "nccl", unix))]
mod collectives;
mod executors;
mod failed_sources;
mod failing_calls;
mod faults;
#[cfg(unix)]
mod forking;
mod format_1;
mod napping;
mod shutdown;
mod stopping;
