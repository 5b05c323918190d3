//! Buffers that operations take turns with, and what each should hold.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use cuda_await::{DeviceBuffer, HostBuffer, Target, View, ViewMut};

use super::world::World;

pub type Device = DeviceBuffer<u32>;
pub type Host = HostBuffer<u32>;

/// A buffer of `World::len` elements, all of which are `value` once the work so far is done.
///
/// An operation owns it until it puts it back. So one that is cancelled or refused halfway drops
/// the buffer, and no buffer's value is ever in doubt.
pub struct Known<B> {
    pub buffer: B,
    pub value: u32,
}

pub type Stock<B> = RefCell<Vec<Known<B>>>;

pub trait Stocked: Target<Element = u32> + Sized + 'static {
    fn stock(world: &World) -> &Stock<Self>;

    fn element(&self, index: usize) -> cuda_await::Result<View<'_, u32>>;

    /// All but the first element.
    fn tail(&mut self) -> cuda_await::Result<ViewMut<'_, u32>>;
}

impl Stocked for Device {
    fn stock(world: &World) -> &Stock<Self> {
        &world.on_device
    }

    fn element(&self, index: usize) -> cuda_await::Result<View<'_, u32>> {
        self.slice(index..=index)
    }

    fn tail(&mut self) -> cuda_await::Result<ViewMut<'_, u32>> {
        self.slice_mut(1..)
    }
}

impl Stocked for Host {
    fn stock(world: &World) -> &Stock<Self> {
        &world.on_host
    }

    fn element(&self, index: usize) -> cuda_await::Result<View<'_, u32>> {
        self.slice(index..=index)
    }

    fn tail(&mut self) -> cuda_await::Result<ViewMut<'_, u32>> {
        self.slice_mut(1..)
    }
}

/// Fails unless every element is `value`.
pub fn expect_all(elements: &[u32], value: u32) -> Result<()> {
    // Comparing slices is fast also in a debug build.
    let uniform = |last: usize| elements[0] == value && elements[1..] == elements[..last];
    ensure!(
        elements.len().checked_sub(1).is_none_or(uniform),
        "expected {value} throughout, and found (index, value) {:?}",
        elements.iter().enumerate().find(|(_, it)| **it != value)
    );
    Ok(())
}
