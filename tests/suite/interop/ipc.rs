//! Handing adopted memory to another process.

use std::sync::mpsc;

use cuda_await::Gpu;
use cudarc::driver::{result, sys};

use crate::rig::device::DEVICE;
use crate::rig::*;

const LEN: usize = 1024;

/// Makes a driver call when it is dropped, in whatever context is current, and sends the outcome.
fn owner(
    release: impl FnOnce() -> sys::CUresult + Send + 'static,
) -> (impl Send + 'static, mpsc::Receiver<sys::CUresult>) {
    let (outcome, released) = mpsc::channel();
    let owner = scopeguard::guard((), move |()| _ = outcome.send(release()));
    (owner, released)
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_second_process_reads_what_an_awaited_kernel_wrote() -> anyhow::Result<()> {
    if let Some(handle) = child_role() {
        return import(&handle).await;
    }
    let rig = Rig::real().await;
    DEVICE.context.bind_to_thread()?;
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: only the owner frees the memory, and only the buffer writes it.
    let (mut x, freed) = unsafe {
        let address = result::malloc_sync(LEN * size_of::<u32>())?;
        let (owner, freed) = owner(move || sys::cuMemFree_v2(address));
        let x = rig.gpu.adopt_raw_memory::<u32, _>(address, LEN, owner);
        let x = x.map_err(|refused| refused.error)?;
        sys::cuIpcGetMemHandle(&mut handle, x.address()).result()?;
        (x, freed)
    };
    let written = rig.queue.run(|s| {
        s.fill(&mut x, 40)?;
        rig.kernels.add(s, &mut x, LEN, 2)
    });
    written.await?;

    run_child(|| (), &serde_json::to_string(&handle.reserved[..])?);
    drop(x);
    Ok(freed.recv_timeout(PATIENCE)?.result()?)
}

async fn import(handle: &str) -> anyhow::Result<()> {
    let bytes: Vec<std::ffi::c_char> = serde_json::from_str(handle)?;
    let reserved = bytes[..].try_into()?;
    let gpu = Gpu::open(0).await?;
    let mut address = 0;
    let queue = gpu.queue().await?;
    gpu.context()?.bind_to_thread()?;
    // SAFETY: the parent keeps the memory, and leaves it alone, until this process has ended.
    let (x, closed) = unsafe {
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let handle = sys::CUipcMemHandle { reserved };
        sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags).result()?;
        let (owner, closed) = owner(move || sys::cuIpcCloseMemHandle(address));
        let x = gpu.adopt_raw_memory::<u32, _>(address, LEN, owner);
        (x.map_err(|refused| refused.error)?, closed)
    };
    assert_eq!(queue.download(&x).await?, [42; LEN]);
    drop(x);
    Ok(closed.recv_timeout(PATIENCE)?.result()?)
}
