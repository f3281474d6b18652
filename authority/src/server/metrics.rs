//! Prometheus metrics.

use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use tenantry_node::audit::{Event, Kind};

use super::Service;
use crate::error::{Error, Result};
use crate::policy::{BrokerState, brokers};
use crate::status;
use crate::view::View;

/// Each state under its name in `tenantry status --json`.
const BROKER_STATES: [(&str, BrokerState); 6] = [
    ("current", BrokerState::Current),
    ("logins_only", BrokerState::LoginsOnly),
    ("lagging", BrokerState::Lagging),
    ("ahead", BrokerState::Ahead),
    ("not_enforcing", BrokerState::NotEnforcing),
    ("too_old", BrokerState::TooOld),
];

/// The metrics that are counted as things happen. The others are read from the store at each scrape.
pub(super) struct Counters {
    issued: IntCounterVec,
    enrolled: IntCounter,
    renewed: IntCounter,
    rekeyed: IntCounter,
    refused: IntCounter,
    long_polls: IntGauge,
    pub(super) dropped_connections: IntCounter,
    pub(super) renewal_questions: IntCounter,
}

/// Counts one long poll while it lives.
pub(super) struct LongPoll<'a>(&'a IntGauge);

impl From<prometheus::Error> for Error {
    fn from(error: prometheus::Error) -> Self {
        Self::Metrics { cause: error.to_string() }
    }
}

impl Counters {
    pub(super) fn new() -> Result<Self> {
        let issued = Opts::new("tenantry_certificates_issued_total", "Leaves that were issued.");
        let issued = IntCounterVec::new(issued, &["kind"])?;
        let [enrolled, renewed, rekeyed] = ["enrolled", "renewed", "rekeyed"].map(|it| issued.with_label_values(&[it]));
        Ok(Self {
            issued,
            enrolled,
            renewed,
            rekeyed,
            refused: IntCounter::new("tenantry_refusals_total", "Requests and records that were refused.")?,
            long_polls: IntGauge::new("tenantry_long_polls", "Callers that wait for a change.")?,
            dropped_connections: IntCounter::new(
                "tenantry_dropped_connections_total",
                "Connections that were closed or refused because of a limit on connections.",
            )?,
            renewal_questions: IntCounter::new(
                "tenantry_renewal_questions_total",
                "Questions by brokers about whether their connected clients have renewed.",
            )?,
        })
    }

    pub(super) fn count(&self, event: &Event) {
        match event.event {
            Kind::Enrolled => self.enrolled.inc(),
            Kind::Renewed => self.renewed.inc(),
            Kind::Rekeyed => self.rekeyed.inc(),
            Kind::Refused => self.refused.inc(),
            _ => {}
        }
    }

    pub(super) fn long_poll(&self) -> LongPoll<'_> {
        self.long_polls.inc();
        LongPoll(&self.long_polls)
    }
}

impl Drop for LongPoll<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// The metrics of one scrape.
#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    fn gauge(&self, name: &str, help: &str, value: impl TryInto<i64>) -> Result<()> {
        let gauge = IntGauge::new(name, help)?;
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        Ok(self.0.register(Box::new(gauge))?)
    }

    fn gauges(&self, name: &str, help: &str, label: &str) -> Result<IntGaugeVec> {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &[label])?;
        self.0.register(Box::new(gauges.clone()))?;
        Ok(gauges)
    }
}

impl Service {
    pub(super) fn metrics(&self) -> Result<String> {
        self.catch_up()?;
        let (view, counters, scrape) = (self.view(), &self.counters, Scrape::default());
        scrape.0.register(Box::new(counters.refused.clone()))?;
        scrape.0.register(Box::new(counters.long_polls.clone()))?;
        scrape.0.register(Box::new(counters.dropped_connections.clone()))?;
        scrape.gauge("tenantry_healthy", "Whether the health check passes.", self.health().is_ok())?;
        scrape.gauge("tenantry_connections", "Open connections to the service.", self.connections.count())?;
        self.scrape_mesh(&view, &scrape)?;
        if view.state.role == crate::Role::Region {
            self.scrape_region(&view, &scrape)?;
        }
        Ok(TextEncoder::new().encode_to_string(&scrape.0.gather())?)
    }

    fn scrape_mesh(&self, view: &View, scrape: &Scrape) -> Result<()> {
        let regions = view.mesh.regions().values();
        let trusted = regions.clone().filter(|region| region.scope.is_some()).count();
        scrape.gauge("tenantry_trusted_regions", "Regions that have a scope.", trusted)?;
        let conflicts = regions.filter(|region| region.conflict.is_some()).count();
        scrape.gauge("tenantry_key_conflicts", "Regions for which a second key is refused.", conflicts)?;
        let up = scrape.gauges("tenantry_global_up", "Whether a global that was joined answers.", "global")?;
        for link in view.state.links.iter().filter(|link| !link.leaving) {
            let contact = self.read(|store| store.contact(link.endpoint.key))?;
            up.with_label_values(&[link.name.as_str()]).set(contact.is_some_and(|it| it.error.is_none()).into());
        }
        Ok(())
    }

    fn scrape_region(&self, view: &View, scrape: &Scrape) -> Result<()> {
        scrape.0.register(Box::new(self.counters.issued.clone()))?;
        scrape.0.register(Box::new(self.counters.renewal_questions.clone()))?;
        let revoked = &view.record()?.revoked;
        let entries = revoked.nodes.len() + revoked.tenants.len() + revoked.cas.len();
        scrape.gauge("tenantry_revocations", "Entries in the record.", entries)?;
        let ca_end = view.issuing_ca()?.ca.certificate().validity().not_after;
        scrape.gauge("tenantry_ca_expiry_timestamp_seconds", "When the signing CA ends.", ca_end)?;
        let help = "Whether a company has certified the signing CA, which then does not roll over by itself.";
        scrape.gauge("tenantry_ca_under_company_root", help, view.state.is_under_company())?;
        scrape.gauge("tenantry_leaf_ttl_seconds", "How long a new leaf holds.", view.state.settings.leaf_ttl)?;
        self.scrape_brokers(view, scrape)?;

        let census = self.read(|store| status::census(store, view))?;
        let nodes = scrape.gauges("tenantry_nodes", "Enrolled nodes.", "state")?;
        for (state, count) in [("valid", census.valid), ("expired", census.expired), ("revoked", census.revoked)] {
            nodes.with_label_values(&[state]).set(count.cast_signed());
        }
        let behind = census.brokers_behind.len();
        scrape.gauge("tenantry_brokers_behind", "Brokers that have yet to fetch the latest revocation.", behind)?;
        census.first_to_expire.first().map_or(Ok(()), |node| {
            let help = "When the first current leaf ends.";
            scrape.gauge("tenantry_first_leaf_expiry_timestamp_seconds", help, node.not_after)
        })
    }

    fn scrape_brokers(&self, view: &View, scrape: &Scrape) -> Result<()> {
        let brokers = self.read(|store| brokers(store, view, view.policies.cursor))?;
        let help = "Brokers with a current leaf, by how they stand with tenant policy.";
        let gauges = scrape.gauges("tenantry_brokers", help, "state")?;
        for (label, state) in BROKER_STATES {
            let count = brokers.iter().filter(|broker| broker.state == state).count();
            gauges.with_label_values(&[label]).set(count.try_into().unwrap_or(i64::MAX));
        }
        Ok(())
    }
}
