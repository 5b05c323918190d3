//! Compiles CUDA C with bare NVRTC.

use std::ffi::CString;

use anyhow::Result;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::nvrtc::{result, sys};

use crate::ways::driver::Driver;

/// Gives a cubin, which leaves the driver nothing to compile while it loads.
pub fn compile(driver: &Driver, source: &str) -> Result<Vec<u8>> {
    let major = driver.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = driver.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let target = format!("--gpu-architecture=sm_{major}{minor}");
    let source = CString::new(source)?;
    let program = result::create_program(&source, None)?;
    // SAFETY: the program is destroyed last, or on an error leaks. The cubin has the size that NVRTC
    // asks for.
    unsafe {
        result::compile_program(program, &[target])?;
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program, &mut size).result()?;
        let mut cubin = vec![0_u8; size];
        sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
        result::destroy_program(program)?;
        Ok(cubin)
    }
}
