//! A split, cast or copy that cannot be made is an error, and leaves the buffer as it was.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::Result;

use crate::rig::*;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(512))]
struct Overaligned([u8; 512]);

/// Takes a buffer of six bytes, and gives its last four.
macro_rules! refuse_all {
    ($buffer:expr) => {{
        let mut buffer = $buffer;
        for at in [7, usize::MAX] {
            assert_error(buffer.split_off(at), InvalidInput, "outside");
            assert_error(buffer.split_at_mut(at), InvalidInput, "outside");
        }
        for len in [0, 4, 7, usize::MAX] {
            buffer = given_back(buffer.into_chunks(len), "whole chunks");
        }
        buffer = given_back(buffer.cast::<u32>(), "whole number");
        buffer = given_back(buffer.cast::<()>(), "whole number");
        buffer = given_back(buffer.cast::<Overaligned>(), "alignment");
        assert_error(buffer.slice(..3)?.cast::<u16>(), InvalidInput, "whole");
        assert_error(buffer.slice(1..3)?.cast::<u16>(), InvalidInput, "aligned");
        assert_error(
            buffer.slice_mut(2..)?.cast::<u32>(),
            InvalidInput,
            "aligned",
        );
        given_back(buffer.split_off(2)?.cast::<u32>(), "aligned")
    }};
}

#[tokio::test]
async fn out_of_range_ragged_or_misaligned_gives_the_buffer_back() -> Result<()> {
    let rig = Rig::new().await;
    let x = rig.queue.upload(&[1_u8, 2, 3, 4, 5, 6]).await?;
    let mut host = rig.gpu.host_buffer(6).await?;
    rig.queue.run(|s| s.copy(&x, &mut host)).await?;
    let x = refuse_all!(x);
    let host = refuse_all!(host);
    assert_eq!(rig.queue.download(&x).await?, [3, 4, 5, 6]);
    assert_eq!(host.try_read()?, [3, 4, 5, 6]);
    Ok(())
}

#[tokio::test]
async fn a_copy_within_that_overlaps_or_overruns_copies_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[1_u32, 2, 3, 4]).await?;
    for (from, to, words) in [
        (0..2, 0, "overlap"),
        (0..2, 1, "overlap"),
        (1..3, 0, "overlap"),
        (0..2, 3, "outside"),
        (3..5, 0, "outside"),
        (0..0, 5, "outside"),
        (0..2, usize::MAX, "outside"),
    ] {
        let copied = rig.queue.run(|s| s.copy_within(&mut x, from, to));
        assert_error(copied.await, InvalidInput, words);
    }
    assert_eq!(rig.queue.download(&x).await?, [1, 2, 3, 4]);
    Ok(())
}

/// A replay marks the whole, so the parts would not wait for it.
#[tokio::test]
async fn a_buffer_that_a_graph_holds_is_not_split() -> Result<()> {
    let rig = Rig::new().await;
    let mut x = rig.queue.upload(&[1_u32, 2]).await?;
    let graph = rig.queue.capture(|s| s.fill(&mut x, 7)).await?;
    assert_error(x.split_off(1), InvalidInput, "graph");
    let mut x = given_back(x.into_chunks(1), "graph");
    rig.queue.run(|s| s.replay(&graph)).await?;
    drop(graph);
    assert_eq!(rig.queue.download(&x.split_off(1)?).await?, [7]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn cudarc_is_given_no_memory_that_it_could_not_free() -> Result<()> {
    let rig = Rig::real().await;
    let stream = rig.gpu.context()?.default_stream();
    let mut front = rig.queue.upload(&[1_u32, 2]).await?;
    let back = given_back(front.split_off(1)?.into_cudarc(&stream), "a part");
    let front = given_back(front.into_cudarc(&stream), "a part");
    // SAFETY: the part owns one element, and nothing else uses it.
    let adopted = unsafe { rig.gpu.adopt_raw_memory::<u32, _>(back.address(), 1, back) }?;
    let adopted = given_back(adopted.into_cudarc(&stream), "adopted");
    assert_eq!(rig.queue.download(&front).await?, [1]);
    assert_eq!(rig.queue.download(&adopted).await?, [2]);
    Ok(())
}
