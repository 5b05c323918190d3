//! A communicator's own thread: it joins, issues each call in turn, and closes or aborts.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::future::select;

use super::Id;
use super::call::Call;
use super::receipts::{Hashes, Receipt};
use super::shared::{Judge, LAST, Shared};
use crate::driver::nccl::{Exchange, Pattern, Rank};
use crate::encode::{Cost, Encoder};
use crate::timeline::{Kind, Watcher};
use crate::{ErrorKind, GpuFuture, Result};

/// The shortest and the longest sleep while NCCL is enqueueing. It takes long when it connects.
const NAPS: [Duration; 2] = [Duration::from_micros(5), Duration::from_millis(1)];

pub(super) struct Server {
    shared: Arc<Shared>,
    calls: UnboundedReceiver<Call>,
    hashes: Hashes,
    /// The position of the last call that was issued, and of the last that had a receive.
    last: u64,
    last_receive: u64,
}

impl Server {
    /// Joining has been given the position `joining`.
    pub(super) async fn run(
        shared: Arc<Shared>,
        id: Id,
        joining: u64,
        calls: UnboundedReceiver<Call>,
    ) -> Result<()> {
        let failed = Watcher::new(shared.verdicts.point(LAST));
        let mut server = Self {
            shared: Arc::clone(&shared),
            calls,
            hashes: Hashes::default(),
            last: joining,
            last_receive: 0,
        };
        let served = select(failed, pin!(server.serve(id)))
            .await
            .factor_first()
            .0;
        if let Err(cause) = &served {
            shared.fail(cause.clone());
        }
        // The calls that are left mark their outputs as they are dropped.
        drop(server);
        shared.promises.reach(LAST);
        let ended = match served {
            Ok(()) => shared.destroy().await,
            Err(_) => {
                shared.abort();
                shared.check()
            }
        };
        shared.finish_closing();
        ended
    }

    async fn serve(&mut self, id: Id) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let rank = shared
            .engine()
            .driver()
            .join(id.as_bytes(), shared.rank, shared.ranks)?;
        *shared.library() = Some(rank);
        shared.until_ready().await?;
        shared.judge(self.last);

        while let Some(mut call) = self.calls.next().await {
            let issued = self.issue(&call).await?;
            let answer = call.answer.take();
            drop(call);
            shared.promises.reach(self.last);
            _ = answer.map(|answer| answer.send(issued));
        }

        Watcher::new(shared.verdicts.point(self.last)).await?;
        let closing = shared.next_position(&mut shared.state.lock());
        shared.with_rank(|rank| rank.finalize())?;
        shared.until_ready().await?;
        shared.judge(closing);
        Ok(())
    }

    async fn issue(&mut self, call: &Call) -> Result<GpuFuture<()>> {
        for promise in &call.earlier {
            Watcher::new(promise.clone()).await?;
        }
        // Peers cannot tell that an input was wrong, so it is sent only once its sources have passed.
        // But a collective of all these ranks, if it is wrong, fails on all of them.
        for mut writer in call.writers()? {
            if Arc::ptr_eq(&writer.timeline, &self.shared.verdicts) {
                writer.position = writer.position.min(self.last_receive);
            }
            let is_elsewhere = !Arc::ptr_eq(writer.timeline.engine(), self.shared.engine());
            if writer.timeline.kind() == Kind::Verdicts || is_elsewhere {
                Watcher::new(writer).await?;
            }
        }
        self.last = call.verdict.position;
        if call
            .planned
            .iter()
            .any(|it| matches!(it.pattern, Pattern::Receive(_)))
        {
            self.last_receive = self.last;
        }

        let queue = self.shared.queue.clone();
        let issue = |encoder: Encoder| {
            if let Err(cause) = self.enqueue(&encoder, call) {
                // NCCL may enqueue until it is aborted, and the submission must cover that.
                self.shared.fail(cause.clone());
                self.shared.abort();
                return Err(cause);
            }
            let completion = encoder.commit()?;
            // Others may be waiting for its verdict.
            completion.own().hurry();
            Ok(GpuFuture::new(completion, ()))
        };
        queue.keep_promise("collective".into(), issue).await
    }

    fn enqueue(&mut self, encoder: &Encoder, call: &Call) -> Result<()> {
        let shared = &self.shared;
        encoder.after(&call.verdict)?;
        encoder.hold(&Arc::new(Judge(Arc::clone(shared), self.last)));
        let mut group = call.claim(encoder)?;
        if group.is_empty() {
            return Ok(());
        }
        let pools = &shared.queue.0.pools;
        let (receipt, exchange) =
            Receipt::new(encoder, pools, &mut self.hashes, &group, shared.ranks)?;
        shared.state.lock().receipts.push_back((self.last, receipt));
        group.retain(|exchange| exchange.count > 0);
        shared.enqueue_group(encoder, &group)?;
        call.renew_outputs();
        exchange.enqueue(encoder, |group| shared.enqueue_group(encoder, group))
    }
}

impl Shared {
    fn with_rank<T>(&self, call: impl FnOnce(&mut dyn Rank) -> Result<T>) -> Result<T> {
        let mut library = self.library();
        self.check()?;
        call(&mut **library.as_mut().expect("only a failure ends it early"))
    }

    /// The poller asks NCCL meanwhile.
    async fn until_ready(&self) -> Result<()> {
        while !self.with_rank(|rank| rank.is_ready())? {
            self.state.lock().awaits_ready = true;
            self.ready.notified().await;
        }
        Ok(())
    }

    /// Blocks until NCCL has enqueued the group, or the communicator has failed.
    fn enqueue_group(&self, encoder: &Encoder, group: &[Exchange]) -> Result<()> {
        let bytes = group.iter().map(|it| it.from.bytes as u64).sum();
        encoder.enqueue(Cost::plain(bytes).long(), |_, stream| {
            self.with_rank(|rank| {
                // SAFETY: the submission holds the memory, and its timeline the stream.
                unsafe { rank.issue(group, stream) }?;
                let started = Instant::now();
                while !rank.is_ready()? {
                    self.check()?;
                    std::thread::sleep((started.elapsed() / 8).clamp(NAPS[0], NAPS[1]));
                }
                Ok(())
            })
        })
    }

    /// That waits for the device, so it is done as a load is. A shutdown refuses those, and empties
    /// the device itself.
    async fn destroy(self: &Arc<Self>) -> Result<()> {
        let shared = Arc::clone(self);
        let destroy = move || {
            shared
                .library()
                .take()
                .map_or(Ok(()), |rank| rank.destroy())
        };
        match self.queue.0.loader.load(destroy.clone()).await {
            Err(error) if error.kind() == ErrorKind::Shutdown => {
                self.queue.timeline().room().device().paused(destroy)
            }
            destroyed => destroyed,
        }
    }
}
