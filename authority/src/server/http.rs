//! Sockets, TLS, routing, and the limits on all three.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::server::{ClientHello, NoClientAuth, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{Error, ErrorKind, Identity, Result, Tenant, Uid, statement};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::wire::{self, Failure, Greeting, Hello, MAX_REQUEST};
use tenantry_node::{now, tls};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{Service, lock};
use crate::view::View;
use crate::{Role, admin};

pub(super) const MAX_CONNECTIONS: u32 = 60_000;
/// For a handshake, for the head of a request, and for a small body.
const PATIENCE: Duration = Duration::from_secs(10);
const UPLOAD_PATIENCE: Duration = Duration::from_secs(120);
/// A connection is asked to end after this, and is cut a little later, so one that stopped reading cannot stay.
const LIFETIME: Duration = Duration::from_secs(3600);
const LAST_REQUEST: Duration = Duration::from_secs(180);
/// A request that is too large is let pass up to this size, since many clients read no reply until all is sent.
const DRAIN: usize = 4 << 20;
/// How far a caller's clock may be from the service's.
pub(super) const MAX_SKEW: u64 = 300;
const FAILURES_ALLOWED: u32 = 20;
const FAILURE_WINDOW: Duration = Duration::from_secs(10);
const FAILURE_ADDRESSES: usize = 10_000;

pub(super) struct Request {
    inner: hyper::Request<Incoming>,
    pub(super) remote: IpAddr,
}

impl Request {
    /// The body of an ordinary request.
    pub(super) async fn text(self) -> Result<String> {
        self.read(MAX_REQUEST, PATIENCE).await
    }

    /// The statement that comes ahead of an upload.
    pub(super) fn statement(&self) -> Result<&str> {
        let header = self.inner.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let statement = header.and_then(|header| header.strip_prefix("Tenantry "));
        statement.ok_or_else(|| ErrorKind::Untrusted.because("the request has no 'Authorization: Tenantry' header"))
    }

    /// The body of an upload, whose sender is known.
    pub(super) async fn upload(self, limit: usize) -> Result<String> {
        self.read(limit, UPLOAD_PATIENCE).await
    }

    /// Lets an unwanted body pass without keeping it, so that its sender gets to read the reply.
    pub(super) async fn discard(self, limit: usize) {
        let mut body = Limited::new(self.inner.into_body(), limit);
        let _ = timeout(PATIENCE, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    }

    async fn read(self, limit: usize, patience: Duration) -> Result<String> {
        let too_large = || ErrorKind::TooLarge.because(format!("the request is past the limit of {limit} bytes"));
        let declared = self.inner.body().size_hint().lower();
        if declared > limit as u64 {
            if declared <= DRAIN as u64 {
                self.discard(DRAIN).await;
            }
            return Err(too_large());
        }
        let body = self.inner.into_body();
        let bytes = match timeout(patience, Limited::new(body, limit).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large()),
            _ => return Err(ErrorKind::Unavailable.because("the request did not arrive whole; send it again")),
        };
        String::from_utf8(bytes.into()).map_err(|_| ErrorKind::Malformed.because("the request is not UTF-8"))
    }
}

/// Refuses a request that is dated too far from this clock.
pub(super) fn check_clock(iat: u64) -> Result<()> {
    if now().abs_diff(iat) > MAX_SKEW {
        return Err(ErrorKind::Clock.because(format!(
            "the caller's clock says {} and the service's clock {}; set both to within a minute",
            timestamp(iat),
            timestamp(now())
        )));
    }
    Ok(())
}

/// Failed enrolments and joins by address, in the current window.
#[derive(Default)]
pub(super) struct Failures(Mutex<(Option<Instant>, HashMap<IpAddr, u32>)>);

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
            let count = counts.entry(remote).or_default();
            *count = count.saturating_add(1);
            if *count <= FAILURES_ALLOWED {
                return error;
            }
        }
        ErrorKind::Unavailable.because(TOO_MANY)
    }
}

const TOO_MANY: &str = "too many failed attempts from this address; check the token, and try again in 10 s";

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
    bind().map_err(|error| {
        ErrorKind::Io.because(format!("cannot listen on {address}: {error}; free it, or name another"))
    })
}

/// Presents the service's own key, which callers pin. A region's CA certifies it too, for `curl --cacert ca.pem`.
struct OwnCertificate {
    service: Arc<Service>,
    made: Mutex<(Arc<View>, Arc<CertifiedKey>)>,
}

fn certify(view: &View) -> Result<Arc<CertifiedKey>> {
    let name = &view.state.name;
    let identity =
        Identity { tenant: Tenant::authority(), region: name.clone(), agent: view.state.role.name().parse()? };
    let (uid, hosts) = (Uid::random()?, [view.state.settings.url.host().to_owned()]);
    let lifetime = view.state.settings.ca_ttl;
    let spec = LeafSpec { identity: &identity, uid: &uid, key: view.key.public(), hosts: &hosts, lifetime };
    let leaf = view.signer().and_then(|signer| signer.ca.issue(spec, now()));
    let leaf = leaf.or_else(|_| RegionCa::generate(name, now(), lifetime)?.issue(spec, now()))?;
    tls::certified(leaf.der(), &view.key)
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (view, mut made) = (self.service.view(), lock(&self.made));
        if made.0.revision != view.revision {
            let certified = if made.0.state == view.state { made.1.clone() } else { certify(&view).ok()? };
            *made = (view, certified);
        }
        Some(made.1.clone())
    }
}

impl fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OwnCertificate")
    }
}

pub(super) fn acceptor(service: &Arc<Service>) -> Result<TlsAcceptor> {
    let view = service.view();
    let own = OwnCertificate { service: service.clone(), made: (view.clone(), certify(&view)?).into() };
    Ok(Arc::new(tls::server(Arc::new(NoClientAuth), Arc::new(own))?).into())
}

/// Serves the API with `tls`, and metrics without.
pub(super) async fn accept(service: Arc<Service>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    while let Ok(seat) = room.clone().acquire_owned().await {
        let (tcp, remote) = match listener.accept().await {
            Ok((tcp, remote)) => (tcp, remote.ip().to_canonical()),
            Err(error) => {
                admin::record(&service.audit, Event::new(Kind::Refused).action("a connection").reason(error));
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (service, tls) = (service.clone(), tls.clone());
        tokio::spawn(async move {
            let _ = tcp.set_nodelay(true);
            match tls {
                None => converse(service, tcp, remote, false).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(PATIENCE, tls.accept(tcp)).await {
                        converse(service, stream, remote, true).await;
                    }
                }
            }
            drop(seat);
        });
    }
}

async fn converse(service: Arc<Service>, stream: impl AsyncRead + AsyncWrite + Unpin, remote: IpAddr, api: bool) {
    let respond = hyper::service::service_fn(|inner| {
        let service = service.clone();
        async move { Ok::<_, Infallible>(respond(&service, Request { inner, remote }, api).await) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_REQUEST);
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
        (Method::GET, "/metrics", None) => (TEXT, service.metrics().map(Bytes::from)),
        (Method::POST, "/v1/hello", Some(_)) => (JOSE, hello(service, request).await),
        (Method::POST, "/v1/enroll", Some(Role::Region)) => (JSON, service.enrol(request).await),
        (Method::POST, "/v1/renew", Some(Role::Region)) => (JSON, service.renew(request).await),
        (Method::POST, "/v1/bundle", Some(Role::Region)) => (JOSE, service.bundle(request).await),
        (Method::POST, "/v1/lookup", Some(Role::Region)) => (JSON, service.lookup(request).await),
        (Method::POST, "/v1/record", Some(Role::Region)) => (JSON, service.record(request).await),
        (Method::POST, "/v1/join", Some(Role::Global)) => (JOSE, service.join(request).await),
        (Method::POST, "/v1/sync", Some(Role::Global)) => (JSON, service.sync(request).await),
        (method, path, _) => {
            let message = format!("there is no route {} {} here", Quoted(method.as_str()), Quoted(path));
            return failure(StatusCode::NOT_FOUND, &ErrorKind::InvalidArgument.because(message));
        }
    };
    let error = match outcome {
        Ok(body) => return reply(StatusCode::OK, content, body),
        Err(error) => error,
    };
    let event = Event::new(Kind::Refused).action(uri.path()).remote(remote).reason(&error);
    service.counters.count(&event);
    admin::record(&service.audit, event);
    failure(status(&error), &error)
}

async fn hello(service: &Service, request: Request) -> Result<Bytes> {
    let Hello { nonce } = wire::from_json("the request", request.text().await?)?;
    statement::sign_with_key(&Greeting { nonce }, &service.view().key).map(Bytes::from)
}

fn status(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::Malformed | ErrorKind::UnsupportedVersion => StatusCode::BAD_REQUEST,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Replayed => StatusCode::CONFLICT,
        ErrorKind::Unavailable if error.to_string() == TOO_MANY => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unavailable | ErrorKind::Io => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::FORBIDDEN,
    }
}

fn failure(status: StatusCode, error: &Error) -> Response<Full<Bytes>> {
    let failure = Failure { error: error.kind().name().into(), message: error.to_string() };
    let mut response = reply(status, "application/json", wire::to_json(&failure).unwrap_or_default().into());
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, FAILURE_WINDOW.as_secs().into());
    }
    response
}

fn reply(status: StatusCode, content: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content));
    response
}
