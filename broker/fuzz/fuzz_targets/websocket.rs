//! Any bytes give the same handshake, and the same payload, however they are split. No page of an origin that is not
//! listed is admitted.

#![no_main]
#![allow(dead_code)]

#[path = "../../src/websocket/mod.rs"]
mod websocket;

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use transport::Transport;
use websocket::WebSocket;

/// The headers that every handshake needs.
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: broker:1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

/// Stands in for the broker's transport, with no socket.
mod transport {
    #[derive(Default)]
    pub(crate) struct Transport {
        pub(crate) input: Vec<u8>,
        /// How many more bytes arrive with each read.
        pub(crate) piece: usize,
        pub(crate) output: Vec<u8>,
        pub(crate) is_upgraded: bool,
    }

    impl Transport {
        pub(crate) fn send(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> std::io::Result<()> {
            fill(&mut self.output);
            Ok(())
        }

        pub(crate) fn upgrade(&mut self) {
            self.is_upgraded = true;
        }
    }
}

mod pump {
    use tenantry_core::{ErrorKind, Result};

    pub(crate) async fn first_frame<T>(
        transport: &mut crate::Transport,
        mut parse: impl FnMut(&[u8]) -> Result<(Option<T>, usize)>,
    ) -> Result<T> {
        let all = transport.input.len();
        for end in (0..all).step_by(transport.piece).chain([all]) {
            if let (Some(frame), length) = parse(&transport.input[..end])? {
                transport.input.drain(..length);
                return Ok(frame);
            }
        }
        Err(ErrorKind::Unavailable.because("the input has ended"))
    }
}

/// The response and the input that is left for frames, if the request is accepted.
fn shake_hands(request: &[u8], piece: usize) -> Option<(Vec<u8>, Vec<u8>)> {
    let (mut transport, origins) =
        (Transport { input: request.into(), piece, ..Transport::default() }, ["https://a".into()]);
    let outcome = pin!(websocket::accept(&mut transport, &origins)).poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(outcome) = outcome else { panic!("the handshake waits for something other than input") };
    assert_eq!([transport.is_upgraded, transport.output.starts_with(b"HTTP/1.1 101 ")], [outcome.is_ok(); 2]);
    outcome.ok().map(|()| (transport.output, transport.input))
}

/// The payload, and the frames that the broker would answer with.
fn receive(bytes: &[u8], piece: usize) -> (Vec<u8>, bool, [Option<Vec<u8>>; 2]) {
    let (mut web, mut payload) = (WebSocket::default(), Vec::new());
    let is_open = bytes.chunks(piece).all(|bytes| web.receive(bytes, &mut payload));
    assert!(payload.len() <= bytes.len());
    (payload, is_open, [web.take_pong(), Some(web.closing_frame())])
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [part, piece, input @ ..] = data else { return };
    let piece = usize::from(*piece) + 1;
    match part % 4 {
        0 => assert_eq!(shake_hands(input, piece), shake_hands(input, usize::MAX)),
        1 => {
            let request = [REQUEST, input, b"\r\n\r\n"].concat();
            assert_eq!(shake_hands(&request, piece + 16), shake_hands(&request, usize::MAX));
            assert_eq!(
                shake_hands(&[REQUEST, b"Origin: https://b\r\n", input, b"\r\n\r\n"].concat(), usize::MAX),
                None
            );
        }
        _ => {
            let ((split, is_open, answers), whole) = (receive(input, piece), receive(input, usize::MAX));
            assert_eq!((is_open, answers), (whole.1, whole.2));
            // The start of a text that turns out not to be UTF-8 is passed on only if it arrived by itself.
            assert!(if is_open { split == whole.0 } else { split.starts_with(&whole.0) });
        }
    }
});
