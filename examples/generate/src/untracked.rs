//! For the benchmark alone: a `Submission` that turns each buffer into a bare address, which the
//! crate neither orders nor keeps alive.

use std::ops::Deref;

use bytemuck::Pod;
use cuda_await::{
    ByValue, DeviceBuffer, DynArgs, Error, Kernel, LaunchConfig, Result, Submission, View, ViewMut,
};

pub struct Untracked<'a>(pub &'a Submission);

impl Deref for Untracked<'_> {
    type Target = Submission;

    fn deref(&self) -> &Submission {
        self.0
    }
}

impl Untracked<'_> {
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl Bare,
    ) -> Result<()> {
        let mut list = DynArgs::new();
        args.push(&mut list);
        // SAFETY: the caller's promise. The lanes never free their buffers.
        unsafe { self.0.launch(kernel, config, list) }
    }

    pub unsafe fn call<A: Pod, B: Pod, C: Pod, D: Pod>(
        &self,
        _name: &str,
        (a, b, c, d, k): (
            &View<A>,
            &DeviceBuffer<B>,
            &mut ViewMut<C>,
            &mut DeviceBuffer<D>,
            i32,
        ),
        call: impl FnOnce((Address, Address, Address, Address, i32)) -> anyhow::Result<()>,
    ) -> Result<()> {
        let [a, b, c, d] = [a.address(), b.address(), c.address(), d.address()].map(Address);
        call((a, b, c, d, k)).map_err(Error::other)
    }
}

pub struct Address(u64);

impl Address {
    pub fn device_ptr<S>(&self, _stream: S) -> (u64,) {
        (self.0,)
    }

    pub fn device_ptr_mut<S>(&mut self, _stream: S) -> (u64,) {
        (self.0,)
    }
}

pub trait Bare {
    fn push(self, list: &mut DynArgs);
}

macro_rules! bare {
    ($(impl[$($generics:tt)*] $type:ty => $value:expr;)*) => {$(
        impl<$($generics)*> Bare for $type {
            fn push(self, list: &mut DynArgs) {
                list.push($value(self));
            }
        }
    )*};
}
bare! {
    impl[] u32 => u32::from;
    impl[] f32 => f32::from;
    impl[T: Pod] ByValue<T> => |it| it;
    impl[T: Pod] &DeviceBuffer<T> => |it: Self| it.address();
    impl[T: Pod] &mut DeviceBuffer<T> => |it: Self| it.address();
    impl[T: Pod] Option<&DeviceBuffer<T>> => |it: Self| it.map_or(0, DeviceBuffer::address);
    impl[T: Pod] View<'_, T> => |it: Self| it.address();
    impl[T: Pod] ViewMut<'_, T> => |it: Self| it.address();
    impl[T: Pod] &ViewMut<'_, T> => |it: Self| it.address();
    impl[T: Pod] &mut ViewMut<'_, T> => |it: Self| it.address();
}

macro_rules! tuples {
    ($(($($name:ident)*))*) => {$(
        #[allow(non_snake_case)]
        impl<$($name: Bare),*> Bare for ($($name,)*) {
            fn push(self, list: &mut DynArgs) {
                let ($($name,)*) = self;
                $($name.push(list);)*
            }
        }
    )*};
}
tuples!((A B C D) (A B C D E) (A B C D E F) (A B C D E F G H));
