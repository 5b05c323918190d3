//! Calls into a library that the simulator can stand in for.

use std::error::Error as StdError;

use bytemuck::Pod;

use crate::driver::Params;
use crate::kernel::ArgList;
use crate::{
    Arg, Args, ByValue, DeviceMut, DeviceRef, Error, LaunchConfig, Result, Source, Submission,
    Target,
};

/// One operand of a [`Submission::call`].
///
/// This trait is sealed.
///
/// | Given | The closure gets |
/// |---|---|
/// | `&x`, for any [`Source`] | a [`DeviceRef`] |
/// | `&mut x`, for any [`Target`] | a [`DeviceMut`] |
/// | a number or a `bool` | the value itself |
/// | [`ByValue(value)`](ByValue) | the value |
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # simulator.kernel("fill", |launch| Ok(launch.slice_mut::<f32>(0)?.fill(launch.value(1)?)));
/// # fn fill(_: &mut cuda_await::DeviceMut<'_, f32>, _: f32) -> cuda_await::Result<()> { Ok(()) }
/// let mut x = queue.alloc_zeroed::<f32>(2).await?;
/// // `&mut x` reaches the closure as a `DeviceMut`, and the number as itself.
/// // SAFETY: the library keeps to `x`.
/// queue.run(|s| unsafe { s.call("fill", (&mut x, 0.5_f32), |(mut x, value)| fill(&mut x, value)) }).await?;
/// assert_eq!(queue.download(&x).await?, [0.5, 0.5]);
/// # Ok(()) }
/// ```
pub trait CallArg<'s>: Arg {
    /// The form in which the call's closure gets this operand.
    type Lent;

    #[doc(hidden)]
    fn lend_to_library(self, submission: &'s Submission) -> Result<Self::Lent>;
}

/// The operands of a [`Submission::call`]: a tuple of up to 16 [`CallArg`]s.
///
/// This trait is sealed. A single operand needs a trailing comma, as in `(&mut x,)`. See
/// [`CallArg`] for an example.
pub trait CallArgs<'s>: Args {
    /// The form in which the call's closure gets the operands: a tuple of the same length.
    type Lent;

    #[doc(hidden)]
    fn lend_to_library(self, submission: &'s Submission) -> Result<Self::Lent>;
}

impl Submission {
    /// Makes a call into a library such as cuBLAS, in a way that also runs on the simulator.
    ///
    /// On a GPU, `call` runs at once, with each buffer as a guard that cudarc accepts. On the
    /// simulator it never runs, and the [host twin](crate::sim::Simulator::kernel) of this `name`
    /// is launched with the operands instead. So pass the twin's sizes and scalars as operands too,
    /// and use a [library's handle](crate::Library) only inside `call`.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch): the library must keep to the operands, and write only those
    /// that are passed as `&mut`.
    ///
    /// # Errors
    ///
    /// - The closure's own error. An [`Error`] is returned as it is, and any other type is wrapped
    ///   with the kind [`Other`](crate::ErrorKind::Other).
    /// - The errors of [`device_ref`](Self::device_ref) and [`device_mut`](Self::device_mut), if an
    ///   operand cannot be lent.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) on the simulator, if `name` has no twin.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// let simulator = cuda_await::sim::Simulator::new();
    /// simulator.kernel("clear", |launch| Ok(launch.slice_mut::<f32>(0)?.fill(0.0)));
    /// let queue = cuda_await::Gpu::simulated(&simulator).await?.queue().await?;
    ///
    /// let mut x = queue.upload(&[1.0_f32, 2.0]).await?;
    /// // SAFETY: the memset keeps to `x`.
    /// queue.run(|s| unsafe {
    ///     s.call("clear", (&mut x,), |(mut x,)| Ok::<_, cuda_await::Error>(s.stream()?.memset_zeros(&mut x)?))
    /// }).await?;
    /// assert_eq!(queue.download(&x).await?, [0.0, 0.0]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn call<'s, A: CallArgs<'s>, E: Into<Box<dyn StdError + Send + Sync>>>(
        &'s self,
        name: &str,
        operands: A,
        call: impl FnOnce(A::Lent) -> Result<(), E>,
    ) -> Result<()> {
        let encoder = &self.encoder;
        let Some(twin) = encoder.engine().driver().stand_in(name) else {
            return encoder.as_one_command(|| {
                call(operands.lend_to_library(self)?).map_err(Error::from_users)
            });
        };
        // On a GPU the library would be given the stream, which ends the use of chains. Do the same
        // here, so that the queue behaves alike on both.
        encoder.expose()?;
        let config = LaunchConfig::new(1, 1);
        let params = &mut Params::new();
        // SAFETY: the submission holds the operands, and the simulator checks what a twin does.
        let launch =
            |all: &mut ArgList<'_>| unsafe { encoder.launch(name, &twin, &config, all.params) };
        operands.lend(&mut ArgList::new(encoder, params), launch)
    }
}

impl<'s, S: Source> CallArg<'s> for &'s S {
    type Lent = DeviceRef<'s, S::Element>;

    fn lend_to_library(self, submission: &'s Submission) -> Result<Self::Lent> {
        submission.device_ref(self)
    }
}

impl<'s, S: Target> CallArg<'s> for &'s mut S {
    type Lent = DeviceMut<'s, S::Element>;

    fn lend_to_library(self, submission: &'s Submission) -> Result<Self::Lent> {
        submission.device_mut(self)
    }
}

impl<T: Pod> CallArg<'_> for ByValue<T> {
    type Lent = T;

    fn lend_to_library(self, _: &Submission) -> Result<T> {
        Ok(self.0)
    }
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl CallArg<'_> for $type {
            type Lent = Self;

            fn lend_to_library(self, _: &Submission) -> Result<Self> {
                Ok(self)
            }
        }
    )*};
}
scalars!(
    bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64
);
#[cfg(feature = "half")]
scalars!(half::f16, half::bf16);

macro_rules! tuples {
    ($($first:ident $($others:ident)*)?) => {
        impl<'s, $($first: CallArg<'s>, $($others: CallArg<'s>),*)?> CallArgs<'s> for ($($first, $($others,)*)?) {
            type Lent = ($($first::Lent, $($others::Lent,)*)?);

            #[allow(non_snake_case)]
            fn lend_to_library(self, _submission: &'s Submission) -> Result<Self::Lent> {
                let ($($first, $($others,)*)?) = self;
                Ok(($($first.lend_to_library(_submission)?, $($others.lend_to_library(_submission)?,)*)?))
            }
        }
        $(tuples!($($others)*);)?
    };
}
tuples!(A B C D E F G H I J K L M N O P);
