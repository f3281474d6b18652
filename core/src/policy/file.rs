//! Reads a tenant's policy file. Every refusal names its line and its remedy.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::rules::UNITS;
use super::{Pattern, Quota, Rights, Rules, Share, Subject};
use crate::error::check_size;
use crate::text::{Quoted, suggestion};
use crate::{Error, ErrorKind, Result, Tenant, TenantSet};

/// The most bytes in a policy file.
pub const MAX_POLICY_FILE: usize = 1 << 20;
/// The most groups in a policy.
pub const MAX_GROUPS: usize = 256;
/// The most shares in a policy.
pub const MAX_SHARES: usize = 256;
/// The most guests that one share lists by name.
pub const MAX_GUESTS: usize = 1024;
/// The most patterns in all of a policy's groups and shares together.
pub const MAX_RULES: usize = 4096;

type Value<'a> = Spanned<DeValue<'a>>;

/// A policy file that has been checked. It prints in a standard layout, and equals any file that says the same.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PolicyFile {
    /// Whom it is for.
    pub subject: Subject,
    /// What it says.
    pub rules: Rules,
    /// The file as it was written, comments included, with no byte-order mark and with Unix line ends.
    pub text: String,
}

impl PartialEq for PolicyFile {
    fn eq(&self, other: &Self) -> bool {
        (&self.subject, &self.rules) == (&other.subject, &other.rules)
    }
}

impl PolicyFile {
    /// Reads a file of UTF-8, with or without a byte-order mark, and with either kind of line end.
    pub fn parse(file: &[u8]) -> Result<Self> {
        check_size("the policy file", file.len(), MAX_POLICY_FILE)?;
        let text = str::from_utf8(file).map_err(|error| {
            let line = line_at(file, error.valid_up_to());
            ErrorKind::Malformed.because(format!("line {line}: the file is not UTF-8; save it as UTF-8"))
        })?;
        Reader { text: text.trim_start_matches('\u{feff}'), rules: 0 }.file()
    }
}

impl fmt::Display for PolicyFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rules.to_file(&self.subject))
    }
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

struct Reader<'a> {
    text: &'a str,
    /// How many patterns have been read.
    rules: usize,
}

impl Reader<'_> {
    fn locate(&self, span: Range<usize>, error: Error) -> Error {
        error.context(format!("line {}", line_at(self.text.as_bytes(), span.start)))
    }

    fn refuse<T>(&self, at: &Spanned<impl Sized>, message: impl Into<String>) -> Result<T> {
        Err(self.locate(at.span(), ErrorKind::InvalidArgument.because(message)))
    }

    fn at_most(&self, at: &Value<'_>, count: usize, limit: usize, what: &str, remedy: &str) -> Result<()> {
        if count > limit {
            let message = format!("there are more than {limit} {what}, which is the limit; {remedy}");
            return Err(self.locate(at.span(), ErrorKind::TooLarge.because(message)));
        }
        Ok(())
    }

    fn file(mut self) -> Result<PolicyFile> {
        let root = DeTable::parse(self.text).map_err(|error| {
            let message = format!("this is not TOML: {}; correct that line", error.message().replace('\n', "; "));
            self.locate(error.span().unwrap_or_default(), ErrorKind::Malformed.because(message))
        })?;
        let keys = ["tenant", "names", "inboxes", "tickets", "limits", "groups", "share"];
        let [tenant, names, inboxes, tickets, limits, groups, shares] = self.keys(root.get_ref(), "", keys)?;
        let Some(tenant) = tenant else {
            return self.refuse(&root, "the file names no tenant; start it with tenant = \"NAME\", or tenant = \"*\"");
        };
        let subject = self.parsed(tenant, "tenant = \"acme\"", str::parse)?;

        let mut rules = Rules::default();
        if let Some(names) = names {
            rules.plain_names = match names.get_ref().as_str() {
                Some("plain") => true,
                Some("qualified") => false,
                _ => return self.refuse(names, "write names = \"plain\" or names = \"qualified\""),
            };
        }
        if let Some(inboxes) = inboxes {
            rules.inboxes = self.switch(inboxes, "inboxes")?;
        }
        if let Some(tickets) = tickets {
            rules.tickets = self.switch(tickets, "tickets")?;
        }
        if let Some(limits) = limits {
            rules.limits = self.limits(limits)?;
        }
        for (name, group) in groups.map(|it| self.table(it, "[groups.NAME]")).transpose()?.into_iter().flatten() {
            self.at_most(group, rules.groups.len() + 1, MAX_GROUPS, "groups", "use {agent} to make one serve many")?;
            let name = name.get_ref().parse().map_err(|error| self.locate(name.span(), error))?;
            let table = self.table(group, "[groups.NAME], with read and write below it")?;
            let [read, write] = self.keys(table, &format!(" in [groups.{name}]"), ["read", "write"])?;
            rules.groups.insert(name, self.rights(read, write, |_| Ok(()))?);
        }
        if let Some(shares) = shares {
            let Some(list) = shares.get_ref().as_array() else {
                return self.refuse(shares, "start each share with [[share]], in double brackets");
            };
            for share in list {
                self.at_most(share, rules.shares.len() + 1, MAX_SHARES, "shares", "list several guests in one")?;
                rules.shares.push(self.share(share, &subject)?);
            }
        }
        Ok(PolicyFile { subject, rules, text: self.text.replace("\r\n", "\n") })
    }

    /// The value of each `known` key. Any other key is refused.
    fn keys<'t, 'i, const N: usize>(
        &self,
        table: &'t DeTable<'i>,
        place: &str,
        known: [&str; N],
    ) -> Result<[Option<&'t Value<'i>>; N]> {
        let unknown = table.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else {
            return Ok(known.map(|key| table.get(key)));
        };
        let remedy = match key.get_ref().as_ref() {
            "tenant" | "names" | "inboxes" | "tickets" => "; move it above the first [section]".to_owned(),
            other => suggestion(other, &known),
        };
        self.refuse(key, format!("unknown key {}{place}{remedy}", Quoted(key.get_ref())))
    }

    fn table<'t, 'i>(&self, value: &'t Value<'i>, form: &str) -> Result<&'t DeTable<'i>> {
        value.get_ref().as_table().map_or_else(|| self.refuse(value, format!("write this as the section {form}")), Ok)
    }

    fn switch(&self, value: &Value<'_>, key: &str) -> Result<bool> {
        let refuse = || self.refuse(value, format!("write {key} = true or {key} = false, with no quotes"));
        value.get_ref().as_bool().map_or_else(refuse, Ok)
    }

    fn parsed<T>(&self, value: &Value<'_>, example: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        match value.get_ref().as_str() {
            Some(text) => parse(text).map_err(|error| self.locate(value.span(), error)),
            None => self.refuse(value, format!("give text in quotes, as in {example}")),
        }
    }

    fn list<'t, 'i>(&self, value: &'t Value<'i>, example: &str) -> Result<&'t [Value<'i>]> {
        match value.get_ref().as_array() {
            Some(items) => Ok(items),
            None => self.refuse(value, format!("give a list in brackets, as in {example}")),
        }
    }

    fn limits(&self, section: &Value<'_>) -> Result<BTreeMap<Quota, Option<u64>>> {
        let values = self.keys(self.table(section, "[limits]")?, " in [limits]", Quota::ALL.map(Quota::key))?;
        let given = Quota::ALL.into_iter().zip(values).filter_map(|(quota, value)| Some((quota, value?)));
        given.map(|(quota, value)| Ok((quota, self.limit(quota, value)?))).collect()
    }

    fn limit(&self, quota: Quota, value: &Value<'_>) -> Result<Option<u64>> {
        let number = match value.get_ref() {
            DeValue::String(text) if text == "unlimited" => return Ok(None),
            DeValue::String(text) if quota == Quota::Bytes => size(text),
            DeValue::Integer(integer) => u64::from_str_radix(integer.as_str(), integer.radix()).ok(),
            _ => None,
        };
        if let Some(number) = number.filter(|number| (1..=i64::MAX as u64).contains(number)) {
            return Ok(Some(number));
        }
        let (key, given) = (quota.key(), Quoted(self.text.get(value.span()).unwrap_or_default().trim_matches('"')));
        let remedy = match quota {
            Quota::Bytes => "is not a size; give one such as \"2 GiB\", in B, kB, KiB, MB, MiB, GB, GiB, TB or TiB",
            _ => "is not a limit; give a whole number from 1, with no quotes",
        };
        self.refuse(value, format!("{key} = {given} {remedy}, or \"unlimited\""))
    }

    fn rights(
        &mut self,
        read: Option<&Value<'_>>,
        write: Option<&Value<'_>>,
        check: impl Fn(&Pattern) -> Result<()>,
    ) -> Result<Rights> {
        let mut patterns = |list: Option<&Value<'_>>| {
            let example = "[\"/queue/orders\", \"/topic/prices.>\"]";
            let items = list.map_or(Ok(&[][..]), |list| self.list(list, example))?;
            let read_one = |item| {
                self.rules += 1;
                self.at_most(item, self.rules, MAX_RULES, "patterns", "use wildcards, or {agent}")?;
                self.parsed(item, example, |text| text.parse().and_then(|it| check(&it).map(|()| it)))
            };
            items.iter().map(read_one).collect::<Result<_>>()
        };
        Ok(Rights { read: patterns(read)?, write: patterns(write)? })
    }

    fn share(&mut self, share: &Value<'_>, subject: &Subject) -> Result<Share> {
        let Subject::Tenant(owner) = subject else {
            return self.refuse(share, "only the owner of a name can share it; move this share to that tenant's file");
        };
        let table = self.table(share, "[[share]]")?;
        let [with, read, write] = self.keys(table, " in [[share]]", ["with", "read", "write"])?;
        let Some(with) = with else {
            return self.refuse(share, "the share names no guest; add with = [\"TENANT\"], or with = \"*\"");
        };
        let with = self.guests(with, owner)?;
        let rights = self.rights(read, write, |pattern| check_shared(pattern, owner, &with))?;
        if rights == Rights::default() {
            return self.refuse(share, "the share offers nothing; add read or write, or remove it");
        }
        Ok(Share { with, rights })
    }

    fn guests(&self, with: &Value<'_>, owner: &Tenant) -> Result<TenantSet> {
        let example = "with = [\"globex\"], or write with = \"*\"";
        let is_everyone = |value: &Value<'_>| value.get_ref().as_str() == Some("*");
        let items = if is_everyone(with) { std::slice::from_ref(with) } else { self.list(with, example)? };
        self.at_most(with, items.len(), MAX_GUESTS, "guests in one share", "write with = \"*\", or add a share")?;
        match items {
            [] => return self.refuse(with, "the share names no guest; list one, or remove the share"),
            [only] if is_everyone(only) => return Ok(TenantSet::All),
            _ => {}
        }
        let guest = |text: &str| match text {
            "*" => {
                Err(ErrorKind::InvalidArgument.because("'*' is every tenant, so it stands alone; write with = \"*\""))
            }
            _ if text == owner.as_str() => Err(ErrorKind::InvalidArgument
                .because(format!("'{owner}' cannot be its own guest; give its agents rights with a group"))),
            _ => Tenant::ordinary(text),
        };
        items.iter().map(|item| self.parsed(item, example, guest)).collect::<Result<_>>().map(TenantSet::Only)
    }
}

fn check_shared(pattern: &Pattern, owner: &Tenant, guests: &TenantSet) -> Result<()> {
    let has_one_guest = matches!(guests, TenantSet::Only(guests) if guests.len() == 1);
    let problem = if pattern.tenant().is_some_and(|tenant| tenant != owner.as_str()) {
        format!("is another tenant's name, and '{owner}' can share only its own; put the share in its owner's file")
    } else if pattern.names_dead_letters() {
        "names dead letters, which a guest never sees; leave it out".to_owned()
    } else if pattern.has_placeholder() && !has_one_guest {
        "has a placeholder, and two guests can have agents of one name; give each guest a share of its own".to_owned()
    } else {
        return Ok(());
    };
    Err(ErrorKind::InvalidArgument.because(format!("{} {problem}", Quoted(&pattern.to_string()))))
}

/// The bytes in `2 GiB`, `1.5GB` or `4096`. A fraction of a byte is dropped.
fn size(text: &str) -> Option<u64> {
    let number = text.trim().trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &text.trim()[number.len()..] {
        "" => 1,
        given => UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(given))?.1,
    };
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits: u128 = [whole, fraction].concat().parse().ok().filter(|_| !whole.is_empty())?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / scale).try_into().ok()
}
