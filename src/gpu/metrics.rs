//! Sending statistics to the `metrics` crate's recorder.

use metrics::{Label, counter, gauge};

use super::Gpu;
use crate::MemoryBudget;
use crate::runtime::Engine;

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
    pub fn publish_metrics(&self) {
        let stats = self.stats();
        let labels = labels(self.engine(), None);
        publish! {
            "cuda_await_", stats, labels,
            gauges: in_flight waiting device_bytes pinned_bytes pinned_reserved_bytes leaked_bytes
                leaked_values;
            counters: completed cancelled failed stalls queries wakeups
        }
        gauge!("cuda_await_oldest_seconds", labels).set(stats.oldest.unwrap_or_default());
    }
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
