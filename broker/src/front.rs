//! From an accepted socket to a running front end: the TLS handshake, and telling the protocols apart.

use std::net::SocketAddr;

use rustls::server::Acceptor;
use tenantry_core::{ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::LazyConfigAcceptor;

use crate::pump::{HeartBeat, first_frame, pump};
use crate::server::Shared;
use crate::transport::Transport;
use crate::{mqtt, openwire, stomp, websocket};

/// The most bytes in a client id, a subscription's id or a durable subscription's name.
const MAX_NAME: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Language {
    Stomp,
    OpenWire,
    Mqtt,
    Http,
}

/// A client that has been admitted. Each is boxed, so that no connection pays for another protocol's state.
enum Admitted<'a> {
    Stomp(Box<stomp::Framed<stomp::Session<'a>>>),
    OpenWire(Box<openwire::Session<'a>>),
    Mqtt(Box<mqtt::Session<'a>>),
}

/// Checks a name that a client gives to itself or to a subscription.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    if name.len() > MAX_NAME {
        return Err(ErrorKind::TooLarge.because(format!("{what} has {} bytes; the limit is {MAX_NAME}", name.len())));
    }
    if name.contains('\0') {
        return Err(ErrorKind::InvalidArgument.because(format!("{what} must not hold a NUL")));
    }
    Ok(())
}

/// Tells a protocol by its first bytes, if there are enough. What is no other is left for STOMP to refuse.
fn recognise(start: &[u8]) -> Option<Language> {
    Some(match start {
        [] | [0] | [0, 0] | [0, 0, _] | [0, 0, _, _] => return None,
        // The length of a short frame, and the type of WireFormatInfo.
        [0, 0, _, _, 1, ..] => Language::OpenWire,
        [0x10, ..] => Language::Mqtt,
        [b'G', ..] => Language::Http,
        _ => Language::Stomp,
    })
}

/// Serves one client. Until it is admitted, dropping the other end of `evicted` ends it.
pub(crate) async fn serve(broker: &Shared, socket: TcpStream, remote: SocketAddr, evicted: oneshot::Receiver<()>) {
    let (mut transport, mut language) = (None, Language::Stomp);
    // Boxed, so that the handshake's state does not stay with the connection.
    let opening = Box::pin(async {
        let greeting = async {
            let transport = transport.insert(handshake(broker, socket, remote).await?);
            admit(broker, transport, remote, &mut language).await
        };
        let why = tokio::select! {
            admitted = greeting => return admitted,
            () = tokio::time::sleep(broker.config.handshake_timeout) => "CONNECT did not come within handshake_timeout",
            _ = evicted => "too many connections are waiting to send CONNECT",
        };
        let why = ErrorKind::Unavailable.because(why);
        broker.guard.refuse_stranger(remote, &why);
        transport
            .iter_mut()
            .filter(|_| language == Language::Stomp)
            .for_each(|transport| stomp::refuse(transport, &why));
        None
    });
    let admitted = opening.await;
    let Some(mut transport) = transport else { return };
    match admitted {
        Some((Admitted::Stomp(mut session), heart_beat)) => pump(&mut transport, heart_beat, &mut *session).await,
        Some((Admitted::Mqtt(mut session), heart_beat)) => pump(&mut transport, heart_beat, &mut *session).await,
        Some((Admitted::OpenWire(mut session), heart_beat)) => {
            pump(&mut transport, heart_beat, &mut *session).await;
            // A `failover:` client that has said goodbye would connect again if the broker hung up first.
            if session.into_has_left() {
                transport.wait_for_end().await;
            }
        }
        None => {}
    }
    transport.close().await;
}

async fn admit<'a>(
    broker: &'a Shared,
    transport: &mut Transport,
    remote: SocketAddr,
    language: &mut Language,
) -> Option<(Admitted<'a>, HeartBeat)> {
    let next_language = async |transport: &mut Transport| {
        first_frame(transport, |start| Ok((recognise(start), 0))).await.unwrap_or(Language::Stomp)
    };
    *language = next_language(transport).await;
    if *language == Language::Http {
        let upgraded = websocket::accept(transport, &broker.config.websocket_origins).await;
        upgraded.inspect_err(|why| broker.guard.refuse_stranger(remote, why)).ok()?;
        *language = Some(next_language(transport).await).filter(|it| *it == Language::Mqtt).unwrap_or(Language::Stomp);
    }
    Some(match language {
        Language::OpenWire => {
            let (session, heart_beat) = openwire::open(broker, transport, remote).await?;
            (Admitted::OpenWire(session.into()), heart_beat)
        }
        Language::Mqtt => {
            let (session, heart_beat) = mqtt::open(broker, transport, remote).await?;
            (Admitted::Mqtt(session.into()), heart_beat)
        }
        Language::Stomp | Language::Http => {
            let (session, heart_beat) = stomp::open(broker, transport, remote).await?;
            (Admitted::Stomp(session.into()), heart_beat)
        }
    })
}

/// A client cannot be told of a failure here, since TLS is not up.
async fn handshake(broker: &Shared, socket: TcpStream, remote: SocketAddr) -> Option<Transport> {
    _ = socket.set_nodelay(true);
    let accepting = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        let config = broker.guard.trust.server_config(&start.client_hello());
        start.into_stream(config).await
    };
    match accepting.await {
        Ok(stream) => {
            let (socket, connection) = stream.into_inner();
            return Some(Transport::new(socket, connection));
        }
        // A probe of the port is not worth a line.
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {}
        Err(error) => broker.guard.refuse_stranger(remote, &broker.guard.trust.explain(&error)),
    }
    None
}
