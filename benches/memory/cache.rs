//! What the card shows after device buffers are dropped.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use benches::figures::Figure;
use benches::launch_spin;
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::rig::{DEVICE_CACHE, GIB, MIB, Rig};

const DEADLINE: Duration = Duration::from_secs(2);
/// The excess of a load that had stopped would have been returned by then.
const STEADY_FOR: Duration = Duration::from_millis(1600);
/// The last case's streams and modules may still be freed after this one has begun.
const NOISE: usize = 128 * MIB;

pub async fn idle(rig: &Rig) -> Result<Vec<Figure>> {
    let rest = async || {
        sleep(Duration::from_millis(10)).await;
        Ok(())
    };
    release(rig, rest).await
}

pub async fn serving(rig: &Rig) -> Result<Vec<Figure>> {
    let request = async || {
        let work = rig.queue.run(|s| {
            s.alloc_zeroed::<u8>(MIB)?;
            launch_spin(s, &rig.spin, Duration::from_millis(1))
        });
        work.await
    };
    release(rig, request).await
}

/// Drops 8 GiB, and repeats `meanwhile` until the card shows no more than may stay cached.
async fn release(
    rig: &Rig,
    meanwhile: impl AsyncFn() -> cuda_await::Result<()>,
) -> Result<Vec<Figure>> {
    let buffers = try_join_all((0..8).map(|_| rig.queue.alloc_zeroed::<u8>(GIB))).await?;
    let mut shown = rig.on_card()?;
    ensure!(
        shown + NOISE >= 8 * GIB,
        "the card showed only {shown} bytes"
    );
    drop(buffers);
    let start = Instant::now();
    while shown > DEVICE_CACHE && start.elapsed() < DEADLINE {
        meanwhile().await?;
        shown = rig.on_card()?;
    }
    Ok(vec![
        Figure::mib("on the card after dropping 8 GiB", shown).at_most((DEVICE_CACHE / MIB) as f64),
        Figure::millis("after", start.elapsed()).at_most(DEADLINE.as_millis() as f64),
    ])
}

/// The buffer is dropped for most of the time, so a trim would find it unused.
pub async fn steady(rig: &Rig) -> Result<Vec<Figure>> {
    let start = Instant::now();
    let mut least = usize::MAX;
    while start.elapsed() < STEADY_FOR {
        drop(rig.queue.alloc_zeroed::<u8>(4 * GIB).await?);
        sleep(Duration::from_millis(50)).await;
        least = least.min(rig.on_card()?);
    }
    let trimmed = Figure::mib("trimmed of a steady 4 GiB", (4 * GIB).saturating_sub(least));
    Ok(vec![trimmed.at_most((NOISE / MIB) as f64)])
}
