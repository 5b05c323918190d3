//! What can be passed to a kernel.

use bytemuck::Pod;

use crate::driver::{Extent, Params, TypeTag};
use crate::encode::{Encoder, Operand};
use crate::track::{Tracked, Use};
use crate::{Result, Source, Target, View, ViewMut};

/// One argument of a kernel.
///
/// This trait is sealed.
///
/// | Rust | The kernel sees |
/// |---|---|
/// | an integer, a float, a `bool`, or the `half` feature's `f16` or `bf16` | the value |
/// | [`ByValue(value)`](ByValue), for a struct or an array | the value |
/// | cudarc's `CUtensorMap` | `const __grid_constant__ CUtensorMap` |
/// | `&x`, for any [`Source`], or a [`View`] | `const T*` |
/// | `&mut x`, for any [`Target`], or a [`ViewMut`] | `T*` |
/// | an `Option` of any of those two | the same, or a null pointer |
/// | a [`StopToken`](crate::StopToken) or a [`Sender<T>`](crate::Sender) | the same from `<cuda_await.cuh>` |
/// | `&` or `&mut` of cudarc's `CudaSlice` and its views | `const T*` or `T*` |
///
/// The launch is ordered with a cudarc slice's own stream, before and after.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to a kernel",
    note = "pass a buffer as `&x` or `&mut x`, a number by value, and a struct as `ByValue(x)`"
)]
pub trait Arg {
    /// Adds this argument, and runs `rest` while it is lent.
    #[doc(hidden)]
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()>;
}

/// A tuple of up to 32 [`Arg`]s. One argument is written `(x,)`. For a list that is built at run
/// time, see [`DynArgs`](crate::DynArgs).
///
/// This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of kernel arguments",
    note = "write one argument as `(x,)`, and none as `()`"
)]
pub trait Args {
    #[doc(hidden)]
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()>;
}

/// Passes a struct or an array to a kernel by value. Its layout must match the kernel's.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

/// What remains of a launch: the other arguments, and then enqueueing it.
pub trait Rest: FnOnce(&mut ArgList<'_>) -> Result<()> {}
impl<F: FnOnce(&mut ArgList<'_>) -> Result<()>> Rest for F {}

#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct ArgList<'a> {
    pub(crate) encoder: &'a Encoder,
    pub(crate) params: &'a mut Params,
    /// That of the kernel, if these are a kernel's.
    pub(crate) module: Option<&'a dyn Tracked>,
}

impl<'a> ArgList<'a> {
    pub(crate) fn new(encoder: &'a Encoder, params: &'a mut Params) -> Self {
        Self {
            encoder,
            params,
            module: None,
        }
    }

    fn memory<T: 'static>(&mut self, operand: Operand<'_>, how: Use) -> Result<()> {
        let extent = self.encoder.claim_argument(operand, how, self.module)?;
        let address = extent.start.to_ne_bytes();
        let tag = TypeTag::of::<T>();
        self.params.push(&address, tag, Some(extent));
        Ok(())
    }
}

impl<T: Pod> Arg for ByValue<T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        let bytes = bytemuck::bytes_of(&self.0);
        to.params.push(bytes, TypeTag::of::<T>(), None);
        rest(to)
    }
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Arg for $type {
            fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
                ByValue(self).lend(to, rest)
            }
        }
    )*};
}
scalars!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);

#[cfg(feature = "half")]
scalars!(half::f16, half::bf16);

macro_rules! nullable {
    ($(impl[$($generics:tt)*] $type:ty, $element:ty, $write:literal;)*) => {$(
        impl<$($generics)*> Arg for Option<$type> {
            fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
                if let Some(pointer) = self {
                    return pointer.lend(to, rest);
                }
                let nothing = Some(Extent::new(0, 0, $write));
                to.params.push(&[0; 8], TypeTag::of::<$element>(), nothing);
                rest(to)
            }
        }
    )*};
}
nullable! {
    impl[S: Source] &S, S::Element, false;
    impl[S: Target] &mut S, S::Element, true;
    impl[T: Pod] View<'_, T>, T, false;
    impl[T: Pod] ViewMut<'_, T>, T, true;
}

impl Arg for bool {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        to.params.push(&[self.into()], TypeTag::of::<Self>(), None);
        rest(to)
    }
}

impl<S: Source> Arg for &S {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        to.memory::<S::Element>(self.operand(), Use::Read)?;
        rest(to)
    }
}

impl<S: Target> Arg for &mut S {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        to.memory::<S::Element>(self.operand(), Use::Update)?;
        rest(to)
    }
}

impl<T: Pod> Arg for View<'_, T> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        (&self).lend(to, rest)
    }
}

impl<T: Pod> Arg for ViewMut<'_, T> {
    fn lend(mut self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        (&mut self).lend(to, rest)
    }
}

impl Args for () {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        rest(to)
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($others:ident)*) => {
        impl<$first: Arg, $($others: Arg),*> Args for ($first, $($others,)*) {
            #[allow(non_snake_case)]
            fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
                let ($first, $($others,)*) = self;
                $first.lend(to, |to: &mut ArgList<'_>| ($($others,)*).lend(to, rest))
            }
        }
        tuples!($($others)*);
    };
}
tuples!(A B C D E F G H I J K L M N O P Q R S T U V W X Y Z A2 B2 C2 D2 E2 F2);
