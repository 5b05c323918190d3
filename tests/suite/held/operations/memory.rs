//! Copies, fills, and each kind of memory.

use std::fmt::Debug;
use std::pin::pin;
use std::task::Poll;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use cuda_await::{ErrorKind, HostBuffer, Rows};

use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Host, Known, Stocked, expect_all};

/// What it costs, in launches, for the device to write one element.
const ELEMENT: f64 = 1.0 / 1000.0;

pub async fn copy<A: Stocked, B: Stocked>(step: Step) -> Result<()> {
    let from = step.take::<A>()?;
    let mut to = step.take::<B>()?;
    let copied = step.submit(|s| s.copy(&from.buffer, &mut to.buffer));
    step.expect(copied.await?, ());
    step.put(to.buffer, from.value);
    step.put(from.buffer, from.value);
    Ok(())
}

pub async fn copy_to_slot<B: Stocked>(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<B>()?;
    let index = step.below(step.len);
    let copied = step.submit(|s| {
        let element = buffer.element(index)?;
        let mut slot = s.slot()?;
        s.copy(&element, &mut slot).map(|()| slot)
    });
    step.expect(copied.await?, value);
    step.put(buffer, value);
    Ok(())
}

/// Covers the target with ranges, the last first.
pub async fn copy_ranges<A: Stocked, B: Stocked>(step: Step) -> Result<()> {
    let from = step.take::<A>()?;
    let mut to = step.take::<B>()?.buffer;
    let each = step.len.div_ceil(step.size(256, 0.1));
    let starts = (0..step.len).step_by(each).rev();
    let ranges = starts.map(|start| (0..each.min(step.len - start), start));
    let copied = step.submit(|s| s.copy_ranges(&from.buffer, &mut to, ranges));
    step.expect(copied.await?, ());
    step.put(to, from.value);
    step.put(from.buffer, from.value);
    Ok(())
}

/// Copies the even elements, and then the odd ones.
pub async fn copy_2d<A: Stocked, B: Stocked>(step: Step) -> Result<()> {
    let from = step.take::<A>()?;
    let mut to = step.take::<B>()?.buffer;
    let rows = |count| Rows::new(count, 1).target_pitch(2);
    let copied = step.submit(|s| {
        s.copy_2d(&from.buffer, &mut to, rows(step.len.div_ceil(2)))?;
        s.copy_2d(&from.buffer, &mut to.tail()?, rows(step.len / 2))
    });
    step.expect(copied.await?, ());
    step.put(to, from.value);
    step.put(from.buffer, from.value);
    Ok(())
}

pub async fn use_variable(step: Step) -> Result<()> {
    let mut setting = step.setting.take().ok_or(Skipped)?;
    write_and_read(&step, &mut setting).await?;
    step.setting.replace(Some(setting));
    Ok(())
}

pub async fn write_and_read(step: &Step, variable: &mut Device) -> Result<()> {
    let value = step.value();
    let read = step.submit(|s| {
        let mut slot = s.slot()?;
        s.fill(variable, value)?;
        s.copy(variable, &mut slot).map(|()| slot)
    });
    step.expect(read.await?, value);
    Ok(())
}

pub async fn fill<B: Stocked>(step: Step) -> Result<()> {
    let mut buffer = step.take::<B>()?.buffer;
    let value = step.value();
    step.expect(step.submit(|s| s.fill(&mut buffer, value)).await?, ());
    step.put(buffer, value);
    Ok(())
}

/// Fills with an element of `PARTS` different parts, which is more than the driver can repeat.
pub async fn fill_wide<T, const PARTS: usize>(step: Step) -> Result<()>
where
    T: Pod + From<u8> + PartialEq + Debug,
{
    let len = step.size(3 << 20, PARTS as f64 * ELEMENT);
    let element: [T; PARTS] = std::array::from_fn(|part| T::from(part as u8 + 1));
    let filled = step.submit(|s| {
        let mut buffer = s.alloc_zeroed(len)?;
        let mut last = s.slot()?;
        s.fill(&mut buffer, element)?;
        s.copy(&buffer.slice(len - 1..)?, &mut last).map(|()| last)
    });
    step.expect(filled.await?, element);
    Ok(())
}

/// Replaces the buffers that other operations drop.
pub async fn allocate(step: Step) -> Result<()> {
    let mut buffer = None;
    let zeroed = step.submit(|s| s.alloc_zeroed(step.len).map(|new| buffer = Some(new)));
    step.expect(zeroed.await?, ());
    step.put(buffer.unwrap(), 0);
    Ok(())
}

pub async fn allocate_scratch(step: Step) -> Result<()> {
    let len = step.size(64 << 20, ELEMENT / 8.0);
    let zeroed = step.submit(|s| s.alloc_zeroed::<u8>(len).map(drop));
    step.expect(zeroed.await?, ());
    Ok(())
}

/// Takes slots of the largest size, of which 1,024 fit.
pub async fn slots(step: Step) -> Result<()> {
    let count = step.size(1100, 1.0);
    step.may_be_full.set(true);
    let taken = step.submit(|s| {
        let slots = (0..count).map(|_| s.slot::<[u32; 1024]>());
        slots.collect::<cuda_await::Result<Vec<_>>>()
    });
    let slots = taken.await?.await?;
    slots.iter().try_for_each(|slot| expect_all(slot, 0))
}

pub async fn host_buffer(step: Step) -> Result<()> {
    let mut take = pin!(async {
        let lengths = (step.len, step.below(4096));
        let both: (Host, HostBuffer<u8>) = match step.below(4) {
            0 => return step.gpu.host_buffer(step.len).await,
            1 => return step.queue.host_buffer(step.len).await,
            2 => step.gpu.host_buffers(lengths).await?,
            _ => step.queue.host_buffers(lengths).await?,
        };
        Ok(both.0)
    });
    let buffer = match futures::poll!(&mut take) {
        Poll::Ready(taken) => taken?,
        Poll::Pending => {
            // The pool may be growing, and that goes on even if other memory comes free first.
            step.may_be_locked.set(true);
            take.await?
        }
    };
    expect_all(buffer.try_read()?, 0)?;
    // More than a few would make the pool grow.
    if step.on_host.borrow().len() < 6 {
        step.put(buffer, 0);
    }
    Ok(())
}

pub async fn use_on_host(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<Host>()?;
    let refusals = [buffer.try_read().err(), buffer.try_write().err()];
    for error in refusals.into_iter().flatten() {
        ensure!(error.kind() == ErrorKind::Busy, error);
    }
    expect_all(buffer.read().await?, value)?;
    let value = step.value();
    buffer.write().await?.fill(value);
    step.put(buffer, value);
    Ok(())
}
