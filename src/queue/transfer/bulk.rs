//! Transfers whose pieces are copied to and from staging by the crate's copy threads.
//!
//! The transfer's future takes the staging and submits every piece. A copy thread only ever gets a
//! job for one piece: to fill it before an upload, or to empty it after a download. Jobs finish in
//! any order, but the future awaits them oldest first, so pieces are submitted in order. Dropping
//! the future cancels the jobs that have not started.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::pieces::{Arrivals, Transfer, piece_at};
use crate::encode::Operand;
use crate::memory::StagingWaiter;
use crate::runtime::{PIECE_BYTES, Role};
use crate::timeline::Access;
use crate::{GpuFuture, Priority, Queue, Result};

/// How many jobs a transfer keeps queued for each copy thread, so that no thread idles while the
/// task wakes up.
const JOBS_PER_THREAD: usize = 2;

/// The source of an upload: it fills a piece with the bytes at the given offset.
pub(super) trait ReadAt:
    Fn(usize, &mut [u8]) -> Result<()> + Clone + Send + 'static
{
}
impl<F: Fn(usize, &mut [u8]) -> Result<()> + Clone + Send + 'static> ReadAt for F {}

/// The target of a download: it stores a piece at the given offset.
pub(super) trait WriteAt: Fn(usize, &[u8]) -> Result<()> + Clone + Send + 'static {}
impl<F: Fn(usize, &[u8]) -> Result<()> + Clone + Send + 'static> WriteAt for F {}

impl<'a> Transfer<'a> {
    /// Begins a transfer with enough staging to keep all copy threads busy.
    pub(super) fn begin_bulk(queue: &'a Queue, label: &'static str) -> Result<Self> {
        let mut transfer = Self::begin(queue, label)?;
        // The threads empty a small window faster than the task can wake to refill it, so the
        // window has a piece for each of their jobs.
        transfer.window = transfer.window.max(transfer.most_jobs());
        transfer.staging_limit += 2 * transfer.most_jobs() * PIECE_BYTES;
        Ok(transfer)
    }

    fn most_jobs(&self) -> usize {
        self.queue.engine().config.copy_threads * JOBS_PER_THREAD
    }

    /// Returns which threads copy for this transfer. `High` queues have their own.
    fn copier(&self) -> Role {
        match self.queue.priority() {
            Priority::Normal => Role::Copier,
            Priority::High => Role::HighCopier,
        }
    }

    /// Fills `to`, calling `read` on the copy threads for each piece.
    pub(super) async fn upload_bulk(&self, to: Operand<'_>, read: impl ReadAt) -> Result<()> {
        self.liveness.watch(self.upload_pieces(to, read)).await
    }

    async fn upload_pieces(&self, to: Operand<'_>, read: impl ReadAt) -> Result<()> {
        let engine = self.queue.engine();
        let side = self.device_side(to, Access::Write).await?;
        let to = side.operand();
        let mut started = 0;
        let mut jobs = VecDeque::new();
        let mut last: Option<GpuFuture<()>> = None;
        loop {
            while jobs.len() < self.most_jobs()
                && let Some(range) = piece_at(started, to.bytes)
            {
                // Wait for staging only if no job is under way. Otherwise go on and submit those
                // jobs' pieces, which is what frees staging.
                let mut waiter = StagingWaiter::new();
                let may_wait = jobs.is_empty();
                let staged = poll_fn(|cx| match self.poll_staging(&mut waiter, range.len(), cx) {
                    Poll::Pending if !may_wait => Poll::Ready(Ok(None)),
                    staged => staged.map_ok(Some),
                });
                let Some(mut staged) = staged.await? else {
                    break;
                };
                let read = read.clone();
                let staging = Arc::clone(&self.queue.0.staging);
                let liveness = Arc::clone(&self.liveness);
                let fill = move |_: &_| {
                    read(started, staged.host_bytes()?)?;
                    Ok(staging.piece(Arc::new(staged), &liveness))
                };
                started = range.end;
                jobs.push_back((range, engine.call_unless_dropped(self.copier(), fill)?));
            }
            let Some((range, job)) = jobs.pop_front() else {
                break;
            };
            let target = to.slice::<u8>(range.clone())?;
            let Some(submitted) = self.upload_filled(job.await?, target).await? else {
                // The pool took this piece's staging back, so start again from this piece.
                started = range.start;
                jobs.clear();
                continue;
            };
            // A queue runs in order, so only the last piece needs awaiting.
            if let Some(earlier) = last.replace(submitted) {
                earlier.into_payload();
            }
        }
        if let Some(last) = last {
            last.await?;
        }
        self.finish_upload(side).await
    }

    /// Gives `write` each piece of `from` once, with its offset, in any order and on any thread.
    pub(super) async fn download_bulk(&self, from: Operand<'_>, write: impl WriteAt) -> Result<()> {
        self.liveness.watch(self.download_pieces(from, write)).await
    }

    async fn download_pieces(&self, from: Operand<'_>, write: impl WriteAt) -> Result<()> {
        let engine = self.queue.engine();
        let side = self.device_side(from, Access::Read).await?;
        let mut arrivals = Arrivals::new(self, side.operand());
        let mut jobs = VecDeque::new();
        let started = async {
            while let Some((range, piece)) = arrivals.next().await? {
                let write = write.clone();
                let drain = move |_: &_| write(range.start, piece.bytes()?);
                jobs.push_back(engine.call_unless_dropped(self.copier(), drain)?);
                if jobs.len() == self.most_jobs() {
                    jobs.pop_front().expect("there are some").await?;
                }
            }
            Ok(())
        };
        // Wait for every job even after an error, so that nothing is written once this function has
        // returned.
        let mut outcome = started.await;
        for job in jobs {
            outcome = outcome.and(job.await);
        }
        outcome?;
        side.require_no_replay()
    }
}
