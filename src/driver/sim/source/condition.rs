//! Evaluates the condition of an `#if`, once its macros are expanded.

use super::tokens::Token;

/// The binary operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 10] = [
    &["||", "or"],
    &["&&", "and"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// It bounds the recursion.
const MOST_TOKENS: usize = 1024;

/// Absent if it cannot be known.
type Value = Option<i64>;

/// Gives `None` if it cannot tell. So may `is_defined`.
pub(super) fn holds(tokens: &[Token], is_defined: &dyn Fn(&str) -> Option<bool>) -> Option<bool> {
    let mut parser = Parser {
        rest: tokens,
        is_defined,
    };
    let value = (tokens.len() <= MOST_TOKENS).then(|| parser.choice())??;
    parser.rest.is_empty().then_some(value != 0)
}

struct Parser<'a> {
    rest: &'a [Token],
    is_defined: &'a dyn Fn(&str) -> Option<bool>,
}

impl Parser<'_> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.first().is_some_and(|it| it == text) && self.rest.split_off_first().is_some()
    }

    fn choice(&mut self) -> Value {
        let test = self.binary(0);
        if !self.eat("?") {
            return test;
        }
        let (yes, _, no) = (self.choice(), self.eat(":"), self.choice());
        if test? != 0 { yes } else { no }
    }

    fn binary(&mut self, loosest: usize) -> Value {
        let mut left = self.unary();
        while let Some((operator, rest)) = self.rest.split_first()
            && let Some(level) = LEVELS.iter().position(|it| it.contains(&&*operator.text))
            && level >= loosest
        {
            self.rest = rest;
            left = apply(left, &operator.text, self.binary(level + 1));
        }
        left
    }

    fn unary(&mut self) -> Value {
        let token = self.rest.split_off_first()?;
        match &*token.text {
            "!" | "not" => self.unary().map(|it| (it == 0).into()),
            "~" => self.unary().map(|it| !it),
            "-" => self.unary().map(i64::wrapping_neg),
            "+" => self.unary(),
            "(" => {
                let inner = self.choice();
                self.eat(")").then_some(inner)?
            }
            "defined" => {
                let (open, name) = (self.eat("("), self.rest.split_off_first()?);
                _ = open && self.eat(")");
                (self.is_defined)(&name.text).map(i64::from)
            }
            "true" => Some(1),
            "false" => Some(0),
            name if token.is_name() => (self.is_defined)(name).map(|_| 0),
            text => number(text),
        }
    }
}

fn number(text: &str) -> Value {
    let text = text.to_lowercase().replace('\'', "");
    let text = text.trim_end_matches(['u', 'l']);
    let radix = |(prefix, radix)| i64::from_str_radix(text.strip_prefix(prefix)?, radix).ok();
    [("0x", 16), ("0b", 2), ("0", 8), ("", 10)]
        .into_iter()
        .find_map(radix)
}

fn apply(left: Value, operator: &str, right: Value) -> Value {
    let either = |truth| [left, right].iter().flatten().any(|&it| (it != 0) == truth);
    match (operator, left.zip(right)) {
        ("||" | "or", _) if either(true) => Some(1),
        ("&&" | "and", _) if either(false) => Some(0),
        (_, None) => None,
        ("||" | "or", _) => Some(0),
        ("&&" | "and", _) => Some(1),
        (_, Some((a, b))) => match operator {
            "|" => Some(a | b),
            "^" => Some(a ^ b),
            "&" => Some(a & b),
            "==" => Some((a == b).into()),
            "!=" => Some((a != b).into()),
            "<" => Some((a < b).into()),
            ">" => Some((a > b).into()),
            "<=" => Some((a <= b).into()),
            ">=" => Some((a >= b).into()),
            "<<" => a.checked_shl(b.try_into().ok()?),
            ">>" => a.checked_shr(b.try_into().ok()?),
            "+" => a.checked_add(b),
            "-" => a.checked_sub(b),
            "*" => a.checked_mul(b),
            "/" => a.checked_div(b),
            _ => a.checked_rem(b),
        },
    }
}
