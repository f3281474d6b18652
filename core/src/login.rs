//! Logins, for brokers without TLS: a short-lived statement for one broker, which accepts it once.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::error::{area_errors, check_size};
use crate::message::{MAX_SIGNATURE, Sender, Verifier, check_not_ahead, unique_id};
use crate::statement::{self, Claims};
use crate::text::Excerpt;
use crate::{Error, Fingerprint, Identity, Peer, Result, Tenant};

/// For how many seconds a login is valid.
pub const LOGIN_LIFETIME: u64 = 60;

const MAX_AUDIENCE: usize = 255;
const MAX_PER_TENANT: usize = 1 << 16;
const MAX_REMEMBERED: usize = 1 << 20;

area_errors! {
    /// Why a login cannot be made, or is refused.
    Login: LoginError {
        NoAudience => InvalidArgument("the audience is empty; give the broker's audience setting"),
        NotText => Malformed("the login is not text"),
        OtherAudience { who: Identity, given: Excerpt, expected: Excerpt } =>
            WrongDestination("the login of {who} is for audience {given}, not {expected}"),
        TooOld { who: Identity, age: u64 } => Expired(
            "the login of {who} is {age} s old; make a new one for each use, and check the clock on both machines"
        ),
        TenantNotAllowed { who: Identity } => Denied("{who} is not in allowed_tenants"),
        NotAClient { who: Identity } => WrongPurpose("{who} is a broker, and cannot log in"),
        CertificateEnding { who: Identity, left: u64 } =>
            Expired("the certificate of {who} has {left} s left; renew it with `tenantry refresh`"),
        BeforeHorizon =>
            Replayed("the login is from before this broker's start; make a new one, and check the client's clock"),
        AlreadyUsed => Replayed("the login was already used; make a new one for each use"),
        TooMany => Unavailable(
            "too many logins in {LOGIN_LIFETIME} s; the limit is {MAX_PER_TENANT} a tenant and {MAX_REMEMBERED} in all"
        ),
    }
}

/// A login that was accepted. A broker stores this, so that it still refuses a second use after a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsedLogin {
    tenant: Tenant,
    iat: u64,
    id: Fingerprint,
}

impl UsedLogin {
    /// When the client made the login, by the client's clock.
    pub fn issued_at(&self) -> u64 {
        self.iat
    }
}

/// What a broker stored of its logins before it last stopped.
#[derive(Clone, Debug)]
pub struct History {
    /// The time from which `logins` is complete. A login from before it may have been used without being listed.
    pub horizon: u64,
    /// The logins that were accepted.
    pub logins: Vec<UsedLogin>,
}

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
        return Err(LoginError::NoAudience.into());
    }
    check_size("the audience", audience.len(), MAX_AUDIENCE)
}

impl Sender {
    /// A login for the one broker that calls itself `audience`.
    pub fn login(&self, audience: &str, now: u64) -> Result<String> {
        // A broker trims its own setting, so an audience with spaces around it could never match.
        check_size("the audience", audience.len(), MAX_AUDIENCE)?;
        let audience = audience.trim();
        check_audience(audience)?;
        statement::sign(&Login { aud: audience.to_owned(), iat: now, jti: unique_id()? }, self.credential_at(now)?)
    }
}

/// A login that has passed every check except the one for an earlier use.
pub(crate) struct Presented {
    pub(crate) peer: Peer,
    pub(crate) used: UsedLogin,
}

impl Verifier {
    /// Unlike a message, a login needs a leaf that still holds now.
    pub(crate) fn read_login(&self, login: &[u8], audience: &str, now: u64) -> Result<Presented> {
        check_size("the login", login.len(), MAX_SIGNATURE)?;
        let login = str::from_utf8(login).map_err(|_| LoginError::NotText)?;
        let (peer, Login { aud, iat, jti }) = self.read(login.trim_ascii())?;
        let who = peer.identity();
        self.policy().bundle().recheck(&peer, now)?;
        if aud != audience {
            let (given, expected) = (Excerpt::of(&aud), Excerpt::of(audience));
            return Err(LoginError::OtherAudience { who: who.clone(), given, expected }.into());
        }
        check_not_ahead(iat, now).map_err(|error| error.context(who))?;
        if now.saturating_sub(iat) > LOGIN_LIFETIME {
            return Err(LoginError::TooOld { who: who.clone(), age: now - iat }.into());
        }
        // The id does not depend on the signature's bytes, since anyone can turn one ECDSA signature into another.
        let id = Fingerprint::of(format!("{}\0{jti}", peer.leaf().uid()).as_bytes());
        Ok(Presented { peer: Peer::clone(&peer), used: UsedLogin { tenant: who.tenant.clone(), iat, id } })
    }
}

/// The logins that were accepted and are still valid. When it is full it refuses, and never forgets.
pub(crate) struct ReplayMemory {
    /// Each tenant has a limit of its own, so that one cannot lock the others out.
    seen: HashMap<Tenant, BTreeSet<(u64, Fingerprint)>>,
    total: usize,
    /// Logins from before this time may have been used: nothing was stored then, or they were dropped from memory.
    horizon: u64,
    swept_at: u64,
}

impl ReplayMemory {
    /// The memory of a broker that starts at `now`. With no history, it refuses every login from before then.
    pub(crate) fn new(history: Option<History>, now: u64) -> Self {
        let History { horizon, logins } = history.unwrap_or(History { horizon: now, logins: Vec::new() });
        // A horizon that was stored under a wrong clock must not lock every client out once the clock is set right.
        let mut memory = Self { seen: HashMap::new(), total: 0, horizon: horizon.min(now), swept_at: now };
        for UsedLogin { tenant, iat, id } in logins {
            memory.total += usize::from(memory.seen.entry(tenant).or_default().insert((iat, id)));
        }
        memory.sweep(now);
        memory
    }

    pub(crate) fn spend(&mut self, login: &Presented, now: u64) -> Result<()> {
        let UsedLogin { tenant, iat, id } = &login.used;
        self.spend_id(tenant, (*iat, *id), now).map_err(|cause| Error::from(cause).context(login.peer.identity()))
    }

    fn spend_id(&mut self, tenant: &Tenant, entry: (u64, Fingerprint), now: u64) -> Result<(), LoginError> {
        if now != self.swept_at {
            self.sweep(now);
        }
        if entry.0 < self.horizon {
            return Err(LoginError::BeforeHorizon);
        }
        let seen = self.seen.entry(tenant.clone()).or_default();
        if seen.contains(&entry) {
            return Err(LoginError::AlreadyUsed);
        }
        if seen.len() >= MAX_PER_TENANT || self.total >= MAX_REMEMBERED {
            return Err(LoginError::TooMany);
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

    fn spend(memory: &mut ReplayMemory, tenant: &Tenant, n: usize, iat: u64, now: u64) -> Result<(), LoginError> {
        let mut id = [0; 32];
        id[..8].copy_from_slice(&(n as u64).to_be_bytes());
        memory.spend_id(tenant, (iat, Fingerprint(id)), now)
    }

    #[test]
    fn a_tenant_that_reaches_its_limit_is_refused_alone_and_only_for_a_while() {
        let (acme, globex) = ("acme".parse().unwrap(), "globex".parse().unwrap());
        let mut memory = ReplayMemory::new(None, 1000);
        (0..MAX_PER_TENANT).for_each(|n| spend(&mut memory, &acme, n, 1000, 1000).unwrap());
        assert_eq!(spend(&mut memory, &acme, MAX_PER_TENANT, 1000, 1000), Err(LoginError::TooMany));
        assert_eq!(spend(&mut memory, &acme, 0, 1000, 1060), Err(LoginError::AlreadyUsed));
        assert_eq!(spend(&mut memory, &globex, 0, 1060, 1060), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 0, 1061, 1061), Ok(()));
        assert_eq!(memory.total, 2);
    }

    #[test]
    fn a_clock_that_steps_back_does_not_revive_a_forgotten_login() {
        let acme = "acme".parse().unwrap();
        let mut memory = ReplayMemory::new(None, 1000);
        assert_eq!(spend(&mut memory, &acme, 1, 1000, 1000), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 2, 5000, 5000), Ok(()));
        assert_eq!(spend(&mut memory, &acme, 1, 1000, 1010), Err(LoginError::BeforeHorizon));
        assert_eq!(spend(&mut memory, &acme, 3, 1010, 1010), Ok(()));
    }
}
