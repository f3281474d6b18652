//! Join tokens and invitations: a service's URL, its key's fingerprint, a secret and a checksum in one string.
//!
//! A service's further URLs follow after a dot. The first release takes that for the end of the token.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use tenantry_core::{Error, ErrorKind, Fingerprint, Result, keys, text};
use zeroize::Zeroizing;

use crate::client::{Endpoint, MAX_URLS, Url};
use crate::files;

const FAMILY: &str = "tenantry";
/// What every token of this release starts with.
pub const PREFIX: &str = "tenantry1_";
const MAX_TOKEN: usize = 1024;
/// The most lines over which a token may be wrapped.
const MAX_PIECES: usize = 64;
/// The most bytes in the part that holds further URLs.
const MAX_MORE_URLS: usize = 700 * MAX_URLS;
const CHECKSUM: usize = 4;
const BEHIND_PROXY: u8 = 0x80;

/// Whom a token admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admits {
    /// A node, to a region.
    Node = 1,
    /// A region, to a global.
    Region = 2,
    /// A global, to another global.
    Global = 3,
    /// A workload with a JWT, to a region. Such a token holds no secret.
    Workload = 4,
}

impl Admits {
    fn command(self) -> &'static str {
        match self {
            Self::Node | Self::Workload => "enroll",
            Self::Region => "region join",
            Self::Global => "global join",
        }
    }
}

/// A token. Its `Debug` leaves the secret out.
pub struct Token {
    /// Whom it admits.
    pub admits: Admits,
    /// The service that made it.
    pub endpoint: Endpoint,
    /// The service's other URLs.
    pub more_urls: Vec<Url>,
    secret: Zeroizing<[u8; 32]>,
}

impl Token {
    /// A token with a new random secret.
    pub fn generate(admits: Admits, endpoint: Endpoint) -> Result<Self> {
        Ok(Self { admits, endpoint, more_urls: Vec::new(), secret: Zeroizing::new(keys::random()?) })
    }

    /// The token of an issuer of JWTs. What stands in place of a secret is only a digest of the issuer's name.
    pub fn for_issuer(name: &str, endpoint: Endpoint) -> Self {
        let secret = Zeroizing::new(Fingerprint::of(format!("issuer/{name}").as_bytes()).0);
        Self { admits: Admits::Workload, endpoint, more_urls: Vec::new(), secret }
    }

    /// The service at each of its URLs, starting at a random one so that joiners spread over its servers.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let more = self.more_urls.iter().map(|url| Endpoint { url: url.clone(), ..self.endpoint.clone() });
        let mut endpoints: Vec<_> = std::iter::once(self.endpoint.clone()).chain(more).collect();
        endpoints.rotate_left(keys::random().map_or(0, |[byte]| usize::from(byte) % (self.more_urls.len() + 1)));
        endpoints
    }

    /// Parses a token, refusing one that admits something else.
    pub fn parse_for(text: &str, admits: Admits) -> Result<Self> {
        let token: Self = text.parse()?;
        if token.admits.command() != admits.command() {
            let message =
                format!("this token is for `tenantry {}`, not `{}`", token.admits.command(), admits.command());
            return Err(ErrorKind::WrongPurpose.because(message));
        }
        Ok(token)
    }

    /// The secret as it is sent. The service keeps only the digest of this text.
    pub fn secret(&self) -> Zeroizing<String> {
        Zeroizing::new(text::encode(self.secret.as_slice()))
    }

    /// The whole token, secret included.
    pub fn reveal(&self) -> Zeroizing<String> {
        let Endpoint { url, key, behind_proxy } = &self.endpoint;
        let flags = self.admits as u8 | if *behind_proxy { BEHIND_PROXY } else { 0 };
        let body = Zeroizing::new([&[flags][..], &key.0, self.secret.as_slice(), url.to_string().as_bytes()].concat());
        let more: Vec<_> = self.more_urls.iter().map(Url::to_string).collect();
        let more = if more.is_empty() { String::new() } else { format!(".{}", *encode(more.join(" ").as_bytes())) };
        Zeroizing::new([PREFIX, &encode(&body), &more].concat())
    }

    fn decode(encoded: &str) -> Option<Self> {
        let body = decode(encoded)?;
        let (flags, rest) = body.split_first()?;
        let (key, rest) = rest.split_first_chunk()?;
        let (secret, url) = rest.split_first_chunk()?;
        let kinds = [Admits::Node, Admits::Region, Admits::Global, Admits::Workload];
        let admits = kinds.into_iter().find(|it| *it as u8 == flags & !BEHIND_PROXY)?;
        let url = str::from_utf8(url).ok()?.parse().ok()?;
        let endpoint = Endpoint { url, key: Fingerprint(*key), behind_proxy: flags & BEHIND_PROXY != 0 };
        Some(Self { admits, endpoint, more_urls: Vec::new(), secret: Zeroizing::new(*secret) })
    }
}

/// `body` and its checksum, as text.
fn encode(body: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(text::encode(Zeroizing::new([body, &Fingerprint::of(body).0[..CHECKSUM]].concat())))
}

fn decode(encoded: &str) -> Option<Zeroizing<Vec<u8>>> {
    let bytes = Zeroizing::new(text::decode("the token", encoded).ok()?);
    let (body, checksum) = bytes.split_last_chunk::<CHECKSUM>()?;
    Fingerprint::of(body).0.starts_with(checksum).then(|| Zeroizing::new(body.to_vec()))
}

fn decode_urls(encoded: &str) -> Option<Vec<Url>> {
    str::from_utf8(&decode(encoded)?).ok()?.split(' ').take(MAX_URLS - 1).map(|url| url.parse().ok()).collect()
}

impl FromStr for Token {
    type Err = Error;

    /// Reads the one token in `text`, whatever surrounds it.
    fn from_str(text: &str) -> Result<Self> {
        let found = find(text)?;
        let (word, more) = found.split_once('.').unwrap_or((&found, ""));
        let Some(encoded) = word.strip_prefix(PREFIX) else {
            return Err(ErrorKind::UnsupportedVersion.because("the token is of a later format; upgrade Tenantry"));
        };
        if word.len() > MAX_TOKEN {
            return Err(ErrorKind::TooLarge.because(format!("the token is past the limit of {MAX_TOKEN} bytes")));
        }
        let more_urls = decode_urls(more).unwrap_or_default();
        Self::decode(encoded).map(|token| Self { more_urls, ..token }).ok_or_else(|| {
            ErrorKind::Malformed.because("the token fails its checksum, so it is cut short or altered; copy it again")
        })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("admits", &self.admits).field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

/// The one token in `text`. One that a terminal or a mail program has wrapped over several lines is joined again.
fn find(text: &str) -> Result<Zeroizing<String>> {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_';
    let mut words = text.split(is_separator).filter(|word| !word.is_empty());
    let mut found: Option<Zeroizing<String>> = None;
    while let Some(start) = words.find(|word| starts_token(word)) {
        let token = rejoin(start, words.clone());
        if found.as_ref().is_some_and(|earlier| *earlier != token) {
            return Err(ErrorKind::Malformed.because("more than one token was found; give only the one to use"));
        }
        found = Some(token);
    }
    found.ok_or_else(|| {
        let message = format!("no token was found; one starts with {PREFIX} and comes from `tenantry token create`");
        ErrorKind::Malformed.because(message)
    })
}

fn starts_token(word: &str) -> bool {
    let version = word.strip_prefix(FAMILY).and_then(|rest| rest.split_once('_'));
    version.is_some_and(|(version, _)| version.parse::<u32>().is_ok())
}

/// The token that begins with the word `start`, with any further URLs. If no checksum holds, it is `start` alone.
fn rejoin<'a>(start: &'a str, following: impl Iterator<Item = &'a str>) -> Zeroizing<String> {
    let mut pieces = std::iter::once(start).chain(following.take_while(|word| !starts_token(word)));
    let is_token = |text: &str| text.strip_prefix(PREFIX).and_then(Token::decode).is_some();
    let Some(token) = join_until(&mut pieces, MAX_TOKEN, is_token) else { return Zeroizing::new(start.to_owned()) };
    match join_until(&mut pieces, MAX_MORE_URLS, |text| decode_urls(text).is_some()) {
        Some(more) => Zeroizing::new([token.as_str(), &more].join(".")),
        None => token,
    }
}

fn join_until<'a>(
    pieces: impl Iterator<Item = &'a str>,
    limit: usize,
    is_whole: impl Fn(&str) -> bool,
) -> Option<Zeroizing<String>> {
    let mut joined = Zeroizing::new(String::with_capacity(limit));
    for piece in pieces.take(MAX_PIECES) {
        if joined.len() + piece.len() > limit {
            break;
        }
        joined.push_str(piece);
        if is_whole(&joined) {
            return Some(joined);
        }
    }
    None
}

/// The one token in a UTF-8 file, whatever text surrounds it.
pub fn read_token(path: &Path) -> Result<Zeroizing<String>> {
    if !path.exists() && path.to_str().is_some_and(|path| path.contains(PREFIX)) {
        return Err(ErrorKind::InvalidArgument.because("a token was given in place of a file's name; use --token"));
    }
    let bytes = Zeroizing::new(files::read(path, files::MAX_TEXT)?);
    let text = str::from_utf8(&bytes).map_err(|_| ErrorKind::Malformed.because("it is not UTF-8; save it as UTF-8"));
    text.and_then(find).map_err(|error| error.context(path.display()))
}
