//! Checks a module image before the driver sees it.
//!
//! The driver takes a pointer and no length: it reads text up to a NUL, and a binary as far as its
//! headers say.

use std::ffi::CString;

use elf::ElfBytes;
use elf::abi::{SHT_NOTE, SHT_PROGBITS};
use elf::endian::LittleEndian;

use crate::{Error, ErrorKind, Result};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// PTX, a cubin or a fatbin that the driver can read without going past its end.
pub(crate) struct Image(pub(super) Vec<u8>);

impl Image {
    /// Checks that a cubin or a fatbin is whole. Anything else is taken for PTX, and is given the
    /// NUL that the driver looks for.
    pub(crate) fn check(bytes: Vec<u8>) -> Result<Self> {
        let (format, is_whole) = if bytes.starts_with(ELF_MAGIC) {
            ("cubin", is_whole_cubin(&bytes))
        } else if bytes.starts_with(FATBIN_MAGIC) {
            ("fatbin", is_whole_fatbin(&bytes))
        } else {
            return Ok(Self(source_text(&bytes, "PTX")?.into_bytes_with_nul()));
        };
        if is_whole {
            return Ok(Self(bytes));
        }
        let len = bytes.len();
        let why =
            format!("the {format} is cut short or damaged: its headers point past its {len} bytes");
        Err(Error::new(ErrorKind::Compile, why))
    }

    pub(crate) fn is_ptx(&self) -> bool {
        !self.0.starts_with(ELF_MAGIC) && !self.0.starts_with(FATBIN_MAGIC)
    }
}

/// Decodes source text, and removes what editors and other tools leave in it: a byte order mark,
/// CRLF line endings and trailing NULs. `language` names the text in errors.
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

/// Returns whether a fatbin is as long as its header says. The header has its own size at byte 6,
/// and the size of the rest at byte 8.
fn is_whole_fatbin(image: &[u8]) -> bool {
    let (Some(header), Some(rest)) = (image.get(6..8), image.get(8..16)) else {
        return false;
    };
    let header = u16::from_le(bytemuck::pod_read_unaligned(header));
    let rest = u64::from_le(bytemuck::pod_read_unaligned(rest));
    rest.saturating_add(header.into()) <= image.len() as u64
}

/// Returns whether a cubin holds all of its header tables, and all sections that have contents.
fn is_whole_cubin(image: &[u8]) -> bool {
    let Ok(file) = ElfBytes::<LittleEndian>::minimal_parse(image) else {
        return false;
    };
    let segments = file.segments().map_or(0, |table| table.len());
    let sections: Vec<_> = file.section_headers().into_iter().flatten().collect();
    // The parser skips a table at offset zero, whatever length the header gives it.
    if segments < file.ehdr.e_phnum.into() || sections.len() < file.ehdr.e_shnum.into() {
        return false;
    }
    // Other section types, NVIDIA's among them, may have a size and no bytes.
    sections
        .iter()
        .filter(|section| (SHT_PROGBITS..=SHT_NOTE).contains(&section.sh_type))
        .all(|section| file.section_data(section).is_ok())
}

/// CUDA C, and how to compile it.
pub(crate) struct Program {
    pub(crate) source: CString,
    pub(crate) options: Vec<String>,
    /// The C++ names of kernels and variables to instantiate.
    pub(crate) kernels: Vec<String>,
}

/// The result of compiling a [`Program`].
pub(crate) struct Compiled {
    pub(crate) image: Vec<u8>,
    /// The symbol in the image for each of the program's `kernels`, in the same order.
    pub(crate) symbols: Vec<String>,
    /// Set if the compiler is newer than the driver. It is the likely cause if the driver then
    /// refuses the image.
    pub(crate) mismatch: Option<String>,
}

/// Removes the spaces that a C++ name does not need, so that its spellings compare equal.
pub(crate) fn canonical_name(name: &str) -> String {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    name.split_whitespace().fold(String::new(), |all, next| {
        let space = all.ends_with(is_word) && next.starts_with(is_word);
        all + if space { " " } else { "" } + next
    })
}

/// Returns how the symbol of a C++ function such as `math::scale` starts. In the whole symbol, the
/// types of the parameters follow.
pub(crate) fn mangled_prefix(name: &str) -> String {
    let parts = name.split("::").filter(|part| !part.is_empty());
    let parts: Vec<_> = parts.map(|part| format!("{}{part}", part.len())).collect();
    match &parts[..] {
        [only] => format!("_Z{only}"),
        _ => format!("_ZN{}E", parts.concat()),
    }
}
