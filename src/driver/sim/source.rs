//! Reads just enough of PTX and CUDA C to know their kernels.

use crate::driver::{Compiled, Program, canonical_name};
use crate::{Error, ErrorKind, Result};

pub(super) struct Declaration {
    pub(super) name: String,
    pub(super) param_sizes: Option<Vec<usize>>,
    pub(super) stack_bytes: usize,
}

fn refuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Compile, message)
}

fn is_name(character: char) -> bool {
    character.is_alphanumeric() || "_$%".contains(character)
}

/// Blanks comments and quoted text, and checks that braces match.
fn code_of(text: &str, language: &str) -> Result<String> {
    let (mut code, mut rest) = (String::new(), text);
    while let Some(first) = rest.chars().next() {
        let closer = [("//", "\n"), ("/*", "*/"), ("\"", "\""), ("'", "'")];
        let skipped = closer.into_iter().find_map(|(open, close)| {
            let (inside, after) = rest.strip_prefix(open)?.split_once(close)?;
            (open.len() > 1 || !inside.contains('\n')).then_some(after)
        });
        code.push(if skipped.is_some() { '\n' } else { first });
        rest = skipped.unwrap_or(&rest[first.len_utf8()..]);
    }
    if code.matches('{').count() != code.matches('}').count() {
        return Err(refuse(format!("the {language} has unmatched braces")));
    }
    Ok(code)
}

/// The kernels of an image. A binary does not tell.
pub(super) fn declarations(image: &[u8]) -> Result<Option<Vec<Declaration>>> {
    let text = std::ffi::CStr::from_bytes_with_nul(image).map(|text| text.to_str());
    let Ok(Ok(text)) = text else {
        return Ok(None);
    };
    let code = code_of(text, "PTX")?;
    if !code.trim_start().starts_with(".version") {
        return Err(refuse("the PTX does not start with .version"));
    }
    let entries = code.split(".entry").skip(1).map(str::trim_start);
    entries.map(declaration).collect::<Result<_>>().map(Some)
}

fn declaration(entry: &str) -> Result<Declaration> {
    let (name, rest) = entry.split_at(entry.find(|c| !is_name(c)).unwrap_or(entry.len()));
    let list = rest.trim_start().strip_prefix('(');
    let list = list.and_then(|list| list.split_once(')')).unzip().0;
    let sizes = match list.unwrap_or_default().trim() {
        "?" => None,
        list => {
            let sizes = list.split_terminator(',').map(size_of_param);
            let unreadable = || refuse(format!("the PTX has a bad parameter in {name:?}"));
            Some(sizes.collect::<Option<_>>().ok_or_else(unreadable)?)
        }
    };
    // A kernel's local arrays are declared like parameters, as `.local .align 4 .b8 x[2048];`.
    let body = rest.split(".func").next().unwrap_or_default();
    let locals = body
        .split(';')
        .filter_map(|line| line.split_once(".local "));
    let locals = locals.filter(|(before, _)| !before.ends_with(is_name));
    Ok(Declaration {
        name: name.into(),
        param_sizes: sizes,
        stack_bytes: locals.filter_map(|(_, it)| size_of_param(it)).sum(),
    })
}

/// Reads `.param .u64 x` or `.param .align 4 .b8 x[12]`.
fn size_of_param(param: &str) -> Option<usize> {
    let bits_of = |word: &str| {
        word.strip_prefix(['u', 's', 'f', 'b'])?
            .parse::<usize>()
            .ok()
    };
    let bits = param.split(['.', ' ', '\t', '\n']).find_map(bits_of)?;
    match param.split_once('[') {
        Some((_, count)) => (bits / 8).checked_mul(count.split(']').next()?.trim().parse().ok()?),
        None => Some(bits / 8),
    }
}

/// Stands in for NVRTC: an image that names each `__global__` function. Source with no `extern "C"`
/// has only mangled names, which nobody would ask for.
pub(super) fn compile(program: &Program) -> Result<Compiled> {
    let source = &*program.source.to_string_lossy();
    let code = code_of(source, "CUDA C")?;
    let mut image = String::from(".version 7.0\n");
    let unmangled = source
        .split("extern")
        .skip(1)
        .any(|rest| rest.trim_start().starts_with("\"C\""));
    for function in code.split("__global__").skip(1).filter(|_| unmangled) {
        let mut before_each_list = function.split('(');
        let name = before_each_list.find_map(|before| {
            let name = before.trim_end().rsplit(|c| !is_name(c)).next()?;
            (!name.starts_with("__")).then_some(name)
        });
        image += &format!(".entry {}(?)\n", name.unwrap_or_default());
    }
    let symbols: Vec<_> = program.kernels.iter().map(|name| mangle(name)).collect();
    for symbol in &symbols {
        image += &format!(".entry {symbol}(?)\n");
    }
    Ok(Compiled {
        image: image.into_bytes(),
        symbols,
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
    let codes = symbol.strip_prefix(MANGLED).map(|codes| codes.split('_'));
    codes.map_or_else(
        || canonical_name(symbol),
        |codes| codes.filter_map(decode).collect(),
    )
}
