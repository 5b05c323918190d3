//! Shared ownership of a green context, which confines a partition's kernels to some of the
//! multiprocessors.

use crate::driver::GreenContext;

type Destroy = Box<dyn FnOnce(GreenContext) + Send + Sync>;

/// A green context that lives as long as its partition, or any stream or graph that was made in it.
pub(crate) struct SharedGreen(Option<(GreenContext, Destroy)>);

impl SharedGreen {
    /// Wraps `green`. `destroy` runs on whichever thread drops the last reference, so it must not
    /// block.
    pub(crate) fn new(
        green: GreenContext,
        destroy: impl FnOnce(GreenContext) + Send + Sync + 'static,
    ) -> Self {
        Self(Some((green, Box::new(destroy))))
    }

    pub(crate) fn get(&self) -> &GreenContext {
        &self.0.as_ref().expect("it is not dropped").0
    }
}

impl Drop for SharedGreen {
    fn drop(&mut self) {
        if let Some((green, destroy)) = self.0.take() {
            destroy(green);
        }
    }
}
