//! Destinations as STOMP headers spell them.

use std::borrow::Cow;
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

/// The members of a header, each with whether it is a private alias. A name with no prefix is a queue.
fn split(header: &str) -> Result<Vec<(Address, bool)>> {
    let names = header.split_once('?').map_or(header, |(names, _options)| names);
    let (mut members, mut length) = (Vec::new(), 0);
    for member in names.split(',').map(trim).filter(|member| !member.is_empty()) {
        let prefixed =
            PREFIXES.iter().find_map(|(prefix, kind, alias)| Some((member.strip_prefix(prefix)?, *kind, *alias)));
        let (name, kind, is_alias) = prefixed.unwrap_or((member, Kind::Queue, false));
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

/// A destination that the engine wrote as `queue://NAME`, as STOMP spells it. Other text stays as it is.
pub(super) fn respell(text: &str) -> Cow<'_, str> {
    let uri = PREFIXES[6..].iter().find_map(|(prefix, kind, _)| Some(Address::new(*kind, text.strip_prefix(prefix)?)));
    uri.map_or(text.into(), |address| spell(&address).into())
}

/// One connection's names for its temporary destinations.
#[derive(Default)]
pub(super) struct Aliases {
    addresses: HashMap<Address, Address>,
    spellings: HashMap<Address, String>,
}

impl Aliases {
    /// The members of a header. An alias is created at its first use.
    pub(super) fn resolve(&mut self, header: &str, connection: &mut Connection<'_>) -> Result<Vec<Address>> {
        let resolve = |(alias, is_alias): (Address, bool)| {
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
        split(header)?.into_iter().map(resolve).collect()
    }

    /// The members of a header, with no alias created.
    pub(super) fn look_up(&self, header: &str) -> Result<Vec<Address>> {
        let known = |(name, is_alias)| self.addresses.get(&name).filter(|_| is_alias).cloned().unwrap_or(name);
        Ok(split(header)?.into_iter().map(known).collect())
    }

    pub(super) fn spell(&self, address: &Address) -> String {
        self.spellings.get(address).cloned().unwrap_or_else(|| spell(address))
    }
}
