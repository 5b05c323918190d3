//! Closures that ask for more room beforehand.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{Gpu, Result, Slot, Submission};

use crate::rig::*;

/// Enqueues exactly `commands`, and gives their number.
fn count(rig: &Rig, s: &Submission, commands: usize) -> Result<Slot<u32>> {
    let mut total = rig.kernels.echo(s, 1)?;
    (1..commands).try_for_each(|_| rig.kernels.add(s, &mut total, 1, 1))?;
    Ok(total)
}

#[tokio::test]
async fn a_pass_of_a_deep_model_needs_no_setting_even_on_a_queue_that_is_almost_full() -> Result<()>
{
    let rig = &Rig::new().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let earlier = rig.queue.try_submit(|s| count(rig, s, 126))?;
    let pass = rig.queue.try_submit(|s| count(rig, s, 800))?;
    rig.release(hold).await;
    assert_eq!((earlier.await?, pass.await?), (126, 800));
    Ok(())
}

#[tokio::test]
async fn a_closure_gets_the_room_that_it_asks_for_and_no_more() -> Result<()> {
    let rig = &Rig::new().await;
    let run = |commands, room| rig.queue.run(move |s| count(rig, s, commands)).room(room);
    assert_eq!(run(900, 900).await?, 900);
    assert_eq!(run(1000, 1000).await?, 1000);
    assert_eq!(run(872, 1).await?, 872);
    assert_eq!(rig.gpu.run(|s| count(rig, s, 950)).room(950).await?, 950);
    assert_error(run(873, 0).await, InvalidInput, "`Run::room`");
    assert_error(run(901, 900).await, InvalidInput, "at most 900 commands");
    assert_error(run(1, 1001).await, InvalidInput, "1000");
    rig.assert_usable().await
}

#[tokio::test]
async fn a_second_closure_waits_as_a_future_unless_the_driver_holds_both() -> Result<()> {
    // A chain takes far fewer places.
    let rig = &Rig::with(Gpu::builder().chains(false)).await;
    let queue = rig.queue_with_room(512).await;
    let submit = |commands| {
        queue
            .submit(move |s| count(rig, s, commands))
            .room(commands)
    };

    let hold = rig.hold_watched(&queue).await;
    let both = (promptly(submit(490)).await?, promptly(submit(490)).await?);
    rig.release(hold).await;
    assert_eq!((both.0.await?, both.1.await?), (490, 490));

    // After 400 the queue is not full, so only the size of the second keeps it out.
    for commands in [400, 640] {
        let hold = rig.hold_watched(&queue).await;
        let first = promptly(submit(commands)).await?;
        let mut second = submit(640);
        assert_pending(&mut second);
        rig.settle().await;
        assert_pending(&mut second);
        rig.release(hold).await;
        assert_eq!(promptly(second).await?.await?, 640);
        assert_eq!(first.await?, commands as u32);
    }
    Ok(())
}

#[tokio::test]
async fn a_cancelled_wait_for_room_lets_smaller_work_in() -> Result<()> {
    let rig = &Rig::new().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let mut large = rig.queue.submit(|s| count(rig, s, 1000)).room(1000);
    assert_pending(&mut large);
    drop(large);
    let small = promptly(rig.queue.submit(|s| count(rig, s, 2))).await?;
    rig.release(hold).await;
    assert_eq!(small.await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_wait_for_room_that_nobody_polls_lets_smaller_work_in() -> Result<()> {
    let rig = &Rig::new().await;
    let hold = rig.hold_watched(&rig.queue).await;
    let mut large = rig.queue.submit(|s| count(rig, s, 1000)).room(1000);
    assert_pending(&mut large);
    let small = promptly(rig.queue.submit(|s| count(rig, s, 2))).await?;
    rig.release(hold).await;
    assert_eq!((promptly(large).await?.await?, small.await?), (1000, 2));
    Ok(())
}
