//! A worker never waits for the GPU.

mod allocating;
mod blocking;
mod compiling;
mod exclusive;
mod large_closures;
mod loading;
mod offloading;
mod pausing;
