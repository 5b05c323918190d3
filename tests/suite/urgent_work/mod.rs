//! Urgent work stays quick, and costs other work nothing.

mod copies;
mod memory;
mod partitions;
mod priority;
mod sharing;
