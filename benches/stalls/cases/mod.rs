//! The table of cases: one for each thing that could make a worker wait for the device.
//!
//! To add one, write an `async fn(&Rig) -> Result<()>` that prepares what it needs, gives the part
//! to be timed to `Rig::while_spinning`, and checks the result. Then list it in `CASES`.

mod allocations;
mod cublas;
mod graphs;
mod host_memory;
mod loading;
mod waits;

use anyhow::Result;
use benches::filters::Named;
use futures::future::LocalBoxFuture;

use crate::rig::Rig;

pub struct Case {
    pub name: &'static str,
    /// It shows a stall that the crate cannot prevent, so the limit does not apply.
    pub exempt: bool,
    pub run: fn(&Rig) -> LocalBoxFuture<'_, Result<()>>,
}

impl Named for Case {
    fn name(&self) -> &str {
        self.name
    }
}

impl Case {
    const fn exempt(mut self) -> Self {
        self.exempt = true;
        self
    }
}

macro_rules! case {
    ($name:literal, $run:path) => {
        Case {
            name: $name,
            exempt: false,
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
    case!("alloc-fits-closure", allocations::fits_in_closure).exempt(),
    case!("alloc-fits-queue", allocations::fits_on_queue),
    case!("compile", loading::compile),
    case!("load", loading::load),
    case!("load-long", loading::beside_long_kernel),
    case!("queues", loading::queues),
    case!("capture", graphs::capture),
    case!("host-buffers", host_memory::from_warm_pool),
    // Kernels stay loaded for the life of the process, so the cold case comes first.
    case!("cublas-cold", cublas::after_one_call).exempt(),
    case!("cublas-warm", cublas::after_every_shape),
];
