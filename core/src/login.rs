//! Logins, for brokers without TLS: a short-lived statement for one broker, which accepts it once.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::error::check_size;
use crate::message::{MAX_SIGNATURE, Sender, Verifier, check_not_ahead, unique_id};
use crate::statement::{self, Claims};
use crate::text::Quoted;
use crate::{ErrorKind, Fingerprint, Peer, Result, Tenant};

/// For how many seconds a login is valid.
const LOGIN_LIFETIME: u64 = 60;

const MAX_AUDIENCE: usize = 255;
const MAX_PER_TENANT: usize = 1 << 16;
const MAX_REMEMBERED: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Login {
    aud: String,
    iat: u64,
    jti: String,
}

impl Claims for Login {
    const TYP: &'static str = "tenantry-login";
    const LIMIT: usize = MAX_SIGNATURE;
}

pub(crate) fn check_audience(audience: &str) -> Result<()> {
    if audience.is_empty() {
        return Err(ErrorKind::InvalidArgument.because("the audience is empty; give the broker's audience setting"));
    }
    check_size("the audience", audience.len(), MAX_AUDIENCE)
}

impl Sender {
    /// A login for the one broker that calls itself `audience`.
    pub fn login(&self, audience: &str, now: u64) -> Result<String> {
        check_audience(audience)?;
        statement::sign(&Login { aud: audience.to_owned(), iat: now, jti: unique_id()? }, self.credential_at(now)?)
    }
}

/// A login that holds in every way but one: it may have been used before.
pub(crate) struct Presented {
    pub(crate) peer: Peer,
    pub(crate) iat: u64,
    id: Fingerprint,
}

impl Verifier {
    /// Unlike a message, a login needs a leaf that still holds now.
    pub(crate) fn read_login(&self, login: &[u8], audience: &str, now: u64) -> Result<Presented> {
        check_size("the login", login.len(), MAX_SIGNATURE)?;
        let login = str::from_utf8(login).map_err(|_| ErrorKind::Malformed.because("the login is not text"))?;
        let (peer, Login { aud, iat, jti }) = self.read(login.trim_ascii())?;
        let who = peer.identity();
        self.policy().bundle().recheck(&peer, now)?;
        if aud != audience {
            let message = format!("the login of {who} is for audience {}, not {}", Quoted(&aud), Quoted(audience));
            return Err(ErrorKind::WrongDestination.because(message));
        }
        check_not_ahead(iat, now).map_err(|error| error.context(who))?;
        if now.saturating_sub(iat) > LOGIN_LIFETIME {
            return Err(ErrorKind::Expired.because(format!(
                "the login of {who} is {} s old; make a new one for each use, and check the clock on both machines",
                now - iat,
            )));
        }
        // The id owes nothing to the signature's bytes, since anyone can turn one ECDSA signature into another.
        let id = Fingerprint::of(format!("{}\0{jti}", peer.leaf().uid()).as_bytes());
        Ok(Presented { peer: Peer::clone(&peer), iat, id })
    }
}

/// The logins that were accepted and are still valid. When it is full it refuses, and never forgets.
pub(crate) struct ReplayMemory {
    /// Each tenant has a share, so that one cannot lock the others out.
    seen: HashMap<Tenant, BTreeSet<(u64, Fingerprint)>>,
    total: usize,
    /// Logins from before this time may have been used: they precede the start, or were dropped from memory.
    horizon: u64,
    swept_at: u64,
}

impl ReplayMemory {
    pub(crate) fn new(now: u64) -> Self {
        Self { seen: HashMap::new(), total: 0, horizon: now, swept_at: now }
    }

    pub(crate) fn spend(&mut self, login: &Presented, now: u64) -> Result<()> {
        let who = login.peer.identity();
        self.spend_id(&who.tenant, (login.iat, login.id), now).map_err(|error| error.context(who))
    }

    fn spend_id(&mut self, tenant: &Tenant, entry: (u64, Fingerprint), now: u64) -> Result<()> {
        if now != self.swept_at {
            self.sweep(now);
        }
        if entry.0 < self.horizon {
            let message = "the login is from before this broker's start; make a new one, and check the client's clock";
            return Err(ErrorKind::Replayed.because(message));
        }
        let seen = self.seen.entry(tenant.clone()).or_default();
        if seen.contains(&entry) {
            return Err(ErrorKind::Replayed.because("the login was already used; make a new one for each use"));
        }
        if seen.len() >= MAX_PER_TENANT || self.total >= MAX_REMEMBERED {
            return Err(ErrorKind::Unavailable.because(format!(
                "too many logins in {LOGIN_LIFETIME} s; the limit is {MAX_PER_TENANT} a tenant and {MAX_REMEMBERED} in all"
            )));
        }
        seen.insert(entry);
        self.total += 1;
        Ok(())
    }

    fn sweep(&mut self, now: u64) {
        self.swept_at = now;
        self.seen.retain(|_, seen| {
            while let Some(&(iat, _)) = seen.first().filter(|(iat, _)| now.saturating_sub(*iat) > LOGIN_LIFETIME) {
                seen.pop_first();
                self.total -= 1;
                self.horizon = self.horizon.max(iat + 1);
            }
            !seen.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend(memory: &mut ReplayMemory, tenant: &Tenant, n: usize, iat: u64, now: u64) -> Result<(), ErrorKind> {
        let mut id = [0; 32];
        id[..8].copy_from_slice(&(n as u64).to_be_bytes());
        memory.spend_id(tenant, (iat, Fingerprint(id)), now).map_err(|error| error.kind())
    }

    #[test]
    fn a_tenant_that_fills_its_share_is_refused_alone_and_only_for_a_while() {
        let (acme, globex) = ("acme".parse().unwrap(), "globex".parse().unwrap());
        let mut memory = ReplayMemory::new(1000);
        (0..MAX_PER_TENANT).for_each(|n| spend(&mut memory, &acme, n, 1000, 1000).unwrap());
        assert_eq!(spend(&mut memory, &acme, MAX_PER_TENANT, 1000, 1000), Err(ErrorKind::Unavailable));
        assert_eq!(spend(&mut memory, &acme, 0, 1000, 1060), Err(ErrorKind::Replayed));
        assert_eq!(spend(&mut memory, &globex, 0, 1060, 1060), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 0, 1061, 1061), Ok(()));
        assert_eq!(memory.total, 2);
    }

    #[test]
    fn a_clock_that_steps_back_does_not_revive_a_forgotten_login() {
        let acme = "acme".parse().unwrap();
        let mut memory = ReplayMemory::new(1000);
        assert_eq!(spend(&mut memory, &acme, 1, 1000, 1000), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 2, 5000, 5000), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 1, 1000, 1010), Err(ErrorKind::Replayed));
        assert_eq!(spend(&mut memory, &acme, 3, 1010, 1010), Ok(()));
    }
}
