//! A workload's proof of who it is: a JWT from its platform, such as a Kubernetes service account's token.

mod keys;
mod names;

pub use keys::KeySet;
pub use names::{AgentTemplate, SubjectPattern};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{area_errors, check_size};
use crate::text::{self, Excerpt, timestamp};
use crate::{Agent, Error, Result};

/// The most bytes in a JWT.
pub const MAX_JWT: usize = 16 << 10;
/// How many seconds the platform's clock may be ahead.
const SKEW: u64 = 60;

area_errors! {
    /// Why a JWT, or a rule or a key set for JWTs, is refused. No message quotes the JWT.
    Jwt: JwtError {
        NotAJwt => Malformed("it is not a JWT, which is three base64url parts joined by '.'; check the file"),
        Algorithm { found: Excerpt } => BadSignature(
            "the JWT has the algorithm {found}, which is not accepted or does not fit the issuer's key; use one of {}",
            keys::ALGORITHMS.join(", "),
        ),
        Critical => Malformed("the JWT has a critical header, and none is supported"),
        UnknownKey { id: Excerpt } => Untrusted(
            "the JWT is signed by key {id}, which the issuer's key set lacks; after a rotation, add the issuer again \
             with the new keys"
        ),
        Signature => BadSignature("the JWT's signature does not match any key of the issuer"),
        Issuer { found: Excerpt } => Untrusted(
            "the JWT's issuer (iss) is {found}, which is not this rule's --iss; use the token of the right issuer"
        ),
        Audience { wanted: Excerpt } => WrongDestination(
            "the JWT's audience (aud) does not include {wanted}; ask the platform for a token with that audience"
        ),
        Subject { found: Excerpt } => Denied("the JWT's subject (sub) {found} does not match the rule's --subject"),
        Missing { claim: &'static str } => Malformed("the JWT has no usable '{claim}' claim, which is required"),
        Expired { at: u64, now: u64 } => Expired(
            "the JWT expired at {}, and this clock says {}; give a file that the platform keeps current",
            timestamp(*at),
            timestamp(*now),
        ),
        NotYetValid { at: u64, now: u64 } => Clock(
            "the JWT is not valid until {} (nbf or iat), and this clock says {}; set the clock on both machines",
            timestamp(*at),
            timestamp(*now),
        ),
        NotAKeySet => Malformed("it is not a JWK set, which is JSON with a list of \"keys\""),
        NoUsableKey => Malformed("the key set holds no RSA, P-256, P-384 or Ed25519 key for signatures"),
        PrivateKey => InvalidArgument("the key set holds a private or a shared key; give the public keys only"),
        TooManyKeys => TooLarge("the key set has more than {} keys", keys::MAX_KEYS),
        Pattern => InvalidArgument(
            "a subject pattern has 1 to 256 characters and at most 8 wildcards, with some other text between any two"
        ),
        Template { given: Excerpt } => InvalidArgument(
            "{given} is not a template for an agent's name: use letters, digits, '-' and '_', with {{sub}}, \
             {{namespace}}, {{serviceaccount}}, {{pod}}, {{1}} for the subject's first wildcard, or another claim in braces"
        ),
        NoValue { placeholder: Excerpt } => Denied("the JWT has no text for {placeholder}, which the rule's --agent needs"),
        NotAnAgent { error: Error } => Denied("the JWT does not give a usable name: {error}"),
        OtherAgent { fixed: Agent, asked: Agent } => Denied(
            "the issuer's rule names this workload '{fixed}', not '{asked}'; leave --agent out"
        ),
    }
}

/// Which JWTs an issuer's rule accepts, and what it calls their holders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JwtRule {
    /// The exact `iss`.
    pub iss: String,
    /// A value that `aud` must include.
    pub audience: String,
    /// What `sub` must match.
    pub subject: SubjectPattern,
    /// The agent's name. Without one the workload chooses, or is named by the last part of its subject.
    pub agent: Option<AgentTemplate>,
}

/// The holder of a JWT that a rule has accepted.
#[derive(Clone, Debug)]
pub struct Workload {
    subject: String,
    /// The name that the rule fixes.
    agent: Option<Agent>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<Value>,
}

fn part<T: serde::de::DeserializeOwned>(encoded: &str) -> Result<T, JwtError> {
    text::decode("", encoded).ok().and_then(|json| serde_json::from_slice(&json).ok()).ok_or(JwtError::NotAJwt)
}

impl JwtRule {
    /// Checks a JWT's issuer, signature, audience, times and subject.
    pub fn verify(&self, jwt: &str, keys: &KeySet, now: u64) -> Result<Workload> {
        check_size("the JWT", jwt.len(), MAX_JWT)?;
        let [header, payload, signature] = jwt.splitn(4, '.').collect::<Vec<_>>()[..] else {
            return Err(JwtError::NotAJwt.into());
        };
        let signed = &jwt.as_bytes()[..header.len() + 1 + payload.len()];
        let (header, claims): (Header, Value) = (part(header)?, part(payload)?);
        if header.crit.is_some() {
            return Err(JwtError::Critical.into());
        }
        // The issuer comes before the signature, since another platform's JWT would otherwise look like a missing key.
        let issuer = claims["iss"].as_str().ok_or(JwtError::Missing { claim: "iss" })?;
        if issuer != self.iss {
            return Err(JwtError::Issuer { found: Excerpt::of(issuer) }.into());
        }
        let signature = text::decode("", signature).map_err(|_| JwtError::NotAJwt)?;
        keys.verify(&header.alg, header.kid.as_deref(), signed, &signature)?;

        let audiences = claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), Vec::as_slice);
        if !audiences.iter().any(|audience| *audience == *self.audience) {
            return Err(JwtError::Audience { wanted: Excerpt::of(&self.audience) }.into());
        }
        check_times(&claims, now)?;
        let subject = claims["sub"].as_str().filter(|it| !it.is_empty() && !it.contains(char::is_control));
        let subject = subject.ok_or(JwtError::Missing { claim: "sub" })?;
        let wildcards =
            self.subject.captures(subject).ok_or_else(|| JwtError::Subject { found: Excerpt::of(subject) })?;
        let agent = self.agent.as_ref().map(|template| template.fill(&claims, &wildcards)).transpose()?;
        Ok(Workload { subject: subject.into(), agent })
    }
}

fn check_times(claims: &Value, now: u64) -> Result<(), JwtError> {
    let time = |claim| match &claims[claim] {
        Value::Null => Ok(None),
        value => value.as_f64().map(|seconds| Some(seconds as u64)).ok_or(JwtError::Missing { claim }),
    };
    let end = time("exp")?.ok_or(JwtError::Missing { claim: "exp" })?;
    if end <= now {
        return Err(JwtError::Expired { at: end, now });
    }
    match time("nbf")?.max(time("iat")?) {
        Some(at) if at > now + SKEW => Err(JwtError::NotYetValid { at, now }),
        _ => Ok(()),
    }
}

impl Workload {
    /// The JWT's `sub`.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// Whether the rule leaves its name to the workload.
    pub fn chooses_name(&self) -> bool {
        self.agent.is_none()
    }

    /// The agent's name, given the one that the workload asked for.
    pub fn agent(&self, asked: Option<&Agent>) -> Result<Agent> {
        match (&self.agent, asked) {
            (Some(fixed), Some(asked)) if fixed != asked => {
                Err(JwtError::OtherAgent { fixed: fixed.clone(), asked: asked.clone() }.into())
            }
            (Some(agent), _) | (None, Some(agent)) => Ok(agent.clone()),
            (None, None) => names::agent(self.subject.rsplit([':', '/']).next().unwrap_or_default()),
        }
    }
}
