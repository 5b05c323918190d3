//! The collectives, and what they check before anything is issued.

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

/// Collectives that are issued as one, from [`Communicator::group`](super::Communicator::group).
///
/// Each method is like the communicator's of the same name. If one is refused, all are.
pub struct Group<'a> {
    shared: Arc<Shared>,
    planned: Result<Vec<Planned>>,
    buffers: PhantomData<fn(&'a ()) -> &'a ()>,
}

/// What is only moved goes as bytes, so it can be of any type.
const BYTES: ElementType = u8::TYPE;

impl<'a> Group<'a> {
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

    /// Adds an all-reduce.
    pub fn all_reduce<T: Number>(&mut self, values: &'a mut impl Target<Element = T>, how: Reduce) {
        self.add(
            Pattern::AllReduce(how),
            T::TYPE,
            &[(values.operand(), Use::Update)],
        );
    }

    /// Adds a broadcast.
    pub fn broadcast(&mut self, values: &'a mut impl Target, root: usize) {
        let how = if root == self.shared.rank {
            Use::Read
        } else {
            Use::Write
        };
        self.add(Pattern::Broadcast(root), BYTES, &[(values.operand(), how)]);
    }

    /// Adds a reduce.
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

    /// Adds an all-gather.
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

    /// Adds a reduce-scatter.
    pub fn reduce_scatter<T: Number>(
        &mut self,
        all: &'a impl Source<Element = T>,
        part: &'a mut impl Target<Element = T>,
        how: Reduce,
    ) {
        let sides = [(all.operand(), Use::Read), (part.operand(), Use::Write)];
        self.add(Pattern::ReduceScatter(how), T::TYPE, &sides);
    }

    /// Adds a send.
    pub fn send(&mut self, values: &'a impl Source, to: usize) {
        self.add(Pattern::Send(to), BYTES, &[(values.operand(), Use::Read)]);
    }

    /// Adds a receive.
    pub fn recv(&mut self, values: &'a mut impl Target, from: usize) {
        self.add(
            Pattern::Receive(from),
            BYTES,
            &[(values.operand(), Use::Write)],
        );
    }

    fn add(&mut self, pattern: Pattern, element: ElementType, sides: &[(Operand<'_>, Use)]) {
        match (self.check(pattern, element, sides), &mut self.planned) {
            (Ok(planned), Ok(all)) => all.push(planned),
            (Err(error), Ok(_)) => self.planned = Err(error),
            (_, Err(_)) => {}
        }
    }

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
