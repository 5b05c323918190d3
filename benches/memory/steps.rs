//! A 1 ms step that writes one half of a cache, beside a download of the other.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use benches::figures::Figure;
use benches::launch_spin;
use cuda_await::{LaunchConfig, Source, Target};

use crate::rig::{MIB, Rig};

const STEP: Duration = Duration::from_millis(1);
const HALF: usize = 256 * MIB / size_of::<u32>();
const ROUNDS: u32 = 21;

pub async fn parts(rig: &Rig) -> Result<Vec<Figure>> {
    let mut written = rig.queue.alloc_zeroed(2 * HALF).await?;
    let downloaded = written.split_off(HALF)?;
    measure(rig, &mut written, &downloaded).await
}

pub async fn unordered(rig: &Rig) -> Result<Vec<Figure>> {
    let cache = rig.queue.alloc_zeroed(2 * HALF).await?;
    // SAFETY: the step is given the whole cache, but writes only the first element.
    let (mut written, all) = unsafe { (cache.unordered(), cache.unordered()) };
    measure(rig, &mut written, &all.slice(HALF..)?).await
}

async fn measure(
    rig: &Rig,
    written: &mut impl Target<Element = u32>,
    downloaded: &impl Source<Element = u32>,
) -> Result<Vec<Figure>> {
    let copies = rig.gpu.queue().await?;
    let mut host = rig.gpu.host_buffer(HALF).await?;
    let mut step = async |value: u32| {
        let start = Instant::now();
        let work = rig.queue.run(|s| {
            launch_spin(s, &rig.spin, STEP)?;
            // SAFETY: it writes one `u32`.
            unsafe { s.launch(&rig.store, LaunchConfig::new(1, 1), (&mut *written, value)) }
        });
        work.await.map(|()| start.elapsed())
    };
    let mut alone = Vec::new();
    let mut beside = Vec::new();
    let mut downloads = Vec::new();
    for round in 1..=ROUNDS {
        alone.push(step(round).await?);
    }
    for round in 1..=ROUNDS {
        let start = Instant::now();
        let download = copies.submit(|s| s.download(downloaded, &mut host)).await?;
        beside.push(step(round).await?);
        ensure!(download.await?[0] == 0, "the step wrote the wrong half");
        downloads.push(start.elapsed());
    }
    let median = |times: &mut [Duration]| *times.select_nth_unstable(times.len() / 2).1;
    let longest = beside.iter().copied().max().unwrap_or_default();
    Ok(vec![
        Figure::millis("median step alone", median(&mut alone)),
        Figure::millis("median step beside the download", median(&mut beside)).at_most(1.2),
        Figure::millis("longest step beside the download", longest),
        Figure::millis("median download", median(&mut downloads)),
    ])
}
