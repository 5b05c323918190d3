use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::call::{Planned, Side};
use super::shared::Shared;
use crate::driver::nccl::{ElementType, Number, Pattern, Reduce};
use crate::encode::Operand;
use crate::track::Use;
use crate::{Error, Result, Source, Target};

/// Collects collectives that are issued as one, inside
/// [`Communicator::group`](super::Communicator::group).
///
/// Each method adds the collective that the communicator's method of the same name would issue. If
/// any of them is invalid, none is issued, and the group's future returns the first error.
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
/// let mut loss = queue.upload(&[1.5_f32]).await?;
/// let mut step = queue.upload(&[rank as u64 + 100]).await?;
///
/// world.group(|group| {
///     group.all_reduce(&mut loss, Reduce::Sum);
///     group.broadcast(&mut step, 0);
/// }).await?;
/// assert_eq!(queue.download(&loss).await?, [3.0]);
/// assert_eq!(queue.download(&step).await?, [100]);
/// # world.close().await };
/// # futures::try_join!(run(0), run(1))?;
/// # Ok(()) }
/// ```
pub struct Group<'a> {
    shared: Arc<Shared>,
    /// The exchanges so far, or the first error.
    planned: Result<Vec<Planned>>,
    /// Invariant in `'a`, so that every buffer stays borrowed for as long as the group's future.
    buffers: PhantomData<fn(&'a ()) -> &'a ()>,
}

/// The element type for data that is moved but not reduced. Sending it as bytes allows any `Pod`
/// type.
const BYTES: ElementType = u8::TYPE;

impl<'a> Group<'a> {
    /// Runs the user's closure, and returns the exchanges that it added.
    pub(super) fn plan(
        shared: &Arc<Shared>,
        calls: impl FnOnce(&mut Self),
    ) -> Result<Vec<Planned>> {
        let mut group = Self {
            shared: Arc::clone(shared),
            planned: Ok(Vec::new()),
            buffers: PhantomData,
        };
        calls(&mut group);
        group.planned
    }

    /// Adds an [all-reduce](super::Communicator::all_reduce), which replaces `values` with their
    /// combination across all ranks.
    pub fn all_reduce<T: Number>(&mut self, values: &'a mut impl Target<Element = T>, how: Reduce) {
        self.add(
            Pattern::AllReduce(how),
            T::TYPE,
            &[(values.operand(), Use::Update)],
        );
    }

    /// Adds a [broadcast](super::Communicator::broadcast), which replaces `values` with those of
    /// the rank `root`.
    pub fn broadcast(&mut self, values: &'a mut impl Target, root: usize) {
        let how = if root == self.shared.rank {
            Use::Read
        } else {
            Use::Write
        };
        self.add(Pattern::Broadcast(root), BYTES, &[(values.operand(), how)]);
    }

    /// Adds a [reduce](super::Communicator::reduce), which combines all ranks' `values` into those
    /// of the rank `root`.
    pub fn reduce<T: Number>(
        &mut self,
        values: &'a mut impl Target<Element = T>,
        how: Reduce,
        root: usize,
    ) {
        let used = if root == self.shared.rank {
            Use::Update
        } else {
            Use::Read
        };
        self.add(
            Pattern::Reduce(how, root),
            T::TYPE,
            &[(values.operand(), used)],
        );
    }

    /// Adds an [all-gather](super::Communicator::all_gather), which fills `all` with every rank's
    /// `part`.
    pub fn all_gather<T: Pod>(
        &mut self,
        part: &'a impl Source<Element = T>,
        all: &'a mut impl Target<Element = T>,
    ) {
        self.add(
            Pattern::AllGather,
            BYTES,
            &[(part.operand(), Use::Read), (all.operand(), Use::Write)],
        );
    }

    /// Adds a [reduce-scatter](super::Communicator::reduce_scatter), which combines `all` across
    /// the ranks, and gives each rank its `part` of the result.
    pub fn reduce_scatter<T: Number>(
        &mut self,
        all: &'a impl Source<Element = T>,
        part: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) {
        let sides = [(all.operand(), Use::Read), (part.operand(), Use::Write)];
        self.add(Pattern::ReduceScatter(how), T::TYPE, &sides);
    }

    /// Adds a [send](super::Communicator::send) of `values` to the rank `to`.
    pub fn send(&mut self, values: &'a impl Source, to: usize) {
        self.add(Pattern::Send(to), BYTES, &[(values.operand(), Use::Read)]);
    }

    /// Adds a [receive](super::Communicator::recv) into `values` from the rank `from`.
    pub fn recv(&mut self, values: &'a mut impl Target, from: usize) {
        self.add(
            Pattern::Receive(from),
            BYTES,
            &[(values.operand(), Use::Write)],
        );
    }

    /// Checks an exchange and appends it, or records its error if that is the first.
    fn add(&mut self, pattern: Pattern, element: ElementType, sides: &[(Operand<'_>, Use)]) {
        match (self.check(pattern, element, sides), &mut self.planned) {
            (Ok(planned), Ok(all)) => all.push(planned),
            (Err(error), Ok(_)) => self.planned = Err(error),
            (_, Err(_)) => {}
        }
    }

    /// Checks an exchange's ranks, lengths and buffers, and takes a share of each buffer's region.
    fn check(
        &self,
        pattern: Pattern,
        element: ElementType,
        sides: &[(Operand<'_>, Use)],
    ) -> Result<Planned> {
        let ranks = self.shared.ranks;
        let one_part = |part: Operand<'_>, all: Operand<'_>| match part.len.checked_mul(ranks) {
            Some(len) if len == all.len => Ok(part.bytes),
            _ => Err(Error::invalid(format!(
                "the whole has {} elements, and must have {ranks} parts of {}",
                all.len, part.len
            ))),
        };
        let bytes = match pattern {
            Pattern::AllGather => one_part(sides[0].0, sides[1].0)?,
            Pattern::ReduceScatter(_) => one_part(sides[1].0, sides[0].0)?,
            Pattern::AllReduce(_) => sides[0].0.bytes,
            Pattern::Broadcast(rank)
            | Pattern::Reduce(_, rank)
            | Pattern::Send(rank)
            | Pattern::Receive(rank) => require_rank(rank, ranks).map(|()| sides[0].0.bytes)?,
        };
        let side = |&(operand, how): &(Operand<'_>, Use)| {
            let is_ours = operand
                .engine()
                .is_some_and(|engine| Arc::ptr_eq(engine, self.shared.engine()));
            let region = operand.region().filter(|_| is_ours && !operand.is_pinned());
            let message =
                "a collective takes only device buffers of its own Gpu, and views of them";
            region
                .map(|region| Side::new(region, operand, how))
                .ok_or_else(|| Error::invalid(message))
        };
        Ok(Planned {
            pattern,
            element,
            count: bytes / element.size,
            sides: sides.iter().map(side).collect::<Result<_>>()?,
        })
    }
}

/// Fails unless `rank` is one of `ranks`.
pub(super) fn require_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "there is no rank {rank} among {ranks}, counted from 0"
    )))
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}
