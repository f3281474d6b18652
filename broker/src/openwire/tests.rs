//! The reader and the writer against each other, and the reader against damaged frames.

use fastrand::Rng;
use tenantry_core::{ErrorKind, Result};

use super::commands::{self, Command, code as command};
use super::decode::{Decoder, Local, Object, Reader, WireFormat, code, peek};
use super::encode::{Cacheable, Encoder, Writer};
use crate::address::{Address, Kind};

const CONNECTION: &str = "ID:host-1";

/// Both ends of a connection in each encoding, with no cache, with one that keeps evicting, and with a large one.
fn connections() -> impl Iterator<Item = (Encoder, Decoder)> {
    let formats =
        [false, true].into_iter().flat_map(|is_tight| [0, 3, 1024].map(|cache| WireFormat { is_tight, cache }));
    formats.map(|format| {
        let (mut encoder, mut decoder) = (Encoder::new(format, "jakarta.jms."), Decoder::default());
        (encoder.connection, decoder.format) = (CONNECTION.into(), format);
        (encoder, decoder)
    })
}

fn frame(encoder: &mut Encoder, kind: u8, fill: impl FnOnce(&mut Writer<'_>)) -> Vec<u8> {
    let mut out = Vec::new();
    encoder.frame(&mut out, kind, fill);
    out
}

/// Starts to read a frame after the fields that every command has.
fn fields<'a, 'd>(decoder: &'d mut Decoder, frame: &'a [u8]) -> Reader<'a, 'd> {
    let mut reader = decoder.read(frame).unwrap();
    assert_eq!((reader.input.int().unwrap(), reader.flag().unwrap()), (0, false));
    reader
}

fn any_text(rng: &mut Rng) -> String {
    (0..rng.usize(..5)).map(|_| rng.choice(['a', '.', '\0', 'é', '€', '😀']).unwrap()).collect()
}

fn any_long(rng: &mut Rng) -> u64 {
    rng.u64(..).checked_shr(8 * rng.u32(..=8)).unwrap_or(0)
}

/// There are few of these, so that each comes again while it is cached.
fn any_cacheable(rng: &mut Rng) -> Cacheable {
    match rng.u8(..3) {
        0 => Cacheable::Destination(Address::new(rng.choice(Kind::ALL).unwrap(), ["q", "é.😀"][rng.usize(..2)])),
        1 => Cacheable::Consumer((rng.i64(-1..2), rng.i64(..).signum() << 40)),
        _ => Cacheable::Producer(rng.choice([0, 1, u64::MAX]).unwrap()),
    }
}

fn as_cacheable(object: Object) -> Option<Cacheable> {
    match object {
        Object::Null => None,
        Object::Destination(address) => Some(Cacheable::Destination(address)),
        Object::Consumer(connection, local) if &*connection == CONNECTION => Some(Cacheable::Consumer(local)),
        Object::Producer(producer) => Some(Cacheable::Producer(producer.number.unwrap())),
        other => panic!("{other:?} was not written"),
    }
}

#[derive(Debug, PartialEq)]
enum Field {
    Flag(bool),
    Int(i32),
    Long(u64),
    Text(Option<String>),
    Bytes(Vec<u8>),
    Exception(String),
    OwnProducer(Local),
    Cached(Option<Cacheable>),
}

impl Field {
    fn any(rng: &mut Rng) -> Self {
        match rng.u8(..10) {
            0 => Self::Flag(rng.bool()),
            1 => Self::Int(rng.i32(..)),
            2 => Self::Long(any_long(rng)),
            3 => Self::Text(rng.bool().then(|| any_text(rng))),
            4 => Self::Bytes(any_text(rng).into()),
            5 => Self::Exception(any_text(rng)),
            6 => Self::OwnProducer((any_long(rng).cast_signed(), any_long(rng).cast_signed())),
            _ => Self::Cached((rng.u8(..8) > 0).then(|| any_cacheable(rng))),
        }
    }

    fn write(&self, w: &mut Writer<'_>) {
        match self {
            Self::Flag(flag) => w.flag(*flag),
            Self::Int(number) => w.int(*number),
            Self::Long(number) => w.long(*number),
            Self::Text(text) => w.string(text.as_deref()),
            Self::Bytes(bytes) => w.bytes(bytes.is_empty(), |out| out.extend(bytes)),
            Self::Exception(message) => w.exception("JMSException", message),
            Self::OwnProducer(local) => w.own_id(code::PRODUCER_ID, *local),
            Self::Cached(Some(object)) => w.cached(object),
            Self::Cached(None) => w.null(),
        };
    }

    /// Reads a field of the same type as this one.
    fn read_like(&self, r: &mut Reader<'_, '_>) -> Result<Self> {
        Ok(match self {
            Self::Flag(_) => Self::Flag(r.flag()?),
            Self::Int(_) => Self::Int(r.input.int()?),
            Self::Long(_) => Self::Long(r.long()?.cast_unsigned()),
            Self::Text(_) => Self::Text(r.string()?.map(Into::into)),
            Self::Bytes(_) => Self::Bytes(r.bytes()?.into()),
            Self::Exception(_) => Self::Exception(r.exception()?.unwrap().into()),
            Self::OwnProducer(_) => match r.nested()? {
                Object::Producer(id) if &*id.connection == CONNECTION => Self::OwnProducer(id.local),
                other => panic!("{other:?} was not written"),
            },
            Self::Cached(_) => Self::Cached(as_cacheable(r.cached()?)),
        })
    }
}

fn message_id<'w, 'a>(w: &'w mut Writer<'a>, sequence: u64) -> &'w mut Writer<'a> {
    w.object(code::MESSAGE_ID).string(None).cached(&Cacheable::Producer(7)).long(sequence).long(0)
}

/// A message in a transaction, an acknowledgement and a consumer, each with no field after the last that is read.
fn client_frames(encoder: &mut Encoder) -> [Vec<u8>; 3] {
    let (queue, consumer) = (Cacheable::Destination(Address::queue("q")), Cacheable::Consumer((1, 2)));
    let message = frame(encoder, command::MESSAGE + 1, |w| {
        w.cached(&Cacheable::Producer(7)).cached(&queue).uncached().object(code::LOCAL_TRANSACTION).long(5);
        w.uncached().object(code::CONNECTION_ID).string(Some(CONNECTION)).null();
        message_id(w, 9).null().string(Some("g")).int(3).string(Some("é")).flag(true).long(11).raw(&[6]);
        w.destination(&Address::new(Kind::TempQueue, "r")).long(12).string(Some("t"));
        w.bytes(false, |out| out.extend(b"body")).bytes(false, |out| out.extend([0; 4])).unset(1).null().flag(true);
    });
    let ack = frame(encoder, command::MESSAGE_ACK, |w| {
        message_id(w.cached(&queue).null().cached(&consumer).raw(&[2]), 8);
        message_id(w, 9).int(2).exception("JMSException", "why");
    });
    let info = frame(encoder, command::CONSUMER_INFO, |w| {
        w.cached(&consumer).flag(false).cached(&queue).int(100).int(0).flag(false);
        w.string(Some("n = 1")).string(None).string(Some("d")).flag(true).flag(false).flag(true).raw(&[5]);
    });
    [message, ack, info]
}

#[test]
fn what_the_writer_writes_the_reader_reads() {
    let rng = &mut Rng::with_seed(1);
    for (mut encoder, mut decoder) in connections() {
        for _ in 0..500 {
            let written: Vec<_> = (0..rng.usize(..14)).map(|_| Field::any(rng)).collect();
            let bytes = frame(&mut encoder, 1, |w| written.iter().for_each(|field| field.write(w)));
            let reader = &mut fields(&mut decoder, &bytes);
            let read: Vec<_> = written.iter().map(|field| field.read_like(reader).unwrap()).collect();
            assert_eq!((read, reader.input.0), (written, &[][..]), "{:?}", encoder.format);
        }
    }
}

#[test]
fn the_tight_encodings_short_numbers_and_long_runs_of_flags_are_read() {
    let mut decoder = Decoder::default();
    decoder.format.is_tight = true;
    // From the lowest bit on, the pairs of flags stand for zero, two bytes, four bytes and eight bytes.
    let (flags, numbers) = ([0b11_01_10_00], [[0xff; 6].as_slice(), &(-2i64).to_be_bytes()].concat());
    for length in [&[1][..], &[0xc0, 1], &[0x80, 0, 1]] {
        let bytes = [&[0; 5], length, &flags, &numbers].concat();
        let mut reader = decoder.read(&bytes).unwrap();
        assert_eq!([(); 4].map(|()| reader.long().unwrap()), [0, 0xffff, 0xffff_ffff, -2]);
        assert!(reader.flag().unwrap_err().to_string().contains("too few flags"));
    }
}

#[test]
fn a_string_too_long_for_its_length_is_cut_at_a_character() {
    for (mut encoder, mut decoder) in connections() {
        for (piece, count, fits) in [
            ("a", 65_535, true),
            ("a", 65_536, false),
            ("\0", 40_000, false),
            ("😀", 10_922, true),
            ("😀", 10_923, false),
        ] {
            let text = piece.repeat(count);
            let bytes = frame(&mut encoder, 1, |w| _ = w.string(Some(&text)).int(7));
            let mut reader = fields(&mut decoder, &bytes);
            let read = reader.string().unwrap().unwrap();
            assert!(text.starts_with(&*read) && read.len() > 30_000);
            assert_eq!((read == text, reader.input.int().unwrap()), (fits, 7));
        }
    }
}

#[test]
fn a_clients_commands_give_their_fields() {
    for (mut encoder, mut decoder) in connections() {
        let frames = client_frames(&mut encoder);
        let read = frames.each_ref().map(|bytes| commands::read(&mut decoder, bytes[4], bytes).unwrap().0);
        let [Command::Message(sent), Command::Ack(ack), Command::Consumer(info)] = read else {
            panic!("a command is read as another");
        };
        assert!(
            matches!((&sent.id, &sent.transaction), (Object::Message(_, 9), Object::Transaction(_, it)) if &**it == "5")
        );
        assert_eq!([sent.group, sent.correlation_id, sent.jms_type].map(Option::unwrap), ["g", "é", "t"]);
        assert_eq!((sent.group_sequence, sent.expires, sent.priority, sent.timestamp), (3, 11, 6, 12));
        assert!(sent.persistent && sent.is_compressed && sent.content == b"body" && sent.properties == [0; 4]);
        assert!(matches!((ack.first, ack.last), (Object::Message(_, 8), Object::Message(_, 9))));
        assert_eq!((ack.kind, ack.count, ack.cause.as_deref()), (2, 2, Some("why")));
        assert_eq!([info.selector, info.durable].map(Option::unwrap), ["n = 1", "d"]);
        assert_eq!((info.prefetch, info.no_local, info.is_exclusive, info.is_retroactive), (100, true, false, true));
        assert_eq!(as_cacheable(info.destination), as_cacheable(sent.destination));
        assert_eq!(as_cacheable(info.id), as_cacheable(ack.consumer));
    }
}

#[test]
fn a_frame_is_found_exactly_at_its_last_byte() {
    for (mut encoder, _) in connections() {
        for bytes in client_frames(&mut encoder) {
            let (limit, found) = (bytes.len() - 4, Some((bytes[4], bytes.len())));
            assert!((0..bytes.len()).all(|cut| peek(&bytes[..cut], limit).unwrap().is_none()));
            assert_eq!([peek(&bytes, limit).unwrap(), peek(&bytes.repeat(2), limit).unwrap()], [found; 2]);
            assert_eq!(peek(&bytes[..4], limit - 1).unwrap_err().kind(), ErrorKind::TooLarge);
        }
    }
    assert_eq!(peek(&[0; 4], 100).unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn a_frame_that_is_cut_short_is_malformed() {
    for (mut encoder, mut decoder) in connections() {
        for bytes in client_frames(&mut encoder) {
            for cut in 0..bytes.len() {
                let refusal = commands::read(&mut decoder, bytes[4], &bytes[..cut]).err();
                assert_eq!(refusal.map(|why| why.kind()), Some(ErrorKind::Malformed), "{cut}");
            }
            commands::read(&mut decoder, bytes[4], &bytes).unwrap();
        }
    }
}

#[test]
fn a_mutated_frame_is_read_or_is_malformed() {
    let rng = &mut Rng::with_seed(1);
    for (mut encoder, mut decoder) in connections() {
        let (frames, mut read) = (client_frames(&mut encoder), 0);
        for _ in 0..5000 {
            let mut bytes = rng.choice(&frames).unwrap().clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(5..bytes.len());
                match rng.u8(..5) {
                    0 => bytes[4] = rng.u8(..32),
                    1 => bytes.insert(at, rng.u8(..)),
                    2 => _ = bytes.remove(at),
                    3 => bytes[at] = rng.choice([0, 1, 0x7f, 0x80, 0xff, code::MESSAGE_ID]).unwrap(),
                    _ => bytes[at] ^= 1 << rng.u8(..8),
                }
            }
            match commands::read(&mut decoder, bytes[4], &bytes) {
                Ok(_) => read += 1,
                Err(why) => assert_eq!(why.kind(), ErrorKind::Malformed),
            }
        }
        assert!((100..4000).contains(&read), "{read}");
    }
}

#[test]
fn objects_are_nested_at_most_two_deep() {
    for (mut encoder, mut decoder) in connections() {
        for ids in [1, 2, 30] {
            let bytes = frame(&mut encoder, 1, |w| {
                (0..ids).for_each(|_| _ = w.object(code::MESSAGE_ID).string(None).uncached());
                w.own_id(code::PRODUCER_ID, (1, 1)).long(9).long(0);
            });
            match fields(&mut decoder, &bytes).nested() {
                Ok(object) => assert!(ids == 1 && matches!(object, Object::Message(_, 9))),
                Err(why) => assert!(ids > 1 && why.to_string().contains("nested too deeply")),
            }
        }
    }
}

#[test]
fn an_object_is_cached_only_within_the_agreed_size() {
    for (mut encoder, mut decoder) in connections().filter(|(encoder, _)| encoder.format.cache == 3) {
        for (index, is_kept) in [(2, true), (3, false), (0xfe, false)] {
            let bytes = frame(&mut encoder, 1, |w| {
                w.flag(true).raw(&[0, index]).destination(&Address::queue("q")).flag(false).raw(&[0, index]);
            });
            let mut reader = fields(&mut decoder, &bytes);
            let first = as_cacheable(reader.cached().unwrap());
            assert_eq!(reader.cached().ok().and_then(as_cacheable), first.filter(|_| is_kept));
        }
    }
}
