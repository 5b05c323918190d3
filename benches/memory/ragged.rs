//! The memory that is held after a million requests of every size, of which a few keep their results.

use std::time::Duration;

use anyhow::Result;
use benches::figures::Figure;
use fastrand::Rng;

use crate::rig::{DEVICE_CACHE, MIB, Rig};

const REQUESTS: usize = 1_000_000;
const KEPT: usize = 100;
/// Sizes are from 1 byte to 1 GiB, with each number of bits equally likely.
const BITS: u32 = 30;

pub async fn million(rig: &Rig) -> Result<Vec<Figure>> {
    let mut rng = Rng::with_seed(1);
    let mut kept: Vec<_> = (0..KEPT).map(|_| None).collect();
    for _ in 0..REQUESTS {
        let least = 1 << rng.u32(..BITS);
        let bytes = rng.usize(least..=2 * least);
        // SAFETY: nothing reads the buffer.
        let buffer = rig
            .queue
            .run(|s| unsafe { s.alloc_uninit::<u8>(bytes) })
            .await?;
        if let Some(place) = kept.get_mut(rng.usize(..100 * KEPT)) {
            *place = Some(buffer);
        }
    }
    // The excess is returned within this time.
    tokio::time::sleep(Duration::from_secs(2)).await;
    let live = rig.gpu.stats().device_bytes;
    let bound = (live + live / 4 + DEVICE_CACHE) / MIB;
    Ok(vec![
        Figure::mib("live", live),
        Figure::mib("held on the card", rig.on_card()?).at_most(bound as f64),
    ])
}
