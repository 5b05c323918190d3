//! The end of a channel that kernels are given.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::shared::Channel;
use crate::driver::Extent;
use crate::kernel::{ArgList, Rest};
use crate::runtime::Engine;
use crate::timeline::{Access, Point, Resource};
use crate::track::{Marks, Tracked, Use};
use crate::{Arg, Error, Result};

/// The kernel argument of a [channel](crate::Gpu::channel). Pass it by value or by reference.
///
/// The kernel takes a `cuda_await::Sender<T>`, from `<cuda_await.cuh>`. Kernels on several queues
/// may send at once. Cloning is cheap. The stream ends once all clones are gone, and all work and
/// graphs that were given one.
pub struct Sender<T>(Arc<Sending>, PhantomData<fn(T)>);

/// All that could still send shares this.
struct Sending(Arc<Channel>);

impl<T> Sender<T> {
    pub(super) fn new(channel: Arc<Channel>) -> Self {
        Self(Arc::new(Sending(channel)), PhantomData)
    }
}

impl<T: Pod> Arg for &Sender<T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        let channel = &self.0.0;
        let ring = &self.0.0.ring;
        to.encoder.require_own(channel.engine(), "sender")?;
        to.encoder.track(Arc::clone(&self.0) as _, Use::Read)?;
        // This waits for the state to be zeroed. Kernels change it only with atomics.
        to.encoder.track(Arc::clone(&ring.state) as _, Use::Read)?;
        let cells = Extent {
            unordered: true,
            ..Extent::new(ring.pinned.address(), ring.pinned.bytes(), true)
        };
        to.params.push_pointing(&ring.layout, cells);
        rest(to)
    }
}

impl<T: Pod> Arg for Sender<T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        (&self).lend(to, rest)
    }
}

impl Resource for Sending {
    fn depend_on(&self, sources: &[Point], _: Access) {
        self.0.marks.add_sources(sources);
    }

    fn leak(&self, engine: &Engine, cause: &Error, access: Access) {
        self.0.marks.set_leaked(cause, access);
        self.0.ring.pinned.leak(engine, cause, access);
    }
}

impl Tracked for Sending {
    fn marks(&self) -> &Marks {
        &self.0.marks
    }

    fn held_by(&self, _: &Arc<Engine>) {
        self.0.work_began();
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.senders_gone();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), PhantomData)
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}
