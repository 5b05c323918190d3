//! Loads PTX both ways, and compares the kernels.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use benches::launch_spin;
use cuda_await::{Gpu, Kernel, Priority, Queue};

const LONGEST_HOLD: Duration = Duration::from_millis(20);

pub fn one_line_kernels(count: usize) -> String {
    let kernel = |index| {
        format!(
            ".visible .entry k{index}(.param .u64 p) {{ .reg .b64 %p; .reg .b32 %n; \
             ld.param.u64 %p, [p]; mov.u32 %n, {index}; st.u32 [%p], %n; ret; }}\n"
        )
    };
    let kernels: String = (0..count).map(kernel).collect();
    format!(".version 7.0\n.target sm_75\n.address_size 64\n{kernels}")
}

/// Runs empty kernels until it is told to stop, and gives the longest that one took.
async fn longest_wait(queue: Queue, spin: Kernel, stop: Arc<AtomicBool>) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    while !stop.load(Relaxed) {
        let start = Instant::now();
        queue.run(|s| launch_spin(s, &spin, Duration::ZERO)).await?;
        longest = longest.max(start.elapsed());
    }
    Ok(longest)
}

pub async fn compare(files: &[PathBuf]) -> Result<()> {
    let gpu = Gpu::open(0).await?;
    let spin = gpu.load(workloads::bridge::PTX).await?.kernel("spin")?;
    let urgent = gpu
        .queue_builder()
        .priority(Priority::High)
        .create()
        .await?;
    let mut images = vec![("2,000 kernels".to_owned(), one_line_kernels(2000))];
    for file in files {
        images.push((file.display().to_string(), std::fs::read_to_string(file)?));
    }

    let stop = Arc::new(AtomicBool::new(false));
    let bystander = tokio::spawn(longest_wait(urgent, spin, Arc::clone(&stop)));
    let loads = images.iter().map(|(_, ptx)| gpu.load(ptx));
    let modules = futures::future::try_join_all(loads).await?;
    stop.store(true, Relaxed);
    let held = bystander.await??;

    let mut differing = 0;
    for ((name, ptx), ours) in images.iter().zip(modules) {
        let theirs = gpu.context()?.load_module(ptx.into())?;
        let entries = ptx.split(".entry ").skip(1);
        let kernels: Vec<_> = entries
            .filter_map(|entry| entry.split('(').next())
            .collect();
        let before = differing;
        for kernel in &kernels {
            let (ours, theirs) = (ours.kernel(kernel)?, theirs.load_function(kernel)?);
            let theirs = [theirs.num_regs()?, theirs.max_threads_per_block()?].map(|it| it as u32);
            differing += usize::from([ours.registers(), ours.max_threads()] != theirs);
        }
        println!(
            "{name}: {} of {} kernels differ",
            differing - before,
            kernels.len()
        );
    }
    println!("A High queue waited at most {held:.1?} while all were loaded at once.");
    ensure!(differing == 0 && held <= LONGEST_HOLD, "a limit was missed");
    Ok(())
}
