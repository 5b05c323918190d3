//! Compiles CUDA C with NVRTC.

use std::ffi::CStr;

use cudarc::driver::{CudaContext, result, sys::CUdevice_attribute as Attribute};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

use super::exit::{self, Call};
use crate::{Error, ErrorKind, Result};

/// Returns PTX for the context's device, ending with a NUL.
pub(super) fn compile(context: &CudaContext, source: &CStr, options: &[String]) -> Result<Vec<u8>> {
    if !exit::during(Call::Finite, super::library::has_nvrtc) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "NVRTC was not found (libnvrtc); put it on the library path, \
             or compile ahead of time and use `Gpu::load`",
        ));
    }
    let mut options = options.to_vec();
    let names_target = |option: &String| {
        ["-arch", "--gpu-arch"]
            .iter()
            .any(|&flag| option.starts_with(flag))
    };
    if !options.iter().any(names_target) {
        // SAFETY: the context keeps its device valid.
        let get =
            |attribute| unsafe { result::device::get_attribute(context.cu_device(), attribute) };
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        options.push(format!("--gpu-architecture=compute_{major}{minor}"));
    }
    let options = CompileOptions {
        options,
        ..CompileOptions::default()
    };
    // Loading the library and compiling each register exit handlers, so they are separate calls.
    let mut version = [0, 0];
    // SAFETY: the library is present, and this only writes the two numbers.
    let load = || unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut version[0], &mut version[1]) };
    exit::during(Call::Finite, load);
    let compile = || compile_ptx_with_opts(source.to_string_lossy(), options);
    let ptx = exit::during(Call::Finite, compile)?;
    Ok(ptx.as_bytes().unwrap_or_default().to_vec())
}
