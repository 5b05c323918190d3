//! What with_pytorch.py calls. No function waits for the device: each orders our queue and PyTorch's
//! stream with each other. A failure is printed, and gives `false` or null.

mod dlpack;

use std::sync::OnceLock;

use anyhow::{Context, Result};
use cuda_await::cudarc::driver::sys::CUstream;
use cuda_await::{DeviceBuffer, Gpu, Kernel, LaunchConfig, Queue, RawStream};
use futures::executor::block_on;

/// It is slow, so that a missing order shows.
const SOURCE: &str = r#"
__global__ void add_one(float *x, size_t len) {
    for (int i = 0; i < 100; i++) __nanosleep(500000);
    for (size_t i = threadIdx.x; i < len; i += blockDim.x) x[i] += 1;
}"#;

struct Library {
    gpu: Gpu,
    queue: Queue,
    add_one: Kernel,
}

static LIBRARY: OnceLock<Library> = OnceLock::new();

impl Library {
    /// # Safety
    ///
    /// The stream is PyTorch's current one.
    async unsafe fn add_one(&self, buffer: &mut DeviceBuffer<f32>, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        let theirs = unsafe { RawStream::new(stream) };
        let len = buffer.len();
        let work = self.queue.submit(|s| {
            s.join(&theirs)?;
            // SAFETY: the kernel takes these types, and changes `len` floats.
            unsafe { s.launch(&self.add_one, LaunchConfig::new(1, 256), (buffer, len)) }
        });
        Ok(work.await?.fence().order_before(&theirs)?)
    }
}

fn call<T>(function: impl AsyncFnOnce(&Library) -> Result<T>) -> Option<T> {
    let outcome = LIBRARY
        .get()
        .context("it is not open")
        .and_then(|it| block_on(function(it)));
    outcome.inspect_err(|error| eprintln!("{error}")).ok()
}

#[unsafe(no_mangle)]
extern "C" fn open_library() -> bool {
    let opened = block_on(async {
        // This is the device's primary context, which PyTorch uses too.
        let gpu = Gpu::open(0).await?;
        let add_one = gpu.compile(SOURCE).await?.kernel("add_one")?;
        anyhow::Ok(Library {
            queue: gpu.queue().await?,
            gpu,
            add_one,
        })
    });
    opened
        .inspect_err(|error| eprintln!("{error}"))
        .is_ok_and(|it| LIBRARY.set(it).is_ok())
}

/// # Safety
///
/// A tensor has `len` floats at `address` until `release` is called.
#[unsafe(no_mangle)]
unsafe extern "C" fn add_one_at(
    address: u64,
    len: usize,
    release: extern "C" fn(),
    stream: CUstream,
) -> bool {
    struct Reference(extern "C" fn());
    impl Drop for Reference {
        fn drop(&mut self) {
            self.0();
        }
    }

    // SAFETY: the caller's promise.
    let added = call(async |library| unsafe {
        let mut buffer = library
            .gpu
            .adopt_raw_memory(address, len, Reference(release))
            .map_err(|it| it.error)?;
        library.add_one(&mut buffer, stream).await
    });
    added.is_some()
}

/// # Safety
///
/// The tensor's capsule has been renamed, and so no longer owns it.
#[unsafe(no_mangle)]
unsafe extern "C" fn add_one_to_dlpack(tensor: *mut dlpack::Managed, stream: CUstream) -> bool {
    // SAFETY: the caller's promise.
    let added = call(async |library| unsafe {
        library
            .add_one(&mut dlpack::import(&library.gpu, tensor)?, stream)
            .await
    });
    added.is_some()
}

/// # Safety
///
/// The stream is PyTorch's current one, and has finished with the tensor when that is deleted.
#[unsafe(no_mangle)]
unsafe extern "C" fn ones_as_dlpack(len: usize, stream: CUstream) -> *mut dlpack::Managed {
    let made = call(async |library| {
        let mut buffer = library.queue.alloc_zeroed(len).await?;
        // SAFETY: the caller's promise.
        unsafe { library.add_one(&mut buffer, stream) }.await?;
        Ok(dlpack::export(buffer))
    });
    made.unwrap_or(std::ptr::null_mut())
}

#[unsafe(no_mangle)]
extern "C" fn bytes_in_buffers() -> usize {
    LIBRARY.get().map_or(0, |it| it.gpu.stats().device_bytes)
}
