//! Moving plain slices and host buffers to the device and back.

use anyhow::Result;

use crate::held::step::Step;
use crate::held::stock::{Host, Known, Stocked, expect_all};

/// A little more than all the staging.
const MOST_ELEMENTS: usize = 17 << 18;
/// What it costs, in launches, to move one element through staging and check it.
const ELEMENT: f64 = 1.0 / 500.0;

pub async fn upload(step: Step) -> Result<()> {
    let (len, value) = (step.size(MOST_ELEMENTS, ELEMENT), step.value());
    let buffer = step.queue.upload(&[value].repeat(len)).await?;
    expect_all(
        &step.queue.download(&buffer.slice(len - 1..)?).await?,
        value,
    )
}

pub async fn alloc_on_queue(step: Step) -> Result<()> {
    let len = step.size(MOST_ELEMENTS, ELEMENT);
    let buffer = step.queue.alloc_zeroed::<u32>(len).await?;
    expect_all(&step.queue.download(&buffer.slice(len - 1..)?).await?, 0)
}

pub async fn upload_into<B: Stocked>(step: Step) -> Result<()> {
    let (mut buffer, value) = (step.take::<B>()?.buffer, step.value());
    let values = [value].repeat(step.len);
    step.queue.upload_into(&values, &mut buffer).await?;
    step.put(buffer, value);
    Ok(())
}

pub async fn download<B: Stocked>(step: Step) -> Result<()> {
    let (Known { buffer, value }, mut found) = (step.take::<B>()?, vec![0; step.len]);
    step.queue.download_into(&buffer, &mut found).await?;
    step.put(buffer, value);
    expect_all(&found, value)
}

pub async fn download_large(step: Step) -> Result<()> {
    let (len, mut buffer) = (step.size(MOST_ELEMENTS, ELEMENT), None);
    let zeroed = step.submit(|s| s.alloc_zeroed::<u32>(len).map(|new| buffer = Some(new)));
    step.expect(zeroed.await?, ());
    expect_all(&step.queue.download(&buffer.unwrap()).await?, 0)
}

/// From one host buffer to another, through the device, with a result that borrows.
pub async fn round_trip(step: Step) -> Result<()> {
    let (from, mut to) = (step.take::<Host>()?, step.take::<Host>()?.buffer);
    let copied = step.submit(|s| s.download(&s.upload(&from.buffer)?, &mut to));
    let (copied, value) = (copied.await?, from.value);
    step.put(from.buffer, value);
    expect_all(copied.await?, value)?;
    step.put(to, value);
    Ok(())
}
