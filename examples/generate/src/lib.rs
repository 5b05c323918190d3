//! GPT-2 with continuous batching, on cuda-await's public interface. To read it, start at
//! `scheduler`, which decides what runs, and go down through `lane` to `model`.

mod cache;
mod completion;
mod config;
mod engine;
mod kernels;
mod lane;
mod model;
mod openai;
mod scheduler;
pub mod server;
pub mod twins;
#[cfg(feature = "untracked")]
mod untracked;
mod weights;

pub use completion::{Completion, Finish};
pub use engine::{Engine, Refusal, Settings};
