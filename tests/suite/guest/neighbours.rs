//! Living beside other code: its contexts, captures, wakers and destructors.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use cuda_await::{Owned, Result};
use cudarc::driver::sys::CUstreamCaptureMode as Mode;
use futures::future::try_join_all;

use crate::rig::kernels::{Kernels, PTX};
use crate::rig::*;

#[tokio::test]
async fn another_threads_capture_survives_in_every_mode() -> Result<()> {
    let rig = Rig::new().await;
    let modes = [
        Mode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        Mode::CU_STREAM_CAPTURE_MODE_RELAXED,
    ];
    for mode in modes {
        let stream = rig.stream();
        let idle = rig.stream();
        let (begin, begun) = mpsc::channel();
        let (end, ended) = mpsc::channel::<()>();
        let capturer = std::thread::spawn(move || {
            stream.begin_capture(mode);
            begin.send(()).unwrap();
            ended.recv().unwrap_err();
            stream.end_capture_and_replay();
        });
        begun.recv().unwrap();

        let queue = rig.another_queue().await;
        let drops = Drops::default();
        let x = queue.upload(&[2, 3]).await?;
        let mut host = rig.gpu.host_buffer(3 << 20).await?;
        for _ in 0..20 {
            let work = queue.run(|s| {
                Ok((
                    s.time()?,
                    s.download(&x, &mut host)?,
                    rig.kernels.sum(s, &x, 2)?,
                ))
            });
            assert_eq!(work.await?.2, 5);
        }
        idle.when(&rig.gpu, ()).await?;
        rig.gpu.check_health().await?;
        drop(queue.try_submit(|_| Ok(Owned::new((x, drops.token()))))?);
        drop(queue);
        eventually(1, || drops.count()).await;
        rig.settle().await;

        drop(end);
        capturer.join().unwrap();
    }
    assert!(rig.errors().is_empty());
    Ok(())
}

#[tokio::test]
async fn two_contexts_share_threads_and_nothing_crosses() -> Result<()> {
    let rig = Rig::new().await;
    let other = rig.another_gpu().await;
    let far = other.queue().await?;
    let far_kernels = Kernels::of(other.load(PTX).await?)?;
    for round in 0..50 {
        let mut inner = None;
        let outer = rig.queue.try_submit(|s| {
            inner = Some(far.try_submit(|s| far_kernels.echo(s, round))?);
            s.alloc_zeroed::<u8>(1)?;
            rig.kernels.echo(s, round + 100)
        })?;
        assert_eq!(
            try_join_all([inner.unwrap(), outer]).await?,
            [round, round + 100]
        );
    }
    other.shutdown(std::time::Duration::MAX).await;
    Ok(())
}

/// Runs its code when it is woken.
struct OnWake<F>(F);

impl<F: Fn() + Send + Sync> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// Runs its code when it is dropped.
struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0();
    }
}

type Mischief = Box<dyn Fn() + Send + Sync>;

/// Code that panics, calls back into the crate, and blocks until the sender is dropped.
fn mischief(rig: &Rig, drops: &Drops) -> ([Mischief; 3], mpsc::Sender<()>) {
    let gpu = rig.gpu.clone();
    let queue = rig.queue.clone();
    let counts = [(); 3].map(|()| drops.clone());
    let (unblock, blocked) = mpsc::channel();
    let [first, second, third] = counts;
    let blocked = Mutex::new(blocked);
    let all: [Mischief; 3] = [
        Box::new(move || {
            drop(first.token());
            panic!("on purpose");
        }),
        Box::new(move || {
            drop((
                gpu.stats(),
                queue.try_submit(|s| s.alloc_zeroed::<u8>(1)),
                queue.fence(),
            ));
            drop(second.token());
        }),
        Box::new(move || {
            drop(third.token());
            blocked.lock().unwrap().recv().unwrap_err();
        }),
    ];
    (all, unblock)
}

#[tokio::test]
async fn wakers_that_panic_call_back_or_block_delay_nobody_for_good() -> Result<()> {
    let rig =
        Rig::with(cuda_await::Gpu::builder().wait_policy(cuda_await::WaitPolicy::Sleep)).await;
    let wakes = Drops::default();
    let (all, unblock) = mischief(&rig, &wakes);
    let hold = rig.hold(&rig.queue).await;
    let futures = all.map(|code| {
        let mut future = rig.queue.try_submit(|_| Ok(())).unwrap();
        let waker = Waker::from(Arc::new(OnWake(code)));
        assert!(
            Pin::new(&mut future)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        future
    });
    let behind = rig.queue.try_submit(|s| rig.kernels.echo(s, 1))?;
    drop(hold);
    assert_eq!(promptly(behind).await?, 1);
    assert_eq!(wakes.count(), 3);
    assert_eq!(promptly(rig.gpu.run(|s| rig.kernels.echo(s, 2))).await?, 2);
    drop(unblock);
    try_join_all(futures).await.map(drop)
}

#[tokio::test]
async fn destructors_that_panic_call_back_or_block_delay_nobody() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let (all, unblock) = mischief(&rig, &drops);
    for (code, count) in all.into_iter().zip(1..) {
        drop(rig.queue.submit(|_| Ok(Owned::new(OnDrop(code)))).await?);
        eventually(count, || drops.count()).await;
    }
    let queue = promptly(rig.gpu.queue()).await?;
    let x = queue.upload(&[1]).await?;
    let mut host = promptly(rig.gpu.host_buffer(1)).await?;
    assert_eq!(
        promptly(queue.run(|s| s.download(&x, &mut host))).await?,
        [1]
    );
    drop(unblock);
    Ok(())
}

#[tokio::test]
async fn a_waker_that_panics_at_a_fault_loses_no_other() -> Result<()> {
    let rig = Rig::simulated(cuda_await::Gpu::builder()).await;
    let wakes = Drops::default();
    let mut futures = Vec::new();
    for _ in 0..3 {
        let mut faulted = Box::pin(rig.gpu.faulted());
        let wakes = wakes.clone();
        let waker = Waker::from(Arc::new(OnWake(move || {
            drop(wakes.token());
            panic!("on purpose");
        })));
        let poll = faulted.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        futures.push(faulted);
    }
    rig.fault();
    rig.gpu.check_health().await.unwrap_err();
    eventually(3, || wakes.count()).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_closure_may_make_another_context_current() -> Result<()> {
    let rig = Rig::real().await;
    let other = rig.another_gpu().await;
    let stream = rig.gpu.context()?.default_stream();
    let queue = rig.gpu.adopt_stream(stream)?;
    let mut host = rig.gpu.host_buffer(1).await?;
    let x = queue.upload(&[5]).await?;
    let elsewhere = other.context()?;
    let work = queue.run(|s| {
        elsewhere.bind_to_thread()?;
        let download = (s.time()?, s.download(&x, &mut host)?);
        elsewhere.bind_to_thread()?;
        Ok(download)
    });
    assert_eq!(work.await?.1, [5]);
    Ok(())
}
