//! Await CUDA work from async Rust.
