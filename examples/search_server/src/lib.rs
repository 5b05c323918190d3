//! A nearest-neighbour search service. To read it, start at `server`, and follow a request through
//! `search` and `batcher` to `index`.

pub mod batcher;
mod body;
pub mod index;
pub mod layout;
pub mod search;
pub mod server;
#[cfg(test)]
mod tests;
pub mod twins;
pub mod vectors;
