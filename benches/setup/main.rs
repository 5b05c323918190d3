//! The time and memory of what the crate does for its user, beside the same program on cudarc.
//!
//! It needs a GPU. Each case runs in a process of its own, once for each side. Any PTX files that are
//! named are loaded both ways too, and it fails if a kernel's registers or block limit differ, or if a
//! load holds a `High` queue for over 20 ms.

mod cases;
mod modules;
mod nccl;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use comfy_table::Table;

use cases::{Case, Cost, Side};

#[derive(Parser)]
struct Options {
    /// PTX files to load both ways
    ptx: Vec<PathBuf>,
    #[arg(long, hide = true, requires = "side")]
    case: Option<Case>,
    #[arg(long, hide = true)]
    side: Option<Side>,
    /// Given by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn name(value: impl ValueEnum) -> String {
    let name = value.to_possible_value().map(|it| it.get_name().to_owned());
    name.unwrap_or_default()
}

fn in_child(case: Case, side: Side) -> Result<Cost> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command
        .args(["--case", &name(case), "--side", &name(side)])
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some((case, side)) = options.case.zip(options.side) {
        println!("{}", serde_json::to_string(&case.measure(side).await?)?);
        return Ok(());
    }
    let mut table = Table::new();
    table.set_header(["ours / cudarc", "ms", "host MiB", "device MiB", "threads"]);
    for &case in Case::value_variants() {
        let measure = |side| in_child(case, side).with_context(|| name(case));
        let (ours, theirs) = (measure(Side::Ours)?, measure(Side::Cudarc)?);
        table.add_row([
            name(case),
            format!("{:.3} / {:.3}", ours.millis, theirs.millis),
            format!("{} / {}", ours.host_mib, theirs.host_mib),
            format!("{} / {}", ours.device_mib, theirs.device_mib),
            format!("{} / {}", ours.threads, theirs.threads),
        ]);
    }
    println!("{table}");
    modules::compare(&options.ptx).await
}
