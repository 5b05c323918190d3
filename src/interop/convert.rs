//! Conversions from cudarc's plain types.

use cudarc::driver::DriverError;
use cudarc::nvrtc::CompileError;

use crate::{Error, ErrorKind, LaunchConfig};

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
