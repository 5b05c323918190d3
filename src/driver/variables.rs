//! Finds a module's variables in its image, as the driver cannot list them.

use elf::ElfBytes;
use elf::abi::STT_OBJECT;
use elf::endian::LittleEndian;

use super::Image;

/// The symbols of the variables whose kind an image shows. A fatbin shows none.
///
/// A `__device__` variable that has an initial value or is in a namespace is in neither list, as it
/// looks just like a string or a constant.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct DeclaredVariables {
    /// `__device__` variables that start as zeros, so they are there to be written.
    pub(crate) mutable: Vec<String>,
    /// `__constant__` variables, which no kernel can write.
    pub(crate) constant: Vec<String>,
}

impl DeclaredVariables {
    pub(super) fn of(image: &Image) -> Self {
        let mut all = if image.is_ptx() {
            Self::of_ptx(&String::from_utf8_lossy(&image.0))
        } else {
            Self::of_cubin(&image.0).unwrap_or_default()
        };
        // C++ libraries have dozens of constants that are zero or empty, all in namespaces or classes.
        all.mutable.retain(|symbol| !symbol.starts_with("_ZN"));
        all
    }

    /// Reads the `.global` and `.const` declarations, a line at a time.
    fn of_ptx(text: &str) -> Self {
        let mut all = Self::default();
        for line in text.lines() {
            let line = line.trim_start().trim_start_matches(".visible ");
            let Some((space @ (".global" | ".const"), rest)) = line.split_once(' ') else {
                continue;
            };
            let before_size = rest.split(['[', '=', ';']).next().unwrap_or_default();
            let name = before_size.split_whitespace().next_back().map(String::from);
            if space == ".const" {
                all.constant.extend(name);
            } else if !rest.contains('=') {
                all.mutable.extend(name);
            }
        }
        all
    }

    /// Sorts the object symbols by their section. Returns `None` if the tables cannot be read.
    fn of_cubin(image: &[u8]) -> Option<Self> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(image).ok()?;
        let (symbols, names) = file.symbol_table().ok()??;
        let (sections, section_names) = file.section_headers_with_strtab().ok()?;
        let (sections, section_names) = sections.zip(section_names)?;
        let mut all = Self::default();
        for symbol in symbols
            .iter()
            .filter(|symbol| symbol.st_symtype() == STT_OBJECT)
        {
            let section = sections.get(symbol.st_shndx.into());
            let list = match section.and_then(|header| section_names.get(header.sh_name as usize)) {
                Ok(".nv.global") => &mut all.mutable,
                Ok(".nv.constant3") => &mut all.constant,
                _ => continue,
            };
            list.push(names.get(symbol.st_name as usize).ok()?.into());
        }
        Some(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_shows_which_variables_kernels_may_write() {
        let ptx = ".global .align 4 .u32 count;\n\
            .visible .global .align 4 .b8 state[64];\n\
            .const .align 4 .f32 scale = 0f3F800000;\n\
            .global .align 4 .b8 table[4] = {1, 2};\n\
            .global .align 1 .b8 _ZN4cuda3std5beginE[1];\n\
            ld.global .u32 %r1, [count];";
        let found = DeclaredVariables::of(&Image::check(ptx.into()).unwrap());
        assert_eq!(found.mutable, ["count", "state"]);
        assert_eq!(found.constant, ["scale"]);
    }
}
