//! `node.json`: which region a node belongs to, where it dials that region, and how it proves itself at a renewal.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tenantry_core::jwt::MAX_JWT;
use tenantry_core::record::Addresses;
use tenantry_core::{Bundle, Fingerprint, Region, Result, Uid};
use zeroize::Zeroizing;

use crate::client::{Endpoint, Url};
use crate::directory::own_record;
use crate::files;

/// Names the file of a workload's JWT, in place of the one that it enrolled with.
const JWT_VARIABLE: &str = "TENANTRY_JWT_FILE";
const FORMER_URLS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Home {
    version: u32,
    pub(crate) region: Region,
    /// An endpoint that has answered. The first release knows no other.
    #[serde(flatten)]
    pub(crate) endpoint: Endpoint,
    /// The time of the region's last change of addresses that `endpoint` has followed.
    #[serde(default)]
    followed: u64,
    /// The URLs that the node has left, newest first. A token that names one is merely old.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former_urls: Vec<Url>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) jwt_file: Option<PathBuf>,
}

fn addresses(bundle: &Bundle) -> Option<&Addresses> {
    own_record(bundle)?.addresses.as_ref()
}

impl Home {
    pub(crate) fn new(region: Region, endpoint: Endpoint) -> Self {
        Self { version: 1, region, endpoint, followed: 0, former_urls: Vec::new(), jwt_file: None }
    }

    pub(crate) fn with_jwt_file(self, jwt_file: Option<PathBuf>) -> Self {
        Self { jwt_file, ..self }
    }

    pub(crate) fn empty_bundle(&self) -> Bundle {
        Bundle::new(self.region.clone(), self.endpoint.key)
    }

    /// Where the node with this UID dials, in order. Each node starts at another of the region's URLs.
    ///
    /// The endpoint that has answered stays as the last resort until a new address has answered too, so that a mistyped
    /// `region set --url` strands nobody. One that an operator wrote here comes first until the region's list changes.
    pub(crate) fn endpoints(&self, bundle: &Bundle, uid: &Uid) -> Vec<Endpoint> {
        let Some(addresses) = addresses(bundle) else { return vec![self.endpoint.clone()] };
        let mut endpoints = self.endpoint.at(addresses);
        let start = usize::from(Fingerprint::of(uid.as_str().as_bytes()).0[0]).checked_rem(endpoints.len());
        endpoints.rotate_left(start.unwrap_or(0));
        if !endpoints.contains(&self.endpoint) {
            let place = if addresses.changed > self.followed { endpoints.len() } else { 0 };
            endpoints.insert(place, self.endpoint.clone());
        }
        endpoints
    }

    /// Whether the region has changed its addresses, and `answered` is one of the new ones.
    pub(crate) fn should_move_to(&self, answered: &Endpoint, bundle: &Bundle) -> bool {
        addresses(bundle).is_some_and(|it| it.changed > self.followed && self.endpoint.at(it).contains(answered))
    }

    /// This home at an endpoint that has answered. If the region does not list that, the node tries its list first.
    pub(crate) fn moved_to(mut self, answered: &Endpoint, bundle: &Bundle) -> Self {
        let listed = addresses(bundle).filter(|addresses| self.endpoint.at(addresses).contains(answered));
        self.followed = listed.map_or(0, |addresses| addresses.changed);
        let left = std::mem::replace(&mut self.endpoint, answered.clone()).url;
        if left != answered.url && !self.has_left(&left) {
            self.former_urls.insert(0, left);
            self.former_urls.truncate(FORMER_URLS);
        }
        self
    }

    pub(crate) fn has_left(&self, url: &Url) -> bool {
        self.former_urls.contains(url)
    }

    /// The current JWT, if the node enrolled with one.
    pub(crate) fn jwt(&self) -> Result<Option<Zeroizing<String>>> {
        self.jwt_file
            .as_ref()
            .map(|file| read_jwt(&jwt_file_from_environment().unwrap_or_else(|| file.clone())))
            .transpose()
    }
}

pub(crate) fn jwt_file_from_environment() -> Option<PathBuf> {
    std::env::var_os(JWT_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub(crate) fn read_jwt(path: &Path) -> Result<Zeroizing<String>> {
    // An error about a missing file quotes its name, and every JWT starts with these letters.
    if !path.exists()
        && path.to_str().is_some_and(|path| path.rsplit('/').next().is_some_and(|it| it.starts_with("eyJ")))
    {
        let message = "a JWT was given in place of a file's name; name the file that the platform keeps current";
        return Err(tenantry_core::ErrorKind::InvalidArgument.because(message));
    }
    let line = files::read_line(path, MAX_JWT).map_err(|error| error.context("no JWT"))?;
    Ok(Zeroizing::new(line.trim().to_owned()))
}
