//! The routes on which a region gives out the keys of groups: public halves to senders, and private ones to members.

use hyper::body::Bytes;
use tenantry_core::group_key::WrappedKey;
use tenantry_core::statement;
use tenantry_node::now;
use tenantry_node::wire::{self, GroupKeyRequest, GroupKeys, GroupLookup};

use super::Service;
use super::http::{Request, check_clock};
use crate::error::{Error, Result};
use crate::group_keys::{Decided, GroupKey};
use crate::store::Store;
use crate::view::View;

impl Service {
    pub(super) async fn group(&self, request: Request) -> Result<Bytes> {
        let (leaf, GroupLookup { iat, group }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let listing = self.decide(|store, view| view.list_group(store, &leaf, &group, now())).await?;
        Ok(statement::sign_with_key(&listing, &self.view().key)?.into())
    }

    pub(super) async fn group_keys(&self, request: Request) -> Result<Bytes> {
        let (leaf, GroupKeyRequest { iat, wanted }) = statement::read_self_signed(request.text().await?.trim())?;
        check_clock(iat)?;
        let handout = self.decide(|store, view| view.hand_out(store, &leaf, &wanted, now())).await?;
        let wrap = |keys: &[GroupKey]| -> tenantry_core::Result<Vec<_>> {
            keys.iter().map(|key| WrappedKey::new(&key.private()?, leaf.key())).collect()
        };
        Ok(wire::to_json(&GroupKeys { current: wrap(&handout.current)?, earlier: wrap(&handout.earlier)? })?.into())
    }

    /// Decides on one state of the store, so that a member cannot get the key that its own revocation brought.
    async fn decide<T>(&self, decide: impl Fn(&dyn Store, &View) -> Result<Decided<T>>) -> Result<T> {
        let attempt = || self.read_current(|store, view| decide(store, view));
        match attempt()? {
            Decided::Answer(answer) => return Ok(answer),
            Decided::NeedsKeys(groups) => self.write(move |change| change.ensure_group_keys(&groups)).await?,
        }
        match attempt()? {
            Decided::Answer(answer) => Ok(answer),
            Decided::NeedsKeys(_) => Err(Error::Conflict),
        }
    }
}
