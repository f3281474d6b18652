//! Plain names inside message selectors, as in `JMSDestination = 'queue://orders'`.

use std::borrow::Cow;

use super::{Destination, Kind, Principal, TenantPolicy};

/// The headers whose value is a destination, written as `queue://NAME` or `topic://NAME`.
const HEADERS: [&str; 2] = ["JMSDestination", "JMSReplyTo"];
/// What may stand between such a header and a string that it is compared with, apart from other strings.
const CONNECTIVES: [&str; 8] = ["=", "<", ">", "(", ",", "NOT", "IN", "LIKE"];

impl TenantPolicy {
    /// A selector that says of stored names what `selector` says of plain ones, for a subscription to `given`. It
    /// resolves each string that is compared with `JMSDestination` or `JMSReplyTo`, unless its name starts with `%`.
    ///
    /// The selector of a subscription whose own name [resolves](Self::resolve) to itself stays as it is. A durable
    /// subscription to a legacy name would otherwise count as changed, and lose its messages.
    pub fn resolve_selector<'a>(&self, who: &Principal, given: Destination<'_>, selector: &'a str) -> Cow<'a, str> {
        if !HEADERS.iter().any(|header| selector.contains(header)) || self.resolve(who, given) == given.name {
            return selector.into();
        }
        let (mut result, mut follows_header) = (String::new(), false);
        let mut rest = Tokens(selector);
        while let Some(token) = rest.next() {
            let string = token.strip_prefix('\'').and_then(|it| it.strip_suffix('\''));
            match string.filter(|_| follows_header || rest.start_with_comparison()).and_then(split_type) {
                Some((prefix, name)) => result.extend(["'", prefix, &self.resolve(who, name), "'"]),
                None => result.push_str(token),
            }
            let connects = string.is_some() || CONNECTIVES.iter().any(|it| it.eq_ignore_ascii_case(token));
            follows_header = HEADERS.contains(&token) || follows_header && (connects || is_blank(token));
        }
        result.into()
    }
}

/// The type prefix of a string in a selector, and the destination that follows it.
fn split_type(string: &str) -> Option<(&'static str, Destination<'_>)> {
    [("queue://", Kind::Queue), ("topic://", Kind::Topic)].into_iter().find_map(|(prefix, kind)| {
        let name = string.strip_prefix(prefix).filter(|name| !name.starts_with('%'))?;
        Some((prefix, Destination { kind, name }))
    })
}

fn is_blank(token: &str) -> bool {
    token.starts_with(char::is_whitespace) || token.starts_with("--") || token.starts_with("/*")
}

/// Cuts a selector into strings, comments, words and single characters, which together make up all of it.
#[derive(Clone, Copy)]
struct Tokens<'a>(&'a str);

impl Tokens<'_> {
    /// Whether `=` or `<>` comes next, and then one of the [`HEADERS`].
    fn start_with_comparison(self) -> bool {
        let mut tokens = self.filter(|token| !is_blank(token));
        let compares = match tokens.next() {
            Some("<") => tokens.next() == Some(">"),
            first => first == Some("="),
        };
        compares && tokens.next().is_some_and(|token| HEADERS.contains(&token))
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0;
        let through = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
        let is_in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
        let length = match text.chars().next()? {
            '\'' => {
                // Two quotes in a row stand for one, and the string goes on.
                let mut end = through(1, "'");
                while text[end..].starts_with('\'') {
                    end = through(end + 1, "'");
                }
                end
            }
            _ if text.starts_with("--") => through(2, "\n"),
            _ if text.starts_with("/*") => through(2, "*/"),
            first if is_in_word(first) => text.find(|c| !is_in_word(c)).unwrap_or(text.len()),
            first => first.len_utf8(),
        };
        let (token, rest) = text.split_at(length);
        self.0 = rest;
        Some(token)
    }
}
