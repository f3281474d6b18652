//! The proxy's plain side: a TCP or Unix socket.

use std::fs::{self, Permissions};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::files;
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixSocket, UnixStream};

use crate::transport::LINGER;

/// Where a proxy listens: `IP:PORT`, `localhost:PORT`, or a Unix socket as `unix:PATH` or any path with a `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    /// A TCP address.
    Tcp(SocketAddr),
    /// The path of a Unix socket.
    Unix(PathBuf),
}

impl FromStr for Listen {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let is_path = text.contains('/') && !text.contains("://");
        if let Some(path) = text.strip_prefix("unix:").or(is_path.then_some(text)).filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        let text = text.to_ascii_lowercase();
        let address = text.strip_prefix("localhost:").map_or(text.clone(), |port| format!("127.0.0.1:{port}"));
        let advice = "give an IP address and a port, such as 127.0.0.1:61613, or a socket, such as unix:/run/mq.sock";
        address.parse().map(Self::Tcp).map_err(|_| ErrorKind::InvalidArgument.because(advice))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Listen {
    /// Refuses an address that another machine could reach.
    pub fn check_local(&self) -> Result<()> {
        match self {
            Self::Tcp(address) if !address.ip().to_canonical().is_loopback() => Err(ErrorKind::InvalidArgument
                .because(format!(
                    "{address} is not a loopback address, and whoever reaches it acts as this identity; listen on \
                     127.0.0.1 or a Unix socket, or give --allow-remote"
                ))),
            _ => Ok(()),
        }
    }
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A listening socket. A Unix socket's file is removed when this is dropped.
pub(super) struct Listener(Socket, Listen);

impl Listener {
    pub(super) fn bind(listen: Listen) -> Result<Self> {
        Ok(match &listen {
            Listen::Tcp(address) => {
                let (listener, address) = crate::listener::bind(*address)?;
                Self(Socket::Tcp(listener), Listen::Tcp(address))
            }
            Listen::Unix(path) => Self(Socket::Unix(bind_unix(path)?), listen),
        })
    }

    pub(super) fn address(&self) -> &Listen {
        &self.1
    }

    pub(super) async fn accept(&self) -> io::Result<Local> {
        match &self.0 {
            Socket::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                _ = stream.set_nodelay(true);
                Ok(Local::Tcp(stream))
            }
            Socket::Unix(listener) => Ok(Local::Unix(listener.accept().await?.0)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Listen::Unix(path) = &self.1 {
            _ = fs::remove_file(path);
        }
    }
}

/// Listens on a socket that only this user can reach. It replaces one that a killed process has left behind.
fn bind_unix(path: &Path) -> Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    let listen = || {
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // Nobody can connect before `listen`, so the mode is in place in time.
        fs::set_permissions(path, Permissions::from_mode(files::SECRET))?;
        socket.listen(4096)
    };
    listen().map_err(files::cannot("listen on", path))
}

/// An application's connection.
pub(super) enum Local {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// Does the same with either kind of stream, which have the same methods but no trait in common.
macro_rules! either {
    ($local:expr, $stream:ident => $action:expr) => {
        match $local {
            Local::Tcp($stream) => $action,
            Local::Unix($stream) => $action,
        }
    };
}

impl Local {
    /// Fills the spare capacity of `buffer` as far as the socket can, without waiting.
    pub(super) fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        either!(self, stream => stream.try_read_buf(buffer))
    }

    pub(super) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        either!(self, stream => stream.try_write(bytes))
    }

    /// Waits until it can be read or written, as far as either is wanted. The next read or write reports any error.
    pub(super) async fn ready(&self, reading: bool, writing: bool) {
        let interest = match (reading, writing) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (true, false) => Interest::READABLE,
            (false, true) => Interest::WRITABLE,
            (false, false) => return std::future::pending().await,
        };
        _ = either!(self, stream => stream.ready(interest).await);
    }

    /// Tells the application that no more will come. It can still send.
    pub(super) fn finish_sending(&self) {
        _ = either!(self, stream => socket2::SockRef::from(stream).shutdown(Shutdown::Write));
    }

    /// Closes it. It reads on for a while, or a reset would destroy the broker's last words in transit.
    pub(super) async fn close(self) {
        self.finish_sending();
        let linger = async {
            loop {
                self.ready(true, false).await;
                match self.try_read(&mut Vec::with_capacity(16 << 10)) {
                    Ok(1..) => tokio::task::yield_now().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => break,
                }
            }
        };
        _ = tokio::time::timeout(LINGER, linger).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_unix_sockets_are_local() {
        let is_local = |text: &str| text.parse::<Listen>().unwrap().check_local().is_ok();
        for text in ["127.0.0.1:1", " LOCALHOST:1 ", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "unix:s", "./s"]
        {
            assert!(is_local(text), "{text}");
        }
        for text in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"] {
            assert!(!is_local(text), "{text}");
        }
        for text in ["", "61613", ":1", "mq:1", "unix:", "tcp://127.0.0.1:1", "127.0.0.1:65536"] {
            assert!(text.parse::<Listen>().is_err(), "{text}");
        }
    }
}
