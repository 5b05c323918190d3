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
    /// It is static, or in a namespace with no name. NVRTC then mangles even a C function.
    is_internal: bool,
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
                ("static", _) | ("namespace", None) => scope.is_internal = true,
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
        for (index, token) in code.iter().enumerate() {
            if !["{", "}", ";"].contains(&&*token.text) {
                continue;
            }
            let head = &code[std::mem::replace(&mut start, index + 1)..index];
            let has = |word: &str| head.iter().any(|it| it == word);
            has_aliases |= has("using") || has("namespace") && (has("inline") || has("="));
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
        Self { all, has_aliases }
    }

    /// The kernels that a module has under their own names.
    pub(super) fn unmangled(&self) -> impl Iterator<Item = &'a str> {
        let is_c = |it: &&Kernel<'_>| it.scope.is_c && !it.scope.is_internal && !it.is_template;
        // A definition takes the linkage of an earlier declaration.
        let is_defined = |name: &&str| self.all.iter().any(|it| it.name == *name && it.is_defined);
        self.all
            .iter()
            .filter(is_c)
            .map(|it| it.name)
            .filter(is_defined)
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
