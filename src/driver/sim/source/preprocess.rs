//! Follows the directives of CUDA C, and the options that define macros.

use super::macros::Macros;
use super::tokens::{Token, lines};
use super::{condition, refuse};
use crate::Result;

const PREDEFINED: [&str; 8] = [
    "__CUDACC__ 1",
    "__CUDACC_RTC__ 1",
    "__CUDACC_VER_MAJOR__ 13",
    "__CUDACC_VER_MINOR__ 0",
    "CUDART_VERSION 13000",
    "__cplusplus 201703L",
    "__LP64__ 1",
    "__STDC__ 1",
];

/// How the other macros of NVRTC and of CUDA's headers start.
const CUDA_MACROS: [&str; 7] = [
    "__CUDA",
    "__NV_",
    "__has_",
    "__cpp_",
    "_CG_",
    "CUDART_",
    "CUDA_VERSION",
];
/// How the names of CUDA's headers start.
const CUDA_HEADERS: [&str; 6] = [
    "cuda",
    "cooperative_groups",
    "curand",
    "mma.h",
    "math_constants.h",
    "vector_types.h",
];

#[derive(Default)]
pub(super) struct Preprocessor {
    macros: Macros,
    /// A header that is not CUDA's has been included, and may have defined anything.
    pub(super) has_own_header: bool,
    /// A condition could not be decided.
    pub(super) has_guessed: bool,
}

/// An `#if` that has not ended. `None` stands for "perhaps".
struct Branches {
    current: Option<bool>,
    any_taken: Option<bool>,
}

impl Preprocessor {
    pub(super) fn new(options: &[String], capability: u32) -> Result<Self> {
        let mut this = Self::default();
        this.define(&format!("__CUDA_ARCH__ {capability}0"))?;
        PREDEFINED.iter().try_for_each(|line| this.define(line))?;
        let mut options = options.iter().map(|option| option.trim());
        while let Some(option) = options.next() {
            let mut value_of = |names: [&str; 2]| {
                let value = names.iter().find_map(|name| option.strip_prefix(name))?;
                match value.trim_start_matches([' ', '=']) {
                    "" => options.next(),
                    value => Some(value),
                }
            };
            if let Some(definition) = value_of(["-D", "--define-macro"]) {
                let (name, value) = definition.split_once('=').unwrap_or((definition, "1"));
                this.define(&format!("{name} {value}"))?;
            } else if let Some(name) = value_of(["-U", "--undefine-macro"]) {
                this.macros.undefine(name);
            } else if let Some(target) = value_of(["-arch", "--gpu-architecture"]) {
                let number = target.trim_matches(|it: char| !it.is_ascii_digit());
                this.define(&format!("__CUDA_ARCH__ {number}0"))?;
            } else if let Some(standard) = value_of(["-std", "--std"]) {
                let year = standard.trim_start_matches("c++");
                let month = if ["14", "20"].contains(&year) { 2 } else { 3 };
                this.define(&format!("__cplusplus 20{year}0{month}L"))?;
            } else if let Some(header) = value_of(["-include", "--pre-include"]) {
                this.include(header);
            }
        }
        Ok(this)
    }

    fn define(&mut self, line: &str) -> Result<()> {
        self.macros.define(&lines(line)[0])
    }

    fn include(&mut self, header: &str) {
        let name = header.trim_start_matches(['<', '"']);
        self.has_own_header |= !CUDA_HEADERS.iter().any(|start| name.starts_with(start));
    }

    /// The code that the compiler would see.
    pub(super) fn run(&mut self, source: &str) -> Result<Vec<Token>> {
        let (mut code, mut unexpanded, mut open) = (Vec::new(), Vec::new(), Vec::<Branches>::new());
        for line in lines(source) {
            let is_live = open.iter().all(|it| it.current != Some(false));
            let (directive, rest) = match &line[..] {
                [hash, directive, rest @ ..] if hash == "#" => (&*directive.text, rest),
                _ => {
                    unexpanded.extend(line.into_iter().filter(|it| is_live && it != "#"));
                    continue;
                }
            };
            let stray = || refuse(format!("the CUDA C has an #{directive} without an #if"));
            let words = || rest.iter().map(|it| &*it.text);
            match directive {
                "if" | "ifdef" | "ifndef" => {
                    let mut branches = Branches {
                        current: None,
                        any_taken: Some(!is_live),
                    };
                    self.enter(&mut branches, directive, rest)?;
                    open.push(branches);
                }
                "elif" | "elifdef" | "elifndef" | "else" => {
                    self.enter(open.last_mut().ok_or_else(stray)?, directive, rest)?;
                }
                "endif" => _ = open.pop().ok_or_else(stray)?,
                "define" | "undef" if is_live => {
                    code.extend(self.macros.expand(std::mem::take(&mut unexpanded))?);
                    match directive {
                        "define" => self.macros.define(rest)?,
                        _ => self.macros.undefine(words().next().unwrap_or_default()),
                    }
                }
                "include" if is_live => self.include(&words().collect::<String>()),
                "error" if open.iter().all(|it| it.current == Some(true)) => {
                    let message = words().collect::<Vec<_>>().join(" ");
                    return Err(refuse(format!("the CUDA C has an #error: {message}")));
                }
                _ => {}
            }
        }
        if !open.is_empty() {
            return Err(refuse("the CUDA C has an #if without an #endif"));
        }
        code.extend(self.macros.expand(unexpanded)?);
        Ok(code)
    }

    /// Moves on to the branch that `directive` starts.
    fn enter(&mut self, branches: &mut Branches, directive: &str, rest: &[Token]) -> Result<()> {
        let is_defined = |name: &str| {
            let is_cudas = CUDA_MACROS.iter().any(|start| name.starts_with(start));
            let known = self.macros.has(name);
            (known || !(is_cudas || self.has_own_header)).then_some(known)
        };
        let name = rest.first().map_or("", |name| &name.text);
        let holds = match directive {
            _ if branches.any_taken == Some(true) => Some(false),
            "else" => Some(true),
            "ifdef" | "elifdef" => is_defined(name),
            "ifndef" | "elifndef" => is_defined(name).map(|it| !it),
            _ => condition::holds(&self.macros.expand(rest.to_vec())?, &is_defined),
        };
        self.has_guessed |= holds.is_none();
        branches.current = holds.filter(|&holds| !holds || branches.any_taken.is_some());
        if holds != Some(false) {
            branches.any_taken = holds;
        }
        Ok(())
    }
}
