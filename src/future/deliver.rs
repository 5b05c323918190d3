//! What a payload becomes once its work is done.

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
pub trait Deliver: Sized {
    /// What `.await` gives.
    type Output;

    #[doc(hidden)]
    fn visit(&mut self, visit: &mut Visit<'_>);

    #[doc(hidden)]
    fn deliver(self, done: &Done) -> Result<Self::Output>;
}

/// Proof that a visit found no unfinished work.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Done(pub(super) ());

/// One pass over the parts of a payload.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Visit<'a>(Purpose<'a>);

enum Purpose<'a> {
    Attach(&'a Encoder),
    FindBlocker(&'a mut Result<Option<Point>>),
    Leak(&'a Engine, &'a Error),
}

impl Visit<'_> {
    /// Has the submission hold all of `payload`.
    pub(crate) fn attach(payload: &mut impl Deliver, encoder: &Encoder) {
        payload.visit(&mut Visit(Purpose::Attach(encoder)));
    }

    /// Keeps `payload` for good, as work that cannot be tracked may be using it.
    pub(crate) fn leak(mut payload: impl Deliver, engine: &Engine, cause: &Error) {
        payload.visit(&mut Visit(Purpose::Leak(engine, cause)));
    }

    /// Work that must finish before `payload` is delivered.
    pub(super) fn blocker(payload: &mut impl Deliver) -> Result<Option<Point>> {
        let mut found = Ok(None);
        payload.visit(&mut Visit(Purpose::FindBlocker(&mut found)));
        found
    }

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

/// Implements a payload that is delivered as it is.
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
