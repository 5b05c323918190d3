//! The kernels of kernels.cu, for the simulator.

use cuda_await::Result;
use cuda_await::sim::{Launch, Simulator};

use crate::layout::{SEGMENT, place};

pub fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.kernel("score", score).kernel("pick", pick);
    simulator
}

fn score(launch: &Launch<'_>) -> Result<()> {
    let tiles = launch.slice::<f32>(0)?;
    let queries = launch.slice::<f32>(1)?;
    let number = |index| launch.value::<u32>(index).map(|n| n as usize);
    let rows = number(3)?;
    let dimensions = number(4)?;
    let count = number(5)?;
    let keys = launch.slice_mut::<u64>(2)?.chunks_mut(rows);
    for (query, keys) in queries.chunks(dimensions).zip(keys).take(count) {
        for (row, key) in keys.iter_mut().enumerate() {
            let term = |d: usize| query[d] * tiles[place(row, d, dimensions)];
            let bits = (0..dimensions).map(term).sum::<f32>().to_bits();
            let ordered = if bits >> 31 == 1 {
                !bits
            } else {
                bits | 1 << 31
            };
            *key = u64::from(ordered) << 32 | u64::from(!(row as u32));
        }
    }
    Ok(())
}

fn pick(launch: &Launch<'_>) -> Result<()> {
    let len = launch.value::<u32>(2)? as usize;
    let k = launch.value::<u32>(3)? as usize;
    let queries = launch
        .slice::<u64>(0)?
        .chunks(len)
        .take(launch.config().grid.y as usize);
    let segments = queries.flat_map(|keys| keys.chunks(SEGMENT));
    for (segment, best) in segments.zip(launch.slice_mut::<u64>(1)?.chunks_mut(k)) {
        let mut sorted = segment.to_vec();
        sorted.sort_unstable_by(|a, b| b.cmp(a));
        sorted.resize(k, 0);
        best.copy_from_slice(&sorted);
    }
    Ok(())
}
