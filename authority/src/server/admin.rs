//! The routes for administrators, and how they prove who they are.

use hyper::body::Bytes;
use tenantry_core::admin::Mandate;
use tenantry_core::{Fingerprint, Leaf, Uid, statement};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::now;

use super::Service;
use super::http::{Request, check_clock};
use crate::api::{self, Actor, Signed};
use crate::error::{Error, Result};
use crate::nodes::signer_of;

/// The most bytes in a request, which may hold several policy files. A tenant's administrator needs room for one.
const MAX_FROM_REGION: usize = 32 << 20;
const MAX_FROM_TENANT: usize = 4 << 20;

impl Service {
    pub(super) async fn administer(&self, path: &str, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let (actor, digest) = match self.authenticate(path, &request) {
            Ok(known) => known,
            Err(refusal) => {
                request.discard(MAX_FROM_TENANT).await;
                self.record_event(Event::new(Kind::Refused).action(path).remote(remote).reason(&refusal));
                return Err(refusal);
            }
        };
        let refused = Event::new(Kind::Refused).action(path).remote(remote).by(&actor);
        let outcome = self.carry_out(path, request, actor, digest).await;
        outcome.inspect_err(|error| self.record_event(refused.reason(error)))
    }

    async fn carry_out(
        &self,
        path: &str,
        request: Request,
        actor: Actor,
        digest: Option<Fingerprint>,
    ) -> Result<Bytes> {
        let body =
            request.upload(if actor.mandate == Mandate::Region { MAX_FROM_REGION } else { MAX_FROM_TENANT }).await?;
        if digest.is_some_and(|digest| digest != Fingerprint::of(body.as_bytes())) {
            return Err(Error::BodyNotSigned);
        }
        // A few at a time, so that administrators cannot take every connection to the store from the nodes.
        let _turn = self.administrators.acquire().await.map_err(|_| Error::Stopping)?;
        self.read_current(|store, view| actor.check_again(store, view))?;
        let region = self.authority.acting_for(actor, self.view(), self.health());
        let route = path.strip_prefix(api::PREFIX).unwrap_or_default();
        let reply = tokio::task::block_in_place(|| api::dispatch(&region, route, &body));
        let reply = reply.ok_or_else(|| Error::NoRoute { method: "POST".into(), path: path.into() })??;
        Ok(reply.into())
    }

    /// The administrator who sent a request, and the digest of the body if the administrator signed that.
    fn authenticate(&self, path: &str, request: &Request) -> Result<(Actor, Option<Fingerprint>)> {
        let (leaf, id, digest) = match (request.statement(), &request.certificate) {
            (Ok(statement), _) => {
                let (leaf, Signed { iat, aud, route, sha256, jti }) = statement::read_self_signed(statement)?;
                check_clock(iat)?;
                if aud != self.view().fingerprint() || route != path {
                    return Err(Error::SignedForOther);
                }
                (leaf, jti, Some(sha256))
            }
            // A web page can make a browser post with its certificate, and the browser then names the page's origin.
            (Err(_), Some(_)) if request.is_from_page() => return Err(Error::FromWebPage),
            (Err(_), Some(certificate)) => (Leaf::from_der(certificate)?, Uid::random()?.to_string(), None),
            (Err(_), None) => return Err(Error::AdministratorMissing),
        };
        // The handshake or the statement has proved the key. All else comes from the region's own row for that key.
        let (node, view) = self.read_current(|store, view| Ok((signer_of(store, view, &leaf)?, view.clone())))?;
        node.check_administrator(leaf.key().fingerprint(), &view, now())?;
        let request = Fingerprint::of(format!("{} {id}", node.uid).as_bytes());
        Ok((Actor { mandate: Mandate::of(&node.identity.tenant), node, request }, digest))
    }
}
