//! Conversions from cudarc's plain types.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUtensorMap;
use cudarc::nvrtc::CompileError;

use crate::driver::TypeTag;
use crate::kernel::{ArgList, Rest};
use crate::{Arg, Error, ErrorKind, LaunchConfig, Result};

/// Passes a tensor map to a kernel by value.
///
/// The map keeps no memory alive and orders nothing, so pass its buffer to the kernel too. A host
/// twin reads the map as a `[u64; 16]`.
impl Arg for CUtensorMap {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        let tag = TypeTag {
            align: align_of::<Self>(),
            ..TypeTag::of::<[u64; 16]>()
        };
        to.params.push(bytemuck::bytes_of(&self.opaque), tag, None);
        rest(to)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::driver("a cudarc call", error.0 as u32)
    }
}

impl From<CompileError> for Error {
    fn from(error: CompileError) -> Self {
        let message = match error {
            CompileError::CompileError { log, .. } => {
                let log = log.to_string_lossy();
                format!("CUDA C did not compile:\n{}", log.trim_end())
            }
            error => format!("NVRTC failed: {error}"),
        };
        Self::new(ErrorKind::Compile, message)
    }
}

impl From<cudarc::driver::LaunchConfig> for LaunchConfig {
    fn from(config: cudarc::driver::LaunchConfig) -> Self {
        Self::new(config.grid_dim, config.block_dim).with_shared_memory(config.shared_mem_bytes)
    }
}
