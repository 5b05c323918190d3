//! Sending statistics to the `metrics` crate's recorder.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, PoisonError, Weak};

use metrics::{Label, counter, gauge};

use super::Gpu;
use crate::runtime::Engine;
use crate::timeline::Timeline;
use crate::{MemoryBudget, QueueStats};

/// Publishes these fields of `$stats` under their own names, after a prefix.
macro_rules! publish {
    ($prefix:literal, $stats:ident, $labels:ident, gauges: $($gauge:ident)*; counters: $($counter:ident)*) => {
        $(gauge!(concat!($prefix, stringify!($gauge)), $labels.iter()).set($stats.$gauge as f64);)*
        $(counter!(concat!($prefix, stringify!($counter), "_total"), $labels.iter())
            .absolute($stats.$counter);)*
    };
}

/// Those that tell which `Gpu` it is, and then one for a `part` of it.
fn labels(engine: &Engine, part: Option<(&'static str, &str)>) -> Vec<Label> {
    let mut labels = vec![Label::new("gpu", engine.name().to_owned())];
    let ordinal = engine
        .driver()
        .ordinal()
        .filter(|_| engine.config.name.is_none());
    labels.extend(ordinal.map(|ordinal| Label::new("device", ordinal.to_string())));
    labels.extend(part.map(|(kind, name)| Label::new(kind, name.to_owned())));
    labels
}

impl Gpu {
    /// Sends a [snapshot](Self::stats) to the `metrics` crate's recorder.
    ///
    /// Call it before each scrape, so that an idle `Gpu` costs nothing. Each field becomes
    /// `cuda_await_<field>`, with this `Gpu`'s name as the label `gpu`. Devices of one model
    /// have one name, so unless the builder gave it a name, a real device also gets its ordinal as
    /// the label `device`. Counters end in `_total`, and `oldest` is `cuda_await_oldest_seconds`.
    ///
    /// Each queue's [statistics](crate::QueueStats) become `cuda_await_queue_<field>`, with its name
    /// as the label `queue`. The two times end in `_microseconds_total`. Queues of one name are
    /// added up, so name them after their tenant. Those with a default name are `unnamed`. A
    /// queue that is gone keeps the counts that were last published for it.
    pub fn publish_metrics(&self) {
        let stats = self.stats();
        let labels = labels(self.engine(), None);
        publish! {
            "cuda_await_", stats, labels,
            gauges: in_flight waiting device_bytes pinned_bytes pinned_reserved_bytes chain_bytes
                leaked_bytes leaked_values;
            counters: completed cancelled failed stalls queries wakeups
        }
        gauge!("cuda_await_oldest_seconds", labels).set(stats.oldest.unwrap_or_default());
        self.publish_queues();
    }

    fn publish_queues(&self) {
        let published = self.0.published.lock();
        let live = self.0.timelines.all();
        let totals = published
            .unwrap_or_else(PoisonError::into_inner)
            .update(&live);
        for (name, stats) in totals {
            let labels = labels(self.engine(), Some(("queue", &name)));
            publish! {
                "cuda_await_queue_", stats, labels,
                gauges: in_flight waiting;
                counters: completed cancelled chained
            }
            for (name, time) in [
                ("cuda_await_queue_waited_microseconds_total", stats.waited),
                ("cuda_await_queue_busy_microseconds_total", stats.busy),
            ] {
                counter!(name, labels.iter()).absolute(time.as_micros() as u64);
            }
        }
    }
}

/// What keeps a name's counters from falling, and its gauges from going stale, when a queue goes.
#[derive(Default)]
pub(super) struct Published {
    last: Vec<(Weak<Timeline>, String, QueueStats)>,
    gone: BTreeMap<String, QueueStats>,
}

impl Published {
    /// Returns the totals for every name that there has been.
    fn update(&mut self, live: &[Arc<Timeline>]) -> BTreeMap<String, QueueStats> {
        let look = |it: &Arc<Timeline>| {
            (
                Arc::downgrade(it),
                published_name(it.name()).to_owned(),
                it.stats(),
            )
        };
        let last = std::mem::replace(&mut self.last, live.iter().map(look).collect());
        let live: HashSet<_> = live.iter().map(Arc::as_ptr).collect();
        for (timeline, name, stats) in last {
            if !live.contains(&timeline.as_ptr()) {
                add_counters(self.gone.entry(name).or_default(), &stats);
            }
        }
        let mut totals = self.gone.clone();
        for (_, name, stats) in &self.last {
            let total = totals.entry(name.clone()).or_default();
            total.in_flight += stats.in_flight;
            total.waiting += stats.waiting;
            add_counters(total, stats);
        }
        totals
    }
}

/// A program that makes a queue for each session would otherwise add series without end.
fn published_name(name: &str) -> &str {
    match name.strip_prefix("queue-").map(str::parse::<usize>) {
        Some(Ok(_)) => "unnamed",
        _ => name,
    }
}

fn add_counters(total: &mut QueueStats, more: &QueueStats) {
    total.completed += more.completed;
    total.cancelled += more.cancelled;
    total.chained += more.chained;
    total.waited += more.waited;
    total.busy += more.busy;
}

impl MemoryBudget {
    /// Sends a [snapshot](Self::stats) to the `metrics` crate's recorder.
    ///
    /// The gauges are `cuda_await_budget_waiting`, and the same with `limit_bytes`, `used_bytes` and
    /// `peak_bytes`. They have the labels of [`Gpu::publish_metrics`], and `name` as `budget`.
    pub fn publish_metrics(&self, name: &str) {
        let stats = self.stats();
        let labels = labels(self.0.engine(), Some(("budget", name)));
        for (name, value) in [
            ("cuda_await_budget_limit_bytes", stats.limit),
            ("cuda_await_budget_used_bytes", stats.used),
            ("cuda_await_budget_peak_bytes", stats.peak),
            ("cuda_await_budget_waiting", stats.waiting),
        ] {
            gauge!(name, labels.iter()).set(value as f64);
        }
    }
}
