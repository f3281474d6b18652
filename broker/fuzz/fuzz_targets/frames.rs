//! Any bytes parse the same however they are split, and what parsed is written back as the same frame.

#![no_main]

#[allow(dead_code)]
#[path = "../../src/stomp/frame.rs"]
mod frame;

use frame::{FrameLimits, Parser, Version, Writer};

type Owned = (Vec<(String, String)>, Vec<u8>);

/// The frames before the end or the first error, and whether there was one.
fn parse(input: &[u8], piece: usize, version: Version, limits: FrameLimits) -> (Vec<Owned>, bool) {
    let (mut parser, mut start, mut frames) = (Parser::new(limits), 0, Vec::new());
    parser.version = Some(version);
    for end in (piece..input.len()).step_by(piece).chain([input.len()]) {
        loop {
            let Ok((frame, used)) = parser.parse(&input[start..end]) else { return (frames, true) };
            start += used;
            let Some(frame) = frame else { break };
            frames
                .push((frame.headers().map(|(name, value)| (name.into(), value.into())).collect(), frame.body.into()));
        }
    }
    (frames, false)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [piece, version, input @ ..] = data else { return };
    let (version, limits) =
        (Version::ALL[usize::from(*version) % 3], FrameLimits { body: 200, headers: 8, header: 80 });
    let whole = parse(input, usize::MAX, version, limits);
    assert_eq!(parse(input, usize::from(*piece) + 1, version, limits), whole);
    for (mut headers, body) in whole.0 {
        // The broker never repeats a sender's count; it writes its own.
        headers.retain(|(name, _)| !name.is_empty() && name != "content-length");
        headers.push(("content-length".into(), body.len().to_string()));
        let mut out = Vec::new();
        let mut writer = Writer { out: &mut out, version: Version::V1_2 };
        writer.raw("MESSAGE\n");
        headers.iter().for_each(|(name, value)| _ = writer.header(name, value));
        writer.body(&body);
        assert_eq!(parse(&out, usize::MAX, Version::V1_2, FrameLimits::default()), (vec![(headers, body)], false));
    }
});
