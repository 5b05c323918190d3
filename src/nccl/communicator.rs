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

/// A sanity limit on the number of ranks, far above what any job has.
const MOST_RANKS: usize = 1 << 24;

/// One rank's handle to an NCCL communicator, whose collectives run on one queue.
///
/// Collectives are issued in the order in which they are called, across all communicators of a
/// `Gpu`. Every rank must call the same collectives, in the same order and in the same groups. A
/// collective is ordered with kernels and copies through the buffers that they share, on the
/// device.
///
/// Dropping the communicator [closes](Self::close) it in the background.
///
/// # Failure
///
/// A communicator fails for good when NCCL reports an error, when its
/// [deadline](Self::set_deadline) passes, when the ranks turn out to be out of step, or when it is
/// [aborted](Self::abort). Every pending and later collective then fails with
/// [`Aborted`](crate::ErrorKind::Aborted), and the message gives the cause. Work that reads the
/// output of a failed collective fails too, until the whole buffer is overwritten.
///
/// The `Gpu` stays healthy, and the remaining ranks can join a new communicator. They may not all
/// have failed in the same collective, so they should first agree on where to resume.
///
/// # Examples
///
/// ```
/// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = Simulator::new();
/// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
/// # let id = Id::new(&gpus[0]).await?;
/// # let run = async |rank: usize| -> cuda_await::Result<()> {
/// # let queue = gpus[rank].queue().await?;
/// // Each of two ranks runs this, with the same `id`.
/// let world = Communicator::join(&queue, id, rank, 2).await?;
/// assert_eq!((world.rank(), world.ranks()), (rank, 2));
///
/// let mut gradients = queue.upload(&[rank as f32, 4.0]).await?;
/// world.all_reduce(&mut gradients, Reduce::Average).await?;
/// assert_eq!(queue.download(&gradients).await?, [0.5, 4.0]);
/// world.close().await?;
/// # Ok(()) };
/// # futures::try_join!(run(0), run(1))?;
/// # Ok(()) }
/// ```
pub struct Communicator {
    id: Id,
    shared: Arc<Shared>,
    /// Carries calls to the communicator's thread. Dropping it tells that thread to close.
    calls: mpsc::UnboundedSender<Call>,
    /// Receives the thread's final outcome. Always `Some`, until `close` takes it.
    ended: Option<oneshot::Receiver<Result<()>>>,
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.begin_closing();
    }
}

/// Aborts the communicator if the future of `join` is dropped. It is emptied once the join has
/// succeeded.
struct Joining<'a>(Option<&'a Arc<Shared>>);

impl Drop for Joining<'_> {
    fn drop(&mut self) {
        if let Some(shared) = self.0 {
            shared.fail(Error::other("joining was given up"));
        }
    }
}

impl Communicator {
    /// Joins the communicator `id` as `rank`, and waits until all `ranks` have joined.
    ///
    /// Ranks are counted from 0, and each needs a `Gpu` of its own. The communicator's collectives
    /// will run on `queue`.
    ///
    /// The first join of a `Gpu` loads NCCL's kernels, and so waits for an idle device as a
    /// [load](crate::Gpu::load) does. Joining gives up after ten minutes; to wait less, wrap it in
    /// a timeout.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `ranks` is 0 or above 2²⁴, or if
    ///   `rank` is not below it.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if NCCL is missing or too old, or if
    ///   `NCCL_COMM_BLOCKING` is 1.
    /// - [`Aborted`](crate::ErrorKind::Aborted) if NCCL reports an error, or if the other ranks do
    ///   not join in time.
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` faults or shuts down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the join, and the id cannot be used again.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::{Communicator, Id};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpus = [cuda_await::Gpu::simulated(&simulator).await?, cuda_await::Gpu::simulated(&simulator).await?];
    /// let queues = [gpus[0].queue().await?, gpus[1].queue().await?];
    /// let id = Id::new(&gpus[0]).await?;
    ///
    /// // Each join waits for the other, so ranks in one task must join concurrently.
    /// let (first, second) = futures::try_join!(
    ///     Communicator::join(&queues[0], id, 0, 2),
    ///     Communicator::join(&queues[1], id, 1, 2),
    /// )?;
    /// assert_eq!((first.rank(), second.rank()), (0, 1));
    /// # futures::try_join!(first.close(), second.close())?;
    /// # Ok(()) }
    /// ```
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

    /// Returns this rank's number, counted from 0.
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// Returns the number of ranks in the communicator.
    pub fn ranks(&self) -> usize {
        self.shared.ranks
    }

    pub(crate) fn id(&self) -> &Id {
        &self.id
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.shared.queue
    }

    /// Sets how long a collective may take before the communicator fails. The default is ten
    /// minutes.
    ///
    /// A collective's time runs from its call, or from the end of the previous collective if that
    /// is later. So it includes waiting for slower ranks, for earlier work on the queue, and for
    /// other communicators' earlier calls to be issued.
    ///
    /// NCCL does not always notice that a peer has gone, and then only the deadline ends the wait.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    /// use cuda_await::ErrorKind;
    ///
    /// # use cuda_await::{Gpu, nccl::*};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let other = Gpu::simulated(&simulator).await?.queue().await?;
    /// # let id = Id::new(&gpu).await?;
    /// # let (world, _peer) = futures::try_join!(Communicator::join(&queue, id, 0, 2), Communicator::join(&other, id, 1, 2))?;
    /// # let mut values = queue.upload(&[1]).await?;
    /// world.set_deadline(Duration::from_millis(50));
    ///
    /// // The other rank never calls this collective.
    /// let late = world.all_reduce(&mut values, Reduce::Sum).await;
    /// assert_eq!(late.unwrap_err().kind(), ErrorKind::Aborted);
    /// # Ok(()) }
    /// ```
    pub fn set_deadline(&self, deadline: Duration) {
        self.shared.state.lock().deadline = deadline;
    }

    /// Fails the communicator at once, with all its pending and later collectives.
    ///
    /// This does not block. The rank's kernels are aborted in the background, in an
    /// [exclusive](crate::Gpu::exclusive) section. Until then, the communicator's queue stands
    /// still, while other queues go on. Await [`close`](Self::close) to know when the abort is
    /// done.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// # let mut values = queue.upload(&[1]).await?;
    /// world.abort();
    /// let refused = world.all_reduce(&mut values, Reduce::Sum).await;
    /// assert_eq!(refused.unwrap_err().kind(), ErrorKind::Aborted);
    /// # _ = world.close().await;
    /// # Ok(()) };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn abort(&self) {
        self.shared.fail(Error::other("it was aborted"));
    }

    /// Closes the communicator, once all collectives that were called have ended.
    ///
    /// This also waits until NCCL has sent its last data and freed its memory. Freeing waits for an
    /// idle device, as a [load](crate::Gpu::load) does. Await either this or a
    /// [shutdown](crate::Gpu::shutdown) before the process exits, so that peers get all their data.
    ///
    /// # Errors
    ///
    /// - If the communicator has failed, this waits for the abort, and then returns the cause:
    ///   usually [`Aborted`](crate::ErrorKind::Aborted), or else
    ///   [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown).
    /// - NCCL may wait for the other ranks on this host to close too. If they have not by the
    ///   [deadline](Self::set_deadline), the error is [`Aborted`](crate::ErrorKind::Aborted).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, closing goes on in the background.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// let mut values = queue.upload(&[1]).await?;
    /// drop(world.all_reduce(&mut values, Reduce::Sum));
    ///
    /// // Closing waits for the collective, although its future was dropped.
    /// world.close().await?;
    /// assert_eq!(queue.download(&values).await?, [2]);
    /// # Ok(()) };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub async fn close(mut self) -> Result<()> {
        let engine = Arc::clone(self.shared.engine());
        let ended = self.ended.take().expect("it is closed once");
        drop(self);
        engine.receive(ended).await?
    }

    /// Issues several collectives as one, which is quicker than issuing each on its own.
    ///
    /// `calls` adds the collectives to a [`Group`]. Sends and receives in a group do not wait for
    /// each other, so a rank that does both should group them to avoid a deadlock.
    ///
    /// A group ends as a whole, for its peers too. So if one rank groups several exchanges with a
    /// peer, that peer must group them as well.
    ///
    /// # Errors
    ///
    /// If any collective of the group is invalid, none is issued, and the future fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput). See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// // Each rank passes a value to the next one in a ring.
    /// let next = (rank + 1) % world.ranks();
    /// let previous = (rank + world.ranks() - 1) % world.ranks();
    /// let ours = queue.upload(&[rank]).await?;
    /// let mut theirs = queue.alloc_zeroed::<usize>(1).await?;
    ///
    /// world.group(|group| {
    ///     group.send(&ours, next);
    ///     group.recv(&mut theirs, previous);
    /// }).await?;
    /// assert_eq!(queue.download(&theirs).await?, [previous]);
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn group<'a>(&self, calls: impl FnOnce(&mut Group<'a>)) -> Collective<'a> {
        let shared = &self.shared;
        let begin = |planned| Ok((planned, Begun::new(Arc::clone(shared.engine()))?));
        let (planned, _begun) = match Group::plan(shared, calls).and_then(begin) {
            Ok(both) => both,
            Err(error) => return Collective::refused(error, shared),
        };
        let (answer, issued) = oneshot::channel();
        // The lock is held until the call is sent, so that calls from several threads reach the
        // communicator's thread in the order of their positions.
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
        // If that thread has ended, the call comes back and is dropped after the lock. Its verdict
        // has failed by then, which is how the future learns of it.
        drop((state, unsent));
        Collective::called(issued, Watcher::new(shared.verdicts.point(position)))
    }

    /// Combines the `values` of all ranks element by element, and replaces them with the result on
    /// every rank.
    ///
    /// # Errors
    ///
    /// The future fails as described for [`Collective`].
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// // Rank 0 has [0, 10], and rank 1 has [1, 10].
    /// let mut values = queue.upload(&[rank as u32, 10]).await?;
    /// world.all_reduce(&mut values, Reduce::Sum).await?;
    /// assert_eq!(queue.download(&values).await?, [1, 20]);
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn all_reduce<'a, T: Number>(
        &self,
        values: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) -> Collective<'a> {
        self.group(|group| group.all_reduce(values, how))
    }

    /// Replaces every rank's `values` with those of the rank `root`.
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank
    /// `root`. See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// let mut seed = queue.upload(&[if rank == 0 { 42 } else { 0 }]).await?;
    /// world.broadcast(&mut seed, 0).await?;
    /// assert_eq!(queue.download(&seed).await?, [42]);
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn broadcast<'a>(&self, values: &'a mut impl Target, root: usize) -> Collective<'a> {
        self.group(|group| group.broadcast(values, root))
    }

    /// Combines the `values` of all ranks element by element, and gives the result to the rank
    /// `root` only.
    ///
    /// The result replaces the root's `values`. Those of the other ranks stay as they are.
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank
    /// `root`. See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// // Each of two ranks has counted 5.
    /// let mut count = queue.upload(&[5]).await?;
    /// world.reduce(&mut count, Reduce::Sum, 0).await?;
    /// assert_eq!(queue.download(&count).await?, if rank == 0 { [10] } else { [5] });
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn reduce<'a, T: Number>(
        &self,
        values: &'a mut impl Target<Element = T>,
        how: Reduce,
        root: usize,
    ) -> Collective<'a> {
        self.group(|group| group.reduce(values, how, root))
    }

    /// Concatenates every rank's `part` into `all` on every rank, in the order of the ranks.
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `all` is
    /// [`ranks`](Self::ranks) times as long as `part`. See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// let part = queue.upload(&[rank, rank]).await?;
    /// let mut all = queue.alloc_zeroed(2 * world.ranks()).await?;
    /// world.all_gather(&part, &mut all).await?;
    /// assert_eq!(queue.download(&all).await?, [0, 0, 1, 1]);
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn all_gather<'a, T: Pod>(
        &self,
        part: &'a impl Source<Element = T>,
        all: &'a mut impl Target<Element = T>,
    ) -> Collective<'a> {
        self.group(|group| group.all_gather(part, all))
    }

    /// Combines `all` across the ranks element by element, and gives each rank one `part` of the
    /// result.
    ///
    /// The result is cut into equal parts, and rank `n` gets part `n`.
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `all` is
    /// [`ranks`](Self::ranks) times as long as `part`. See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// // Both ranks have [1, 10], so the sum is [2, 20].
    /// let all = queue.upload(&[1, 10]).await?;
    /// let mut part = queue.alloc_zeroed::<i32>(1).await?;
    /// world.reduce_scatter(&all, &mut part, Reduce::Sum).await?;
    /// assert_eq!(queue.download(&part).await?, if rank == 0 { [2] } else { [20] });
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn reduce_scatter<'a, T: Number>(
        &self,
        all: &'a impl Source<Element = T>,
        part: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) -> Collective<'a> {
        self.group(|group| group.reduce_scatter(all, part, how))
    }

    /// Sends `values` to the rank `to`, which must [receive](Self::recv) the same amount.
    ///
    /// A send may wait until the peer receives. So two ranks that send to each other should each
    /// put their send and their receive in a [group](Self::group).
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank
    /// `to`. See [`Collective`] for the other errors.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::{Gpu, nccl::*, sim::Simulator};
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = Simulator::new();
    /// # let gpus = [Gpu::simulated(&simulator).await?, Gpu::simulated(&simulator).await?];
    /// # let id = Id::new(&gpus[0]).await?;
    /// # let run = async |rank: usize| -> cuda_await::Result<()> {
    /// # let queue = gpus[rank].queue().await?;
    /// # let world = Communicator::join(&queue, id, rank, 2).await?;
    /// if rank == 0 {
    ///     let activations = queue.upload(&[1.0_f32, 2.0]).await?;
    ///     world.send(&activations, 1).await?;
    /// } else {
    ///     let mut activations = queue.alloc_zeroed::<f32>(2).await?;
    ///     world.recv(&mut activations, 0).await?;
    ///     assert_eq!(queue.download(&activations).await?, [1.0, 2.0]);
    /// }
    /// # world.close().await };
    /// # futures::try_join!(run(0), run(1))?;
    /// # Ok(()) }
    /// ```
    pub fn send<'a>(&self, values: &'a impl Source, to: usize) -> Collective<'a> {
        self.group(|group| group.send(values, to))
    }

    /// Fills `values` with what the rank `from` sends.
    ///
    /// The peer must send the same amount. See [`send`](Self::send) for an example.
    ///
    /// # Errors
    ///
    /// The future fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank
    /// `from`. See [`Collective`] for the other errors.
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
