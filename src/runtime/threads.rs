//! Threads that run what may block, one job at a time.

use std::sync::{Arc, mpsc};

use crate::driver::Driver;
use crate::sync::contain;
use crate::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Starts a thread that is never joined. Linux shows the first 15 bytes of its name.
pub(crate) fn spawn(role: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    /// NVRTC and the driver's compiler recurse as deeply as the code nests, by 1.6 KiB for each
    /// `else if`, and an overflow aborts the process. Only the pages that they touch take memory.
    const COMPILER_STACK: usize = 256 << 20;
    let mut builder = std::thread::Builder::new().name(format!("gpu-{role}"));
    if matches!(role, "compiler" | "loader") {
        builder = builder.stack_size(COMPILER_STACK);
    }
    match builder.spawn(body) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::other(error).during(format_args!("starting the {role} thread"))),
    }
}

/// A thread with the context bound. It ends once this is dropped and its jobs are done.
pub(crate) struct JobThread(mpsc::Sender<Job>);

impl JobThread {
    pub(crate) fn start(role: &str, driver: Arc<dyn Driver>) -> Result<Self> {
        let (thread, jobs) = Self::unstarted();
        spawn(role, move || {
            for job in jobs {
                driver.in_background(|| contain(job));
            }
        })?;
        Ok(thread)
    }

    pub(crate) fn unstarted() -> (Self, mpsc::Receiver<Job>) {
        let (sender, jobs) = mpsc::channel();
        (Self(sender), jobs)
    }

    pub(super) fn send(&self, job: Job) {
        // The thread outlives every sender.
        let _ = self.0.send(job);
    }
}
