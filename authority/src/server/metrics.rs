//! Prometheus metrics and the health check.

use std::fmt::{Display, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tenantry_core::{ErrorKind, Result};
use tenantry_node::audit::{Event, Kind};

use super::{Service, lock};
use crate::status::{self, Contact};

#[derive(Default)]
pub(super) struct Counters {
    enrolled: AtomicU64,
    renewed: AtomicU64,
    rekeyed: AtomicU64,
    refused: AtomicU64,
    waiting: AtomicU64,
}

/// Counts one long poll while it lives.
pub(super) struct Waiting<'a>(&'a AtomicU64);

impl Counters {
    pub(super) fn count(&self, event: &Event) {
        let counter = match event.event {
            Kind::Enrolled => &self.enrolled,
            Kind::Renewed => &self.renewed,
            Kind::Rekeyed => &self.rekeyed,
            Kind::Refused => &self.refused,
            _ => return,
        };
        counter.fetch_add(1, Relaxed);
    }

    pub(super) fn waiting(&self) -> Waiting<'_> {
        self.waiting.fetch_add(1, Relaxed);
        Waiting(&self.waiting)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The text format. Label values are constants or checked names, which need no escaping.
#[derive(Default)]
struct Page(String);

impl Page {
    fn family<V: Display>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, V)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP tenantry_{name} {help}\n# TYPE tenantry_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "tenantry_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }
}

fn label(name: &str, value: impl Display) -> String {
    format!("{{{name}=\"{value}\"}}")
}

impl Service {
    /// Fails if the service cannot do its job. An unreachable global is no such case.
    pub(super) fn health(&self) -> Result<()> {
        if self.view().state.recovery.is_some() {
            return Err(ErrorKind::Unavailable.because("the region was restored, and waits for its newest record"));
        }
        lock(&self.trouble).clone().map_or(Ok(()), Err)
    }

    pub(super) fn metrics(&self) -> Result<String> {
        self.catch_up()?;
        let (view, counters, mut page) = (self.view(), &self.counters, Page::default());
        page.single("healthy", "Whether the health check passes.", u8::from(self.health().is_ok()));
        page.single("refusals_total", "Requests and records that were refused.", counters.refused.load(Relaxed));
        page.single("long_polls", "Callers that wait for a change.", counters.waiting.load(Relaxed));
        let members = view.mesh.regions().values();
        page.single(
            "trusted_regions",
            "Regions that have a scope.",
            members.clone().filter(|it| it.scope.is_some()).count(),
        );
        let conflicts = members.filter(|member| member.conflict.is_some()).count();
        page.single("key_conflicts", "Regions for which a second key is refused.", conflicts);
        let links = view.state.links.iter().filter(|link| !link.leaving).map(|link| {
            let contact = self.read(|store| Contact::of(store, link))?;
            Ok((label("global", &link.name), u8::from(contact.is_some_and(|contact| contact.error.is_none()))))
        });
        page.family("global_up", "Whether a global that was joined answers.", links.collect::<Result<Vec<_>>>()?);
        let Ok(record) = view.record() else { return Ok(page.0) };

        let issued = [("enrolled", &counters.enrolled), ("renewed", &counters.renewed), ("rekeyed", &counters.rekeyed)];
        let issued = issued.map(|(kind, count)| (label("kind", kind), count.load(Relaxed)));
        page.family("certificates_issued_total", "Leaves that were issued.", issued);
        let revoked = &record.revoked;
        page.single(
            "revocations",
            "Entries in the record.",
            revoked.nodes.len() + revoked.tenants.len() + revoked.cas.len(),
        );
        let ca_end = view.signer()?.ca.certificate().validity().not_after;
        page.single("ca_expiry_timestamp_seconds", "When the signing CA ends.", ca_end);
        page.single("leaf_ttl_seconds", "How long a new leaf holds.", view.state.settings.leaf_ttl);
        let census = self.read(|store| status::census(store, &view))?;
        let states = [("valid", census.valid), ("expired", census.expired), ("revoked", census.revoked)];
        page.family("nodes", "Enrolled nodes.", states.map(|(state, count)| (label("state", state), count)));
        page.single(
            "brokers_behind",
            "Brokers that have yet to fetch the latest revocation.",
            census.brokers_behind.len(),
        );
        let first = census.first_to_expire.first().map(|node| (String::new(), node.not_after));
        page.family("first_leaf_expiry_timestamp_seconds", "When the first current leaf ends.", first);
        Ok(page.0)
    }
}
