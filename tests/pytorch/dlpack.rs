//! DLPack 1.x, for contiguous tensors of `f32` on the first GPU.

use std::ffi::c_void;
use std::slice;

use anyhow::{Result, ensure};
use cuda_await::{DeviceBuffer, Gpu};

const FIRST_GPU: [i32; 2] = [2, 0];
/// A float, of 32 bits, in one lane.
const F32: [u8; 4] = [2, 32, 1, 0];
const READ_ONLY: u64 = 1;

/// A `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    data: u64,
    device: [i32; 2],
    dimensions: i32,
    element: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

struct Owner(*mut Managed);

// SAFETY: DLPack lets any thread call the deleter.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours, and this is its last use.
        unsafe { (*self.0).deleter.inspect(|delete| delete(self.0)) };
    }
}

/// # Safety
///
/// The tensor is valid, and nothing else will call its deleter.
pub unsafe fn import(gpu: &Gpu, managed: *mut Managed) -> Result<DeviceBuffer<f32>> {
    let owner = Owner(managed);
    // SAFETY: the caller's promise.
    let tensor = unsafe { &*managed };
    ensure!(tensor.version[0] == 1, "it is of another version of DLPack");
    ensure!(
        (tensor.device, tensor.element) == (FIRST_GPU, F32),
        "it is not of f32 on this GPU"
    );
    ensure!(tensor.flags & READ_ONLY == 0, "it must not be written");
    let list = |start: *const i64| match start.is_null() {
        true => &[],
        // SAFETY: each list has an entry for each dimension.
        false => unsafe { slice::from_raw_parts(start, tensor.dimensions as usize) },
    };
    let mut len = 1;
    for (index, &size) in list(tensor.shape).iter().enumerate().rev() {
        let stride = list(tensor.strides).get(index);
        ensure!(
            size == 1 || stride.is_none_or(|&it| it == len),
            "it is not contiguous"
        );
        len *= size;
    }
    // SAFETY: the owner keeps that many floats there.
    Ok(
        unsafe { gpu.adopt_raw_memory(tensor.data + tensor.byte_offset, len as usize, owner) }
            .map_err(|it| it.error)?,
    )
}

/// The tensor keeps the buffer until its deleter is called.
pub fn export(buffer: DeviceBuffer<f32>) -> *mut Managed {
    type Context = (DeviceBuffer<f32>, [i64; 2]);
    unsafe extern "C" fn delete(managed: *mut Managed) {
        // SAFETY: both boxes were made below.
        drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
    }

    let data = buffer.address();
    let shape_and_stride = [buffer.len() as i64, 1];
    let context: &mut Context = Box::leak(Box::new((buffer, shape_and_stride)));
    Box::into_raw(Box::new(Managed {
        version: [1, 0],
        context: (&raw mut *context).cast(),
        deleter: Some(delete),
        flags: 0,
        data,
        device: FIRST_GPU,
        dimensions: 1,
        element: F32,
        shape: &context.1[0],
        strides: &context.1[1],
        byte_offset: 0,
    }))
}
