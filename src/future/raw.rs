//! Payloads made from raw pointers. No reference is formed until the work is done.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::deliver::{Deliver, Done, Visit};
use crate::track::Marks;
use crate::{Owned, Result};

/// An owning raw pointer, which calls a deleter of your choice when it is dropped.
///
/// It dereferences to the value, like a `Box`. See [`Owned::from_raw`], whose payload delivers it,
/// for an example.
pub struct RawBox<T: ?Sized> {
    pointer: NonNull<T>,
    /// Taken only by `drop`.
    deleter: Option<Deleter<T>>,
}

type Deleter<T> = Box<dyn FnOnce(NonNull<T>) + Send>;

// SAFETY: it owns the value as a box would, and the deleter is `Send`.
unsafe impl<T: ?Sized + Send> Send for RawBox<T> {}
// SAFETY: a shared reference reaches only the value.
unsafe impl<T: ?Sized + Sync> Sync for RawBox<T> {}

impl<T: ?Sized + Send + 'static> Owned<RawBox<T>> {
    /// Makes a payload of a raw pointer and the function that frees it.
    ///
    /// Use it for memory from a C library. `.await` gives a [`RawBox`], and no reference to the
    /// value is formed before then. The deleter runs once, and not before the work is done.
    ///
    /// # Safety
    ///
    /// If the [`RawBox`] is dereferenced, then from the end of the work until the deleter runs
    /// `pointer` must point to a valid `T` on the host that nothing else uses.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Owned;
    /// use std::ptr::NonNull;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let pointer = NonNull::from(Box::leak(Box::new(7_u32)));
    /// // SAFETY: the pointer came from a box, and only the deleter frees it.
    /// let payload = unsafe { Owned::from_raw(pointer, |p| drop(Box::from_raw(p.as_ptr()))) };
    /// let value = queue.run(|_| Ok(payload)).await?;
    /// assert_eq!(*value, 7);
    /// # Ok(()) }
    /// ```
    pub unsafe fn from_raw(
        pointer: NonNull<T>,
        deleter: impl FnOnce(NonNull<T>) + Send + 'static,
    ) -> Self {
        let deleter = Some(Box::new(deleter) as Deleter<T>);
        Self::new(RawBox { pointer, deleter })
    }
}

impl<T: ?Sized> RawBox<T> {
    /// Returns the pointer, without forming a reference to the value.
    ///
    /// Call it as `RawBox::as_ptr(&raw)`. It is not a method, so that it cannot hide a method of
    /// `T`.
    pub fn as_ptr(this: &Self) -> NonNull<T> {
        this.pointer
    }
}

impl<T: ?Sized> Deref for RawBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the promise of `from_raw`.
        unsafe { self.pointer.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for RawBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the promise of `from_raw`.
        unsafe { self.pointer.as_mut() }
    }
}

impl<T: ?Sized> Drop for RawBox<T> {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter.take() {
            deleter(self.pointer);
        }
    }
}

impl<T: ?Sized> fmt::Debug for RawBox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawBox").field(&self.pointer).finish()
    }
}

/// Defines a payload that turns a pointer into `$reference` with the `NonNull` method `$form`.
/// `$others` is what other code must not do to the value, for the safety section.
macro_rules! raw_reference {
    ($name:ident, $reference:ty, $form:ident, $summary:literal, $others:literal) => {
        #[doc = $summary]
        ///
        /// Use it for host memory that the device writes, to which no reference may exist while the
        /// work runs. It allocates nothing, and never frees what it points to.
        ///
        /// # Examples
        ///
        /// ```
        #[doc = concat!("use cuda_await::", stringify!($name), ";")]
        /// use std::ptr::NonNull;
        ///
        /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
        /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
        /// let mut result = 7_u32;
        /// // SAFETY: `result` outlives the reference, and nothing else uses it meanwhile.
        #[doc = concat!(
            "let payload = unsafe { ", stringify!($name), "::new(NonNull::from(&mut result)) };"
        )]
        /// assert_eq!(*gpu.run(|_| Ok(payload)).await?, 7);
        /// # Ok(()) }
        /// ```
        pub struct $name<'a, T: ?Sized> {
            pointer: NonNull<T>,
            marks: Marks,
            reference: PhantomData<$reference>,
        }

        // SAFETY: the payload gives only the reference, so it may be sent wherever that may.
        unsafe impl<'a, T: ?Sized> Send for $name<'a, T> where $reference: Send {}
        // SAFETY: a shared reference to it gives no access to the value.
        unsafe impl<T: ?Sized> Sync for $name<'_, T> {}

        impl<T: ?Sized> $name<'_, T> {
            /// Makes a payload of `pointer`, without forming a reference yet.
            ///
            /// # Safety
            ///
            /// From the end of the work, and for the rest of the lifetime, `pointer` must point to
            #[doc = concat!("a valid `T` on the host that nothing else ", $others, ".")]
            pub unsafe fn new(pointer: NonNull<T>) -> Self {
                Self {
                    pointer,
                    marks: Marks::new(),
                    reference: PhantomData,
                }
            }
        }

        impl<'a, T: ?Sized> Deliver for $name<'a, T> {
            type Output = $reference;

            fn visit(&mut self, visit: &mut Visit<'_>) {
                visit.marks(&self.marks);
            }

            fn deliver(self, _: &Done) -> Result<$reference> {
                // SAFETY: the promise of `new`, now that the work is done.
                Ok(unsafe { { self.pointer }.$form() })
            }
        }

        impl<T: ?Sized> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name))
                    .field(&self.pointer)
                    .finish()
            }
        }
    };
}
raw_reference!(
    RawRef,
    &'a T,
    as_ref,
    "A payload that becomes `&'a T` once the work is done.",
    "writes"
);
raw_reference!(
    RawMut,
    &'a mut T,
    as_mut,
    "A payload that becomes `&'a mut T` once the work is done.",
    "uses"
);
