//! Transfers whose pieces are copied to and from staging by threads of ours.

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

/// The pieces that a bulk transfer has waiting for each thread, so that none idles while the task
/// wakes.
const JOBS_PER_THREAD: usize = 2;

pub(super) trait ReadAt:
    Fn(usize, &mut [u8]) -> Result<()> + Clone + Send + 'static
{
}
impl<F: Fn(usize, &mut [u8]) -> Result<()> + Clone + Send + 'static> ReadAt for F {}

pub(super) trait WriteAt: Fn(usize, &[u8]) -> Result<()> + Clone + Send + 'static {}
impl<F: Fn(usize, &[u8]) -> Result<()> + Clone + Send + 'static> WriteAt for F {}

impl<'a> Transfer<'a> {
    pub(super) fn begin_bulk(queue: &'a Queue, label: &'static str) -> Result<Self> {
        let mut transfer = Self::begin(queue, label)?;
        // Threads empty a window faster than the task can wake to fill it, so it is as large as all
        // their jobs.
        transfer.window = transfer.window.max(transfer.most_jobs());
        transfer.staging_limit += 2 * transfer.most_jobs() * PIECE_BYTES;
        Ok(transfer)
    }

    fn most_jobs(&self) -> usize {
        self.queue.engine().config.copy_threads * JOBS_PER_THREAD
    }

    fn copier(&self) -> Role {
        match self.queue.priority() {
            Priority::Normal => Role::Copier,
            Priority::High => Role::HighCopier,
        }
    }

    /// Writes `to` with what `read` gives for each offset.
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
                // With jobs under way it must go on to submit those, and so does not wait.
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
        // Also after an error, so that nothing is written once this has returned.
        let mut outcome = started.await;
        for job in jobs {
            outcome = outcome.and(job.await);
        }
        outcome?;
        side.require_no_replay()
    }
}
