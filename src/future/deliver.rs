//! What a payload becomes once its work is done.

use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::poller::{Access, Engine, Point, Resource, Work};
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
    Attach(&'a Work),
    FindBlocker(&'a mut Result<Option<Point>>),
    Leak(&'a Engine, &'a Error),
}

/// The work that a payload with no resource was given to.
#[derive(Default)]
pub(super) struct Points {
    unfinished: SmallVec<[Point; 1]>,
    leaked: Option<Error>,
}

impl Visit<'_> {
    /// Has `work` hold all of `payload`.
    pub(crate) fn attach(payload: &mut impl Deliver, work: &Work) {
        payload.visit(&mut Visit(Purpose::Attach(work)));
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

    pub(super) fn resource(&mut self, resource: &Arc<impl Resource + 'static>) {
        match (&mut self.0, resource.marks()) {
            (Purpose::Attach(work), _) => work.hold(Arc::clone(resource) as _),
            (Purpose::FindBlocker(found @ Ok(None)), Some(marks)) => {
                **found = marks.blocker(Access::Write);
            }
            (Purpose::FindBlocker(_), _) => {}
            (Purpose::Leak(engine, cause), _) => resource.leak(engine, cause),
        }
    }

    pub(super) fn points(&mut self, points: &mut Points) {
        let Points { unfinished, leaked } = points;
        unfinished.retain(|point| !matches!(point.outcome(), Some(Ok(()))));
        match &mut self.0 {
            Purpose::Attach(work) => unfinished.push(work.point()),
            Purpose::FindBlocker(found @ Ok(None)) => {
                **found = leaked.clone().map_or(Ok(unfinished.first().cloned()), Err);
            }
            Purpose::FindBlocker(_) => {}
            Purpose::Leak(_, cause) => *leaked = Some(Error::clone(cause)),
        }
    }
}

/// Implements a payload that is delivered as it is.
macro_rules! itself {
    ($(impl[$($generics:tt)*] $type:ty $(, holding $field:ident)?;)*) => {$(
        impl<$($generics)*> Deliver for $type {
            type Output = Self;

            fn visit(&mut self, _visit: &mut Visit<'_>) {
                $(_visit.resource(&self.$field);)?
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
    impl[T] DeviceBuffer<T>, holding allocation;
    impl[T] HostBuffer<T>, holding allocation;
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

impl<T: Pod> Deliver for Slot<T> {
    type Output = T;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(self.allocation());
    }

    fn deliver(self, _: &Done) -> Result<T> {
        // SAFETY: the slot is aligned and was zeroed, and no work is using it.
        Ok(unsafe { self.allocation().host_pointer::<T>().read() })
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
