//! Evaluation, in SQL's three-valued logic: `None` is unknown.

use std::borrow::Cow;
use std::cmp::Ordering;

use tenantry_core::policy::TENANT_PROPERTY;

use super::{Comparison, Expr, MAX_STEPS, Piece};
use crate::message::{self, CORRELATION_ID, GROUP_SEQUENCE, Message, TYPE};

pub(super) struct Context<'a> {
    pub(super) message: &'a Message,
    pub(super) redeliveries: u16,
    pub(super) is_strict: bool,
    pub(super) steps: usize,
}

enum Value<'a> {
    Bool(bool),
    Number(Number),
    /// A text, and whether it may be read as a number or a boolean.
    Text(Cow<'a, str>, bool),
    /// A value that nothing is equal to, such as a byte array.
    Other,
}

#[derive(Clone, Copy)]
enum Number {
    Integer(i64),
    Float(f64),
}

impl<'a> Context<'a> {
    pub(super) fn truth(&mut self, expr: &'a Expr) -> Option<bool> {
        self.value(expr)?.boolean()
    }

    fn value(&mut self, expr: &'a Expr) -> Option<Value<'a>> {
        self.steps += 8;
        if self.steps > MAX_STEPS {
            return None;
        }
        Some(match expr {
            Expr::Null => return None,
            Expr::Bool(value) => Value::Bool(*value),
            Expr::Integer(value) => Value::Number(Number::Integer(*value)),
            Expr::Float(value) => Value::Number(Number::Float(*value)),
            Expr::Text(value) => self.text(&**value),
            Expr::Property(name) => self.property(name)?,
            Expr::Not(inner) => Value::Bool(!self.truth(inner)?),
            Expr::Negate(inner) => Value::Number(Number::Integer(0).apply(b'-', self.value(inner)?.number()?)?),
            Expr::And(terms) => Value::Bool(decided_by(false, terms.iter().map(|term| self.truth(term)))?),
            Expr::Or(terms) => Value::Bool(decided_by(true, terms.iter().map(|term| self.truth(term)))?),
            Expr::Arithmetic(first, rest) => {
                let first = self.value(first)?;
                rest.iter().try_fold(first, |left, (sign, right)| self.arithmetic(left, *sign, right))?
            }
            Expr::Compare(comparison, sides) => Value::Bool(self.compare(&sides[0], *comparison, &sides[1])?),
            Expr::Between(parts) => {
                let [value, low, high] = &**parts;
                let ends = [(Comparison::GreaterOrEqual, low), (Comparison::LessOrEqual, high)];
                Value::Bool(decided_by(false, ends.into_iter().map(|(how, end)| self.compare(value, how, end)))?)
            }
            Expr::In(value, members) => {
                let value = self.value(value)?;
                let equal = |member| Some(value.order(&self.value(member)?) == Some(Ordering::Equal));
                Value::Bool(decided_by(true, members.iter().map(equal))?)
            }
            Expr::Like(value, pattern) => match self.value(value)? {
                Value::Text(text, _) => Value::Bool(self.like(&text, pattern)),
                _ => Value::Bool(false),
            },
            Expr::IsNull(inner) => Value::Bool(self.value(inner).is_none()),
        })
    }

    /// As on ActiveMQ, `+` joins text. Two texts that both read as numbers are added.
    fn arithmetic(&mut self, left: Value<'a>, sign: u8, right: &'a Expr) -> Option<Value<'a>> {
        let right = self.value(right)?;
        match (left.number().zip(right.number()), left, right) {
            (Some((left, right)), ..) => left.apply(sign, right).map(Value::Number),
            (None, Value::Text(left, _), Value::Text(right, _)) if sign == b'+' => {
                self.steps += left.len() + right.len();
                Some(self.text(left + right))
            }
            _ => None,
        }
    }

    fn text(&self, text: impl Into<Cow<'a, str>>) -> Value<'a> {
        Value::Text(text.into(), !self.is_strict)
    }

    fn property(&mut self, name: &str) -> Option<Value<'a>> {
        let message = self.message;
        let integer = |value: u64| Some(Value::Number(Number::Integer(value.try_into().ok()?)));
        self.steps += message.properties.packed().len();
        let text = match name {
            "JMSPriority" => return integer(message.priority.into()),
            "JMSTimestamp" => return integer(message.timestamp),
            "JMSExpiration" => return integer(message.expires),
            "JMSMessageID" => {
                let own = || if self.is_strict { message.id().as_jms() } else { message.id().to_string() };
                return Some(self.text(message.sender_id.as_ref().map_or_else(own, ToString::to_string)));
            }
            "JMSXDeliveryCount" => return integer(u64::from(self.redeliveries) + 1),
            "JMSRedelivered" => return Some(Value::Bool(self.redeliveries > 0)),
            "JMSDestination" => return Some(self.text(message.envelope.destination.to_string())),
            "JMSReplyTo" => return Some(self.text(message.reply_to.as_ref()?.to_string())),
            GROUP_SEQUENCE => return Some(Value::Text(message.properties.header(name).unwrap_or("0").into(), true)),
            "JMSDeliveryMode" => Some(if message.persistent { "PERSISTENT" } else { "NON_PERSISTENT" }),
            "JMSCorrelationID" => message.properties.header(CORRELATION_ID),
            "JMSType" => message.properties.header(TYPE),
            "JMSXUserID" => message.envelope.sender.as_deref(),
            TENANT_PROPERTY if message.envelope.stamp.is_some() => message.envelope.stamp.as_deref(),
            _ => return self.users_property(name),
        };
        text.map(|text| self.text(text))
    }

    fn users_property(&self, name: &str) -> Option<Value<'a>> {
        // To a JMS consumer, these two headers are fields and no properties.
        let is_field = |value: &message::Value<'_>| {
            self.is_strict && matches!(value, message::Value::Header(_)) && [TYPE, CORRELATION_ID].contains(&name)
        };
        let (_, value) = self.message.properties.iter().find(|(other, value)| *other == name && !is_field(value))?;
        Some(match value {
            message::Value::Null => return None,
            message::Value::Header(text) => self.text(text),
            message::Value::Text(text) => self.text(text),
            message::Value::Bool(value) => Value::Bool(value),
            message::Value::Float(value) => Value::Number(Number::Float(value.into())),
            message::Value::Double(value) => Value::Number(Number::Float(value)),
            other => other.as_integer().map_or(Value::Other, |value| Value::Number(Number::Integer(value))),
        })
    }

    fn compare(&mut self, left: &'a Expr, comparison: Comparison, right: &'a Expr) -> Option<bool> {
        let Some(order) = self.value(left)?.order(&self.value(right)?) else {
            return Some(comparison == Comparison::NotEqual);
        };
        Some(match comparison {
            Comparison::Equal => order.is_eq(),
            Comparison::NotEqual => order.is_ne(),
            Comparison::Less => order.is_lt(),
            Comparison::LessOrEqual => order.is_le(),
            Comparison::Greater => order.is_gt(),
            Comparison::GreaterOrEqual => order.is_ge(),
        })
    }

    /// Matches from the left, and on a mismatch lets the latest `%` take one more character.
    fn like<'p>(&mut self, text: &str, mut pattern: &'p [Piece]) -> bool {
        let mut chars = text.chars();
        let mut latest: Option<(std::str::Chars<'_>, &'p [Piece])> = None;
        while self.steps <= MAX_STEPS {
            self.steps += 1;
            match pattern.split_first() {
                Some((Piece::Many, rest)) => (latest, pattern) = (Some((chars.clone(), rest)), rest),
                piece => match (piece, chars.next()) {
                    (None, None) => return true,
                    (Some((piece, rest)), Some(c)) if [Piece::One, Piece::Exactly(c)].contains(piece) => pattern = rest,
                    _ => {
                        let Some((start, after)) = &mut latest else { return false };
                        if start.next().is_none() {
                            return false;
                        }
                        (chars, pattern) = (start.clone(), *after);
                    }
                },
            }
        }
        false
    }
}

/// AND when `decisive` is false, and OR when it is true.
fn decided_by(decisive: bool, terms: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(!decisive);
    for term in terms {
        match term {
            Some(value) if value == decisive => return term,
            Some(_) => {}
            None => outcome = None,
        }
    }
    outcome
}

impl Value<'_> {
    fn boolean(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            Self::Text(text, true) => Some(text.eq_ignore_ascii_case("true")),
            Self::Text(_, false) | Self::Number(_) | Self::Other => None,
        }
    }

    fn number(&self) -> Option<Number> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(text, true) => {
                text.parse().map(Number::Integer).or_else(|_| text.parse().map(Number::Float)).ok()
            }
            Self::Text(_, false) | Self::Bool(_) | Self::Other => None,
        }
    }

    /// `None` if the two cannot be given one type.
    fn order(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Text(a, _), Self::Text(b, _)) => Some(a.cmp(b)),
            (Self::Bool(_), _) | (_, Self::Bool(_)) => Some(self.boolean()?.cmp(&other.boolean()?)),
            _ => match (self.number()?, other.number()?) {
                (Number::Integer(a), Number::Integer(b)) => Some(a.cmp(&b)),
                (a, b) => a.float().partial_cmp(&b.float()),
            },
        }
    }
}

impl Number {
    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Applies an arithmetic operator. As in ActiveMQ, division gives a float even for two integers. An integer
    /// overflow gives SQL's unknown.
    fn apply(self, sign: u8, other: Self) -> Option<Self> {
        match (self, sign, other) {
            (Self::Integer(a), b'+', Self::Integer(b)) => a.checked_add(b).map(Self::Integer),
            (Self::Integer(a), b'-', Self::Integer(b)) => a.checked_sub(b).map(Self::Integer),
            (Self::Integer(a), b'*', Self::Integer(b)) => a.checked_mul(b).map(Self::Integer),
            (a, b'+', b) => Some(Self::Float(a.float() + b.float())),
            (a, b'-', b) => Some(Self::Float(a.float() - b.float())),
            (a, b'*', b) => Some(Self::Float(a.float() * b.float())),
            (a, b'/', b) => Some(Self::Float(a.float() / b.float())),
            (a, _, b) => Some(Self::Float(a.float() % b.float())),
        }
    }
}
