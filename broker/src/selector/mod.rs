//! JMS message selectors. A JMS consumer's selector is strict about types. In any other, as on ActiveMQ, a text
//! becomes a number or a boolean where it is compared with one.

mod eval;
mod parse;
#[cfg(test)]
mod tests;

use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use crate::message::Message;

/// The most bytes in a selector.
const MAX_SELECTOR: usize = 8 << 10;
/// The most steps in one evaluation. A selector that needs more does not match.
const MAX_STEPS: usize = 1 << 20;

/// What a JMS consumer puts before a selector to have texts converted.
const CONVERTING: &str = "convert_string_expressions:";
/// What the store keeps before a strict selector. No selector can start so.
const STRICT: &str = "strict:";

#[derive(Debug)]
pub(crate) struct Selector {
    is_strict: bool,
    text: Box<str>,
    root: Expr,
    /// The first header that it names and this broker lacks.
    unsupported: Option<&'static str>,
}

#[derive(Debug)]
enum Expr {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Box<str>),
    Property(Box<str>),
    Not(Box<Self>),
    Negate(Box<Self>),
    /// Chains are flat, so that only brackets make the tree deep.
    And(Vec<Self>),
    Or(Vec<Self>),
    Arithmetic(Box<Self>, Vec<(u8, Self)>),
    Compare(Comparison, Box<[Self; 2]>),
    Between(Box<[Self; 3]>),
    In(Box<Self>, Vec<Self>),
    Like(Box<Self>, Vec<Piece>),
    IsNull(Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// One position of a `LIKE` pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Piece {
    Exactly(char),
    One,
    Many,
}

impl Selector {
    /// Parses a selector. A blank one selects everything, and is `None`.
    pub(crate) fn parse(text: &str) -> Result<Option<Self>> {
        if text.len() > MAX_SELECTOR {
            let message = format!("the selector has {} bytes; the limit is {MAX_SELECTOR}", text.len());
            return Err(ErrorKind::TooLarge.because(message));
        }
        if text.trim().is_empty() {
            return Ok(None);
        }
        let invalid = |why| ErrorKind::InvalidArgument.because(format!("invalid selector {}: {why}", Quoted(text)));
        let (root, unsupported) = parse::parse(text).map_err(invalid)?;
        Ok(Some(Self { is_strict: false, text: text.into(), root, unsupported }))
    }

    /// Parses a JMS consumer's selector.
    pub(crate) fn parse_jms(text: &str) -> Result<Option<Self>> {
        match text.strip_prefix(CONVERTING) {
            Some(text) => Self::parse(text),
            None => Ok(Self::parse(text)?.map(|selector| Self { is_strict: true, ..selector })),
        }
    }

    pub(crate) fn from_stored(text: &str) -> Result<Option<Self>> {
        text.strip_prefix(STRICT).map_or_else(|| Self::parse(text), Self::parse_jms)
    }

    pub(crate) fn stored_text(&self) -> String {
        [if self.is_strict { STRICT } else { "" }, &self.text].concat()
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// Refuses a selector that names a header which only ActiveMQ has, since it would silently select nothing.
    ///
    /// This is no part of parsing, because a stored subscription must still load with such a selector.
    pub(crate) fn check_supported(&self) -> Result<()> {
        let Some(name) = self.unsupported else { return Ok(()) };
        let message = format!("invalid selector {}: this broker has no {name}; leave it out", Quoted(&self.text));
        Err(ErrorKind::InvalidArgument.because(message))
    }

    /// Whether a message that has come back `redeliveries` times is selected. The work is added to `steps`, so that a
    /// caller can bound its own.
    pub(crate) fn matches(&self, message: &Message, redeliveries: u16, steps: &mut usize) -> bool {
        let mut context = eval::Context { message, redeliveries, is_strict: self.is_strict, steps: 0 };
        let selected = context.truth(&self.root) == Some(true);
        *steps += context.steps;
        selected && context.steps <= MAX_STEPS
    }
}
