//! The types that can be passed to a kernel.
//!
//! Arguments are added in continuation-passing style: each one's `lend` appends it to the
//! [`ArgList`], and then calls `rest`, which adds the remaining arguments and finally enqueues the
//! launch. So every argument's stack frame is still alive during the launch, and can hold a guard
//! until afterwards, as cudarc's slices need to.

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
/// | an `Option` of a reference or a view from the two rows above | the pointer, or null for `None` |
/// | a [`StopToken`](crate::StopToken) or a [`Sender<T>`](crate::Sender) | the type of that name in `<cuda_await.cuh>` |
/// | `&` or `&mut` of cudarc's `CudaSlice` and its views | `const T*` or `T*` |
///
/// A launch that takes a cudarc slice waits for earlier work on that slice's own stream, and later
/// work on that stream waits for the launch.
///
/// # Examples
///
/// ```
/// use cuda_await::LaunchConfig;
///
/// const SOURCE: &str = r#"
///     extern "C" __global__ void scale(const float *x, float by, float *y) {
///         y[threadIdx.x] = x[threadIdx.x] * by;
///     }"#;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("scale", |launch| {
/// #     let (x, by) = (launch.slice::<f32>(0)?, launch.value::<f32>(1)?);
/// #     Ok(launch.slice_mut::<f32>(2)?.iter_mut().zip(x).for_each(|(y, x)| *y = x * by))
/// # });
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let scale = gpu.compile(SOURCE).await?.kernel("scale")?;
/// let x = queue.upload(&[1.0_f32, 2.0]).await?;
/// let mut y = queue.alloc_zeroed::<f32>(2).await?;
///
/// // SAFETY: the arguments match the kernel's, and there is one thread for each element.
/// queue.run(|s| unsafe { s.launch(&scale, LaunchConfig::new(1, 2), (&x, 3.0_f32, &mut y)) }).await?;
/// assert_eq!(queue.download(&y).await?, [3.0, 6.0]);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to a kernel",
    note = "pass a buffer as `&x` or `&mut x`, a number by value, and a struct as `ByValue(x)`"
)]
pub trait Arg {
    /// Appends this argument to the list, and runs `rest` while the argument is still borrowed.
    #[doc(hidden)]
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()>;
}

/// The whole argument list of a kernel: a tuple of up to 32 [`Arg`]s.
///
/// Write a single argument as `(x,)`, and none as `()`. For a list that is built at run time, use
/// [`DynArgs`](crate::DynArgs). This trait is sealed.
///
/// # Examples
///
/// ```
/// use cuda_await::{Args, Kernel, LaunchConfig, Queue, Result};
///
/// /// # Safety
/// ///
/// /// `args` must match the kernel's parameters.
/// async unsafe fn run_once(queue: &Queue, kernel: &Kernel, args: impl Args) -> Result<()> {
///     queue.run(|s| unsafe { s.launch(kernel, LaunchConfig::new(1, 1), args) }).await
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("set", |launch| Ok(launch.slice_mut::<i32>(0)?[0] = launch.value(1)?));
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # let set = gpu.compile("__global__ void set(int *x, int to) { *x = to; }").await?.kernel("set")?;
/// let mut x = queue.alloc_zeroed::<i32>(1).await?;
/// // SAFETY: the kernel is `set(int *x, int to)`.
/// unsafe { run_once(&queue, &set, (&mut x, 7)) }.await?;
/// assert_eq!(queue.download(&x).await?, [7]);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of kernel arguments",
    note = "write one argument as `(x,)`, and none as `()`"
)]
pub trait Args {
    #[doc(hidden)]
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()>;
}

/// Passes a struct or an array to a kernel by value.
///
/// The value's bytes are copied as they are, so its layout must match that of the kernel's
/// parameter. Give a struct `#[repr(C)]`, and derive [`Pod`] for it.
///
/// # Examples
///
/// ```
/// use cuda_await::{ByValue, LaunchConfig};
///
/// const SOURCE: &str = r#"
///     struct Size { unsigned width, height; };
///     extern "C" __global__ void area(Size size, unsigned *out) { *out = size.width * size.height; }"#;
///
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Size {
///     width: u32,
///     height: u32,
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("area", |launch| {
/// #     let size = launch.value::<Size>(0)?;
/// #     Ok(launch.slice_mut::<u32>(1)?[0] = size.width * size.height)
/// # });
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// let area = gpu.compile(SOURCE).await?.kernel("area")?;
/// let mut out = queue.alloc_zeroed::<u32>(1).await?;
/// let size = ByValue(Size { width: 3, height: 4 });
/// // SAFETY: both `Size`s have the same layout, and the kernel writes one element.
/// queue.run(|s| unsafe { s.launch(&area, LaunchConfig::new(1, 1), (size, &mut out)) }).await?;
/// assert_eq!(queue.download(&out).await?, [12]);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

/// The continuation of a launch: it adds the remaining arguments, and then enqueues the kernel.
pub trait Rest: FnOnce(&mut ArgList<'_>) -> Result<()> {}
impl<F: FnOnce(&mut ArgList<'_>) -> Result<()>> Rest for F {}

/// The arguments that have been collected so far. It is `pub` only because `Arg` and `Args` mention
/// it, and as users cannot name it, it seals those traits.
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct ArgList<'a> {
    pub(crate) encoder: &'a Encoder,
    pub(crate) params: &'a mut Params,
    /// The module of the kernel that is being launched, or `None` if the arguments are not for a
    /// kernel. Passing a kernel a variable of its own module must not order it with that module's
    /// other kernels.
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

    /// Appends a pointer to `operand`. The submission holds the memory, and waits for work that
    /// conflicts with this use.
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

/// Lets numbers be passed without `ByValue`.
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

/// Implements `Arg` for an optional pointer, with `None` as null. `$write` says whether the pointer
/// is mutable.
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

/// Implements `Args` for a tuple and each shorter one: the first argument's continuation lends the
/// others.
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
