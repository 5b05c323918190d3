//! Reads just enough of PTX to know its kernels.

use super::{Declaration, refuse};
use crate::Result;

fn is_name(character: char) -> bool {
    character.is_alphanumeric() || "_$%".contains(character)
}

/// Blanks comments and quoted text, and checks that braces match.
fn code_of(text: &str) -> Result<String> {
    let mut code = String::new();
    let mut rest = text;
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
        return Err(refuse("the PTX has unmatched braces"));
    }
    Ok(code)
}

/// Returns the kernels of PTX, or `None` if the image is a binary.
pub(crate) fn declarations(image: &[u8]) -> Result<Option<Vec<Declaration>>> {
    let text = std::ffi::CStr::from_bytes_with_nul(image).map(|text| text.to_str());
    let Ok(Ok(text)) = text else {
        return Ok(None);
    };
    let code = code_of(text)?;
    if !code.trim_start().starts_with(".version") {
        return Err(refuse("the PTX does not start with .version"));
    }
    let entries = code.split(".entry").skip(1).map(str::trim_start);
    entries.map(declaration).collect::<Result<_>>().map(Some)
}

/// Reads one kernel, from the text that follows its `.entry`.
fn declaration(entry: &str) -> Result<Declaration> {
    let (name, rest) = entry.split_at(entry.find(|c| !is_name(c)).unwrap_or(entry.len()));
    let list = rest.trim_start().strip_prefix('(');
    let list = list.and_then(|list| list.split_once(')')).unzip().0;
    let sizes = list.unwrap_or_default().trim().split_terminator(',');
    let sizes: Option<_> = sizes.map(size_of_param).collect();
    let sizes = sizes.ok_or_else(|| refuse(format!("the PTX has a bad parameter in {name:?}")))?;
    // A kernel's local arrays are declared like parameters, as `.local .align 4 .b8 x[2048];`.
    let body = rest.split(".func").next().unwrap_or_default();
    let locals = body
        .split(';')
        .filter_map(|line| line.split_once(".local "));
    let locals = locals.filter(|(before, _)| !before.ends_with(is_name));
    Ok(Declaration {
        name: name.into(),
        param_sizes: Some(sizes),
        stack_bytes: locals.filter_map(|(_, local)| size_of_param(local)).sum(),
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
