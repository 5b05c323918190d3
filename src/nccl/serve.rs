//! A communicator's own thread, which joins, issues each call in turn, and finally closes or
//! aborts.
//!
//! NCCL may take milliseconds to enqueue a call while it connects to a peer, and allows only one
//! thread at a time on a communicator. So tasks never call NCCL for a collective themselves. These
//! threads share the work:
//!
//! | Thread | What it does |
//! |---|---|
//! | The caller's | Gives the call a position, marks its buffers, and sends it to the communicator's thread. |
//! | The communicator's | Opens a submission for each call in order, and keeps it open until NCCL has enqueued. |
//! | The poller | Checks the deadline, asks NCCL for errors, and drives an abort's drain. |
//! | The abort thread | Runs `ncclCommAbort` or `ncclCommDestroy`. It starts only when it is needed. |
//!
//! # The life of a call
//!
//! A call has the same position on two timelines that the host advances: the *promises* and the
//! *verdicts*.
//!
//! 1. **Called.** Its buffers are marked with its promise. Later submissions on the queue wait for
//!    the promise, and conflicting work on other queues is refused.
//! 2. **Issued.** This thread waits for other communicators' earlier promises, for inputs that may
//!    still fail, and for room on the queue. It then enqueues the call and its receipt, and
//!    advances the promises. From here on, ordinary marks order the buffers.
//! 3. **Judged.** Whoever settles the submission checks the receipt, and advances the verdicts. The
//!    call's future, and any work that read its output, depend on that verdict.
//!
//! # The end
//!
//! When the handle is dropped, the channel of calls closes. The thread waits for the last verdict,
//! finalizes the communicator, and destroys it.
//!
//! Any thread may fail the communicator instead, which fails all open verdicts. That wakes this
//! thread from whatever it awaits. It drops the remaining calls, releases all promises so that the
//! queue can go on, and takes part in the abort.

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

/// NCCL enqueues a group within this time, unless it has to connect. Until then the thread only
/// yields, because a sleep would add latency.
const USUAL_ENQUEUE: Duration = Duration::from_micros(200);
/// The longest sleep while NCCL connects.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The private state of a communicator's thread.
pub(super) struct Server {
    shared: Arc<Shared>,
    calls: UnboundedReceiver<Call>,
    /// The running hashes for receipts. `None` in a plain communicator, which has no receipts.
    hashes: Option<Hashes>,
    /// The position of the latest call that was issued, or of the join before any call.
    last: u64,
    /// The position of the latest call that contained a receive, or zero.
    last_receive: u64,
}

impl Server {
    /// Serves the communicator from its join, which has the position `joining`, to its end. Returns
    /// the result for `Communicator::close`.
    pub(super) async fn run(
        shared: Arc<Shared>,
        id: Id,
        joining: u64,
        calls: UnboundedReceiver<Call>,
    ) -> Result<()> {
        // No call ever has this position, so the watcher resolves only if the verdicts fail.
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
        // Dropping the unissued calls ties their outputs to the failed verdicts. That must come
        // before the promises are released, or other work could read those outputs as good.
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

    /// Joins, issues calls until the handle is dropped, and then finalizes.
    async fn serve(&mut self, id: Id) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        shared.join(id).await?;
        shared.judge(self.last);

        while let Some(mut call) = self.calls.next().await {
            let issued = self.issue(&call).await?;
            let answer = call.answer.take();
            // As in `run`, the outputs must depend on the verdict before the promise is released.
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

    /// Waits until `call` may go, and puts it on the stream in a submission of its own.
    async fn issue(&mut self, call: &Call) -> Result<GpuFuture<()>> {
        for promise in &call.earlier {
            Watcher::new(promise.clone()).await?;
        }
        // Peers cannot tell that an input was wrong, so it is sent only once the collectives and
        // other `Gpu`s' work that it came from have passed. This communicator's own collectives are
        // exempt, because a wrong one fails on all ranks. Its receives involve only two ranks, so
        // they are not exempt.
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
                // NCCL may go on enqueueing until it is aborted, so the submission must stay open
                // until then, to keep the buffers alive.
                self.shared.fail(cause.clone());
                self.shared.finish_abort();
                return Err(cause);
            }
            let completion = encoder.commit()?;
            // Other work may be waiting for the verdict, so the poller must settle the submission
            // even if nobody awaits it.
            completion.own().hurry();
            Ok(GpuFuture::new(completion, ()))
        };
        queue.keep_promise("collective".into(), issue).await
    }

    /// Enqueues `call` and its receipt in the open submission.
    fn enqueue(&mut self, encoder: &Encoder, call: &Call) -> Result<()> {
        let shared = &self.shared;
        // The submission's result depends on the verdict, which the `Judge` gives when it is
        // settled.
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
        // Empty exchanges are left out, except that a peer of a plain communicator waits even for
        // an empty send or receive.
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
    /// Runs `call` with NCCL's handle locked, unless the communicator has failed.
    pub(super) fn with_rank<T>(&self, call: impl FnOnce(&mut dyn Rank) -> Result<T>) -> Result<T> {
        let mut handle = self.handle();
        self.check()?;
        call(&mut **handle.as_mut().expect("only a failure ends it early"))
    }

    /// Waits until NCCL has finished joining or finalizing. The poller asks NCCL meanwhile, and
    /// wakes this task.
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

    /// Gives `group` to NCCL, and blocks until it is on `stream` or the communicator has failed.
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
