//! What users see of the crate: its spans, its statistics, and the simulator.

mod queue_stats;
mod spans;
mod test_kit;
