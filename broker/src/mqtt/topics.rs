//! MQTT's topics and filters as the broker's names.
//!
//! As on ActiveMQ, `/` and `.` change places, as do `+` and `*`, and `#` and `>`. The characters that a broker's name
//! cannot hold, or gives a meaning to, are written as `%` and two hexadecimal digits.

use std::fmt::Write;

use tenantry_core::policy::MAX_DESTINATION;
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use crate::address::{Address, Kind, SCHEMES};

fn swap(c: char) -> char {
    const PAIRS: [(char, char); 3] = [('/', '.'), ('+', '*'), ('#', '>')];
    PAIRS.iter().find_map(|&(a, b)| if c == a { Some(b) } else { (c == b).then_some(a) }).unwrap_or(c)
}

/// The character that `text` starts with an escape for, if it does.
fn unescape(text: &str) -> Option<char> {
    let digits =
        text.strip_prefix('%')?.get(..2).filter(|it| it.bytes().all(|b| matches!(b, b'0'..=b'9' | b'A'..=b'F')))?;
    Some(char::from(u8::from_str_radix(digits, 16).ok()?))
        .filter(|c| *c != '\0' && c.is_control() || ",?% ".contains(*c))
}

fn to_name(topic: &str) -> String {
    let mut name = String::with_capacity(topic.len());
    for (at, c) in topic.char_indices() {
        let is_at_edge = || {
            [topic[..at].chars().next_back(), topic[at + 1..].chars().next()]
                .iter()
                .any(|it| it.is_none_or(|c| c == '/'))
        };
        if c.is_control()
            || matches!(c, ',' | '?')
            || c == ' ' && is_at_edge()
            || c == '%' && unescape(&topic[at..]).is_some()
        {
            _ = write!(name, "%{:02X}", u32::from(c));
        } else {
            name.push(swap(c));
        }
    }
    name
}

fn invalid(text: &str, why: &str) -> Error {
    ErrorKind::InvalidArgument.because(format!("{} {why}", Quoted(text)))
}

fn address(kind: Kind, topic: &str) -> Result<Address> {
    let name = (topic.len() <= MAX_DESTINATION).then(|| to_name(topic)).filter(|name| name.len() <= MAX_DESTINATION);
    name.map(|name| Address::new(kind, &name))
        .ok_or_else(|| invalid(topic, &format!("has more than {MAX_DESTINATION} bytes")))
}

/// Whether a name breaks the protocol, and not just a limit of this broker's.
pub(super) fn is_ill_formed(topic: &str) -> bool {
    topic.is_empty() || topic.contains(['+', '#', '\0'])
}

/// The destination of a publication. `$queue/NAME` is a queue, and the temporary destinations are named likewise.
pub(super) fn destination(topic: &str) -> Result<Address> {
    if is_ill_formed(topic) {
        return Err(invalid(topic, "is no topic name; it must not be empty or hold a wildcard"));
    }
    let prefixed = topic.strip_prefix('$').and_then(|rest| rest.split_once('/')).and_then(|(scheme, name)| {
        Some((Kind::ALL[SCHEMES.iter().position(|it| *it == scheme)?], name))
            .filter(|(kind, name)| *kind != Kind::Topic && !name.is_empty())
    });
    let (kind, name) = prefixed.unwrap_or((Kind::Topic, topic));
    address(kind, name)
}

/// The pattern of a filter, and its group if it is `$share/GROUP/FILTER`.
pub(super) fn pattern(filter: &str) -> Result<(Address, Option<&str>)> {
    let (group, pattern) = match filter.strip_prefix("$share/").map(|rest| rest.split_once('/')) {
        Some(Some((group, pattern))) if !is_ill_formed(group) && group.len() <= MAX_DESTINATION => {
            (Some(group), pattern)
        }
        Some(_) => return Err(invalid(filter, "is no shared subscription; write $share/GROUP/FILTER")),
        None => (None, filter),
    };
    let levels = pattern.strip_suffix("/#").unwrap_or(pattern).split('/');
    if pattern != "#"
        && (pattern.is_empty() || levels.into_iter().any(|level| level != "+" && level.contains(['+', '#', '\0'])))
    {
        return Err(invalid(filter, "is no topic filter; a wildcard must be a whole level, and # the last"));
    }
    Ok((address(Kind::Topic, pattern)?, group))
}

/// A destination as an MQTT client names it.
pub(super) fn topic(address: &Address) -> String {
    let mut topic =
        if address.kind == Kind::Topic { String::new() } else { format!("${}/", SCHEMES[address.kind as usize]) };
    let mut rest = &*address.name;
    while let Some(c) = rest.chars().next() {
        // A name from another protocol may hold `+` or `#`, which then show as `*` and `>` in the same way.
        let (c, length) = unescape(rest).map_or((swap(c), c.len_utf8()), |c| (c, 3));
        topic.push(c);
        rest = &rest[length..];
    }
    topic
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_topic_has_a_single_name_of_its_own_and_comes_back_as_it_was() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces =
            ["a", "/", ".", "*", ">", ",", "?", " ", "%", "2C", "25", "0A", "\n", "\u{85}", "é", "$queue/", "$topic/"];
        for _ in 0..20_000 {
            let given: String = (0..rng.usize(1..6)).map(|_| rng.choice(pieces).unwrap()).collect();
            let address = destination(&given).unwrap();
            assert_eq!(topic(&address), given);
            assert!(!address.is_wildcard() && address.for_policy().members().eq([address.for_policy()]), "{given:?}");
        }
    }

    #[test]
    fn filters_follow_the_specification() {
        let read = |filter| pattern(filter).map(|(address, group)| (address.name.to_string(), group)).ok();
        assert_eq!(read("T/acme/+/x.y/#"), Some(("T.acme.*.x/y.>".into(), None)));
        assert_eq!(read("$share/g/#"), Some((">".into(), Some("g"))));
        assert_eq!(read("/#"), Some((".>".into(), None)));
        for filter in ["", "a#", "#/a", "a/+b", "a/#/#", "$share/g", "$share/+/a", "$share//a", "$share/g/", "a\0"] {
            assert_eq!(read(filter), None, "{filter:?}");
        }
    }
}
