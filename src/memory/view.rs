//! Parts of buffers.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Source, Target};
use crate::encode::Operand;

/// Part of a buffer, for the device to read. It comes from `slice`.
///
/// Work that uses a view marks the whole buffer busy. To use parts apart, split the buffer.
#[derive(Clone, Copy)]
pub struct View<'a, T>(pub(super) Operand<'a>, pub(super) PhantomData<&'a [T]>);

/// Part of a buffer, for the device to read and write. It comes from `slice_mut`.
///
/// Work that uses a view marks the whole buffer busy. To use parts apart, split the buffer.
pub struct ViewMut<'a, T>(pub(super) Operand<'a>, pub(super) PhantomData<&'a mut [T]>);

/// What all buffers and views have.
macro_rules! readable {
    ($type:ty) => {
        impl<T: bytemuck::Pod> $type {
            /// Returns the number of elements.
            pub fn len(&self) -> usize {
                self.operand().len
            }

            /// Returns whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Returns the address at which the device sees the first element, for other code.
            ///
            /// Nothing orders a use of the address, or keeps the memory alive for it. In a closure,
            /// [`Submission::device_ref`](crate::Submission::device_ref) does both.
            pub fn address(&self) -> u64 {
                let operand = self.operand();
                operand
                    .region()
                    .inspect(|region| $crate::track::Tracked::marks(&***region).set_escaped());
                operand.address()
            }

            /// Returns a view of a range of the elements, or an error if it is out of bounds.
            pub fn slice(
                &self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::View<'_, T>> {
                let part = self.operand().slice::<T>(range)?;
                Ok($crate::memory::view::View(part, std::marker::PhantomData))
            }
        }
    };
}

/// What those that can be written have too.
macro_rules! writable {
    ($type:ty) => {
        $crate::memory::view::readable!($type);

        impl<T: bytemuck::Pod> $type {
            /// Returns a writable view of a range of the elements, or an error if it is out of
            /// bounds.
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::ViewMut<'_, T>> {
                let part = Self::operand(self).slice::<T>(range)?;
                Ok($crate::memory::view::ViewMut(
                    part,
                    std::marker::PhantomData,
                ))
            }

            /// Returns writable views of the elements before `at` and of the rest, so that one
            /// command can take both. Fails if `at` is past the end.
            pub fn split_at_mut(
                &mut self,
                at: usize,
            ) -> $crate::Result<($crate::ViewMut<'_, T>, $crate::ViewMut<'_, T>)> {
                let view = |part| $crate::memory::view::ViewMut(part, std::marker::PhantomData);
                let all = Self::operand(self);
                Ok((view(all.slice::<T>(..at)?), view(all.slice::<T>(at..)?)))
            }
        }

        impl<T: bytemuck::Pod> Target for $type {}
    };
}
pub(super) use {readable, writable};

readable!(View<'_, T>);
writable!(ViewMut<'_, T>);

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<'a, T: Pod> $view<'a, T> {
            /// Turns this into a view of the same bytes, with elements of another type. Fails if
            /// they are not a whole number of `U`s, or are not aligned for them.
            pub fn cast<U: Pod>(self) -> crate::Result<$view<'a, U>> {
                Ok($view(self.0.cast::<U>()?, PhantomData))
            }
        }

        impl<T: Pod> Source for $view<'_, T> {
            type Element = T;

            fn operand(&self) -> Operand<'_> {
                self.0
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($view)).field("len", &self.0.len).finish()
            }
        }
    )*};
}
views!(View, ViewMut);
