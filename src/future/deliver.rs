//! What a payload becomes once its work is done.
//!
//! A payload is a tree of parts, such as a tuple of buffers. A [`Visit`] walks the parts, normally
//! for two purposes. When the closure returns, the first walk has the submission hold each part and
//! mark it as in use. When the submission is done, the second walk looks in those marks for other
//! work that still uses a part. Only when it finds none does the future make a [`Done`], and call
//! `deliver`.

use std::sync::Arc;

use bytemuck::Pod;

use crate::encode::Encoder;
use crate::runtime::Engine;
use crate::timeline::{Access, Point};
use crate::track::{Marks, Region, Tracked, Use};
use crate::{DeviceBuffer, Error, HostBuffer, Result, Slot};

/// A payload: what a closure returns, or [`Gpu::when`](crate::Gpu::when) is given.
///
/// This trait is sealed.
///
/// | The payload | `.await` gives | If the future is dropped early |
/// |---|---|---|
/// | `()`, a number or a `bool` | the same | nothing |
/// | [`Owned<T>`](crate::Owned) | `T` | it drops once, after the work, off the workers |
/// | `&T`, `&mut T` | the same | nothing: its owner must not free what the work still uses |
/// | [`RawRef`](crate::RawRef), [`RawMut`](crate::RawMut) | `&T`, `&mut T` | nothing |
/// | [`Slot<T>`] | `T` | the slot is reused after the work |
/// | [`Download`](crate::Download) | `&mut [T]` | the buffer stays busy until the work is done |
/// | [`DownloadVec`](crate::DownloadVec) | `Vec<T>` | nothing |
/// | [`DeviceBuffer`], [`HostBuffer`] | itself | it returns to its pool after the work |
/// | [`Timing`](crate::Timing) | a `Duration` | nothing |
/// | a tuple, array, `Vec` or `Option` of these | the same shape | each as above |
///
/// A payload remembers all work that it was given to, and is delivered only after all of it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a payload",
    note = "wrap a value of your own as `Owned::new(value)`"
)]
/// A *payload*: a value that a closure returns, and that `.await` turns into a result once the work
/// is done.
///
/// [`Gpu::when`](crate::Gpu::when) takes a payload too. This trait is sealed. To return a value of
/// any other type, wrap it in an [`Owned`](crate::Owned).
///
/// | The payload | `.await` gives | If the future is dropped early |
/// |---|---|---|
/// | `()`, a number or a `bool` | the value | nothing happens |
/// | [`Owned<T>`](crate::Owned) | `T` | the value is dropped after the work, on a background thread |
/// | `&T`, `&mut T` | the reference | the borrow ends, so the owner must not free what the work still uses |
/// | [`RawRef`](crate::RawRef), [`RawMut`](crate::RawMut) | `&T`, `&mut T` | nothing happens |
/// | [`Slot<T>`] | `T` | the slot is reused after the work |
/// | [`Download`](crate::Download) | `&mut [T]` | the buffer stays busy until the work is done |
/// | [`DownloadVec`](crate::DownloadVec) | `Vec<T>` | the elements are discarded |
/// | [`DeviceBuffer`], [`HostBuffer`] | the buffer | the buffer returns to its pool after the work |
/// | [`Timing`](crate::Timing) | a `Duration` | nothing happens |
/// | a tuple, array, `Vec` or `Option` of these | the same shape | each part as above |
///
/// A payload may be given to several submissions, as with
/// [`Submission::chain`](crate::Submission::chain). It is then delivered only after all of them are
/// done.
///
/// # Examples
///
/// ```
/// use cuda_await::Owned;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let work = queue.run(|s| {
///     let x = s.upload(&[1, 2])?;
///     Ok((s.download_vec(&x)?, x, Owned::new("request 7")))
/// });
/// let (values, buffer, name) = work.await?;
/// assert_eq!((values, buffer.len(), name), (vec![1, 2], 2, "request 7"));
/// # Ok(()) }
/// ```
pub trait Deliver: Sized {
    /// What `.await` gives.
    type Output;

    #[doc(hidden)]
    fn visit(&mut self, visit: &mut Visit<'_>);

    #[doc(hidden)]
    fn deliver(self, done: &Done) -> Result<Self::Output>;
}

/// Proof that no unfinished work uses a payload. Only this folder can make one, so users cannot
/// call `deliver` early.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Done(pub(super) ());

/// One pass over the parts of a payload.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Visit<'a>(Purpose<'a>);

/// What a [`Visit`] does with each part.
enum Purpose<'a> {
    /// Has this submission hold the part, and marks the part as in use by it.
    Attach(&'a Encoder),
    /// Stores the first unfinished work that uses a part, or the first error.
    FindBlocker(&'a mut Result<Option<Point>>),
    /// Keeps the part for ever, because of this error.
    Leak(&'a Engine, &'a Error),
}

impl Visit<'_> {
    /// Has the submission hold and mark every part of `payload`.
    pub(crate) fn attach(payload: &mut impl Deliver, encoder: &Encoder) {
        payload.visit(&mut Visit(Purpose::Attach(encoder)));
    }

    /// Keeps `payload` for good, as work that cannot be tracked may be using it.
    pub(crate) fn leak(mut payload: impl Deliver, engine: &Engine, cause: &Error) {
        payload.visit(&mut Visit(Purpose::Leak(engine, cause)));
    }

    /// Returns some unfinished work that uses `payload`, or `None` if the payload can be delivered.
    pub(super) fn blocker(payload: &mut impl Deliver) -> Result<Option<Point>> {
        let mut found = Ok(None);
        payload.visit(&mut Visit(Purpose::FindBlocker(&mut found)));
        found
    }

    /// Visits a part that must be kept alive while work uses it.
    pub(super) fn resource<R: Tracked + 'static>(&mut self, resource: &Arc<R>) {
        match self.0 {
            Purpose::Attach(encoder) => encoder.hold_and_mark(Arc::clone(resource) as _),
            Purpose::Leak(engine, cause) => resource.leak(engine, cause, Access::Write),
            Purpose::FindBlocker(_) => self.marks(resource.marks()),
        }
    }

    /// Visits a part that has marks, but nothing to keep alive.
    pub(crate) fn marks(&mut self, marks: &Marks) {
        match &mut self.0 {
            Purpose::Attach(encoder) => encoder.mark(marks),
            Purpose::Leak(_, cause) => _ = marks.set_leaked(cause, Access::Write),
            Purpose::FindBlocker(found @ Ok(None)) => **found = marks.blocker(Use::Write),
            Purpose::FindBlocker(_) => {}
        }
    }
}

/// Implements `Deliver` for types that are delivered unchanged. `holding` names a field with a
/// region that the submission must hold.
macro_rules! itself {
    ($(impl[$($generics:tt)*] $type:ty $(, holding $field:ident)?;)*) => {$(
        impl<$($generics)*> Deliver for $type {
            type Output = Self;

            fn visit(&mut self, _visit: &mut Visit<'_>) {
                $(_visit.resource::<Region>(&self.$field);)?
            }

            fn deliver(self, _: &Done) -> Result<Self> {
                Ok(self)
            }
        }
    )*};
}
itself! {
    impl[T: ?Sized] &T;
    impl[T: ?Sized] &mut T;
    impl[T] DeviceBuffer<T>, holding region;
    impl[T] HostBuffer<T>, holding region;
}

macro_rules! plain {
    ($($type:ty),*) => { itself! { $(impl[] $type;)* } };
}
plain!(
    (),
    bool,
    u8,
    u16,
    u32,
    u64,
    usize,
    i8,
    i16,
    i32,
    i64,
    isize,
    f32,
    f64
);

#[cfg(feature = "half")]
plain!(half::f16, half::bf16);

impl<T: Pod> Deliver for Slot<T> {
    type Output = T;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(self.region());
    }

    fn deliver(self, _: &Done) -> Result<T> {
        let value = self.region().host_pointer::<T>(Use::Read)?;
        // SAFETY: the slot is aligned and was zeroed, and no work is writing it.
        Ok(unsafe { value.read() })
    }
}

impl<D: Deliver> Deliver for Option<D> {
    type Output = Option<D::Output>;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        self.iter_mut().for_each(|part| part.visit(visit));
    }

    fn deliver(self, done: &Done) -> Result<Self::Output> {
        self.map(|part| part.deliver(done)).transpose()
    }
}

impl<D: Deliver> Deliver for Vec<D> {
    type Output = Vec<D::Output>;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        self.iter_mut().for_each(|part| part.visit(visit));
    }

    fn deliver(self, done: &Done) -> Result<Self::Output> {
        self.into_iter().map(|part| part.deliver(done)).collect()
    }
}

impl<D: Deliver, const N: usize> Deliver for [D; N] {
    type Output = [D::Output; N];

    fn visit(&mut self, visit: &mut Visit<'_>) {
        self.iter_mut().for_each(|part| part.visit(visit));
    }

    fn deliver(self, done: &Done) -> Result<Self::Output> {
        let parts = self.map(|part| part.deliver(done));
        if let Some(error) = parts.iter().find_map(|part| part.as_ref().err()) {
            return Err(error.clone());
        }
        Ok(parts.map(|part| part.expect("no part is an error")))
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($others:ident)*) => {
        tuples!(@impl $first $($others)*);
        tuples!($($others)*);
    };
    (@impl $($part:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($part: Deliver),*> Deliver for ($($part,)*) {
            type Output = ($($part::Output,)*);

            fn visit(&mut self, visit: &mut Visit<'_>) {
                let ($($part,)*) = self;
                $($part.visit(visit);)*
            }

            fn deliver(self, done: &Done) -> Result<Self::Output> {
                let ($($part,)*) = self;
                Ok(($($part.deliver(done)?,)*))
            }
        }
    };
}
tuples!(A B C D E F G H I J K L);
