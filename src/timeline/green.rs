//! The multiprocessors that a timeline's kernels keep to.

use crate::driver::GreenContext;

type Destroy = Box<dyn FnOnce(GreenContext) + Send + Sync>;

/// A green context, which its partition, its streams and their graphs hold.
pub(crate) struct SharedGreen(Option<(GreenContext, Destroy)>);

impl SharedGreen {
    /// `destroy` does not block.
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
