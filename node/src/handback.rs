//! Giving a restored region back what it signed after its backup.

use std::path::Path;

use tenantry_core::bundle::PolicyRecord;
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Bundle, ErrorKind, Result};

use crate::client::Client;
use crate::directory::Directory;
use crate::policies::Journal;
use crate::wire::{self, LostPolicies, Poll, Position};
use crate::{Snapshot, now};

/// Sends the region its own record and its own policies. Each bears the region's signature.
pub(crate) fn hand_back(client: &Client, Snapshot { bundle, credential, .. }: &Snapshot) -> Result<()> {
    let sender = statement::sign(&Poll::new(now(), 0, Position::default()), credential)?;
    if let Some(record) = bundle.own_record() {
        client.upload("/v1/record", &sender, record, 0)?;
    }
    let mut signed = bundle.policies().own_records().peekable();
    let mut checkpoint = bundle.policies().checkpoint().cloned();
    while checkpoint.is_some() || signed.peek().is_some() {
        let (mut page, mut bytes) = (LostPolicies { checkpoint: checkpoint.take(), signed: Vec::new() }, 0);
        while let Some(policy) = signed.next_if(|policy| bytes == 0 || bytes + policy.len() <= PolicyRecord::LIMIT) {
            bytes += policy.len();
            page.signed.push(policy.clone());
        }
        match client.upload("/v1/policies", &sender, &wire::to_json(&page)?, 0) {
            // A region of the first release lacks this route.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => break,
            outcome => outcome?,
        };
    }
    Ok(())
}

/// The bundle and the policies in an identity directory, from `bundle.json` and `policies.jsonl` alone.
///
/// `path` is the directory, or the bundle's file. Nothing is verified: the caller checks the signatures of what it uses.
pub fn read_bundle(path: &Path) -> Result<Bundle> {
    let (bundle, dir) = match path.parent().filter(|_| path.is_file()) {
        Some(dir) => (Directory::read_bundle(path)?, dir),
        None => (Directory::read_bundle(&path.join(crate::directory::BUNDLE))?, path),
    };
    Ok(Journal::default().read_into(dir, &bundle)?.unwrap_or(bundle))
}
