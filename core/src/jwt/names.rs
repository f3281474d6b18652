//! Matching a JWT's subject, and naming its holder.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::JwtError;
use crate::text::{Excerpt, serde_as_text};
use crate::{Agent, Error, Result};

const MAX_LENGTH: usize = 256;
const MAX_WILDCARDS: usize = 8;

/// The subjects that a rule accepts. `*` stands for any text, and everything else for itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubjectPattern(String);

impl SubjectPattern {
    /// The text that each wildcard stands for, if the whole subject matches. Earlier wildcards take the least.
    pub(super) fn captures<'a>(&self, subject: &'a str) -> Option<Vec<&'a str>> {
        let literals: Vec<_> = self.0.split('*').collect();
        let [first, middle @ .., last] = &literals[..] else { return (subject == self.0).then(Vec::new) };
        let (mut unmatched, mut captures) = (subject.strip_prefix(first)?.strip_suffix(last)?, Vec::new());
        for literal in middle {
            let (captured, after) = unmatched.split_once(literal)?;
            captures.push(captured);
            unmatched = after;
        }
        captures.push(unmatched);
        Some(captures)
    }
}

impl FromStr for SubjectPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !(1..=MAX_LENGTH).contains(&text.len()) || text.contains("**") || text.matches('*').count() > MAX_WILDCARDS {
            return Err(JwtError::Pattern.into());
        }
        Ok(Self(text.into()))
    }
}

/// An agent's name with placeholders in braces, such as `{namespace}_{serviceaccount}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentTemplate(String);

impl AgentTemplate {
    pub(super) fn fill(&self, claims: &Value, wildcards: &[&str]) -> Result<Agent> {
        agent(&self.substitute(|placeholder| {
            let kubernetes = &claims["kubernetes.io"];
            let value = match (placeholder, placeholder.parse::<usize>()) {
                (_, Ok(number)) => wildcards.get(number.wrapping_sub(1)).copied(),
                ("namespace", _) if kubernetes.is_object() => kubernetes["namespace"].as_str(),
                ("serviceaccount" | "pod", _) if kubernetes.is_object() => kubernetes[placeholder]["name"].as_str(),
                _ => claims[placeholder].as_str(),
            };
            Ok(value.ok_or_else(|| JwtError::NoValue { placeholder: Excerpt::of(placeholder) })?)
        })?)
    }

    fn substitute<'a>(&self, value: impl Fn(&str) -> Result<&'a str>) -> Result<String> {
        let invalid = || Error::from(JwtError::Template { given: Excerpt::of(&self.0) });
        let mut pieces = self.0.split('{');
        let mut name = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (placeholder, literal) = piece.split_once('}').filter(|it| !it.0.is_empty()).ok_or_else(invalid)?;
            name.extend([&dashed(value(placeholder)?), literal]);
        }
        Ok(name)
    }
}

impl FromStr for AgentTemplate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let template = Self(text.into());
        if text.len() > MAX_LENGTH || template.substitute(|_| Ok("x"))?.parse::<Agent>().is_err() {
            return Err(JwtError::Template { given: Excerpt::of(text) }.into());
        }
        Ok(template)
    }
}

/// Two subjects can give one name this way. The region then refuses the second, since a name belongs to one subject.
fn dashed(value: &str) -> String {
    value.replace(['.', ':', '/', '@'], "-")
}

pub(super) fn agent(name: &str) -> Result<Agent> {
    dashed(name).parse().map_err(|error| JwtError::NotAnAgent { error }.into())
}

impl fmt::Display for SubjectPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for AgentTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(SubjectPattern);
serde_as_text!(AgentTemplate);
