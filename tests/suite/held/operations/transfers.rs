//! Moving plain slices, files and host buffers to the device and back.

use std::io::{Read, Seek, Write};
use std::sync::Arc;

use anyhow::Result;

use crate::held::step::Step;
use crate::held::stock::{Device, Host, Known, Stocked, expect_all};

/// A little more than all the staging.
const MOST_ELEMENTS: usize = 17 << 18;
/// What it costs, in launches, to move one element through staging and check it.
const ELEMENT: f64 = 1.0 / 500.0;

pub async fn upload(step: Step) -> Result<()> {
    let len = step.size(MOST_ELEMENTS, ELEMENT);
    let value = step.value();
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
    let mut buffer = step.take::<B>()?.buffer;
    let value = step.value();
    let values = [value].repeat(step.len);
    step.queue.upload_into(&values, &mut buffer).await?;
    step.put(buffer, value);
    Ok(())
}

pub async fn download<B: Stocked>(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<B>()?;
    let mut found = vec![0; step.len];
    step.queue.download_into(&buffer, &mut found).await?;
    step.put(buffer, value);
    expect_all(&found, value)
}

pub async fn download_large(step: Step) -> Result<()> {
    let len = step.size(MOST_ELEMENTS, ELEMENT);
    let mut buffer = None;
    let zeroed = step.submit(|s| s.alloc_zeroed::<u32>(len).map(|new| buffer = Some(new)));
    step.expect(zeroed.await?, ());
    expect_all(&step.queue.download(&buffer.unwrap()).await?, 0)
}

/// From one host buffer to another, through the device, with a result that borrows.
pub async fn round_trip(step: Step) -> Result<()> {
    let from = step.take::<Host>()?;
    let mut to = step.take::<Host>()?.buffer;
    let copied = step.submit(|s| s.download(&s.upload(&from.buffer)?, &mut to));
    let copied = copied.await?;
    let value = from.value;
    step.put(from.buffer, value);
    expect_all(copied.await?, value)?;
    step.put(to, value);
    Ok(())
}

pub async fn upload_owned(step: Step) -> Result<()> {
    let len = step.size(MOST_ELEMENTS, ELEMENT);
    let value = step.value();
    let uploaded = step.queue.upload_owned([value].repeat(len)).await;
    let (buffer, _) = uploaded.map_err(|refused| refused.error)?;
    expect_all(
        &step.queue.download(&buffer.slice(len - 1..)?).await?,
        value,
    )
}

pub async fn upload_owned_into(step: Step) -> Result<()> {
    let mut buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let values = [value].repeat(step.len);
    let uploaded = step.queue.upload_owned_into(values, &mut buffer).await;
    uploaded.map_err(|refused| refused.error)?;
    step.put(buffer, value);
    Ok(())
}

pub async fn download_owned_into(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<Device>()?;
    let found = step
        .queue
        .download_owned_into(&buffer, vec![0; step.len])
        .await;
    step.put(buffer, value);
    expect_all(&found.map_err(|refused| refused.error)?, value)
}

pub async fn read_file(step: Step) -> Result<()> {
    let mut buffer = step.take::<Device>()?.buffer;
    let value = step.value();
    let mut file = Arc::new(tempfile::tempfile()?);
    file.write_all(&value.to_ne_bytes().repeat(step.len))?;
    step.queue.read_file(&file, 0, &mut buffer).await?;
    step.put(buffer, value);
    Ok(())
}

pub async fn write_file(step: Step) -> Result<()> {
    let Known { buffer, value } = step.take::<Device>()?;
    let mut file = Arc::new(tempfile::tempfile()?);
    let mut found = vec![0; step.len];
    step.queue.write_file(&file, 0, &buffer).await?;
    step.put(buffer, value);
    file.rewind()?;
    file.read_exact(bytemuck::cast_slice_mut(&mut found))?;
    expect_all(&found, value)
}
