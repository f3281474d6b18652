//! Sockets, routing, the limits on requests, and the HTTP status of each error.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, ORIGIN, RETRY_AFTER};
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tenantry_core::{ErrorKind, statement};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::now;
use tenantry_node::wire::{self, Failure, Greeting, Hello, MAX_REQUEST};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connections::{Connections, METRICS_CONNECTIONS};
use super::{Service, lock};
use crate::error::{Error, Result};
use crate::network::Network;
use crate::{Role, api};

/// The time allowed for each of a handshake, the head of a request, and a small body.
const TIMEOUT: Duration = Duration::from_secs(10);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
/// After this long a connection may finish its current request, for `LAST_REQUEST`, and is then closed. That also
/// removes a client that has stopped reading.
const LIFETIME: Duration = Duration::from_secs(3600);
const LAST_REQUEST: Duration = Duration::from_secs(180);
/// A body that is too large is read and discarded up to this size, because many clients read no reply until they
/// have sent everything.
const DRAIN: usize = 4 << 20;
/// How far a caller's clock may be from the service's.
pub(super) const MAX_SKEW: u64 = 300;
const FAILURES_ALLOWED: u32 = 20;
const FAILURE_WINDOW: Duration = Duration::from_secs(10);
const FAILURE_ADDRESSES: usize = 10_000;

pub(super) struct Request {
    inner: hyper::Request<Incoming>,
    pub(super) remote: IpAddr,
    /// The certificate whose key the client proved in the handshake, if any. Nothing else about it has been checked.
    pub(super) certificate: Option<Bytes>,
}

impl Request {
    pub(super) fn is_from_page(&self) -> bool {
        self.inner.headers().contains_key(ORIGIN)
    }

    /// The body of an ordinary request.
    pub(super) async fn text(self) -> Result<String> {
        self.read(MAX_REQUEST, TIMEOUT).await
    }

    /// The statement that comes ahead of an upload.
    pub(super) fn statement(&self) -> Result<&str> {
        let header = self.inner.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let statement = header.and_then(|header| header.strip_prefix("Tenantry "));
        statement.ok_or(Error::AuthorizationMissing)
    }

    /// The body of an upload, whose sender is known.
    pub(super) async fn upload(self, limit: usize) -> Result<String> {
        self.read(limit, UPLOAD_TIMEOUT).await
    }

    /// Reads and discards an unwanted body, so that its sender gets to read the reply.
    pub(super) async fn discard(self, limit: usize) {
        let mut body = Limited::new(self.inner.into_body(), limit);
        let _ = timeout(TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    }

    async fn read(self, limit: usize, allowed: Duration) -> Result<String> {
        let declared = self.inner.body().size_hint().lower();
        if declared > limit as u64 {
            if declared <= DRAIN as u64 {
                self.discard(DRAIN).await;
            }
            return Err(Error::RequestTooLarge { limit });
        }
        let body = self.inner.into_body();
        let bytes = match timeout(allowed, Limited::new(body, limit).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(Error::RequestTooLarge { limit }),
            _ => return Err(Error::RequestIncomplete),
        };
        String::from_utf8(bytes.into()).map_err(|_| Error::RequestNotText)
    }
}

/// Refuses a request that is dated too far from this clock.
pub(super) fn check_clock(iat: u64) -> Result<()> {
    if now().abs_diff(iat) > MAX_SKEW {
        return Err(Error::ClockSkew { caller: iat, service: now() });
    }
    Ok(())
}

/// Failed enrolments and joins by address, in the current window.
#[derive(Default)]
pub(super) struct Failures(Mutex<(Option<Instant>, HashMap<Network, u32>)>);

impl Failures {
    /// Counts a failure, and replaces it once its address has had too many. Only failures come here, so a good
    /// token works whatever others behind the same proxy do.
    pub(super) fn limit(&self, remote: IpAddr, error: Error) -> Error {
        let (window, counts) = &mut *lock(&self.0);
        if window.is_none_or(|window| window.elapsed() >= FAILURE_WINDOW) {
            *window = Some(Instant::now());
            counts.clear();
        }
        if counts.len() < FAILURE_ADDRESSES {
            let count = counts.entry(Network::of(remote)).or_default();
            *count = count.saturating_add(1);
            if *count <= FAILURES_ALLOWED {
                return error;
            }
        }
        Error::TooManyFailures { retry_after: FAILURE_WINDOW.as_secs() }
    }
}

pub(super) fn bind(socket: Option<std::net::TcpListener>, address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        if let Some(socket) = socket {
            socket.set_nonblocking(true)?;
            return TcpListener::from_std(socket);
        }
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().map_err(|error| Error::CannotListen { address, cause: error.to_string() })
}

/// Serves the API with `tls`, and metrics without.
pub(super) async fn accept(service: Arc<Service>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let connections = if tls.is_some() { service.connections.clone() } else { Connections::new(METRICS_CONNECTIONS) };
    loop {
        let (tcp, remote) = match listener.accept().await {
            Ok((tcp, remote)) => (tcp, remote.ip().to_canonical()),
            Err(error) => {
                // The usual cause is that the process has run out of descriptors, and closing a connection frees one.
                let pause = if connections.evict().is_some() { 1 } else { 100 };
                service.audit.record(Event::new(Kind::Refused).action("a connection").reason(error));
                tokio::time::sleep(Duration::from_millis(pause)).await;
                continue;
            }
        };
        let network = Network::of(remote);
        let limit = service.view().state.settings.max_connections_per_address;
        if let Some(limit) = limit.filter(|limit| tls.is_some() && connections.is_at_limit(network, *limit)) {
            service
                .note_dropped(network, &format!("the address holds --max-connections-per-address, which is {limit}"));
            continue;
        }
        if let Some(largest) = connections.is_full().then(|| connections.evict()).flatten() {
            service.note_dropped(largest, "every connection is in use, and this address holds the most");
        }
        let Some(mut admission) = connections.admit(network).await else { return };
        let (service, tls) = (service.clone(), tls.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = serve_socket(service, tcp, remote, tls) => {}
                () = admission.evicted() => {}
            }
        });
    }
}

impl Service {
    fn note_dropped(&self, network: Network, reason: &str) {
        self.counters.dropped_connections.inc();
        self.audit.record(Event::new(Kind::Refused).action("a connection").remote(network).reason(reason));
    }
}

async fn serve_socket(service: Arc<Service>, tcp: TcpStream, remote: IpAddr, tls: Option<TlsAcceptor>) {
    let _ = tcp.set_nodelay(true);
    let Some(tls) = tls else { return serve_connection(service, tcp, remote, None, false).await };
    if let Ok(Ok(stream)) = timeout(TIMEOUT, tls.accept(tcp)).await {
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|it| it.to_vec().into());
        serve_connection(service, stream, remote, certificate, true).await;
    }
}

async fn serve_connection(
    service: Arc<Service>,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    remote: IpAddr,
    certificate: Option<Bytes>,
    api: bool,
) {
    let respond = hyper::service::service_fn(|inner| {
        let (service, certificate) = (service.clone(), certificate.clone());
        async move { Ok::<_, Infallible>(respond(&service, Request { inner, remote, certificate }, api).await) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MAX_REQUEST);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), respond));
    if timeout(LIFETIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LAST_REQUEST, connection).await;
    }
}

async fn respond(service: &Arc<Service>, request: Request, api: bool) -> Response<Full<Bytes>> {
    const JSON: &str = "application/json";
    const JOSE: &str = "application/jose";
    const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (uri, remote) = (request.inner.uri().clone(), request.remote);
    let role = api.then(|| service.view().state.role);
    let (content, outcome) = match (request.inner.method().clone(), uri.path(), role) {
        (Method::GET, "/healthz", _) => {
            return match service.health() {
                Ok(()) => reply(StatusCode::OK, TEXT, "ok\n".into()),
                Err(error) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n").into()),
            };
        }
        // This is `/healthz` with the cause as a JSON error, for `tenantry status`.
        (Method::POST, "/v1/health", Some(_)) => {
            return service
                .health()
                .map_or_else(|error| failure(&error), |()| reply(StatusCode::OK, JSON, "{}".into()));
        }
        (Method::GET, "/metrics", None) => (TEXT, service.metrics().map(Bytes::from)),
        (Method::POST, "/v1/hello", Some(_)) => (JOSE, hello(service, request).await),
        (Method::POST, "/v1/enroll", Some(Role::Region)) => (JSON, service.enrol(request).await),
        (Method::POST, "/v1/renew", Some(Role::Region)) => (JSON, service.renew(request).await),
        (Method::POST, "/v1/bundle", Some(Role::Region)) => (JOSE, service.bundle(request).await),
        (Method::POST, "/v1/lookup", Some(Role::Region)) => (JSON, service.lookup(request).await),
        (Method::POST, "/v1/group", Some(Role::Region)) => (JOSE, service.group(request).await),
        (Method::POST, "/v1/group-keys", Some(Role::Region)) => (JSON, service.group_keys(request).await),
        (Method::POST, "/v1/renewals", Some(Role::Region)) => (JSON, service.renewals(request).await),
        (Method::POST, "/v1/record", Some(Role::Region)) => (JSON, service.record(request).await),
        (Method::POST, "/v1/policies", Some(Role::Region)) => (JSON, service.policies(request).await),
        (Method::GET, "/v1/openapi.json", Some(Role::Region)) => {
            (JSON, Ok(Bytes::from_static(api::DESCRIPTION.as_bytes())))
        }
        // These routes audit their own refusals, with the administrator's name.
        (Method::POST, path, Some(Role::Region)) if path.starts_with(api::PREFIX) => {
            let outcome = service.administer(path, request).await;
            return outcome.map_or_else(|error| failure(&error), |body| reply(StatusCode::OK, JSON, body));
        }
        (Method::POST, "/v1/join", Some(Role::Global)) => (JOSE, service.join(request).await),
        (Method::POST, "/v1/sync", Some(Role::Global)) => (JSON, service.sync(request).await),
        (method, path, _) => return failure(&Error::NoRoute { method: method.to_string(), path: path.into() }),
    };
    let error = match outcome {
        Ok(body) => return reply(StatusCode::OK, content, body),
        Err(error) => error,
    };
    service.record_event(Event::new(Kind::Refused).action(uri.path()).remote(remote).reason(&error));
    failure(&error)
}

async fn hello(service: &Service, request: Request) -> Result<Bytes> {
    let Hello { nonce } = wire::from_json("the request", request.text().await?)?;
    Ok(statement::sign_with_key(&Greeting { nonce }, &service.view().key)?.into())
}

fn status(error: &Error) -> StatusCode {
    match (error, error.kind()) {
        (Error::NoRoute { .. }, _) => StatusCode::NOT_FOUND,
        (Error::TooManyFailures { .. }, _) => StatusCode::TOO_MANY_REQUESTS,
        (_, ErrorKind::InvalidArgument | ErrorKind::Malformed | ErrorKind::UnsupportedVersion) => {
            StatusCode::BAD_REQUEST
        }
        (_, ErrorKind::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
        (_, ErrorKind::Replayed) => StatusCode::CONFLICT,
        (_, ErrorKind::Unavailable | ErrorKind::Io) => StatusCode::SERVICE_UNAVAILABLE,
        (_, ErrorKind::Internal) => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::FORBIDDEN,
    }
}

fn failure(error: &Error) -> Response<Full<Bytes>> {
    let failure = Failure { error: error.kind().name().into(), message: error.to_string() };
    let mut response = reply(status(error), "application/json", wire::to_json(&failure).unwrap_or_default().into());
    if let Error::TooManyFailures { retry_after } = error {
        response.headers_mut().insert(RETRY_AFTER, (*retry_after).into());
    }
    response
}

fn reply(status: StatusCode, content: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content));
    response
}
