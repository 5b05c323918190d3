//! Checks a module image before the driver sees it.
//!
//! The driver takes a pointer and no length: it reads text up to a NUL, and a binary as far as its
//! headers say.

use std::ffi::CString;

use crate::{Error, ErrorKind, Result};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// PTX, a cubin or a fatbin that the driver can read without going past its end.
pub(crate) struct Image(pub(super) Vec<u8>);

impl Image {
    pub(crate) fn check(bytes: Vec<u8>) -> Result<Self> {
        let (format, end) = if bytes.starts_with(ELF_MAGIC) {
            ("cubin", elf_end(&bytes))
        } else if bytes.starts_with(FATBIN_MAGIC) {
            ("fatbin", fatbin_end(&bytes))
        } else {
            return Ok(Self(source_text(&bytes, "PTX")?.into_bytes_with_nul()));
        };
        let len = bytes.len();
        if end.is_some_and(|end| end <= len as u64) {
            return Ok(Self(bytes));
        }
        let why =
            format!("the {format} is cut short or damaged: its headers point past its {len} bytes");
        Err(Error::new(ErrorKind::Compile, why))
    }
}

/// Source text without the marks that editors and other tools leave in it.
pub(crate) fn source_text(bytes: &[u8], language: &str) -> Result<CString> {
    let refuse = |why: &str| Error::new(ErrorKind::Compile, format!("the {language} {why}"));
    let (decoded, _, _) = encoding_rs::UTF_8.decode(bytes);
    let text = decoded.trim_end_matches('\0').replace("\r\n", "\n");
    if text.trim().is_empty() {
        return Err(refuse("is empty"));
    }
    CString::new(text).map_err(|error| {
        refuse(&format!(
            "is not text: it has a NUL at byte {}",
            error.nul_position()
        ))
    })
}

/// A little-endian number of `width` bytes.
fn field(image: &[u8], at: u64, width: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(at).ok()?..)?.get(..width)?;
    let widen = |value, &byte| value << 8 | u64::from(byte);
    Some(bytes.iter().rev().fold(0, widen))
}

fn fatbin_end(image: &[u8]) -> Option<u64> {
    field(image, 6, 2)?.checked_add(field(image, 8, 8)?)
}

/// The end of an ELF64 file's header tables, and of the sections that have contents.
fn elf_end(image: &[u8]) -> Option<u64> {
    /// Other section types, NVIDIA's among them, may have a size and no bytes.
    const WITH_CONTENTS: std::ops::RangeInclusive<u64> = 1..=7;
    let field = |at, width| field(image, at, width);
    let programs_end = field(32, 8)?.checked_add(field(54, 2)? * field(56, 2)?)?;
    let (sections, entry, count) = (field(40, 8)?, field(58, 2)?, field(60, 2)?);
    let mut end = programs_end.max(sections.checked_add(entry * count)?);
    for header in (0..count).map(|index| sections + index * entry) {
        if WITH_CONTENTS.contains(&field(header.checked_add(4)?, 4)?) {
            end = end.max(field(header + 24, 8)?.checked_add(field(header + 32, 8)?)?);
        }
    }
    Some(end)
}

/// CUDA C, and how to compile it.
pub(crate) struct Program {
    pub(crate) source: CString,
    pub(crate) options: Vec<String>,
    /// The C++ names of kernels and variables to instantiate.
    pub(crate) kernels: Vec<String>,
}

pub(crate) struct Compiled {
    pub(crate) image: Vec<u8>,
    /// What the image calls each of the program's `kernels`.
    pub(crate) symbols: Vec<String>,
    /// The likely cause if the driver refuses the image, where the compiler is too new for it.
    pub(crate) mismatch: Option<String>,
}

/// A C++ name with only the spaces that it needs, so that its spellings compare equal.
pub(crate) fn canonical_name(name: &str) -> String {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    name.split_whitespace().fold(String::new(), |all, next| {
        let space = all.ends_with(is_word) && next.starts_with(is_word);
        all + if space { " " } else { "" } + next
    })
}

/// How the symbol of a C++ function such as `math::scale` starts. Its parameters' types follow.
pub(crate) fn mangled_prefix(name: &str) -> String {
    let parts = name.split("::").filter(|part| !part.is_empty());
    let parts: Vec<_> = parts.map(|part| format!("{}{part}", part.len())).collect();
    match &parts[..] {
        [only] => format!("_Z{only}"),
        _ => format!("_ZN{}E", parts.concat()),
    }
}
