//! Reads just enough of PTX and CUDA C to know their kernels.

mod ptx;

pub(super) use ptx::declarations;

use crate::driver::{Compiled, Program, canonical_name};
use crate::{Error, ErrorKind, Result};

/// What the source tells of one kernel. Only PTX gives the sizes.
pub(crate) struct Declaration {
    pub(super) name: String,
    pub(super) param_sizes: Option<Vec<usize>>,
    pub(super) stack_bytes: usize,
}

fn refuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Compile, message)
}

/// Starts each image that [`compile`] makes.
const MARK: &str = "// Compiled by the simulator.\n";

/// Stands in for NVRTC. The image is the program's own text: its source and its options, and then
/// a line for each name that it asks for.
///
/// `is_known` says whether the test gave the simulator a twin or a variable of some name.
pub(super) fn compile(program: &Program, is_known: impl Fn(&str) -> bool) -> Result<Compiled> {
    let source = program.source.to_string_lossy();
    let text = format!("{source}\n{}\n", program.options.join("\n"));
    let symbols: Vec<_> = program.kernels.iter().map(|name| twin_name(name)).collect();
    for name in &symbols {
        if !is_known(name) && !mentions(&text, name) {
            return Err(refuse(format!("the CUDA C declares no kernel {name:?}")));
        }
    }
    Ok(Compiled {
        image: format!("{MARK}{text}{}", symbols.join("\n")).into_bytes(),
        symbols,
        mismatch: None,
    })
}

/// The text of an image, if [`compile`] made it.
pub(super) fn compiled_text(image: &[u8]) -> Option<&str> {
    let text = str::from_utf8(image).ok()?;
    text.strip_prefix(MARK)?.strip_suffix('\0')
}

/// Whether a compiled program has the kernel `name`. Macros and headers can make kernels that its
/// text does not mention, so a twin is proof enough.
pub(super) fn has_kernel(text: &str, name: &str, has_twin: bool) -> bool {
    if name.contains('<') {
        // NVRTC makes only those instances of a template that it is asked for.
        return text.lines().any(|line| line == name);
    }
    has_twin || mentions(text, name)
}

/// Whether each part of a name, such as `math` and `scale` of `math::scale<int>`, is a word of `text`.
fn mentions(text: &str, name: &str) -> bool {
    let words = text.split(|c: char| !c.is_alphanumeric() && !"_$".contains(c));
    let path = name.split_once('<').map_or(name, |(path, _)| path);
    let mut parts = path.trim_start_matches("::").split("::");
    parts.all(|part| !part.is_empty() && words.clone().any(|word| word == part))
}

/// Returns the name under which a kernel's twin is kept, which is the same for all spellings of a
/// C++ name.
pub(super) fn twin_name(name: &str) -> String {
    canonical_name(name).trim_start_matches('&').into()
}
