//! Fences, timings and payloads.

use std::ptr::NonNull;

use anyhow::{Result, ensure};
use cuda_await::{Fence, Owned, RawRef};

use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Known};
use crate::held::world::send_to_self;

/// An earlier fence, which may be of any queue, or else the end of this step's queue.
pub fn any_fence(step: &Step) -> Fence {
    let fences = step.fences.borrow();
    let earlier = fences.get(step.below(fences.len() + 1)).cloned();
    earlier.unwrap_or_else(|| step.queue.fence())
}

pub async fn fence(step: Step) -> Result<()> {
    let fence = match step.one_in(2) {
        true => step.queue.fence(),
        false => step.submit(|s| step.kernels.empty(s)).await?.fence(),
    };
    fence.is_done()?;
    step.fences.borrow_mut().push(fence.clone());
    step.expect(fence, ());
    Ok(())
}

pub async fn after(step: Step) -> Result<()> {
    let fence = any_fence(&step);
    let ordered = step.submit(|s| s.after(&fence)).await?;
    step.fences.borrow_mut().push(ordered.fence());
    Ok(ordered.await?)
}

pub async fn chain(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<Device>()?;
    let queues = step.queues.borrow().clone();
    let first = queues[step.below(queues.len())].0.submit(|s| {
        step.kernels.add(s, &mut buffer, step.len, 1)?;
        Ok(buffer)
    });
    let first = first.await?;
    let mut chained = None;
    let second = step.submit(|s| {
        let buffer = chained.insert(s.chain(first)?);
        step.kernels.add(s, buffer, step.len, 1)
    });
    step.expect(second.await?, ());
    step.put(chained.unwrap(), value + 2);
    Ok(())
}

pub async fn time(step: Step) -> Result<()> {
    let timed = step.submit(|s| Ok((s.time()?, step.kernels.empty(s)?)));
    timed.await?.await?;
    Ok(())
}

pub async fn payloads(step: Step) -> Result<()> {
    static BORROWED: u32 = 7;
    let value = step.value();
    let submitted = step.submit(|s| {
        s.keep((vec![value], s.alloc_zeroed::<u8>(1)?));
        let mut lent = s.own(value).1;
        // SAFETY: no work uses the value, and the reference from `own` is gone.
        *unsafe { s.get_mut(&mut lent) }? += 1;
        // SAFETY: a static is always valid, and this one is never written.
        let raw = unsafe { RawRef::new(NonNull::from(&BORROWED)) };
        Ok((lent, Owned::new(value), raw))
    });
    let found = submitted.await?.await?;
    ensure!(found == (value + 1, value, &BORROWED), "found {found:?}");
    Ok(())
}

pub async fn collective(step: Step) -> Result<()> {
    let communicator = step.communicator.borrow().clone().ok_or(Skipped)?;
    let from = step.take::<Device>()?;
    let mut to = step.take::<Device>()?.buffer;
    step.expect(
        send_to_self(&communicator, &from.buffer, &mut to)
            .submit()
            .await?,
        (),
    );
    step.put(to, from.value);
    step.put(from.buffer, from.value);
    Ok(())
}
