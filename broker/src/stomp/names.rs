//! Destinations as STOMP headers spell them.

use std::collections::HashMap;

use tenantry_core::policy::MAX_DESTINATION;
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use crate::address::{Address, Kind};
use crate::engine::Connection;

/// Each prefix, its type, and whether the name after it is private to the connection. The first four are in the order
/// of [`Kind`], so that a kind can be used as an index.
const PREFIXES: [(&str, Kind, bool); 10] = [
    ("/queue/", Kind::Queue, false),
    ("/topic/", Kind::Topic, false),
    ("/remote-temp-queue/", Kind::TempQueue, false),
    ("/remote-temp-topic/", Kind::TempTopic, false),
    ("/temp-queue/", Kind::TempQueue, true),
    ("/temp-topic/", Kind::TempTopic, true),
    ("queue://", Kind::Queue, false),
    ("topic://", Kind::Topic, false),
    ("temp-queue://", Kind::TempQueue, false),
    ("temp-topic://", Kind::TempTopic, false),
];

fn trim(text: &str) -> &str {
    text.trim_matches(|c| c <= ' ')
}

/// One member's name, its type, and whether it is a private alias. A name with no prefix is a queue.
fn read(member: &str) -> (&str, Kind, bool) {
    let prefixed =
        PREFIXES.iter().find_map(|(prefix, kind, alias)| Some((member.strip_prefix(prefix)?, *kind, *alias)));
    prefixed.unwrap_or((member, Kind::Queue, false))
}

/// The members of a header, each with whether it is a private alias.
fn split(header: &str) -> Result<Vec<(Address, bool)>> {
    let names = header.split_once('?').map_or(header, |(names, _options)| names);
    let (mut members, mut length) = (Vec::new(), 0);
    for member in names.split(',').map(trim).filter(|member| !member.is_empty()) {
        let (name, kind, is_alias) = read(member);
        length += name.len() + usize::from(!members.is_empty());
        if length > MAX_DESTINATION {
            return Err(ErrorKind::TooLarge.because(format!("the destination has more than {MAX_DESTINATION} bytes")));
        }
        members.push((Address::new(kind, trim(name)), is_alias));
    }
    if members.is_empty() || members.iter().any(|(address, _)| address.name.is_empty()) {
        let message = format!("{} names no destination; write /queue/NAME or /topic/NAME", Quoted(header));
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    Ok(members)
}

/// The members of a header from a peer that has no aliases here.
pub(crate) fn members(header: &str) -> Result<Vec<Address>> {
    Ok(split(header)?.into_iter().map(|(address, _)| address).collect())
}

/// A destination as a connection that did not create it names it.
pub(crate) fn spell(address: &Address) -> String {
    [PREFIXES[address.kind as usize].0, &address.name].concat()
}

/// A header with each member's name put through `rename`. Its prefixes, spaces and options stay as they are.
pub(crate) fn rename_members(header: &str, rename: impl Fn(Address) -> Address) -> String {
    let (names, options) = header.split_at(header.find('?').unwrap_or(header.len()));
    let member = |member: &str| {
        let (name, kind, _) = read(trim(member));
        match member.rsplit_once(trim(name)).filter(|_| !trim(name).is_empty()) {
            Some((before, after)) => [before, &rename(Address::new(kind, trim(name))).name, after].concat(),
            None => member.to_owned(),
        }
    };
    names.split(',').map(member).collect::<Vec<_>>().join(",") + options
}

/// One connection's names for its temporary destinations.
#[derive(Default)]
pub(super) struct Aliases {
    addresses: HashMap<Address, Address>,
    spellings: HashMap<Address, String>,
}

impl Aliases {
    /// The stored names of a header's members.
    pub(super) fn resolve(&mut self, header: &str, connection: &mut Connection<'_>) -> Result<Vec<Address>> {
        let (given, naming) = (self.expand(header, connection)?, connection.naming());
        Ok(given.into_iter().map(|member| naming.resolve(member)).collect())
    }

    /// The members of a header, with plain names as they were given. An alias is created at its first use.
    pub(super) fn expand(&mut self, header: &str, connection: &mut Connection<'_>) -> Result<Vec<Address>> {
        let expand = |(alias, is_alias): (Address, bool)| {
            if !is_alias {
                return Ok(alias);
            }
            if let Some(address) = self.addresses.get(&alias) {
                return Ok(address.clone());
            }
            let address = connection.create_temporary(alias.kind)?;
            self.spellings.insert(address.clone(), [PREFIXES[alias.kind as usize + 2].0, &alias.name].concat());
            self.addresses.insert(alias, address.clone());
            Ok(address)
        };
        split(header)?.into_iter().map(expand).collect()
    }

    /// The members of a header as they were given, with no alias created.
    pub(super) fn look_up(&self, header: &str) -> Result<Vec<Address>> {
        let known = |(name, is_alias)| self.addresses.get(&name).filter(|_| is_alias).cloned().unwrap_or(name);
        Ok(split(header)?.into_iter().map(known).collect())
    }

    pub(super) fn spell(&self, address: &Address) -> String {
        self.spellings.get(address).cloned().unwrap_or_else(|| spell(address))
    }
}
