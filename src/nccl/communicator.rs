//! The handle to one rank of a communicator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use futures::channel::{mpsc, oneshot};

use super::call::Call;
use super::group::require_rank;
use super::serve::Server;
use super::shared::Shared;
use super::{Collective, Group, Id, Number, Reduce};
use crate::runtime::Begun;
use crate::timeline::Watcher;
use crate::{Error, Queue, Result, Source, Target};

/// Far more than any job has.
const MOST_RANKS: usize = 1 << 24;

/// One rank's side of an NCCL communicator. Its collectives run on one queue.
///
/// Collectives are issued in the order in which they are called, across all communicators of a `Gpu`.
/// Every rank must call the same ones, in the same order and the same groups. Buffers order them with
/// kernels and copies, on the device.
///
/// It fails for good when NCCL reports an error, its [deadline](Self::set_deadline) passes, the ranks
/// turn out to be out of step, or it is [aborted](Self::abort). Every pending and later collective then
/// gives [`Aborted`](crate::ErrorKind::Aborted), with the cause. So does work that reads their output,
/// until all of that buffer is written anew. The `Gpu` stays healthy, and the ranks that are left can
/// join a new communicator. They may not all have failed in the same collective.
///
/// Dropping it [closes](Self::close) it in the background.
pub struct Communicator {
    id: Id,
    shared: Arc<Shared>,
    calls: mpsc::UnboundedSender<Call>,
    /// Taken by `close`.
    ended: Option<oneshot::Receiver<Result<()>>>,
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.begin_closing();
    }
}

/// Aborts a communicator whose join is dropped.
struct Joining<'a>(Option<&'a Arc<Shared>>);

impl Drop for Joining<'_> {
    fn drop(&mut self) {
        if let Some(shared) = self.0 {
            shared.fail(Error::other("joining was given up"));
        }
    }
}

impl Communicator {
    /// Joins as `rank`, counted from 0, and waits until all `ranks` have joined with this `id`.
    ///
    /// A `Gpu`'s first join loads NCCL's kernels, and so waits for an idle device as a
    /// [load](crate::Gpu::load) does. It gives up after ten minutes; for less, use a timeout.
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no NCCL, or
    /// `NCCL_COMM_BLOCKING` is 1. Each rank needs a `Gpu` of its own.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up, and the id cannot be used again.
    pub async fn join(queue: &Queue, id: Id, rank: usize, ranks: usize) -> Result<Self> {
        Error::require_at_most("the number of ranks", ranks, MOST_RANKS)?;
        require_rank(rank, ranks)?;
        queue.engine().health.admitting()?;
        let shared = Shared::new(queue, rank, ranks);
        let mut joining = Joining(Some(&shared));
        let position = shared.next_position(&mut shared.state.lock());
        let (calls, called) = mpsc::unbounded();
        let (end, ended) = oneshot::channel();
        let served = Server::run(Arc::clone(&shared), id, position, called);
        queue
            .engine()
            .spawn("nccl", async { _ = end.send(served.await) })?;
        Watcher::new(shared.verdicts.point(position)).await?;
        joining.0 = None;
        Ok(Self {
            id,
            shared: Arc::clone(&shared),
            calls,
            ended: Some(ended),
        })
    }

    /// Returns this rank's number.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// Returns how many ranks there are.
    pub fn ranks(&self) -> usize {
        self.shared.ranks
    }

    pub(crate) fn id(&self) -> &Id {
        &self.id
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.shared.queue
    }

    /// Sets how long a collective may take before the communicator fails. The default is ten minutes.
    ///
    /// The time runs from its call, or from the end of the one before it. So it includes waiting for
    /// slower ranks, for earlier work on the queue, and for other communicators' earlier calls to be
    /// issued. NCCL does not always notice that a peer has
    /// gone, and then only this ends the wait.
    pub fn set_deadline(&self, deadline: Duration) {
        self.shared.state.lock().deadline = deadline;
    }

    /// Fails the communicator at once. Its kernels are then aborted in the background, in an
    /// [exclusive](crate::Gpu::exclusive) section. Until then its queue stands still, and others go on.
    pub fn abort(&self) {
        self.shared.fail(Error::other("it was aborted"));
    }

    /// Waits for all collectives that were called, and until NCCL has sent its last data and freed its
    /// memory. Await it, or a [shutdown](crate::Gpu::shutdown), before the process exits. Freeing waits
    /// for an idle device, as a [load](crate::Gpu::load) does.
    ///
    /// # Errors
    ///
    /// If the communicator has failed, this waits for the abort, and then gives the cause. NCCL may
    /// wait for the other ranks of this host to close too, and that fails at the deadline.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, closing goes on in the background.
    pub async fn close(mut self) -> Result<()> {
        let engine = Arc::clone(self.shared.engine());
        let ended = self.ended.take().expect("it is closed once");
        drop(self);
        engine.receive(ended).await?
    }

    /// Calls several collectives as one, which is quicker. Sends and receives in a group do not wait
    /// for each other, so a rank that does both should group them.
    ///
    /// A group ends as a whole, also for its peers: what one rank groups with a peer, that peer must
    /// group too.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{DeviceBuffer, Result, nccl::Communicator};
    /// async fn pass_on(world: &Communicator, ours: &DeviceBuffer<f32>, theirs: &mut DeviceBuffer<f32>) -> Result<()> {
    ///     let next = (world.rank() + 1) % world.ranks();
    ///     let previous = (world.rank() + world.ranks() - 1) % world.ranks();
    ///     world.group(|group| {
    ///         group.send(ours, next);
    ///         group.recv(theirs, previous);
    ///     }).await
    /// }
    /// ```
    pub fn group<'a>(&self, calls: impl FnOnce(&mut Group<'a>)) -> Collective<'a> {
        let shared = &self.shared;
        let begin = |planned| Ok((planned, Begun::new(Arc::clone(shared.engine()))?));
        let (planned, _begun) = match Group::plan(shared, calls).and_then(begin) {
            Ok(both) => both,
            Err(error) => return Collective::refused(error, shared),
        };
        let (answer, issued) = oneshot::channel();
        // The lock puts the calls of several threads in one order.
        let mut state = shared.state.lock();
        let position = shared.next_position(&mut state);
        let promise = shared.promises.point(position);
        let call = Call {
            planned,
            verdict: shared.verdicts.point(position),
            earlier: shared.queue.0.pools.promises.add(
                shared.queue.timeline(),
                promise.clone(),
                &shared.verdicts,
            ),
            answer: Some(answer),
            _begun,
        };
        call.mark(&promise);
        let unsent = self.calls.unbounded_send(call);
        drop((state, unsent));
        Collective::called(issued, Watcher::new(shared.verdicts.point(position)))
    }

    /// Combines all ranks' `values`, and gives each the result in their place.
    pub fn all_reduce<'a, T: Number>(
        &self,
        values: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) -> Collective<'a> {
        self.group(|group| group.all_reduce(values, how))
    }

    /// Replaces each rank's `values` with those of `root`.
    pub fn broadcast<'a>(&self, values: &'a mut impl Target, root: usize) -> Collective<'a> {
        self.group(|group| group.broadcast(values, root))
    }

    /// Combines all ranks' `values` into those of `root`. The others' stay as they are.
    pub fn reduce<'a, T: Number>(
        &self,
        values: &'a mut impl Target<Element = T>,
        how: Reduce,
        root: usize,
    ) -> Collective<'a> {
        self.group(|group| group.reduce(values, how, root))
    }

    /// Fills `all` with each rank's `part`, in the order of the ranks.
    pub fn all_gather<'a, T: Pod>(
        &self,
        part: &'a impl Source<Element = T>,
        all: &'a mut impl Target<Element = T>,
    ) -> Collective<'a> {
        self.group(|group| group.all_gather(part, all))
    }

    /// Combines each rank's `all`, and gives each rank its own `part` of the result.
    pub fn reduce_scatter<'a, T: Number>(
        &self,
        all: &'a impl Source<Element = T>,
        part: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) -> Collective<'a> {
        self.group(|group| group.reduce_scatter(all, part, how))
    }

    /// Sends `values` to a rank that [receives](Self::recv) as many. It may wait for that rank.
    pub fn send<'a>(&self, values: &'a impl Source, to: usize) -> Collective<'a> {
        self.group(|group| group.send(values, to))
    }

    /// Fills `values` with what a rank [sends](Self::send).
    pub fn recv<'a>(&self, values: &'a mut impl Target, from: usize) -> Collective<'a> {
        self.group(|group| group.recv(values, from))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .finish_non_exhaustive()
    }
}
