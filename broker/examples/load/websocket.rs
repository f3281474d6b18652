//! A WebSocket in the shape of a stream. Each write is one message.

use std::io::{self, BufRead, Read, Write};

use bytes::{Buf, Bytes};
use tungstenite::protocol::WebSocketConfig;
use tungstenite::{Message, WebSocket};

use crate::wire::{Result, Stream};

pub(crate) struct Web {
    socket: WebSocket<Box<dyn Stream>>,
    unread: Bytes,
}

impl Web {
    pub(crate) fn open(stream: Box<dyn Stream>, port: u16) -> Result<Self> {
        let (url, config) = (format!("wss://127.0.0.1:{port}/"), WebSocketConfig::default().read_buffer_size(16 << 10));
        let opened = tungstenite::client::client_with_config(url, stream, Some(config));
        Ok(Self { socket: opened.map_err(|error| error.to_string())?.0, unread: Bytes::new() })
    }
}

impl Stream for Web {
    fn buffered(&mut self) -> &[u8] {
        &self.unread
    }
}

impl BufRead for Web {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = self.socket.read().map_err(io::Error::other)?.into_data();
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, length: usize) {
        self.unread.advance(length);
    }
}

impl Read for Web {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|length| self.consume(*length))
    }
}

impl Write for Web {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(Message::binary(bytes.to_vec())).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush().map_err(io::Error::other)
    }
}
