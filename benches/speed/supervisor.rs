//! Starts a process for each way and repeat, one at a time, and collects its rows.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;
use workloads::child::READY;
use workloads::row::Row;
use workloads::way::Way;
use workloads::workload::Workload;

use crate::options::{Batch, Options};
use crate::report::Report;

/// Runs every repeat, and gives the names of what failed.
#[tokio::main(flavor = "current_thread")]
pub async fn run(
    options: &Options,
    simulated: bool,
    mut batches: Vec<Batch>,
    report: &mut Report,
) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    for repeat in 1..=options.repeats {
        for batch in &mut batches {
            let way = batch.way;
            let mut done = 0;
            // A workload that fails or hangs is not tried again. The rest go on in a new process.
            while done < batch.workloads.len() {
                eprintln!("[{repeat}/{}] {way}", options.repeats);
                let mut process =
                    Process::spawn(options, simulated, way, &batch.workloads[done..])?;
                let Some((stage, error)) = follow(&mut process, batch, &mut done, report).await?
                else {
                    break;
                };
                eprintln!("FAILED {way} at {stage}: {error:#}");
                failures.push(format!("{way} at {stage}"));
                process.kill().await;
            }
        }
    }
    Ok(failures)
}

/// Reports the rows of `process`, counting them in `done`. If it fails, gives where and why, and
/// removes from `batch` what is to blame.
async fn follow(
    process: &mut Process,
    batch: &mut Batch,
    done: &mut usize,
    report: &mut Report,
) -> Result<Option<(&'static str, anyhow::Error)>> {
    if let Err(error) = process.ready().await {
        batch.workloads.clear();
        return Ok(Some(("start-up", error)));
    }
    while let Some(workload) = batch.workloads.get(*done) {
        match process.row(workload).await {
            Ok(row) => report.add(row)?,
            Err(error) => return Ok(Some((batch.workloads.remove(*done).name, error))),
        }
        *done += 1;
    }
    Ok(process.exit().await.err().map(|error| ("exit", error)))
}

struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// How long it may take over each line, and over exiting.
    patience: Duration,
}

impl Process {
    fn spawn(
        options: &Options,
        simulated: bool,
        way: Way,
        workloads: &[&Workload],
    ) -> Result<Self> {
        let mut command = match (way, &options.rival) {
            (Way::CudaAsync, Some(rival)) => {
                let mut command = Command::new(std::path::absolute(rival)?);
                // These would change its defaults.
                command.env_remove("CUDA_ASYNC_HOST_SYNC");
                command.env_remove("CUDA_ASYNC_SPIN_BUDGET_US");
                command
            }
            _ => {
                let device = if simulated { "simulator" } else { "gpu" };
                let mut command = Command::new(std::env::current_exe()?);
                command.args(["--child", &way.to_string(), "--device", device]);
                command
            }
        };
        let mut child = command
            .args(["--scale", &options.scale.to_string()])
            .args(workloads.iter().map(|workload| workload.name))
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("starting the process for {way}"))?;
        let stdout = child.stdout.take().expect("stdout is piped");
        Ok(Self {
            child,
            lines: BufReader::new(stdout).lines(),
            patience: Duration::from_secs(options.timeout.into()).mul_f64(options.scale.max(1.0)),
        })
    }

    async fn ready(&mut self) -> Result<()> {
        let line = self.line().await?;
        ensure!(line == READY, "it printed `{line}`, not `{READY}`");
        Ok(())
    }

    async fn row(&mut self, workload: &Workload) -> Result<Row> {
        let line = self.line().await?;
        let row: Row = serde_json::from_str(&line).with_context(|| format!("reading `{line}`"))?;
        ensure!(
            row.workload == workload.name,
            "it measured {}",
            row.workload
        );
        Ok(row)
    }

    async fn line(&mut self) -> Result<String> {
        let Ok(line) = timeout(self.patience, self.lines.next_line()).await else {
            bail!("no result after {:?}", self.patience);
        };
        if let Some(line) = line? {
            return Ok(line);
        }
        self.exit().await?;
        bail!("it ended without a result")
    }

    async fn exit(&mut self) -> Result<()> {
        let Ok(status) = timeout(self.patience, self.child.wait()).await else {
            bail!("it did not exit in {:?}", self.patience);
        };
        let status = status?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    /// Waits until it is gone, so that it does not share the device with the next one.
    async fn kill(&mut self) {
        // An error means that it had already exited.
        let _ = timeout(self.patience, self.child.kill()).await;
    }
}
