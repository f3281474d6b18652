//! WebSocket, as a layer under STOMP or MQTT. tungstenite reads and writes the handshake and the frames' headers.

mod frames;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, create_response, write_response};
use tungstenite::http::header::{CONNECTION, CONTENT_LENGTH, HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use tungstenite::http::{HeaderValue, Response, StatusCode};

pub(crate) use self::frames::WebSocket;
use crate::pump::first_frame;
use crate::transport::Transport;

/// The most bytes in the HTTP request.
const MAX_REQUEST: usize = 32 << 10;
/// The subprotocols that are accepted, best first. What the messages hold is still told by their first bytes.
const SUBPROTOCOLS: [&str; 7] = ["v12.stomp", "v11.stomp", "v10.stomp", "stomp", "mqtt", "mqttv3.1.1", "mqttv3.1"];

fn bad_request(why: impl std::fmt::Display) -> Error {
    ErrorKind::Malformed.because(format!("this port takes HTTP only to open a WebSocket: {why}"))
}

/// Answers the HTTP request that starts the input, and upgrades the transport if it is allowed.
pub(crate) async fn accept(transport: &mut Transport, origins: &[String]) -> Result<()> {
    let request = first_frame(transport, |input| match Request::try_parse(input).map_err(bad_request)? {
        Some((length, request)) if length <= MAX_REQUEST => Ok((Some(request), length)),
        None if input.len() <= MAX_REQUEST => Ok((None, 0)),
        _ => Err(bad_request(format!("the request has more than {MAX_REQUEST} bytes"))),
    });
    let response = request.await.and_then(|request| respond(&request, origins));
    _ = transport.send(|out| match &response {
        Ok(response) => _ = write_response(out, response),
        Err(why) => write_refusal(why, out),
    });
    response.map(|_| transport.upgrade())
}

fn respond(request: &Request, origins: &[String]) -> Result<Response<()>> {
    let mut response = create_response(request).map_err(bad_request)?;
    check_origin(request, origins)?;
    let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).into_iter().filter_map(|it| it.to_str().ok());
    let offers: Vec<_> = offers.flat_map(|offer| offer.split(',')).map(str::trim).collect();
    match SUBPROTOCOLS.into_iter().find(|name| offers.contains(name)) {
        Some(name) => _ = response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name)),
        None if offers.is_empty() => {}
        None => return Err(bad_request("offer the subprotocol v12.stomp or mqtt")),
    }
    Ok(response)
}

/// A browser presents its certificate on behalf of any page, so a page's origin must be listed. Other clients name no
/// origin, or name the broker itself, which serves no page.
fn check_origin(request: &Request, allowed: &[String]) -> Result<()> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
    let host = request.headers().get(HOST).map(text).unwrap_or_default();
    for origin in request.headers().get_all(ORIGIN).into_iter().map(text) {
        // With no port named, `http` would be another server than this one.
        let names_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let is_own =
            origin.strip_prefix("https://").or(origin.strip_prefix("http://").filter(|_| names_port)) == Some(&host);
        if !is_own && !allowed.iter().any(|it| it == "*" || *it == origin) {
            let why = format!("pages from {} may not connect; list the origin in websocket_origins", Quoted(&origin));
            return Err(ErrorKind::Denied.because(why));
        }
    }
    Ok(())
}

fn write_refusal(why: &Error, out: &mut Vec<u8>) {
    let (text, mut response) = (format!("{why}\n"), Response::new(()));
    *response.status_mut() =
        if why.kind() == ErrorKind::Denied { StatusCode::FORBIDDEN } else { StatusCode::BAD_REQUEST };
    let plain = (tungstenite::http::header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response.headers_mut().extend([
        (CONNECTION, HeaderValue::from_static("close")),
        (CONTENT_LENGTH, text.len().into()),
        plain,
    ]);
    _ = write_response(&mut *out, &response);
    out.extend_from_slice(text.as_bytes());
}
