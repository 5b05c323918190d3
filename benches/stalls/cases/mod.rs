//! The table of cases: one for each thing that could make a worker wait for the device.
//!
//! To add one, write an `async fn(&Rig) -> Result<()>` that prepares what it needs, gives the part
//! to be timed to `Rig::while_spinning`, and checks the result. Then list it in `CASES`.

mod allocations;

mod graphs;
mod host_memory;
mod libraries;
mod loading;
mod waits;

use std::time::Duration;

use anyhow::Result;
use benches::filters::Named;
use futures::future::LocalBoxFuture;

use crate::rig::Rig;

/// A poll that takes this long fails its case, unless that has a limit of its own.
const USUAL_LIMIT: Duration = Duration::from_millis(20);
/// The limit beside a call that is made in an exclusive section, which should reach no worker at all.
const SECTION_LIMIT: Duration = Duration::from_millis(2);

pub struct Case {
    pub name: &'static str,
    /// Absent if it shows a stall that the crate cannot prevent.
    pub limit: Option<Duration>,
    pub run: fn(&Rig) -> LocalBoxFuture<'_, Result<()>>,
}

impl Named for Case {
    fn name(&self) -> &str {
        self.name
    }
}

impl Case {
    const fn limit(mut self, limit: Option<Duration>) -> Self {
        self.limit = limit;
        self
    }
}

macro_rules! case {
    ($name:literal, $run:path) => {
        Case {
            name: $name,
            limit: Some(USUAL_LIMIT),
            run: |rig| Box::pin($run(rig)),
        }
    };
}

pub static CASES: &[Case] = &[
    case!("copy-buffer", host_memory::copy_to_buffer),
    case!("copy-slot", host_memory::copy_to_slot),
    case!("replay-fills", graphs::replay_fills),
    case!("replay-memsets", graphs::replay_memsets),
    case!("stack", loading::first_launch_with_large_stack),
    case!("when", waits::on_one_event),
    case!("alloc-over-total", allocations::over_total),
    case!("alloc-over-free", allocations::over_free),
    // Growing the pool takes the caller a millisecond or two a GiB, hence the next case.
    case!("alloc-fits-closure", allocations::fits_in_closure).limit(None),
    case!("alloc-fits-queue", allocations::fits_on_queue),
    case!("compile", loading::compile),
    case!("load", loading::load),
    case!("load-long", loading::beside_long_kernel),
    case!("queues", loading::queues),
    case!("capture", graphs::capture),
    case!("host-buffers", host_memory::from_warm_pool),
    // Kernels stay loaded for the life of the process, so the cold case comes first.
    case!("cublas-cold", libraries::warm_new_shapes).limit(Some(SECTION_LIMIT)),
    case!("cublas-warm", libraries::run_warm_shapes),
    case!("cufft-plan", libraries::make_plans).limit(Some(SECTION_LIMIT)),
    case!("drop-handle", libraries::drop_handle).limit(Some(SECTION_LIMIT)),
];
