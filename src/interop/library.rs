//! A home for the handle of a library such as cuBLAS.
//!
//! A handle launches on the stream that it was made with, and making or dropping a handle stalls
//! the driver. So each handle belongs to one queue, and goes through three stages:
//!
//! 1. It is made on that queue's thread, in an exclusive section, and is put in a [`Home`].
//! 2. It is lent to closures of that queue. They take turns, so no lock guards the handle. Each
//!    submission or graph that borrows it holds the `Home`, as does each clone of the [`Library`].
//! 3. When the last of those holders is gone, no work can be using the handle. Dropping the `Home`
//!    sends the handle back to the queue's thread, which destroys it in another exclusive section.
//!
//! If work that borrowed the handle is given up, as after a fault, the handle is leaked instead.

use std::any::{Any, type_name};
use std::error::Error as StdError;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;

use crate::runtime::Engine;
use crate::sync::{Mutex, contain};
use crate::timeline::{Access, Resource};
use crate::{Error, ErrorKind, Owned, Queue, Result, Submission};

/// The handle of a library such as cuBLAS, cuFFT, cuRAND or cuDNN, from [`Queue::library`].
///
/// Closures of that queue borrow the handle with [`Submission::library`]. It lives until the last clone
/// of this value is gone, and so are all work and graphs that borrowed it. Then it is dropped in the
/// background, in an [exclusive](Queue::exclusive) section. After a fault it is leaked.
///
/// It is `Send` and `Sync` whatever the handle is, and cloning is cheap.
///
/// # Examples
///
/// ```
/// use cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t::CUBLAS_OP_N};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("gemv", |l| Ok(l.slice_mut::<f32>(2)?[0] = l.slice::<f32>(0)?.iter().zip(l.slice::<f32>(1)?).map(|(a, x)| a * x).sum()));
/// # let queue = cuda_await::Gpu::simulated(&simulator).await?.queue().await?;
/// let blas = queue.library(CudaBlas::new).await?;
///
/// // This is the first product of its shape. Later ones can go through `run`.
/// let dot = queue.exclusive(move |s| {
///     let blas = s.library(&blas)?;
///     let (a, x) = (s.upload(&[1.0_f32, 2.0])?, s.upload(&[3.0_f32, 4.0])?);
///     let mut y = s.alloc_zeroed(1)?;
///     let config = GemvConfig { trans: CUBLAS_OP_N, m: 1, n: 2, alpha: 1.0, lda: 1, incx: 1, beta: 0.0, incy: 1 };
///     // SAFETY: the operands have the sizes that `config` says.
///     unsafe { s.call("gemv", (&a, &x, &mut y), |(a, x, mut y)| blas.gemv(config, &a, &x, &mut y)) }?;
///     s.download_vec(&y)
/// });
/// assert_eq!(dot.await?, [11.0]);
/// # Ok(()) }
/// ```
pub struct Library<T> {
    home: Arc<Home>,
    /// Invariant, as the handle may have cells.
    handle: PhantomData<fn(T) -> T>,
}

/// A library's handle while a closure borrows it, from [`Submission::library`].
///
/// # Panics
///
/// The simulator makes no handle, so there dereferencing this panics. Use it only inside the closure of
/// [`Submission::call`], which the simulator does not run.
///
/// # Examples
///
/// See [`Library`].
pub struct LibraryRef<'a, T>(Option<&'a T>);

/// Owns a handle for everything that may use it, and starts its destruction when dropped.
struct Home {
    queue: Queue,
    /// `None` on the simulator, which makes no handle.
    handle: Option<Handle>,
    /// The only thread that may use the handle, or `None` if the handle is `Send`.
    only_thread: Option<ThreadId>,
    /// Set if work that may be using the handle was given up, so that the handle must not be
    /// destroyed.
    is_leaked: AtomicBool,
}

/// A handle of any type. It is leaked unless it is destroyed, which must happen on its queue's thread.
struct Handle(ManuallyDrop<Box<dyn Any>>);

// SAFETY: the box is made and destroyed on one thread. In between it is reached only through
// `Submission::library`, by one closure at a time, and from another thread only if its value is `Send`.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    fn destroy(self) {
        contain(|| drop(ManuallyDrop::into_inner(self.0)));
    }
}

/// Which threads may use a handle.
#[derive(Clone, Copy, PartialEq)]
enum Threads {
    Any,
    OnlyTheQueues,
}

impl Queue {
    /// Makes the handle of a library such as cuBLAS, on this queue's stream.
    ///
    /// `make` runs on the queue's own thread, in an [exclusive](Self::exclusive) section. So it may
    /// load kernels, allocate and synchronize, without blocking the executor. On the simulator it does
    /// not run, and [host twins](Submission::call) take the library's place.
    ///
    /// The library can launch on the stream at any time, so this queue makes no more
    /// [chains](crate::GpuBuilder::chains). To issue a whole request at once, [capture](Self::capture) it.
    ///
    /// # Errors
    ///
    /// - The error of `make`. An [`Error`] keeps its kind, and any other type is wrapped with the
    ///   kind [`Other`](ErrorKind::Other).
    /// - [`Other`](ErrorKind::Other), with the panic's message, if `make` panics. cudarc panics if a
    ///   library is not installed.
    /// - The errors of [`exclusive`](Self::exclusive), such as [`Shutdown`](ErrorKind::Shutdown) and
    ///   [`Faulted`](ErrorKind::Faulted).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the handle is not made, or is dropped again.
    ///
    /// # Examples
    ///
    /// ```
    /// use cudarc::cufft::{CudaFft, sys::cufftType::CUFFT_R2C};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let queue = cuda_await::Gpu::simulated(&Default::default()).await?.queue().await?;
    /// let (len, signals) = (1024, 16);
    /// let plan = queue.library(move |stream| CudaFft::plan_1d(len, CUFFT_R2C, signals, stream)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn library<T, E>(
        &self,
        make: impl FnOnce(Arc<CudaStream>) -> Result<T, E> + Send + 'static,
    ) -> Result<Library<T>>
    where
        T: Send + 'static,
        E: Into<Box<dyn StdError + Send + Sync>>,
    {
        Library::open(self, Threads::Any, |s| construct(s, make)).await
    }

    /// Makes the handle of a library that is not `Send`, such as cuRAND or cuDNN, on this queue's
    /// stream.
    ///
    /// The handle stays on this queue's own thread, so only the closures of
    /// [`offload`](Self::offload) and [`exclusive`](Self::exclusive) can borrow it. In all else
    /// this is like [`library`](Self::library).
    ///
    /// # Errors
    ///
    /// Fails as [`library`](Self::library) does: with the error of `make`, with
    /// [`Other`](ErrorKind::Other) if `make` panics, or with an error of
    /// [`exclusive`](Self::exclusive).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the handle is not made, or is dropped again.
    ///
    /// # Examples
    ///
    /// ```
    /// use cudarc::curand::CudaRng;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # simulator.kernel("uniform", |launch| Ok(launch.slice_mut::<f32>(0)?.fill(0.5)));
    /// # let queue = cuda_await::Gpu::simulated(&simulator).await?.queue().await?;
    /// let random = queue.local_library(|stream| CudaRng::new(7, stream)).await?;
    /// let noise = queue.offload(move |s| {
    ///     let random = s.library(&random)?;
    ///     let mut noise = s.alloc_zeroed::<f32>(1000)?;
    ///     // SAFETY: cuRAND fills the buffer, and no more.
    ///     unsafe { s.call("uniform", (&mut noise,), |(mut noise,)| random.fill_with_uniform(&mut noise)) }?;
    ///     s.download_vec(&noise)
    /// });
    /// assert!(noise.await?.iter().all(|&value| value > 0.0));
    /// # Ok(()) }
    /// ```
    pub async fn local_library<T, E>(
        &self,
        make: impl FnOnce(Arc<CudaStream>) -> Result<T, E> + Send + 'static,
    ) -> Result<Library<T>>
    where
        T: 'static,
        E: Into<Box<dyn StdError + Send + Sync>>,
    {
        Library::open(self, Threads::OnlyTheQueues, |s| construct(s, make)).await
    }
}

/// Calls a user's constructor with the queue's stream. Returns `None` on the simulator, which has
/// no stream to give it.
fn construct<T, E: Into<Box<dyn StdError + Send + Sync>>>(
    s: &Submission,
    make: impl FnOnce(Arc<CudaStream>) -> Result<T, E>,
) -> Result<Option<T>> {
    match s.stream() {
        Ok(stream) => make(Arc::clone(stream))
            .map(Some)
            .map_err(Error::from_users),
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
        Err(error) => Err(error),
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

impl<T: 'static> Library<T> {
    /// Runs `make` in an exclusive section, and gives its handle a home. `T` must be `Send` if
    /// `threads` is `Any`.
    async fn open(
        queue: &Queue,
        threads: Threads,
        make: impl FnOnce(&Submission) -> Result<Option<T>> + Send + 'static,
    ) -> Result<Self> {
        let make_home = move |s: &Submission| {
            let made = catch_unwind(AssertUnwindSafe(|| make(s))).unwrap_or_else(|panic| {
                let message = panic_message(&*panic);
                Err(Error::other(format!("its constructor panicked: {message}")))
            });
            let handle =
                made.map_err(|error| error.during(format_args!("making {}", type_name::<T>())))?;
            let home = Arc::new(Home {
                queue: s.queue.uncharged(),
                handle: handle.map(|handle| Handle(ManuallyDrop::new(Box::new(handle)))),
                only_thread: (threads == Threads::OnlyTheQueues).then(|| thread::current().id()),
                is_leaked: false.into(),
            });
            // The constructor may have launched work that uses the handle.
            s.encoder.hold(&home);
            Ok(Owned::new(home))
        };
        let home = queue.exclusive(make_home).await?;
        Ok(Self {
            home,
            handle: PhantomData,
        })
    }
}

impl Submission {
    /// Borrows a library's handle, and keeps it alive until this work is done.
    ///
    /// In a [capture](Queue::capture), the graph keeps it. For methods that take `&mut self`, make the
    /// handle a `RefCell`: a queue's closures never overlap.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the handle was made on another queue,
    /// or if it is [local](Queue::local_library) and this closure does not run on the queue's own
    /// thread. This call also sends the closure's earlier commands to the driver, so it fails if the
    /// driver refuses one of those.
    ///
    /// # Examples
    ///
    /// See [`Library`].
    pub fn library<'a, T: 'static>(&'a self, library: &Library<T>) -> Result<LibraryRef<'a, T>> {
        let home = &library.home;
        let (name, its_queue) = (type_name::<T>(), home.queue.name());
        if !Arc::ptr_eq(home.queue.timeline(), self.queue.timeline()) {
            return Err(Error::invalid(format!(
                "the {name} belongs to queue {its_queue:?}, and cannot be used on queue {:?}; make one for each queue",
                self.queue.name()
            )));
        }
        if home
            .only_thread
            .is_some_and(|only| only != thread::current().id())
        {
            return Err(Error::invalid(format!(
                "the {name} stays on the thread of queue {its_queue:?}; use it in that queue's `offload`"
            )));
        }
        self.encoder.expose()?;
        self.encoder.hold(home);
        // SAFETY: the encoder now holds the home, and lives as long as `self`.
        let home: &'a Home = unsafe { &*Arc::as_ptr(home) };
        let handle = home.handle.as_ref();
        Ok(LibraryRef(
            handle.and_then(|handle| handle.0.downcast_ref()),
        ))
    }
}

impl Resource for Home {
    fn leak(&self, engine: &Engine, _: &Error, _: Access) {
        if !self.is_leaked.swap(true, Relaxed) {
            engine.counters.leaked_values.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let Some(handle) = self.handle.take().filter(|_| !self.is_leaked.load(Relaxed)) else {
            return;
        };
        let engine = self.queue.engine();
        if let Err(error) = engine.spawn("library", destroy(self.queue.clone(), handle)) {
            engine.counters.leaked_values.fetch_add(1, Relaxed);
            engine.report(error);
        }
    }
}

/// Destroys a handle that no work uses any more.
async fn destroy(queue: Queue, handle: Handle) {
    let undestroyed = Arc::new(Mutex::new(Some(handle)));
    let shared = Arc::clone(&undestroyed);
    // Whatever the error is, `undestroyed` tells whether the closure ran.
    _ = queue
        .exclusive(move |_| {
            let handle = shared.lock().take();
            handle.into_iter().for_each(Handle::destroy);
            Ok(())
        })
        .await;
    let Some(handle) = undestroyed.lock().take() else {
        return;
    };

    // The section was refused. A shutdown empties the device itself, so once it has, pausing the queues
    // is enough. After a fault cudarc's destructors would panic, so the handle is leaked.
    let engine = queue.engine();
    let health = &engine.health;
    let is_over = || health.failure().is_some() || health.in_flight() + health.transfers() == 0;
    health.until(|| is_over().then_some(())).await;
    let gate = Arc::clone(queue.timeline().room().gate());
    let is_sent = engine.health.failure().is_none()
        && queue
            .thread()
            .and_then(|thread| engine.send(&thread, move |_| gate.paused(|| handle.destroy())))
            .is_ok();
    if !is_sent {
        engine.counters.leaked_values.fetch_add(1, Relaxed);
    }
}

impl<T> Deref for LibraryRef<'_, T> {
    type Target = T;

    #[track_caller]
    fn deref(&self) -> &T {
        self.0
            .expect("the simulator has no library handle; use it only inside `Submission::call`")
    }
}

impl<T> Clone for Library<T> {
    fn clone(&self) -> Self {
        Self {
            home: Arc::clone(&self.home),
            handle: PhantomData,
        }
    }
}

impl<T> fmt::Debug for Library<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library")
            .field("handle", &type_name::<T>())
            .field("queue", &self.home.queue.name())
            .finish()
    }
}

impl<T> fmt::Debug for LibraryRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LibraryRef")
            .field(&type_name::<T>())
            .finish()
    }
}

#[cfg(test)]
mod tests;
