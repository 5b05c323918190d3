//! A `CUtensorMap` as a kernel's argument.

use crate::driver::TypeTag;
use crate::kernel::{ArgList, Rest};
use crate::{Arg, Result};

/// cudarc's bindings for CUDA 11 lack the type, and an unresolved import would bury the message that
/// refuses them. The glob import below shadows this stand-in whenever the real type exists.
#[allow(dead_code, reason = "it is used only in a build that is refused")]
struct CUtensorMap {
    opaque: [u64; 16],
}

const _: () = {
    #[allow(unused_imports, reason = "CUDA 11's bindings have nothing to import")]
    use cudarc::driver::sys::*;

    /// Passes a tensor map to a kernel by value.
    ///
    /// The map keeps no memory alive and orders nothing, so pass its buffer to the kernel too. A host
    /// twin reads the map as a `[u64; 16]`.
    impl Arg for CUtensorMap {
        fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
            let tag = TypeTag {
                align: align_of::<Self>(),
                ..TypeTag::of::<[u64; 16]>()
            };
            to.params.push(bytemuck::bytes_of(&self.opaque), tag, None);
            rest(to)
        }
    }
};
