//! Parts, casts, and memory that is unordered or adopted.

use anyhow::{Result, bail, ensure};
use cuda_await::ErrorKind;

use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Host, Known, Stocked, expect_all};

/// Splits a buffer that may be busy, fills the back, and reads an element of each part.
macro_rules! split {
    ($($name:ident: $buffer:ty),*) => {$(
        pub async fn $name(step: Step) -> Result<()> {
            let Known { buffer: mut front, value } = step.take::<$buffer>()?;
            let mut back = match front.split_off(step.below(step.len)) {
                Err(error) if error.to_string().contains("a graph holds") => bail!(Skipped),
                split => split?,
            };
            let new = step.value();
            let read = step.submit(|s| {
                let mut old = s.slot()?;
                let mut filled = s.slot()?;
                s.copy(&front.element(0).or(back.element(0))?, &mut old)?;
                s.fill(&mut back, new)?;
                s.copy(&back.element(0)?, &mut filled)?;
                Ok((old, filled))
            });
            step.expect(read.await?, (value, new));
            Ok(())
        }
    )*};
}
split!(split_device: Device, split_host: Host);

/// Cuts a buffer that may be busy in halves, if its length is even, and reads the last chunk.
pub async fn into_chunks(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<Device>()?;
    let len = if step.len.is_multiple_of(2) {
        step.len / 2
    } else {
        step.len
    };
    let chunks = match buffer.into_chunks(len) {
        Err(refused) if refused.error.to_string().contains("a graph holds") => bail!(Skipped),
        chunks => chunks?,
    };
    expect_all(&step.queue.download(chunks.last().unwrap()).await?, value)
}

pub async fn cast(step: Step) -> Result<()> {
    let buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let mut arrays = buffer.cast::<[u8; 4]>()?;
    let filled = step.submit(|s| s.fill(&mut arrays, value.to_ne_bytes()));
    step.expect(filled.await?, ());
    step.put(arrays.cast::<u32>()?, value);
    Ok(())
}

pub async fn copy_within<B: Stocked>(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<B>()?;
    let half = step.len / 2;
    let copied = step.submit(|s| s.copy_within(&mut buffer, ..half, half));
    step.expect(copied.await?, ());
    step.put(buffer, value);
    Ok(())
}

pub async fn copy_ranges_within(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<Device>()?;
    let half = step.len / 2;
    let copied = step.submit(|s| s.copy_ranges_within(&mut buffer, [(0..half, half)]));
    step.expect(copied.await?, ());
    step.put(buffer, value);
    Ok(())
}

pub async fn split_view(step: Step) -> Result<()> {
    let mut buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let filled = step.submit(|s| {
        let (mut front, mut back) = buffer.split_at_mut(step.below(step.len))?;
        s.fill(&mut front, value).and(s.fill(&mut back, value))
    });
    step.expect(filled.await?, ());
    step.put(buffer, value);
    Ok(())
}

pub async fn unordered(step: Step) -> Result<()> {
    let mut buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let filled = step.submit(|s| {
        s.fill(&mut buffer, 0)?;
        // SAFETY: the fill above orders this whole submission with all other uses.
        s.fill(&mut unsafe { buffer.unordered() }, value)
    });
    step.expect(filled.await?, ());
    step.put(buffer, value);
    Ok(())
}

/// The adopted buffer is dropped while it is busy, and its owner with it.
pub async fn adopt_memory(step: Step) -> Result<()> {
    let mut owner = step.take::<Device>()?.buffer;
    let value = step.value();
    let earlier = step.queue.try_submit(|s| s.fill(&mut owner, 0));
    // SAFETY: the owner has the elements, and all use of them comes after `earlier`.
    let adopted = unsafe { step.gpu.adopt_raw_memory(owner.address(), step.len, owner) };
    let mut adopted: Device = adopted.map_err(|refused| refused.error)?;
    let earlier = match earlier {
        Err(error) if error.kind() == ErrorKind::Full => return Ok(()),
        earlier => earlier?.fence(),
    };
    let read = step.submit(|s| {
        let mut first = s.slot()?;
        s.after(&earlier)?;
        s.fill(&mut adopted, value)?;
        s.copy(&adopted.element(0)?, &mut first).map(|()| first)
    });
    step.expect(read.await?, value);
    Ok(())
}

/// Each temporary may get the memory of the last, and must be zeroed all the same.
pub async fn reuse_scratch(step: Step) -> Result<()> {
    let len = (16 << 10) + step.below(1000);
    let read = step.submit(|s| {
        s.fill(&mut s.alloc_zeroed(len)?, u32::MAX)?;
        let mut scratch = s.alloc_zeroed::<u32>(len)?;
        let mut last = s.slot()?;
        s.copy(&scratch.element(len - 1)?, &mut last)?;
        s.fill(&mut scratch, u32::MAX).map(|()| last)
    });
    step.expect(read.await?, 0);
    Ok(())
}

pub async fn into_bytes(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<Host>()?;
    let bytes = match buffer.into_bytes() {
        Ok(bytes) => bytes,
        Err(refused) => {
            ensure!(refused.error.kind() == ErrorKind::Busy, refused.error);
            refused.value.read().await?;
            refused.value.into_bytes().map_err(|it| it.error)?
        }
    };
    expect_all(bytemuck::cast_slice(&bytes), value)
}

pub async fn adopt_host_memory(step: Step) -> Result<()> {
    let Known { mut buffer, value } = step.take::<Host>()?;
    let Ok(start) = buffer.try_write().map(<[u32]>::as_mut_ptr) else {
        step.put(buffer, value);
        return Ok(());
    };
    // SAFETY: the owner has the elements, and no work is using them.
    let adopted = unsafe { step.gpu.adopt_raw_host_memory(start, step.len, buffer) }?;
    step.put(adopted, value);
    Ok(())
}
