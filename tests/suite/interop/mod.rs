//! The crate works with cudarc, libraries, other compilers, other processes and other `Gpu`s.

mod foreign_work;
mod guards;
#[cfg(target_os = "linux")]
mod ipc;
mod libraries;
mod library_calls;
mod other_compilers;
mod peers;
mod with_cudarc;
