//! The engine, its server and its program, on the simulator with a tiny generated model.

mod engine;
mod files;
mod program;
mod reference;
mod rig;
mod server;
mod tiny;
