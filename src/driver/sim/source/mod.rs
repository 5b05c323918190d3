//! Reads just enough of PTX and CUDA C to know their kernels.

mod condition;
mod kernels;
mod macros;
mod preprocess;
mod ptx;
mod tokens;

pub(super) use ptx::declarations;

use crate::driver::{Compiled, Program, canonical_name, mangled_prefix};
use crate::{Error, ErrorKind, Result};
use kernels::Kernels;
use preprocess::Preprocessor;

pub(crate) struct Declaration {
    pub(super) name: String,
    pub(super) param_sizes: Option<Vec<usize>>,
    pub(super) stack_bytes: usize,
}

fn refuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Compile, message)
}

/// Stands in for NVRTC: an image that names each plain kernel, and each that is asked for.
///
/// Macros and conditions are those of NVRTC 13 on a device of this `capability`. Headers are not
/// read. Where the answer may lie in one, the program most likely works on a GPU, and so:
///
/// - A condition that cannot be decided keeps every branch that might be taken. That is one on a
///   macro of CUDA's that we do not know, or on any unknown macro after a header that is not
///   CUDA's.
/// - Such a header is taken to declare any kernel that is asked for by its C++ name, and an unknown
///   macro of it in front of a kernel is taken for `extern "C"`.
pub(super) fn compile(program: &Program, capability: u32) -> Result<Compiled> {
    let mut preprocessor = Preprocessor::new(&program.options, capability)?;
    let code = preprocessor.run(&program.source.to_string_lossy())?;
    let count = |brace| code.iter().filter(|&token| token == brace).count();
    if count("{") != count("}") && !preprocessor.has_guessed {
        return Err(refuse("the CUDA C has unmatched braces"));
    }
    let kernels = Kernels::find(&code, preprocessor.has_own_header);
    let mut entries: Vec<_> = kernels.unmangled().map(String::from).collect();
    for (index, name) in kernels.mangled().enumerate() {
        entries.push(format!("{}{index}{}", mangled_prefix(&name), mangle(&name)));
    }
    let mut symbols = Vec::new();
    for name in &program.kernels {
        let expression = preprocessor.run(name)?;
        let is_kernel = kernels.has(&expression);
        if !is_kernel && kernels.has_variable(&expression) {
            symbols.push(name.trim_start_matches('&').into());
        } else if is_kernel || preprocessor.has_own_header {
            symbols.push(mangle(name));
            entries.push(mangle(name));
        } else {
            return Err(refuse(format!("the CUDA C declares no kernel {name:?}")));
        }
    }
    let mut image = String::from(".version 7.0\n");
    for entry in entries {
        image += &format!(".entry {entry}(?)\n");
    }
    Ok(Compiled {
        image: image.into_bytes(),
        symbols,
        mismatch: None,
    })
}

const MANGLED: &str = "_Z$";

/// Stands in for C++'s mangling: a symbol from which `twin_name` gets the name back.
fn mangle(name: &str) -> String {
    let codes = canonical_name(name)
        .chars()
        .map(|it| format!("{}_", u32::from(it)))
        .collect::<String>();
    format!("{MANGLED}{codes}")
}

/// The name that a test gives the twin of `symbol`.
pub(super) fn twin_name(symbol: &str) -> String {
    let decode = |code: &str| char::from_u32(code.parse().ok()?);
    let codes = symbol
        .split_once(MANGLED)
        .map(|(_, codes)| codes.split('_'));
    codes.map_or_else(
        || canonical_name(symbol),
        |codes| codes.filter_map(decode).collect(),
    )
}
