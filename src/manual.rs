//! The manual: pages that teach, beside the reference. Start with the [guide].
//!
//! The page on testing is the module [`sim`](crate::sim). The package also has the pages as Markdown
//! in `docs/`, with the measured speed in `docs/performance.md`, and whole programs in `examples/`.

/// A module for each page. build.rs has turned the page's links to files into links to modules.
macro_rules! pages {
    ($($module:ident $file:literal,)*) => {$(
        #[doc = include_str!(concat!(env!("OUT_DIR"), "/", $file))]
        pub mod $module {}
    )*};
}

pages! {
    guide "guide.md",
    recipes "recipes.md",
    libraries "libraries.md",
    interop "interop.md",
    several_gpus "several-gpus.md",
    guarantees "guarantees.md",
    troubleshooting "troubleshooting.md",
    device_format "device-format.md",
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
