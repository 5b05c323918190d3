//! A list of arguments that is built at run time.

use std::fmt;

use super::args::{Arg, ArgList, Args, Rest};
use crate::{Error, Result};

/// Each argument takes a frame of the stack while the rest are added.
const MOST_ARGS: usize = 1024;

type Lend<'a> = Box<
    dyn FnOnce(&mut ArgList<'_>, &mut dyn FnMut(&mut ArgList<'_>) -> Result<()>) -> Result<()> + 'a,
>;

/// Up to 1,024 [`Arg`]s whose number and types are known only at run time.
///
/// # Examples
///
/// ```
/// use cuda_await::{DeviceBuffer, DynArgs, Kernel, LaunchConfig, Result, Submission};
///
/// /// # Safety
/// ///
/// /// `kernel` takes each input, the output and its length.
/// unsafe fn fuse(
///     s: &Submission,
///     kernel: &Kernel,
///     inputs: &[DeviceBuffer<f32>],
///     output: &mut DeviceBuffer<f32>,
/// ) -> Result<()> {
///     let mut args = DynArgs::new();
///     let len = output.len();
///     args.extend(inputs);
///     args.push(output).push(len);
///     unsafe { s.launch(kernel, LaunchConfig::for_elements(len), args) }
/// }
/// ```
#[derive(Default)]
pub struct DynArgs<'a>(Vec<Lend<'a>>);

impl<'a> DynArgs<'a> {
    /// Makes an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an argument at the end.
    pub fn push(&mut self, arg: impl Arg + 'a) -> &mut Self {
        self.0.push(Box::new(|to, rest| {
            arg.lend(to, |to: &mut ArgList<'_>| rest(to))
        }));
        self
    }
}

impl<'a, A: Arg + 'a> Extend<A> for DynArgs<'a> {
    fn extend<I: IntoIterator<Item = A>>(&mut self, args: I) {
        args.into_iter().for_each(|arg| _ = self.push(arg));
    }
}

impl Args for DynArgs<'_> {
    fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
        fn lend_next(
            args: &mut std::vec::IntoIter<Lend<'_>>,
            to: &mut ArgList<'_>,
            rest: &mut Option<impl Rest>,
        ) -> Result<()> {
            match args.next() {
                Some(arg) => arg(to, &mut |to| lend_next(args, to, rest)),
                None => rest.take().map_or(Ok(()), |rest| rest(to)),
            }
        }

        if self.0.len() > MOST_ARGS {
            let message = format!(
                "a list has at most {MOST_ARGS} arguments, not {}",
                self.0.len()
            );
            return Err(Error::invalid(message));
        }
        lend_next(&mut self.0.into_iter(), to, &mut Some(rest))
    }
}

impl fmt::Debug for DynArgs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynArgs")
            .field("len", &self.0.len())
            .finish()
    }
}
