//! The real device, through cudarc's raw bindings.
//!
//! cudarc's safe calls first return any error that an earlier `Drop` stored, and skip their own
//! work, so ours go through `sys`.

mod calls;
mod exit;
mod library;
mod nvrtc;
mod open;

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaStream, sys};

pub(crate) use open::Target;

use crate::{Error, Result};

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}
use call;

#[inline]
fn check(function: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::driver(function, code)),
    }
}

pub(crate) struct Cuda {
    context: ManuallyDrop<Arc<CudaContext>>,
    name: String,
    /// A pool of our own, so that the default pool's settings stay the program's.
    pool: usize,
    optional: library::Optional,
    /// Streams that we are done with, but whose cudarc view someone still holds.
    lent_streams: Mutex<Vec<Arc<CudaStream>>>,
    tracking_context: Arc<CudaContext>,
    abandoned: AtomicBool,
}

impl Cuda {
    pub(crate) fn cudarc(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// A private view of the same context in which cudarc always tracks events. A `SyncOnDrop`
    /// made from it records its event whatever the program's own setting is.
    pub(crate) fn tracking_context(&self) -> &Arc<CudaContext> {
        &self.tracking_context
    }

    /// Destroys those of our streams, `returned` among them, that nobody else can still use.
    fn reap_streams(&self, returned: Option<Arc<CudaStream>>) -> Result<()> {
        let mut lent = self
            .lent_streams
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        lent.extend(returned);
        let mut result = Ok(());
        for stream in lent.extract_if(.., |stream| Arc::get_mut(stream).is_some()) {
            // SAFETY: we created the stream, and this was its last handle.
            result = result.and(unsafe { call!(cuStreamDestroy_v2(stream.cu_stream())) });
        }
        result
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if self.abandoned.load(Ordering::Relaxed) {
            return;
        }
        (self as &dyn super::Driver).in_background(|| {
            let _ = self.reap_streams(None);
            // SAFETY: the pool is ours. The driver keeps it until its last allocation is freed.
            let _ = unsafe { call!(cuMemPoolDestroy(self.pool as _)) };
        });
        // SAFETY: this is the field's last use. Releasing the context is a driver call too.
        exit::unless_exiting(&mut || unsafe { ManuallyDrop::drop(&mut self.context) });
    }
}
