//! What the example servers share.

mod connections;
mod signal;

pub use connections::Connections;
pub use signal::stop_signal;
