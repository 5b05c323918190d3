//! A list of arguments that is built at run time.

use std::fmt;

use super::args::{Arg, ArgList, Args, Rest};
use crate::{Error, Result};

/// The longest list. Each argument keeps a stack frame while the rest are added, so this bounds the
/// recursion.
const MOST_ARGS: usize = 1024;

/// One argument's `Arg::lend`, with its type erased.
type Lend<'a> = Box<
    dyn FnOnce(&mut ArgList<'_>, &mut dyn FnMut(&mut ArgList<'_>) -> Result<()>) -> Result<()> + 'a,
>;

/// A list of kernel arguments whose number and types are known only at run time.
///
/// Pass it to [`Submission::launch`](crate::Submission::launch) in place of a tuple. It holds
/// anything that is an [`Arg`]. A launch with more than 1,024 arguments fails with
/// [`InvalidInput`](crate::ErrorKind::InvalidInput).
///
/// # Examples
///
/// ```
/// use cuda_await::{DynArgs, LaunchConfig};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # simulator.kernel("sum", |launch| {
/// #     Ok(launch.slice_mut::<i32>(2)?[0] = launch.slice::<i32>(0)?[0] + launch.slice::<i32>(1)?[0])
/// # });
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # let source = "__global__ void sum(const int *a, const int *b, int *out) { *out = *a + *b; }";
/// # let sum = gpu.compile(source).await?.kernel("sum")?;
/// let inputs = vec![queue.upload(&[1]).await?, queue.upload(&[2]).await?];
/// let mut output = queue.alloc_zeroed::<i32>(1).await?;
///
/// let work = queue.run(|s| {
///     let mut args = DynArgs::new();
///     args.extend(&inputs);
///     args.push(&mut output);
///     // SAFETY: the kernel takes a pointer for each input, and then one for the output.
///     unsafe { s.launch(&sum, LaunchConfig::new(1, 1), args) }
/// });
/// work.await?;
/// assert_eq!(queue.download(&output).await?, [3]);
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct DynArgs<'a>(Vec<Lend<'a>>);

impl<'a> DynArgs<'a> {
    /// Makes an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument, and returns the list so that calls can be chained. See [`DynArgs`] for
    /// an example.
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
        /// Lends the next argument, with the ones after it as its continuation. `rest` is in an
        /// `Option` so that it can be called once from an `FnMut`.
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
