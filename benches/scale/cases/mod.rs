//! The table of cases: one for each size that a user chooses.

mod budgets;
mod buffers;
mod graphs;
mod payloads;
mod tasks;
mod waits;

use std::sync::Arc;

use anyhow::Result;
use benches::filters::Named;
use futures::future::BoxFuture;

use crate::cost::Cost;
use crate::rig::Rig;

/// The same operations, in the same order, at every size.
type Costs = Result<Vec<Cost>>;

pub struct Case {
    pub name: &'static str,
    pub usual: usize,
    pub run: fn(Arc<Rig>, usize) -> BoxFuture<'static, Costs>,
}

impl Named for Case {
    fn name(&self) -> &str {
        self.name
    }
}

impl Case {
    pub fn sizes(&self) -> [usize; 2] {
        [self.usual, 10 * self.usual]
    }
}

macro_rules! case {
    ($name:literal, $usual:expr, $run:path) => {
        Case {
            name: $name,
            usual: $usual,
            run: |rig, size| Box::pin($run(rig, size)),
        }
    };
}

pub static CASES: &[Case] = &[
    case!("join-all", 10_000, tasks::joined),
    case!("tasks", 10_000, tasks::spawned),
    case!("queues", 50, tasks::queues),
    case!("downloads", tasks::SLICES / 10, tasks::downloads),
    case!("device-buffers", 5_000, buffers::on_device),
    case!("host-buffers", 20_000, buffers::on_host),
    case!("budget", 10_000, budgets::reservations),
    case!("closure-buffers", 20, buffers::in_closure),
    case!("offload-buffers", 1_000, buffers::in_offload),
    case!("graph-buffers", 300, graphs::buffers),
    case!("graph-nodes", 300, graphs::nodes),
    case!("when-stream", 100, waits::on_stream),
    case!("when-events", 100, waits::on_events),
    case!("fences", 10_000, waits::fences),
    case!("payload-values", 10_000, payloads::values),
    case!("payload-buffers", 1_000, payloads::buffers),
    case!("payload-slots", 2_000, payloads::slots),
];
