//! A program on cudarc 0.17, whose types are not ours. Raw handles cross, each with a cast.

use std::time::Duration;

use anyhow::Result;
use cuda_await::{Gpu, LaunchConfig, RawEvent, RawStream};
use cudarc_017::driver::{CudaContext, DevicePtr, result};

const SOURCE: &str =
    r#"extern "C" __global__ void add(unsigned *x, unsigned n) { x[threadIdx.x] += n; }"#;

#[tokio::test]
#[ignore = "needs a GPU"]
async fn raw_handles_cross_from_another_version() -> Result<()> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    // SAFETY: this is the primary context, which `context` keeps until after the shutdown.
    let gpu = unsafe { Gpu::builder().adopt_raw(context.cu_ctx().cast()) }.await?;
    let queue = gpu.queue().await?;
    let add = gpu.compile(SOURCE).await?.kernel("add")?;

    // Await their work, by its event or by its stream.
    let slice = stream.memcpy_stod(&[1_u32, 2, 3])?;
    let event = stream.record_event(None)?;
    // SAFETY: both outlive their wrappers, and the stream is of this context.
    let (raw_event, raw_stream) = unsafe {
        (
            RawEvent::new(event.cu_event().cast()),
            RawStream::new(stream.cu_stream().cast()),
        )
    };
    gpu.when(&raw_event, ()).await?;
    gpu.when(&raw_stream, ()).await?;

    // Work on their memory. The slice is dropped after the buffer and its last work.
    let address = slice.device_ptr(&stream).0;
    let len = slice.len();
    // SAFETY: the slice owns `len` elements there, and its work so far was awaited.
    let adopted = unsafe { gpu.adopt_raw_memory::<u32, _>(address, len, slice) };
    let mut buffer = adopted.map_err(|refused| refused.error)?;
    // SAFETY: there is one thread for each element.
    let added = queue
        .submit(|s| unsafe { s.launch(&add, LaunchConfig::new(1, 3), (&mut buffer, 10_u32)) })
        .await?;

    // Make their stream wait for ours, and give it an address.
    added.fence().order_before(&raw_stream)?;
    let copy = stream.alloc_zeros::<u32>(len)?;
    let target = copy.device_ptr(&stream).0;
    // SAFETY: both have `len` elements, and live until the stream has been awaited.
    unsafe { result::memcpy_dtod_async(target, buffer.address(), 4 * len, stream.cu_stream()) }?;
    gpu.when(&raw_stream, ()).await?;
    assert_eq!(stream.memcpy_dtov(&copy)?, [11, 12, 13]);

    drop(buffer);
    assert_eq!(gpu.shutdown(Duration::from_secs(10)).await.unfinished, 0);
    Ok(())
}
