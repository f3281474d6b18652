//! `/metrics` in Prometheus's text format, and `/healthz`, over plain HTTP.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tenantry_core::Result;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::engine::Usage;
use crate::server::Shared;

const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);

type Figure = fn(&Usage) -> u64;

const BY_TENANT: [(&str, &str, Figure); 9] = [
    ("connections", "Open connections.", |usage| usage.connections),
    ("subscriptions", "Subscriptions, offline durable ones included.", |usage| usage.subscriptions),
    ("destinations", "Queues and temporary destinations.", |usage| usage.destinations),
    ("held_messages", "Messages that wait or are unacknowledged.", |usage| usage.messages),
    ("held_bytes", "Their bytes, as tenant_max_bytes counts them.", |usage| usage.bytes),
    ("received_total", "Messages taken from clients.", |usage| usage.received),
    ("delivered_total", "Messages given to clients.", |usage| usage.delivered),
    ("dead_letters_total", "Messages moved to a dead-letter queue.", |usage| usage.dead_letters),
    ("errors_total", "Requests that were answered with an error.", |usage| usage.errors),
];

pub(crate) async fn serve(shared: Arc<Shared>, listener: TcpListener) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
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
        tokio::spawn(async move { (tokio::time::timeout(PATIENCE, connection).await.is_ok(), place).0 });
    }
}

fn answer(shared: &Shared, path: &str) -> (StatusCode, String) {
    match path {
        "/metrics" => (StatusCode::OK, page(shared)),
        "/healthz" => match health(shared) {
            Ok(()) => (StatusCode::OK, "ok\n".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".into()),
    }
}

/// An uplink that is down is no failure: messages wait for it.
fn health(shared: &Shared) -> Result<()> {
    shared.hub.lock().check_space()?;
    shared.guard.trust.health()
}

/// Label values are checked names, which need no escaping.
fn page(shared: &Shared) -> String {
    let mut page = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, u64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(page, "# HELP tenantry_{name} {help}\n# TYPE tenantry_{name} {kind}");
        samples.iter().for_each(|(labels, value)| _ = writeln!(page, "tenantry_{name}{labels} {value}"));
    };
    let one = |value: u64| vec![(String::new(), value)];
    let (usage, is_full) = {
        let engine = shared.hub.lock();
        (engine.usage(), engine.check_space().is_err())
    };
    let guard = &shared.guard;
    family("healthy", "Whether the health check passes.", one(health(shared).is_ok().into()));
    family("refusals_total", "Connections that were refused.", one(guard.refusals.load(Relaxed)));
    family("broker_denials_total", "Operations that policy denied, or would deny.", one(guard.denials.load(Relaxed)));
    family("broker_enforcing", "Whether policy is enforced.", one(guard.enforces().into()));
    family("broker_disk_full", "Whether sends that need the disk are refused.", one(is_full.into()));
    if let Ok((_, not_after)) = guard.trust.own() {
        family("leaf_expiry_timestamp_seconds", "When the broker's certificate ends.", one(not_after));
    }
    for (name, help, figure) in BY_TENANT {
        let samples = usage.iter().map(|(tenant, usage)| (format!("{{tenant=\"{tenant}\"}}"), figure(usage)));
        family(&format!("broker_{name}"), help, samples.collect());
    }
    if let Some(uplink) = &shared.uplink {
        let labelled =
            |(tenant, direction, up)| (format!("{{tenant=\"{tenant}\",direction=\"{direction}\"}}"), u64::from(up));
        family(
            "broker_uplink_up",
            "Whether this half of the uplink is connected.",
            uplink.states().map(labelled).collect(),
        );
    }
    page
}
