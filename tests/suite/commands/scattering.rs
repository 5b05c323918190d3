//! Copies of ranges and of rows.

use std::ops::Range;

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{Result, Rows, Submission};

use crate::rig::*;

type Ranges = Vec<(Range<usize>, usize)>;

const LEN: usize = 1 << 20;

/// Every pair of alignments at lengths around a word and a warp's step, and one range that is cut.
fn awkward_ranges() -> Ranges {
    let mut ranges = vec![(9..9, 0)];
    let mut end = 0_usize;
    for (index, len) in [1, 3, 15, 16, 17, 33, 129, 2100].into_iter().enumerate() {
        for alignment in 0..256 {
            let from = index * 4096 + alignment / 16;
            let to = end.next_multiple_of(16) + alignment % 16;
            ranges.push((from..from + len, to));
            end = to + len;
        }
    }
    ranges.push((5..300_006, end));
    fastrand::Rng::with_seed(1).shuffle(&mut ranges);
    ranges
}

fn scattered(from: &[u8], to: &[u8], ranges: &Ranges) -> Vec<u8> {
    let mut to = to.to_vec();
    for (range, start) in ranges {
        to[*start..start + range.len()].copy_from_slice(&from[range.clone()]);
    }
    to
}

/// Runs a copy between each pair of host and device, and compares the whole target.
macro_rules! in_every_direction {
    ($rig:ident, $sent:expr, $expected:expr, |$s:ident, $from:ident, $to:ident| $copy:expr) => {
        let device = $rig.queue.upload($sent).await?;
        let mut host = $rig.gpu.host_buffer::<u8>(LEN).await?;
        host.write().await?.copy_from_slice($sent);
        in_every_direction!(@from device, $rig, $expected, |$s, $from, $to| $copy);
        in_every_direction!(@from host, $rig, $expected, |$s, $from, $to| $copy);
    };
    (@from $source:ident, $rig:ident, $expected:expr, |$s:ident, $from:ident, $to:ident| $copy:expr) => {
        let $from = &$source;
        let mut $to = $rig.queue.alloc_zeroed::<u8>(LEN).await?;
        $rig.queue.run(|$s| $copy).await?;
        assert!($rig.queue.download(&$to).await? == $expected, "{} to device", stringify!($source));
        let mut $to = $rig.gpu.host_buffer::<u8>(LEN).await?;
        $to.write().await?.fill(0);
        $rig.queue.run(|$s| $copy).await?;
        assert!($to.read().await? == $expected, "{} to host", stringify!($source));
    };
}

#[tokio::test]
async fn unaligned_and_long_ranges_go_in_every_direction() -> Result<()> {
    let rig = Rig::new().await;
    let sent = noise(LEN);
    let ranges = awkward_ranges();
    let expected = scattered(&sent, &vec![0; LEN], &ranges);
    in_every_direction!(rig, &sent, expected, |s, from, to| s.copy_ranges(
        from,
        &mut to,
        ranges.clone()
    ));
    Ok(())
}

#[tokio::test]
async fn rows_go_in_every_direction() -> Result<()> {
    let rig = Rig::new().await;
    let sent = noise(LEN);
    let shapes = [
        (100, 64, 80, 96),
        (100, 12, 20, 16),
        (70_000, 3, 5, 7),
        (2, 300_001, 300_001, 400_000),
        (0, 4, 4, 4),
        (4, 0, 0, 0),
    ];
    for (count, width, source, target) in shapes {
        let rows = Rows::new(count, width)
            .source_pitch(source)
            .target_pitch(target);
        let ranges = (0..count).map(|row| (row * source..row * source + width, row * target));
        let expected = scattered(&sent, &vec![0; LEN], &ranges.collect());
        in_every_direction!(rig, &sent, expected, |s, from, to| s
            .copy_2d(from, &mut to, rows));
    }
    Ok(())
}

#[tokio::test]
async fn ranges_are_elements_of_their_views() -> Result<()> {
    let rig = Rig::new().await;
    let from = rig.queue.upload(&[1_u32, 2, 3, 4]).await?;
    let mut to = rig.queue.alloc_zeroed::<u32>(8).await?;
    let copied = rig.queue.run(|s| {
        s.copy_ranges(
            &from.slice(1..)?,
            &mut to.slice_mut(2..)?,
            [(1..3, 0), (0..1, 2)],
        )?;
        s.copy_ranges_within(&mut to.slice_mut(1..)?, [(1..3, 5), (3..4, 0)])
    });
    copied.await?;
    assert_eq!(rig.queue.download(&to).await?, [0, 2, 3, 4, 2, 0, 3, 4]);
    Ok(())
}

#[tokio::test]
async fn a_graph_keeps_its_ranges_and_rows() -> Result<()> {
    let rig = Rig::new().await;
    let mut from = rig.queue.upload(&[0_u32; 4]).await?;
    let mut to = rig.queue.alloc_zeroed::<u32>(6).await?;
    let graph = rig.queue.capture(|s| {
        s.copy_ranges(&from, &mut to, [(2..4, 0), (0..1, 2)])?;
        s.copy_2d(
            &from,
            &mut to.slice_mut(4..)?,
            Rows::new(2, 1).source_pitch(3),
        )
    });
    let graph = graph.await?;
    assert_eq!(rig.queue.download(&to).await?, [0; 6]);
    for n in [10, 20] {
        rig.queue
            .upload_into(&[n, n + 1, n + 2, n + 3], &mut from)
            .await?;
        // This would reuse the memory of the graph's table, if that had been freed.
        rig.queue
            .run(|s| s.copy_ranges(&from, &mut to, [(1..2, 0), (1..2, 1)]))
            .await?;
        rig.queue.run(|s| s.replay(&graph)).await?;
        assert_eq!(
            rig.queue.download(&to).await?,
            [n + 2, n + 3, n, 0, n, n + 3]
        );
    }
    Ok(())
}

#[tokio::test]
async fn many_ranges_or_rows_are_one_command() -> Result<()> {
    const COUNT: usize = 10_000;
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(8).await;
    let from = rig.queue.upload(&noise(LEN)).await?;
    let mut to = queue.alloc_zeroed::<u8>(LEN).await?;
    let watched = rig.hold_watched(&queue).await;
    let before = rig.calls("cuMemcpyAsync");
    let ranges = (0..COUNT).map(|at| (at..at + 1, 2 * at));
    let first = queue.try_submit(|s| s.copy_ranges(&from, &mut to, ranges))?;
    let second =
        queue.try_submit(|s| s.copy_2d(&from, &mut to, Rows::new(COUNT, 1).target_pitch(2)))?;
    let room_is_left = queue.try_submit(|_| Ok(()))?;
    assert_eq!(rig.calls("cuMemcpyAsync"), before.map(|calls| calls + 2));
    rig.release(watched).await;
    tokio::try_join!(first, second, room_is_left).map(drop)
}

#[tokio::test]
async fn a_pending_copy_keeps_its_table_and_its_source() -> Result<()> {
    let rig = Rig::new().await;
    let from = rig.queue.upload(&[1_u32, 2]).await?;
    let mut to = rig.queue.alloc_zeroed::<u32>(2).await?;
    let hold = rig.hold(&rig.queue).await;
    drop(
        rig.queue
            .try_submit(|s| s.copy_ranges(&from, &mut to, [(0..1, 1)]))?,
    );
    std::mem::forget(
        rig.queue
            .try_submit(|s| s.copy_ranges(&from, &mut to, [(1..2, 0)]))?,
    );
    drop((from, hold));
    assert_eq!(rig.queue.download(&to).await?, [2, 1]);
    Ok(())
}

#[tokio::test]
async fn bad_ranges_and_rows_are_refused_before_anything_is_copied() -> Result<()> {
    const MAX: usize = usize::MAX;
    let rig = Rig::new().await;
    let from = rig.queue.upload(&[9_u32; 8]).await?;
    let mut to = rig.queue.upload(&[0_u32, 1, 2, 3, 4, 5, 6, 7]).await?;
    let refused = async |words, copy: &mut (dyn FnMut(&Submission) -> Result<()> + Send)| {
        assert_error(rig.queue.run(copy).await, InvalidInput, words);
    };
    let backwards = Range { start: 3, end: 2 };
    for (bad, words) in [
        ((7..9, 4), "source of range 1"),
        ((backwards, 4), "source of range 1"),
        ((0..MAX, 4), "source of range 1"),
        ((0..2, 7), "target of range 1"),
        ((0..2, MAX), "target of range 1"),
        ((4..6, 1), "two targets overlap at element 1"),
    ] {
        let ranges = || [(6..8, 0), bad.clone()];
        refused(words, &mut |s| s.copy_ranges(&from, &mut to, ranges())).await;
        refused(words, &mut |s| s.copy_ranges_within(&mut to, ranges())).await;
    }
    for ranges in [[(6..8, 0), (1..2, 4)], [(6..8, 0), (2..4, 3)]] {
        refused("a source and a target", &mut |s| {
            s.copy_ranges_within(&mut to, ranges.clone())
        })
        .await;
    }
    refused("at most", &mut |s| {
        s.copy_ranges(&from, &mut to, std::iter::repeat((0..0, 0)))
    })
    .await;
    for (rows, words) in [
        (Rows::new(2, 3).source_pitch(2), "source's pitch of 2"),
        (Rows::new(2, 3).target_pitch(2), "target's pitch of 2"),
        (Rows::new(2, 3).source_pitch(6), "rows of the source"),
        (Rows::new(2, 3).target_pitch(6), "rows of the target"),
        (
            Rows::new(3, 1).target_pitch(MAX / 2 + 1),
            "rows of the target",
        ),
        (Rows::new(MAX, MAX), "rows of the source"),
    ] {
        refused(words, &mut |s| s.copy_2d(&from, &mut to, rows)).await;
    }
    assert_eq!(rig.queue.download(&to).await?, [0, 1, 2, 3, 4, 5, 6, 7]);
    Ok(())
}

#[tokio::test]
async fn no_rows_of_any_width_copy_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let queue = &rig.queue;
    let rows = Rows::new(0, usize::MAX);
    let from = queue.upload(&[1_u32]).await?;
    let mut to = queue.upload(&[2]).await?;
    queue.run(|s| s.copy_2d(&from, &mut to, rows)).await?;
    assert_eq!(queue.download(&to).await?, [2]);
    Ok(())
}

#[tokio::test]
async fn long_lists_of_ranges_wait_for_room_and_their_memory_is_given_back() -> Result<()> {
    const COUNT: usize = 1 << 16;
    let rig = Rig::new().await;
    let queue = rig.queue_with_room(32).await;
    let from = rig.queue.upload(&noise(COUNT)).await?;
    let mut to = rig.queue.alloc_zeroed::<u8>(COUNT).await?;
    let pinned = || rig.gpu.stats().pinned_reserved_bytes;
    let before = pinned();
    let hold = rig.hold(&queue).await;
    let ranges = || (0..COUNT).map(|at| (at..at + 1, at));
    while let Ok(copy) = queue.try_submit(|s| s.copy_ranges(&from, &mut to, ranges())) {
        drop(copy);
    }
    let grown = pinned() - before;
    assert!((1..=12 << 20).contains(&grown), "{grown}");
    drop(hold);
    eventually(before, pinned).await;
    assert!(queue.download(&to).await? == noise(COUNT));
    Ok(())
}
