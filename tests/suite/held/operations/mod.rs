//! Everything that a program can do.
//!
//! To add an operation, write an `async fn(Step) -> Result<()>`, and give it a row in
//! [`OPERATIONS`]. It is started while the device is held, may be dropped at any `.await`, and
//! otherwise must end with `Ok` after the release. Take its sizes from [`Step::size`], which keeps
//! the program short. Leave results to [`Step::expect`], and [put](Step::put) buffers back as soon
//! as the work is submitted, so that other operations meet them while they are busy.

mod budgets;
mod foreign;
mod handles;
mod launches;
mod locking;
mod memory;
mod ordering;
mod parts;
mod running;
mod transfers;

use anyhow::Result;
use futures::future::LocalBoxFuture;

use super::kernels::{WORDS_4K, WORDS_32K};
use super::step::Step;
use super::stock::{Device, Host};

pub struct Operation {
    pub name: &'static str,
    pub class: Class,
    /// The most times that it is started in a row.
    pub burst: usize,
    pub start: fn(Step) -> LocalBoxFuture<'static, Result<()>>,
}

/// How an operation stands to the driver's lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Its calls return, whatever else is going on.
    Plain,
    /// It makes the driver take its lock until the device is idle. Its own calls still return.
    LocksDriver,
    /// It is documented to block behind that lock, so it is not started after a `LocksDriver`. It
    /// must make such calls before its first `.await`.
    BehindLock,
}

macro_rules! operations {
    ($($name:literal, $class:ident, $burst:literal, $function:expr;)*) => {
        &[$(Operation {
            name: $name,
            class: Class::$class,
            burst: $burst,
            start: |step| Box::pin($function(step)),
        }),*]
    };
}

pub static OPERATIONS: &[Operation] = operations! {
    "copy_host_to_host", Plain, 8, memory::copy::<Host, Host>;
    "copy_host_to_device", Plain, 8, memory::copy::<Host, Device>;
    "copy_device_to_host", Plain, 8, memory::copy::<Device, Host>;
    "copy_device_to_device", Plain, 600, memory::copy::<Device, Device>;
    "copy_host_to_slot", Plain, 8, memory::copy_to_slot::<Host>;
    "copy_device_to_slot", Plain, 600, memory::copy_to_slot::<Device>;
    "copy_ranges_to_host", Plain, 8, memory::copy_ranges::<Device, Host>;
    "copy_ranges_on_device", Plain, 300, memory::copy_ranges::<Device, Device>;
    "copy_2d_from_host", Plain, 8, memory::copy_2d::<Host, Device>;
    "copy_2d_on_device", Plain, 600, memory::copy_2d::<Device, Device>;
    "use_variable", Plain, 300, memory::use_variable;
    "fill_host", Plain, 8, memory::fill::<Host>;
    "fill_device", Plain, 600, memory::fill::<Device>;
    "fill_3_bytes", Plain, 4, memory::fill_wide::<u8, 3>;
    "fill_16_bytes", Plain, 4, memory::fill_wide::<u32, 4>;
    "fill_64_bytes", Plain, 4, memory::fill_wide::<u32, 16>;
    "allocate", Plain, 4, memory::allocate;
    "allocate_scratch", Plain, 200, memory::allocate_scratch;
    "slots", Plain, 8, memory::slots;
    "host_buffer", Plain, 4, memory::host_buffer;
    "use_on_host", Plain, 1, memory::use_on_host;
    "reserve", Plain, 40, budgets::reserve;
    "ask_about_memory", Plain, 4, budgets::ask;

    "split_device", Plain, 2, parts::split_device;
    "split_host", Plain, 1, parts::split_host;
    "into_chunks", Plain, 2, parts::into_chunks;
    "split_view", Plain, 8, parts::split_view;
    "cast", Plain, 8, parts::cast;
    "copy_within_device", Plain, 600, parts::copy_within::<Device>;
    "copy_within_host", Plain, 8, parts::copy_within::<Host>;
    "copy_ranges_within", Plain, 300, parts::copy_ranges_within;
    "unordered", Plain, 100, parts::unordered;
    "adopt_memory", BehindLock, 2, parts::adopt_memory;
    "adopt_host_memory", BehindLock, 2, parts::adopt_host_memory;
"reuse_scratch", Plain, 100, parts::reuse_scratch;
    "into_bytes", Plain, 1, parts::into_bytes;

    "run", Plain, 1200, launches::run;
    "launch_on_device", Plain, 600, launches::add::<Device>;
    "launch_on_host", Plain, 4, launches::add::<Host>;
    "long_closure", Plain, 8, launches::long_closure;
    "request", Plain, 600, launches::request;
"room", Plain, 4, launches::room;
    "cooperative", Plain, 600, launches::cooperative;
    "arguments_4k", Plain, 600, launches::large_arguments::<WORDS_4K>;
    "arguments_32k", Plain, 200, launches::large_arguments::<WORDS_32K>;
    "large_stack", Plain, 2, launches::large_stack;
    "replay", Plain, 600, launches::replay;
    "replay_with", Plain, 100, launches::replay_with;
    "offload", Plain, 4, launches::offload;
    "failing_closure", Plain, 8, launches::failing_closure;
    "channel", Plain, 8, running::channel;
    "recv_many", Plain, 8, running::recv_many;
    "stop", Plain, 100, running::stop;

    "alloc_on_queue", Plain, 4, transfers::alloc_on_queue;
    "upload", Plain, 4, transfers::upload;
    "upload_into", Plain, 4, transfers::upload_into::<Device>;
    "upload_into_host", Plain, 2, transfers::upload_into::<Host>;
    "download", Plain, 4, transfers::download::<Device>;
    "download_from_host", Plain, 2, transfers::download::<Host>;
    "download_large", Plain, 4, transfers::download_large;
    "round_trip", Plain, 2, transfers::round_trip;
    "upload_owned", Plain, 4, transfers::upload_owned;
    "upload_owned_into", Plain, 4, transfers::upload_owned_into;
    "download_owned_into", Plain, 4, transfers::download_owned_into;
    "read_file", Plain, 4, transfers::read_file;
    "write_file", Plain, 4, transfers::write_file;

    "fence", Plain, 300, ordering::fence;
    "after", Plain, 300, ordering::after;
    "chain", Plain, 8, ordering::chain;
    "collective", Plain, 8, ordering::collective;
    "time", Plain, 600, ordering::time;
    "payloads", Plain, 100, ordering::payloads;

    "when_stream", BehindLock, 1400, foreign::when_stream;
    "when_event", BehindLock, 8, foreign::when_event;
    "when_own_event", BehindLock, 300, foreign::when_own_event;
"order_before", BehindLock, 8, foreign::order_before;
    "adopt_stream", BehindLock, 2, foreign::adopt_stream;
    "convert_slice", BehindLock, 2, foreign::convert_slice;
    "share_slice", BehindLock, 1, foreign::share_slice;
    "cudarc_copies_host_buffer", BehindLock, 2, foreign::copy_host_buffer;
    "join", Plain, 300, foreign::join;
    "lend_to_cudarc", Plain, 8, foreign::lend_to_cudarc;
    "call", Plain, 600, foreign::call;

    "drop_handles", Plain, 1, handles::drop_one;
    "observe", Plain, 4, handles::observe;
    "check_health", Plain, 8, handles::check_health;
    "find_kernel", Plain, 4, handles::find_kernel;
    "occupancy", Plain, 4, handles::occupancy;

    "load", LocksDriver, 1, locking::load;
    "exclusive", LocksDriver, 1, locking::exclusive;
"exclusive_on_queue", LocksDriver, 1, locking::exclusive_on_queue;
    "library", LocksDriver, 1, locking::library;
    "create_queue", LocksDriver, 64, locking::create_queue;
    "partition", LocksDriver, 1, locking::partition;
    "grow_pinned_pool", LocksDriver, 1, locking::grow_pinned_pool;
    "capture", LocksDriver, 1, locking::capture;
    "capture_with_memory", LocksDriver, 1, locking::capture_with_memory;
    "find_variable", LocksDriver, 1, locking::find_variable;
    "compile", LocksDriver, 1, locking::compile;
    "trim", LocksDriver, 1, locking::trim;
    "drop_last_module", LocksDriver, 1, locking::drop_last_module;
    "adopt_function", LocksDriver, 1, locking::adopt_function;
    "shutdown", LocksDriver, 1, locking::shutdown;
};

pub fn named(name: &str) -> &'static Operation {
    let found = OPERATIONS.iter().find(|operation| operation.name == name);
    found.unwrap_or_else(|| panic!("there is no operation {name:?}"))
}
