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

/// Returns the labels that identify the `Gpu`, followed by one for `part`, such as a queue or a
/// budget.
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
    /// Sends a [snapshot](Self::stats) of the counters to the `metrics` crate's recorder.
    ///
    /// Nothing is published in the background, so that an idle `Gpu` costs nothing. Call this
    /// before each scrape.
    ///
    /// Each field of [`Stats`](crate::Stats) becomes `cuda_await_<field>`. Counters end in
    /// `_total`, and `oldest` is `cuda_await_oldest_seconds`. The label `gpu` has this `Gpu`'s
    /// name. Devices of one model share their default name, so a real device that the builder did
    /// not name also gets its ordinal as the label `device`.
    ///
    /// Each field of a queue's [`QueueStats`] becomes `cuda_await_queue_<field>`, with the queue's
    /// name as the label `queue`. The durations `waited` and `busy` end in `_microseconds_total`.
    /// Queues with the same name are added up, so name them after their tenant. Queues with a
    /// default name are published as `unnamed`. A dropped queue keeps the counts that were last
    /// published for it.
    ///
    /// # Examples
    ///
    /// ```
    /// use metrics_exporter_prometheus::PrometheusBuilder;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let recorder = PrometheusBuilder::new().build_recorder();
    /// metrics::with_local_recorder(&recorder, || gpu.publish_metrics());
    /// assert!(recorder.handle().render().contains("cuda_await_in_flight"));
    /// # Ok(()) }
    /// ```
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

/// The queue statistics of earlier calls. Without them, dropping a queue would make its name's
/// counters fall, and leave its gauges at their last values.
#[derive(Default)]
pub(super) struct Published {
    /// Each queue that was alive at the last call, with its published name and its statistics then.
    last: Vec<(Weak<Timeline>, String, QueueStats)>,
    /// The summed counters of dropped queues, by published name.
    gone: BTreeMap<String, QueueStats>,
}

impl Published {
    /// Notes which queues are `live` now, and returns the totals for every name that has ever been
    /// published.
    fn update(&mut self, live: &[Arc<Timeline>]) -> BTreeMap<String, QueueStats> {
        let look = |timeline: &Arc<Timeline>| {
            (
                Arc::downgrade(timeline),
                published_name(timeline.name()).to_owned(),
                timeline.stats(),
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

/// Maps the default names, `queue-0` and so on, to `unnamed`. A program that makes a queue for each
/// session would otherwise add time series without end.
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
    /// Sends a [snapshot](Self::stats) of this budget to the `metrics` crate's recorder.
    ///
    /// The gauges are `cuda_await_budget_limit_bytes`, `cuda_await_budget_used_bytes`,
    /// `cuda_await_budget_peak_bytes` and `cuda_await_budget_waiting`. They have the labels that
    /// identify the `Gpu` in [`Gpu::publish_metrics`], and `name` as the label `budget`.
    ///
    /// # Examples
    ///
    /// ```
    /// use metrics_exporter_prometheus::PrometheusBuilder;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let budget = gpu.memory_budget(1 << 20)?;
    /// let recorder = PrometheusBuilder::new().build_recorder();
    /// metrics::with_local_recorder(&recorder, || budget.publish_metrics("search"));
    /// assert!(recorder.handle().render().contains(r#"budget="search""#));
    /// # Ok(()) }
    /// ```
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
