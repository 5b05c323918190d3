//! Finds the `__global__` functions in preprocessed CUDA C.

use super::tokens::Token;

/// Words that a parenthesis may follow in a function's head, beside those like `__launch_bounds__`.
const NOT_NAMES: [&str; 7] = [
    "__declspec",
    "_Pragma",
    "alignas",
    "decltype",
    "noexcept",
    "requires",
    "throw",
];

pub(super) struct Kernels<'a> {
    all: Vec<Kernel<'a>>,
    /// Every name in a declaration for the device, but those of functions.
    variables: Vec<&'a str>,
    /// The code may reach a name by another path than that of its namespaces.
    has_aliases: bool,
}

/// One declaration.
struct Kernel<'a> {
    scope: Scope<'a>,
    name: &'a str,
    is_template: bool,
    is_defined: bool,
}

#[derive(Clone, Default)]
struct Scope<'a> {
    namespaces: Vec<&'a str>,
    is_c: bool,
    /// With either of these, NVRTC mangles even a C function.
    is_static: bool,
    is_anonymous: bool,
}

impl<'a> Scope<'a> {
    /// The scope of what `head` declares.
    fn within(&self, head: &'a [Token]) -> Self {
        let mut scope = self.clone();
        for (index, token) in head.iter().enumerate() {
            let rest = &head[index + 1..];
            match (&*token.text, rest.first()) {
                ("extern", Some(language)) if language.text.starts_with('"') => {
                    scope.is_c = language == "\"C\""
                }
                ("static", _) => scope.is_static = true,
                ("namespace", None) => scope.is_anonymous = true,
                ("namespace", _) => scope
                    .namespaces
                    .extend(rest.iter().filter(|it| it.is_name()).map(|it| &*it.text)),
                _ => {}
            }
        }
        scope
    }
}

impl<'a> Kernels<'a> {
    /// If the code `has_own_header`, it may still have macros of that in it.
    pub(super) fn find(code: &'a [Token], has_own_header: bool) -> Self {
        let (mut all, mut outer, mut scope) = (Vec::new(), Vec::new(), Scope::default());
        let (mut start, mut has_aliases) = (0, false);
        let mut variables = Vec::new();
        for (index, token) in code.iter().enumerate() {
            if !["{", "}", ";"].contains(&&*token.text) {
                continue;
            }
            let head = &code[std::mem::replace(&mut start, index + 1)..index];
            let has = |word: &str| head.iter().any(|it| it == word);
            has_aliases |= has("using") || has("namespace") && (has("inline") || has("="));
            if has("__device__") || has("__constant__") || has("__managed__") {
                let pairs = code[index - head.len()..=index].windows(2);
                variables.extend(pairs.filter(|it| it[1] != *"(").map(|it| &*it[0].text));
            }
            if has("__global__")
                && let Some((name, before)) = function_name(head)
            {
                let is_macro = |it: &Token| it.is_name() && !it.text.contains(char::is_lowercase);
                let mut scope = scope.within(before);
                scope.is_c |= has_own_header && before.iter().any(is_macro);
                let (is_template, is_defined) = (has("template"), token == "{");
                all.push(Kernel {
                    scope,
                    name,
                    is_template,
                    is_defined,
                });
            }
            if token == "{" {
                outer.push(scope.clone());
                scope = scope.within(head);
            } else if token == "}" {
                scope = outer.pop().unwrap_or_default();
            }
        }
        Self {
            all,
            variables,
            has_aliases,
        }
    }

    /// The kernels that a module has under their own names.
    pub(super) fn unmangled(&self) -> impl Iterator<Item = &'a str> {
        let is_c = |it: &&Kernel<'_>| {
            it.scope.is_c && !it.scope.is_static && !it.scope.is_anonymous && !it.is_template
        };
        // A definition takes the linkage of an earlier declaration.
        let is_defined = |name: &&str| self.all.iter().any(|it| it.name == *name && it.is_defined);
        self.all
            .iter()
            .filter(is_c)
            .map(|it| it.name)
            .filter(is_defined)
    }

    /// The C++ name of each other kernel that is not a template, once for each overload.
    pub(super) fn mangled(&self) -> impl Iterator<Item = String> {
        let is_plain =
            |it: &&Kernel<'_>| it.is_defined && !it.is_template && !it.scope.is_anonymous;
        let is_cpp = |it: &&Kernel<'_>| !it.scope.is_c || it.scope.is_static;
        let kernels = self.all.iter().filter(is_plain).filter(is_cpp);
        kernels.map(|it| [&it.scope.namespaces[..], &[it.name]].concat().join("::"))
    }

    /// Whether an expression such as `filter::gain` may name a variable.
    pub(super) fn has_variable(&self, expression: &[Token]) -> bool {
        let path = expression.iter().take_while(|&it| it != "<");
        path.last()
            .is_some_and(|it| self.variables.contains(&&*it.text))
    }

    /// Whether an expression such as `math::scale<float>` names a kernel. The arguments of a
    /// template are not checked.
    pub(super) fn has(&self, expression: &[Token]) -> bool {
        let words: Vec<_> = expression.iter().map(|it| &*it.text).collect();
        // A cast picks an overload, or has the arguments of a template deduced.
        if words
            .first()
            .is_some_and(|&it| it == "(" || it == "static_cast")
        {
            return self.all.iter().any(|it| words.contains(&it.name));
        }
        let path = words.iter().copied().take_while(|&it| it != "<");
        let path: Vec<_> = path.filter(|&it| it != "&" && it != "::").collect();
        path.split_last().is_some_and(|(&name, namespaces)| {
            self.all.iter().any(|it| {
                it.name == name
                    && it.is_template == words.contains(&"<")
                    && (self.has_aliases || it.scope.namespaces == namespaces)
            })
        })
    }
}

/// The name before the list of parameters, and all that comes before that name.
fn function_name(head: &[Token]) -> Option<(&str, &[Token])> {
    let (mut depth, mut found) = (0, None);
    for (index, pair) in head.windows(2).enumerate() {
        let word = &*pair[0].text;
        depth += i32::from(word == "(") - i32::from(word == ")");
        let is_attribute =
            word.starts_with("__") && word.ends_with("__") || NOT_NAMES.contains(&word);
        if depth == 0 && pair[0].is_name() && pair[1] == *"(" && !is_attribute {
            found = Some((word, &head[..index]));
        }
    }
    found
}
