//! The peak of 16 temporaries of 256 MiB, each dropped before the next.

use std::time::Duration;

use anyhow::{Result, ensure};
use benches::figures::Figure;
use benches::launch_spin;
use cuda_await::Submission;

use crate::rig::{MIB, Rig};

const TEMPORARIES: usize = 16;
const BYTES: usize = 256 * MIB;

pub async fn closure(rig: &Rig) -> Result<Vec<Figure>> {
    let mut peak = 0;
    let all = |s: &Submission| (0..TEMPORARIES).try_for_each(|_| temporary(rig, s, &mut peak));
    rig.queue.run(all).await?;
    report(peak)
}

pub async fn busy_queue(rig: &Rig) -> Result<Vec<Figure>> {
    let spin = |s: &Submission| launch_spin(s, &rig.spin, Duration::from_millis(150));
    let busy = rig.queue.submit(spin).await?.into_fence();
    let mut peak = 0;
    for _ in 0..TEMPORARIES {
        drop(rig.queue.submit(|s| temporary(rig, s, &mut peak)).await?);
    }
    ensure!(!busy.is_done()?, "the queue did not stay busy");
    rig.queue.fence().await?;
    report(peak)
}

fn temporary(rig: &Rig, s: &Submission, peak: &mut usize) -> cuda_await::Result<()> {
    let _temporary = s.alloc_zeroed::<u8>(BYTES)?;
    rig.on_card().map(|now| *peak = now.max(*peak))
}

fn report(peak: usize) -> Result<Vec<Figure>> {
    ensure!(peak >= BYTES / 2, "the card showed only {peak} bytes");
    Ok(vec![Figure::mib("peak on the card", peak).at_most(512.0)])
}
