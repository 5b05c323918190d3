//! Prints results: JSON lines as they come, or tables of medians at the end.

use std::collections::BTreeMap;
use std::io::{Write, stdout};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use workloads::row::{Metric, Row, quantile};
use workloads::way::Way;
use workloads::workload;

pub struct Report {
    json: bool,
    rows: Vec<Row>,
}

/// The repeats of one workload and way.
struct Summary {
    workload: &'static str,
    way: Way,
    samples: BTreeMap<Metric, Vec<f64>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        let rows = Vec::new();
        Self { json, rows }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.json {
            let mut out = stdout();
            writeln!(out, "{}", serde_json::to_string(&row)?)?;
            out.flush()?;
        } else {
            let figures: Vec<_> = row
                .metrics
                .iter()
                .map(|(&metric, &value)| format!("{} {}", heading(metric), figure(value)))
                .collect();
            eprintln!("  {:18}{}", row.workload, figures.join(", "));
            self.rows.push(row);
        }
        Ok(())
    }

    /// Prints one table for each run of workloads that have the same metrics.
    pub fn finish(self) -> Result<()> {
        let mut summaries = self.summaries();
        for alike in summaries.chunk_by_mut(|a, b| a.samples.keys().eq(b.samples.keys())) {
            writeln!(stdout(), "\n{}", table(alike))?;
        }
        Ok(())
    }

    fn summaries(&self) -> Vec<Summary> {
        let mut summaries = Vec::new();
        for workload in workload::all() {
            for &way in workload.ways {
                let rows = self.rows.iter();
                let repeats = rows.filter(|row| row.workload == workload.name && row.way == way);
                let mut samples = BTreeMap::<_, Vec<_>>::new();
                for (&metric, &value) in repeats.flat_map(|row| &row.metrics) {
                    samples.entry(metric).or_default().push(value);
                }
                if !samples.is_empty() {
                    summaries.push(Summary {
                        workload: workload.name,
                        way,
                        samples,
                    });
                }
            }
        }
        summaries
    }
}

fn table(summaries: &mut [Summary]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN);
    let headings = summaries[0].samples.keys().map(|&metric| heading(metric));
    table.set_header(["workload", "way"].into_iter().chain(headings));
    for summary in summaries {
        let labels = [summary.workload.to_owned(), summary.way.to_string()];
        let medians = summary.samples.values_mut();
        let medians = medians.map(|samples| figure(quantile(samples, 0.5)));
        table.add_row(labels.into_iter().chain(medians));
    }
    for column in table.column_iter_mut().skip(2) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

fn heading(metric: Metric) -> &'static str {
    match metric {
        Metric::P50Us => "p50 µs",
        Metric::P99Us => "p99 µs",
        Metric::OpsPerS => "ops/s",
        Metric::GbPerS => "GB/s",
        Metric::CpuPct => "CPU %",
        Metric::NeighboursCpuPct => "of which other tasks",
        Metric::BystanderMaxUs => "worst bystander µs",
        Metric::CpuUsPerOp => "CPU µs/op",
        Metric::BytesPerWaiter => "bytes/waiter",
        Metric::Queries => "queries",
        Metric::Wakeups => "wake-ups",
        Metric::KernelUs => "kernel alone µs",
        Metric::SlowdownPct => "slowed by %",
        Metric::BlockSlowdownPct => "with block checks %",
        Metric::LoadMs => "longest compile ms",
    }
}

/// Three significant digits, or more where they come before the point.
fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}
