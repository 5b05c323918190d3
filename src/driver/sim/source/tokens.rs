//! Splits CUDA C into the preprocessor's tokens.

use std::rc::Rc;

const OPERATORS: [&str; 11] = [
    "...", "##", "::", "&&", "||", "==", "!=", "<=", ">=", "<<", ">>",
];

#[derive(Clone)]
pub(super) struct Token {
    pub(super) text: Rc<str>,
    /// A space or a comment comes before it.
    pub(super) spaced: bool,
    /// The macros that it came from, none of which it may expand again.
    pub(super) from: Vec<Rc<str>>,
}

impl Token {
    pub(super) fn new(text: &str) -> Self {
        Self {
            text: text.into(),
            spaced: false,
            from: Vec::new(),
        }
    }

    pub(super) fn is_name(&self) -> bool {
        self.text
            .starts_with(|first: char| is_word(first) && !first.is_ascii_digit())
    }
}

impl PartialEq<str> for Token {
    fn eq(&self, text: &str) -> bool {
        *self.text == *text
    }
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || "_$".contains(character)
}

/// The tokens of each line, with continued lines joined and comments left out.
pub(super) fn lines(text: &str) -> Vec<Vec<Token>> {
    let text = text.replace("\\\n", "");
    let (mut lines, mut line, mut rest, mut spaced) = (Vec::new(), Vec::new(), &*text, false);
    while let Some(first) = rest.chars().next() {
        let (text, after) = rest.split_at(length(rest, first));
        let is_space = first.is_whitespace() || text.starts_with("//") || text.starts_with("/*");
        if first == '\n' {
            lines.push(std::mem::take(&mut line));
        } else if !is_space {
            line.push(Token {
                spaced,
                ..Token::new(text)
            });
        }
        (rest, spaced) = (after, is_space);
    }
    lines.push(line);
    lines
}

/// The length of the token or comment that `text` starts with.
fn length(text: &str, first: char) -> usize {
    let until = |end: Option<usize>| end.unwrap_or(text.len());
    match first {
        '/' if text.starts_with("//") => until(text.find('\n')),
        '/' if text.starts_with("/*") => until(text[2..].find("*/").map(|end| end + 4)),
        '"' | '\'' => quoted(text, first).unwrap_or(1),
        '0'..='9' => until(text.find(|it| !is_word(it) && !".'".contains(it))),
        _ if is_word(first) => {
            let word = until(text.find(|it| !is_word(it)));
            let is_raw = ["R", "LR", "uR", "UR", "u8R"].contains(&&text[..word]);
            word + raw_string(&text[word..]).filter(|_| is_raw).unwrap_or(0)
        }
        _ => {
            let operator = OPERATORS.into_iter().find(|it| text.starts_with(it));
            operator.map_or(first.len_utf8(), str::len)
        }
    }
}

/// A quote that its line does not close, as in `#error don't`, starts no literal.
fn quoted(text: &str, quote: char) -> Option<usize> {
    let mut inside = text.char_indices().skip(1);
    loop {
        match inside.next()? {
            (_, '\n') => return None,
            (_, '\\') => _ = inside.next(),
            (at, found) if found == quote => return Some(at + 1),
            _ => {}
        }
    }
}

fn raw_string(text: &str) -> Option<usize> {
    let (delimiter, _) = text.strip_prefix('"')?.split_once('(')?;
    let end = format!("){delimiter}\"");
    Some(text.find(&end)? + end.len())
}
