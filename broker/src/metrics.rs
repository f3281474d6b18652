//! `/metrics` in Prometheus's text format, and `/healthz`, over plain HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use tenantry_core::Result;
use tenantry_core::policy::Quota;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::engine::Usage;
use crate::server::Shared;

const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);

type Figure = fn(&Usage) -> u64;

const BY_TENANT: [(&str, &str, Figure); 10] = [
    ("connections", "Open connections.", |usage| usage.connections),
    ("subscriptions", "Subscriptions, offline durable ones included.", |usage| usage.subscriptions),
    ("destinations", "Queues, temporary destinations and stored MQTT sessions.", |usage| usage.destinations),
    ("held_messages", "Messages that wait or are unacknowledged.", |usage| usage.messages),
    ("held_bytes", "Their bytes, as tenant_max_bytes counts them.", |usage| usage.bytes),
    ("received_total", "Messages taken from clients.", |usage| usage.received),
    ("delivered_total", "Messages given to clients.", |usage| usage.delivered),
    ("dead_letters_total", "Messages moved to a dead-letter queue.", |usage| usage.dead_letters),
    ("errors_total", "Requests that were answered with an error.", |usage| usage.errors),
    ("missed_total", "Messages of shared topics that it missed, for want of room or of routing time.", |it| it.missed),
];

/// Each limit is named after the figure that it limits. A tenant with no limit has no sample.
const LIMITS: [(&str, Quota); 5] = [
    ("connections_limit", Quota::Connections),
    ("subscriptions_limit", Quota::Subscriptions),
    ("destinations_limit", Quota::Destinations),
    ("held_bytes_limit", Quota::Bytes),
    ("rate_limit", Quota::Rate),
];

pub(crate) async fn serve(shared: Arc<Shared>, listener: TcpListener) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(PATIENCE / 100).await;
            continue;
        };
        let shared = shared.clone();
        let service = service_fn(move |request| {
            let (shared, path) = (shared.clone(), request.uri().path().to_owned());
            async move {
                let answer = tokio::task::spawn_blocking(move || answer(&shared, &path)).await;
                let (status, text) = answer.unwrap_or((StatusCode::INTERNAL_SERVER_ERROR, String::new()));
                let mut response = Response::new(text);
                *response.status_mut() = status;
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
                Ok::<_, Infallible>(response)
            }
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move { (tokio::time::timeout(PATIENCE, connection).await.is_ok(), permit).0 });
    }
}

fn answer(shared: &Shared, path: &str) -> (StatusCode, String) {
    match path {
        "/metrics" => match page(shared) {
            Ok(page) => (StatusCode::OK, page),
            Err(why) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{why}\n")),
        },
        "/healthz" => match health(shared) {
            Ok(()) => (StatusCode::OK, "ok\n".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".into()),
    }
}

/// An uplink that is down is no failure: messages wait for it.
fn health(shared: &Shared) -> Result<()> {
    shared.shards.check_store()?;
    shared.guard.trust.health()
}

/// The figures at one moment. The broker counts for itself, so each page has a registry of its own.
#[derive(Default)]
struct Page(Registry);

impl Page {
    /// Adds a counter if the name ends in `_total`, and otherwise a gauge.
    fn add<'a, const N: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], u64)>,
    ) -> prometheus::Result<()> {
        let (options, samples) = (Opts::new(name, help).namespace("tenantry"), samples.into_iter());
        let family: Box<dyn Collector> = if name.ends_with("_total") {
            let counters = IntCounterVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| counters.with_label_values(&labels).inc_by(value));
            Box::new(counters)
        } else {
            let gauges = IntGaugeVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| gauges.with_label_values(&labels).set(value.cast_signed()));
            Box::new(gauges)
        };
        self.0.register(family)
    }

    fn add_one(&self, name: &str, help: &str, value: impl Into<u64>) -> prometheus::Result<()> {
        self.add((name, help), [], [([], value.into())])
    }
}

fn page(shared: &Shared) -> prometheus::Result<String> {
    let (usage, store) = (shared.shards.usage(), shared.shards.store_state());
    let (page, guard) = (Page::default(), &shared.guard);
    page.add_one("healthy", "Whether the health check passes.", health(shared).is_ok())?;
    page.add_one("refusals_total", "Connections that were refused.", guard.refusals.load(Relaxed))?;
    page.add_one("broker_denials_total", "Operations that policy denied, or would deny.", guard.denials.load(Relaxed))?;
    page.add_one("broker_enforcing", "Whether policy is enforced.", guard.enforces())?;
    page.add_one("broker_disk_full", "Whether the disk is full.", store.is_full)?;
    page.add_one("broker_store_damaged", "Whether a stored record has failed its check.", store.is_damaged)?;
    if let Ok((_, not_after)) = guard.trust.own() {
        page.add_one("leaf_expiry_timestamp_seconds", "When the broker's certificate ends.", not_after)?;
    }
    for (name, help, figure) in BY_TENANT {
        let samples = usage.iter().map(|(tenant, (usage, _))| ([&**tenant], figure(usage)));
        page.add((&format!("broker_{name}"), help), ["tenant"], samples)?;
    }
    for (name, quota) in LIMITS {
        let help = format!("The tenant's limit, from its policy or else {}.", quota.setting());
        let samples = usage.iter().filter_map(|(tenant, (_, limits))| Some(([&**tenant], limits.of(quota)?)));
        page.add((&format!("broker_{name}"), &help), ["tenant"], samples)?;
    }
    let is_purging = shared.shards.is_purging();
    page.add_one("broker_purging", "Whether the files may still hold a purged tenant's messages.", is_purging)?;
    let channels: Vec<_> = shared.uplink.iter().flat_map(|uplink| uplink.states()).collect();
    let samples = channels.iter().map(|(tenant, direction, is_up)| ([&**tenant, *direction], (*is_up).into()));
    page.add(("broker_uplink_up", "Whether the uplink is connected."), ["tenant", "direction"], samples)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}
