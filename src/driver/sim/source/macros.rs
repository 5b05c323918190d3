//! Defines and expands macros.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use super::refuse;
use super::tokens::Token;
use crate::Result;

/// These turn a runaway expansion into an error, before it takes all memory or stack.
const MOST_TOKENS: usize = 1 << 22;
const MOST_DEPTH: usize = 256;

#[derive(Default)]
pub(super) struct Macros {
    all: HashMap<Rc<str>, Macro>,
    tokens_made: Cell<usize>,
}

#[derive(Default)]
struct Macro {
    /// Absent unless it is like a function.
    params: Option<Vec<Rc<str>>>,
    /// The last parameter takes all remaining arguments.
    variadic: bool,
    body: Vec<Token>,
}

impl Macros {
    /// `line` is what follows `#define`.
    pub(super) fn define(&mut self, line: &[Token]) -> Result<()> {
        let bad = || refuse("the CUDA C has a bad #define");
        let (name, mut body) = line.split_first().ok_or_else(bad)?;
        let mut new = Macro::default();
        if body.first().is_some_and(|it| it == "(" && !it.spaced) {
            let end = body.iter().position(|it| it == ")").ok_or_else(bad)?;
            let name_of = |param: &[Token]| match &*param.first()?.text {
                "..." => Some("__VA_ARGS__".into()),
                name => Some(name.into()),
            };
            new.params = Some(
                body[1..end]
                    .split(|it| it == ",")
                    .filter_map(name_of)
                    .collect(),
            );
            new.variadic = body[end - 1] == *"...";
            body = &body[end + 1..];
        }
        new.body = body.to_vec();
        self.all.insert(Rc::clone(&name.text), new);
        Ok(())
    }

    pub(super) fn undefine(&mut self, name: &str) {
        self.all.remove(name);
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.all.contains_key(name)
    }

    pub(super) fn expand(&self, tokens: Vec<Token>) -> Result<Vec<Token>> {
        self.expand_at(tokens, 0)
    }

    fn expand_at(&self, mut pending: Vec<Token>, depth: usize) -> Result<Vec<Token>> {
        let mut done: Vec<Token> = Vec::new();
        // A replacement is scanned again, together with what follows it.
        pending.reverse();
        while let Some(token) = pending.pop() {
            let is_asked_about = matches!(&done[..], [.., it] if it == "defined")
                || matches!(&done[..], [.., it, open] if it == "defined" && open == "(");
            let found = self.all.get(&token.text);
            let found = found.filter(|_| !is_asked_about && !token.from.contains(&token.text));
            let is_called = pending.last().is_some_and(|it| it == "(");
            let Some(found) = found.filter(|it| it.params.is_none() || is_called) else {
                done.push(token);
                continue;
            };
            if depth > MOST_DEPTH || self.tokens_made.get() > MOST_TOKENS {
                return Err(refuse("the macros expand too far for the simulator"));
            }
            let (mut from, mut args) = (token.from, Vec::new());
            if found.params.is_some() {
                let unclosed =
                    || refuse(format!("the call of the macro {} never ends", token.text));
                let close = found
                    .take_args(&mut pending, &mut args)
                    .ok_or_else(unclosed)?;
                from.retain(|name| close.from.contains(name));
            }
            from.push(token.text);
            let mut made = found.substitute(&args, |arg| self.expand_at(arg, depth + 1))?;
            for token in &mut made {
                token.from.retain(|name| !from.contains(name));
                token.from.extend_from_slice(&from);
            }
            self.tokens_made.update(|count| count + made.len());
            pending.extend(made.into_iter().rev());
        }
        Ok(done)
    }
}

impl Macro {
    /// Moves a call's arguments from the end of `pending`, and returns its closing parenthesis.
    fn take_args(&self, pending: &mut Vec<Token>, args: &mut Vec<Vec<Token>>) -> Option<Token> {
        let (params, mut depth) = (self.params.as_ref()?.len(), 0);
        pending.pop();
        args.push(Vec::new());
        loop {
            let token = pending.pop()?;
            match &*token.text {
                ")" if depth == 0 => return Some(token),
                "," if depth == 0 && !(self.variadic && args.len() == params) => {
                    args.push(Vec::new())
                }
                text => {
                    depth += i32::from(text == "(") - i32::from(text == ")");
                    args.last_mut()?.push(token);
                }
            }
        }
    }

    fn substitute(
        &self,
        args: &[Vec<Token>],
        expand: impl Fn(Vec<Token>) -> Result<Vec<Token>>,
    ) -> Result<Vec<Token>> {
        let arg_for = |token: &Token| {
            let index = self
                .params
                .as_ref()?
                .iter()
                .position(|it| *it == token.text)?;
            Some(args.get(index).cloned().unwrap_or_default())
        };
        let (mut made, mut body) = (Vec::<Token>::new(), self.body.iter().peekable());
        // Where the operand on the left of a `##` starts. It may be empty.
        let mut left = 0;
        while let Some(token) = body.next() {
            let is_pasted = token == "##";
            let token = body.next_if(|_| is_pasted).unwrap_or(token);
            let stringized = body.next_if(|next| token == "#" && arg_for(next).is_some());
            let mut piece = match (stringized.and_then(arg_for), arg_for(token)) {
                (Some(arg), _) => {
                    let text: String = arg.iter().map(|it| &*it.text).collect();
                    vec![Token::new(&format!("{text:?}"))]
                }
                (_, Some(arg)) if is_pasted || body.peek().is_some_and(|&it| it == "##") => arg,
                (_, Some(arg)) => expand(arg)?,
                _ => vec![token.clone()],
            };
            if !is_pasted {
                left = made.len();
            } else if let Some(last) = made[left..].last_mut() {
                match (*last == *",", piece.is_empty()) {
                    // `, ## __VA_ARGS__` pastes nothing, and loses its comma if there are none.
                    (true, true) => _ = made.pop(),
                    (false, false) => {
                        *last = Token::new(&format!("{}{}", last.text, piece.remove(0).text))
                    }
                    _ => {}
                }
            }
            made.append(&mut piece);
        }
        Ok(made)
    }
}
