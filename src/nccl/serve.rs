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
use crate::driver::StreamRef;
use crate::driver::nccl::{Exchange, Pattern, Rank};
use crate::encode::{Cost, Encoder};
use crate::timeline::{Kind, Watcher};
use crate::{GpuFuture, Result};

/// NCCL enqueues a group within this time, unless it has to connect. A sleep would add to that.
const USUAL_ENQUEUE: Duration = Duration::from_micros(200);
/// The longest sleep while NCCL connects.
const LONGEST_NAP: Duration = Duration::from_millis(1);

pub(super) struct Server {
    shared: Arc<Shared>,
    calls: UnboundedReceiver<Call>,
    /// Absent in a plain communicator.
    hashes: Option<Hashes>,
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
            hashes: id.has_receipts().then(Hashes::default),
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
                shared.aborted().await;
                shared.check()
            }
        };
        shared.finish_closing();
        ended
    }

    async fn serve(&mut self, id: Id) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        shared.join(id).await?;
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
            .any(|planned| matches!(planned.pattern, Pattern::Receive(_)))
        {
            self.last_receive = self.last;
        }

        let queue = self.shared.queue.clone();
        let issue = |encoder: Encoder| {
            if let Err(cause) = self.enqueue(&encoder, call) {
                // NCCL may enqueue until it is aborted, and the submission must cover that.
                self.shared.fail(cause.clone());
                self.shared.finish_abort();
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
        let pools = &shared.queue.0.pools;
        let receipt = match &mut self.hashes {
            Some(hashes) => {
                Receipt::new(encoder, pools, hashes, &group, shared.rank, shared.ranks)?
            }
            None => None,
        };
        let (receipt, exchange) = receipt.unzip();
        shared.state.lock().receipts.push_back((self.last, receipt));
        // A plain peer waits even for an empty send or receive.
        let is_awaited = |exchange: &Exchange| {
            self.hashes.is_none()
                && matches!(exchange.pattern, Pattern::Send(_) | Pattern::Receive(_))
        };
        group.retain(|exchange| exchange.count > 0 || is_awaited(exchange));
        if !group.is_empty() {
            shared.enqueue_group(encoder, &group)?;
        }
        call.renew_outputs();
        exchange.map_or(Ok(()), |exchange| {
            exchange.enqueue(encoder, |group| shared.enqueue_group(encoder, group))
        })
    }
}

impl Shared {
    pub(super) fn with_rank<T>(&self, call: impl FnOnce(&mut dyn Rank) -> Result<T>) -> Result<T> {
        let mut handle = self.handle();
        self.check()?;
        call(&mut **handle.as_mut().expect("only a failure ends it early"))
    }

    /// The poller asks NCCL meanwhile.
    pub(super) async fn until_ready(&self) -> Result<()> {
        while !self.with_rank(|rank| rank.is_ready())? {
            self.state.lock().awaits_ready = true;
            self.ready.notified().await;
        }
        Ok(())
    }

    /// Blocks until NCCL has enqueued the group, or the communicator has failed.
    fn enqueue_group(&self, encoder: &Encoder, group: &[Exchange]) -> Result<()> {
        let bytes = group
            .iter()
            .map(|exchange| exchange.from.bytes as u64)
            .sum();
        // SAFETY: the submission holds the memory, and its timeline the stream.
        encoder.enqueue(Cost::plain(bytes), |_, stream| unsafe {
            self.issue(group, stream)
        })
    }

    /// Like `enqueue_group`, on any stream.
    ///
    /// # Safety
    ///
    /// As for `Rank::issue`.
    pub(super) unsafe fn issue(&self, group: &[Exchange], stream: StreamRef<'_>) -> Result<()> {
        self.with_rank(|rank| {
            // SAFETY: the caller's promise.
            unsafe { rank.issue(group, stream) }?;
            let started = Instant::now();
            while !rank.is_ready()? {
                self.check()?;
                match started.elapsed() {
                    waited if waited < USUAL_ENQUEUE => std::thread::yield_now(),
                    waited => std::thread::sleep((waited / 8).min(LONGEST_NAP)),
                }
            }
            Ok(())
        })
    }
}
