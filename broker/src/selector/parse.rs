//! The selector grammar, by recursive descent.

use tenantry_core::text::Quoted;

use super::{Comparison, Expr, Piece};

const MAX_DEPTH: usize = 32;
const KEYWORDS: [&str; 8] = ["AND", "OR", "NOT", "BETWEEN", "LIKE", "IN", "IS", "ESCAPE"];
/// The headers that ActiveMQ's selectors know, and this broker does not keep.
const UNSUPPORTED: [&str; 5] = [
    "JMSActiveMQBrokerInTime",
    "JMSActiveMQBrokerOutTime",
    "JMSActiveMQBrokerPath",
    "JMSXGroupFirstForConsumer",
    "JMSXProducerTXID",
];
/// Longer signs come first.
const COMPARISONS: [(&str, Comparison); 6] = [
    ("<>", Comparison::NotEqual),
    ("<=", Comparison::LessOrEqual),
    (">=", Comparison::GreaterOrEqual),
    ("=", Comparison::Equal),
    ("<", Comparison::Less),
    (">", Comparison::Greater),
];

type Parsed<T = Expr> = Result<T, String>;

/// Gives the expression, and the first unsupported header that it names.
pub(super) fn parse(text: &str) -> Parsed<(Expr, Option<&'static str>)> {
    let mut parser = Parser { unread: text.trim(), depth: 0, unsupported: None };
    let root = parser.or()?;
    if !parser.unread.is_empty() {
        return Err(parser.expected("an operator"));
    }
    Ok((condition(root)?, parser.unsupported))
}

fn condition(expr: Expr) -> Parsed {
    match expr {
        Expr::Integer(_) | Expr::Float(_) | Expr::Text(_) | Expr::Negate(_) | Expr::Arithmetic(..) => {
            Err("a number or string stands where a condition must".into())
        }
        _ => Ok(expr),
    }
}

struct Parser<'a> {
    /// The text that is still to be parsed. It never starts with white space.
    unread: &'a str,
    depth: usize,
    unsupported: Option<&'static str>,
}

impl<'a> Parser<'a> {
    fn or(&mut self) -> Parsed {
        self.chain("OR", Self::and, Expr::Or)
    }

    fn and(&mut self) -> Parsed {
        self.chain("AND", Self::not, Expr::And)
    }

    fn chain(&mut self, keyword: &str, term: fn(&mut Self) -> Parsed, join: fn(Vec<Expr>) -> Expr) -> Parsed {
        let first = term(self)?;
        if !self.word().eq_ignore_ascii_case(keyword) {
            return Ok(first);
        }
        let mut terms = vec![condition(first)?];
        while self.keyword(keyword) {
            terms.push(condition(term(self)?)?);
        }
        Ok(join(terms))
    }

    fn not(&mut self) -> Parsed {
        if self.keyword("NOT") { Ok(Expr::Not(condition(self.nested(Self::not)?)?.into())) } else { self.predicate() }
    }

    fn predicate(&mut self) -> Parsed {
        let left = self.sum()?;
        if let Some((_, comparison)) = COMPARISONS.into_iter().find(|(sign, _)| self.sign(sign)) {
            return Ok(Expr::Compare(comparison, [left, self.sum()?].into()));
        }
        let (is, negated) = (self.keyword("IS"), self.keyword("NOT"));
        let test = if is {
            self.require_keyword("NULL")?;
            Expr::IsNull(left.into())
        } else if self.keyword("BETWEEN") {
            let low = self.sum()?;
            self.require_keyword("AND")?;
            Expr::Between([left, low, self.sum()?].into())
        } else if self.keyword("LIKE") {
            Expr::Like(left.into(), self.pattern()?)
        } else if self.keyword("IN") {
            self.require_sign("(")?;
            let mut members = vec![self.unary()?];
            while self.sign(",") {
                members.push(self.unary()?);
            }
            self.require_sign(")")?;
            Expr::In(left.into(), members)
        } else if negated {
            return Err(self.expected("BETWEEN, LIKE or IN"));
        } else {
            left
        };
        Ok(if negated { Expr::Not(test.into()) } else { test })
    }

    fn pattern(&mut self) -> Parsed<Vec<Piece>> {
        let text = self.quoted('\'')?;
        let escape = if self.keyword("ESCAPE") { Some(self.quoted('\'')?) } else { None };
        let escape = escape.map(|it| it.parse::<char>().map_err(|_| "ESCAPE takes one character")).transpose()?;
        let (mut chars, mut pieces) = (text.chars(), Vec::new());
        while let Some(c) = chars.next() {
            pieces.push(match c {
                _ if Some(c) == escape => Piece::Exactly(chars.next().unwrap_or(c)),
                '%' => Piece::Many,
                '_' => Piece::One,
                _ => Piece::Exactly(c),
            });
        }
        Ok(pieces)
    }

    fn sum(&mut self) -> Parsed {
        self.arithmetic(&["+", "-"], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.arithmetic(&["*", "/", "%"], Self::unary)
    }

    fn arithmetic(&mut self, signs: &[&str], operand: fn(&mut Self) -> Parsed) -> Parsed {
        let (first, mut rest) = (operand(self)?, Vec::new());
        while let Some(sign) = signs.iter().find(|sign| self.sign(sign)) {
            rest.push((sign.as_bytes()[0], operand(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(first.into(), rest) })
    }

    fn unary(&mut self) -> Parsed {
        if self.sign("-") {
            return Ok(Expr::Negate(self.nested(Self::unary)?.into()));
        }
        if self.sign("+") {
            return self.nested(Self::unary);
        }
        if self.sign("(") {
            let inner = self.nested(Self::or)?;
            return self.require_sign(")").map(|()| inner);
        }
        match self.unread.chars().next() {
            Some('\'') => Ok(Expr::Text(self.quoted('\'')?.into())),
            Some('"') => Ok(Expr::Property(self.quoted('"')?.into())),
            Some('0'..='9' | '.') => self.number(),
            _ if self.keyword("TRUE") => Ok(Expr::Bool(true)),
            _ if self.keyword("FALSE") => Ok(Expr::Bool(false)),
            _ if self.keyword("NULL") => Ok(Expr::Null),
            _ => match self.word() {
                word if word.is_empty() || KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(word)) => {
                    Err(self.expected("a value"))
                }
                word => {
                    self.unsupported = self.unsupported.or(UNSUPPORTED.into_iter().find(|name| *name == word));
                    Ok(Expr::Property(self.take(word.len()).into()))
                }
            },
        }
    }

    fn number(&mut self) -> Parsed {
        let bytes = self.unread.as_bytes();
        let hex = bytes.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(b"0x"));
        let continues = |at: &usize| match bytes[*at] {
            b'+' | b'-' => !hex && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
            other => other.is_ascii_alphanumeric() || other == b'.',
        };
        let text = self.take((0..bytes.len()).take_while(continues).count());
        let digits = text.strip_suffix(['l', 'L']).unwrap_or(text);
        let integer = match digits.strip_prefix('0') {
            _ if hex => i64::from_str_radix(&digits[2..], 16),
            Some(octal) if !octal.is_empty() => i64::from_str_radix(octal, 8),
            _ => digits.parse(),
        };
        let number = integer.map(Expr::Integer).or_else(|_| text.parse().map(Expr::Float));
        number.map_err(|_| format!("{} is not a number", Quoted(text)))
    }

    /// A string in `quote`s, within which two of them stand for one.
    fn quoted(&mut self, quote: char) -> Parsed<String> {
        let mut rest = self.unread.strip_prefix(quote).ok_or_else(|| self.expected("a quoted string"))?;
        let mut text = String::new();
        loop {
            let (part, after) = rest.split_once(quote).ok_or("a string lacks its closing quote")?;
            text.push_str(part);
            let Some(more) = after.strip_prefix(quote) else {
                self.unread = after.trim_start();
                return Ok(text);
            };
            text.push(quote);
            rest = more;
        }
    }

    fn nested(&mut self, inner: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} deep"));
        }
        self.depth += 1;
        let parsed = inner(self);
        self.depth -= 1;
        parsed
    }

    fn word(&self) -> &'a str {
        let end = self.unread.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '$');
        &self.unread[..end.unwrap_or(self.unread.len())]
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.unread.split_at(length);
        self.unread = rest.trim_start();
        taken
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.word().eq_ignore_ascii_case(keyword) && !self.take(keyword.len()).is_empty()
    }

    fn sign(&mut self, sign: &str) -> bool {
        self.unread.starts_with(sign) && !self.take(sign.len()).is_empty()
    }

    fn require_keyword(&mut self, keyword: &str) -> Parsed<()> {
        if self.keyword(keyword) { Ok(()) } else { Err(self.expected(keyword)) }
    }

    fn require_sign(&mut self, sign: &str) -> Parsed<()> {
        if self.sign(sign) { Ok(()) } else { Err(self.expected(&format!("'{sign}'"))) }
    }

    fn expected(&self, what: &str) -> String {
        match self.unread {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} at {}", Quoted(rest)),
        }
    }
}
