//! A result that is borrowed straight from pinned memory.

use bytemuck::Pod;

use super::deliver::{Deliver, Done, Visit};
use crate::{HostBuffer, Result};

/// A payload that delivers downloaded elements as a slice of a [`HostBuffer`].
///
/// Return it from the closure, and `.await` gives exactly the elements that were copied. It borrows
/// the buffer, so nothing can read them early. See
/// [`Submission::download`](crate::Submission::download), which makes it, for an example.
#[derive(Debug)]
pub struct Download<'a, T> {
    pub(crate) host: &'a mut HostBuffer<T>,
    pub(crate) len: usize,
}

impl<'a, T: Pod> Deliver for Download<'a, T> {
    type Output = &'a mut [T];

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.resource(&self.host.region);
    }

    fn deliver(self, _: &Done) -> Result<&'a mut [T]> {
        Ok(&mut self.host.try_write()?[..self.len])
    }
}
