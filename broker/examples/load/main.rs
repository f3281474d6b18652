//! The load generator of the benchmarks, the same for every broker. It prints one number.
//!
//! ```text
//! load PROTOCOL PORT IDENTITY DESTINATION fan SECONDS SUBSCRIBERS           deliveries a second
//! load PROTOCOL PORT IDENTITY DESTINATION flood                             the same for one subscriber, until input
//!                                                                           ends; an empty line says that it has begun
//! load PROTOCOL PORT IDENTITY DESTINATION latency SECONDS                   the 99th percentile, in microseconds
//! load PROTOCOL PORT IDENTITY DESTINATION paced SECONDS SUBSCRIBERS RATE    the same, at this many sends a second
//! load (stomp|nats) PORT IDENTITY DESTINATION persistent SECONDS PRODUCERS WINDOW
//!                                                                           messages a second, receipted and consumed
//! load PROTOCOL PORT IDENTITY DESTINATION idle CONNECTIONS                  their number, held until input ends
//! load stomp PORT IDENTITY DESTINATION subscribed SUBSCRIPTIONS             the same, for one connection's subscriptions
//! load stomp PORT IDENTITY DESTINATION fill MESSAGES                        their number, once they are stored
//! load stomp PORT IDENTITY DESTINATION longest                              the longest latency until input ends
//! load mqtt PORT IDENTITY DESTINATION (clean|stored) SECONDS WINDOW         messages a second, at QoS 1
//! ```
//!
//! The protocol is `stomp`, `websocket` (STOMP in one), `openwire`, `mqtt` or `nats`. With `proxied` in place of `stomp`,
//! it speaks STOMP with no TLS, to `tenantry proxy`.

mod mqtt;
mod openwire;
mod websocket;
mod wire;

use std::path::Path;
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use wire::{Client, Result, Target};

const BUFFER: usize = 256 << 10;
/// Messages in one write.
const BATCH: u64 = 200;
/// How far a publisher may run ahead of its slowest subscriber, so that no broker drops one as slow.
const AHEAD: u64 = 20_000;
/// A paced publisher writes this often.
const TICK: Duration = Duration::from_millis(1);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [protocol, port, identity, destination, mode, numbers @ ..] = &arguments[..] else {
        return Err("too few arguments; see the top of this program's source".into());
    };
    let target = Target::new(protocol, port.parse()?, Path::new(identity))?;
    let numbers = numbers.iter().map(|number| Ok(number.parse()?)).collect::<Result<Vec<u64>>>()?;
    let time = Duration::from_secs;
    let figure = match (mode.as_str(), &numbers[..]) {
        ("fan", &[seconds, subscribers]) => fan(&target, destination, subscribers, |age| age >= time(seconds))?,
        ("flood", []) => {
            let (has_ended, begun) = (end_of_input(), Once::new());
            fan(&target, destination, 1, |_| {
                begun.call_once(|| println!());
                has_ended()
            })?
        }
        ("paced", &[seconds, subscribers, rate]) => p99(paced(&target, destination, time(seconds), subscribers, rate)?),
        ("persistent", &[seconds, producers, window]) => {
            persistent(&target, destination, time(seconds), producers, window)?
        }
        ("latency", &[seconds]) => {
            let start = Instant::now();
            p99(latencies(&target, destination, || start.elapsed() >= time(seconds))?)
        }
        ("longest", []) => latencies(&target, destination, end_of_input())?
            .into_iter()
            .reduce(f64::max)
            .ok_or("no message was sent")?,
        ("clean" | "stored", &[seconds, window]) => {
            mqtt::at_least_once(&target, destination, time(seconds), window.try_into()?, mode == "clean")?
        }
        ("fill", &[messages]) => fill(&target, destination, messages)?,
        ("subscribed", &[subscriptions]) => return subscribed(&target, destination, subscriptions),
        ("idle", &[connections]) => return idle(&target, destination, connections),
        _ => return Err("unknown mode; see the top of this program's source".into()),
    };
    println!("{figure:.0}");
    Ok(())
}

/// Gives a test of whether the input has ended.
fn end_of_input() -> impl Fn() -> bool {
    let input = thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    move || input.is_finished()
}

fn p99(mut samples: Vec<f64>) -> f64 {
    let at = samples.len() * 99 / 100;
    *samples.select_nth_unstable_by(at, f64::total_cmp).1
}

fn subscriber(target: &Target, destination: &str, ack: &str, buffer: usize) -> Result<Client> {
    let mut client = target.connect(buffer)?;
    client.subscribe(destination, ack).map(|()| client)
}

/// A thread's failure ends the run, since the others would wait for it.
fn or_exit<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        eprintln!("{error}");
        std::process::exit(1)
    })
}

/// It publishes until `is_over`, which is told for how long it has.
fn fan(target: &Target, topic: &str, subscribers: u64, is_over: impl Fn(Duration) -> bool) -> Result<f64> {
    let readers = (0..subscribers).map(|_| subscriber(target, topic, "auto", BUFFER)).collect::<Result<Vec<_>>>()?;
    let mut publisher = target.connect(BUFFER)?;
    let batch = publisher.message(topic, "").repeat(BATCH as usize);
    let counts: Vec<_> = readers.iter().map(|_| AtomicU64::new(0)).collect();
    let (total, start) = (&AtomicU64::new(u64::MAX), Instant::now());
    thread::scope(|scope| {
        for (mut reader, count) in readers.into_iter().zip(&counts) {
            scope.spawn(move || {
                while count.load(SeqCst) < total.load(SeqCst) {
                    count.fetch_add(or_exit(reader.count()), SeqCst);
                }
            });
        }
        let mut sent = 0;
        while !is_over(start.elapsed()) {
            if counts.iter().any(|count| count.load(SeqCst) + AHEAD < sent) {
                thread::sleep(Duration::from_micros(500));
            } else {
                or_exit(publisher.write(&batch));
                sent += BATCH;
            }
        }
        total.store(sent + BATCH, SeqCst);
        or_exit(publisher.write(&batch));
    });
    Ok((total.load(SeqCst) * subscribers) as f64 / start.elapsed().as_secs_f64())
}

/// The microseconds that each delivery took, from the tick at which its message was due. So a broker that holds the
/// publisher back is charged for the wait.
fn paced(target: &Target, topic: &str, time: Duration, subscribers: u64, rate: u64) -> Result<Vec<f64>> {
    let readers = (0..subscribers).map(|_| subscriber(target, topic, "auto", BUFFER)).collect::<Result<Vec<_>>>()?;
    let mut publisher = target.connect(BUFFER)?;
    let (ticks, each) = (time.div_duration_f64(TICK) as usize, (rate as f64 * TICK.as_secs_f64()).max(1.0) as usize);
    let batch = publisher.message(topic, "").repeat(each);
    // The readers' threads get time to start.
    let start = Instant::now() + 20 * TICK;
    let due = |tick: usize| start + TICK * tick as u32;
    let read = |mut reader: Client| {
        let mut samples = Vec::with_capacity(ticks * each);
        while samples.len() < ticks * each {
            let (count, now, first) = (or_exit(reader.count()) as usize, Instant::now(), samples.len());
            samples.extend((first..first + count).map(|number| (now - due(number / each)).as_secs_f64() * 1e6));
        }
        samples
    };
    thread::scope(|scope| {
        let readers: Vec<_> = readers.into_iter().map(|reader| scope.spawn(|| read(reader))).collect();
        for tick in 0..ticks {
            thread::sleep(due(tick) - Instant::now());
            or_exit(publisher.write(&batch));
        }
        let samples: Vec<_> = readers.into_iter().map(|reader| reader.join().expect("a reader has failed")).collect();
        Ok(samples.concat())
    })
}

/// Each producer keeps `window` sends waiting for their receipts. One consumer acknowledges every message.
fn persistent(target: &Target, queue: &str, time: Duration, producers: u64, window: u64) -> Result<f64> {
    let mut consumer = target.consumer(queue, BUFFER)?;
    let clients = (0..producers).map(|_| target.producer(queue, BUFFER)).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let produce = |(mut client, [message, last]): (Client, [Vec<u8>; 2])| -> Result<()> {
        let mut waiting = 0;
        while start.elapsed() < time {
            client.write(&message.repeat((window - waiting) as usize))?;
            waiting = window;
            while waiting == window || client.has_more() {
                client.frame()?;
                waiting -= 1;
            }
        }
        (0..waiting).try_for_each(|_| client.frame().map(drop))?;
        client.write(&last)?;
        client.frame().map(drop)
    };
    let consumed = thread::scope(|scope| {
        for client in clients {
            scope.spawn(|| or_exit(produce(client)));
        }
        let (mut consumed, mut finished, mut acks) = (0, 0, String::new());
        while finished < producers {
            let frame = or_exit(consumer.frame());
            (consumed, finished) = (consumed + 1, finished + u64::from(consumer.is_last(&frame)));
            consumer.acknowledge(&frame, finished == producers, &mut acks);
            if !consumer.has_more() || finished == producers {
                or_exit(consumer.write(std::mem::take(&mut acks).as_bytes()));
            }
        }
        or_exit(consumer.frame());
        consumed
    });
    Ok(f64::from(consumed) / start.elapsed().as_secs_f64())
}

/// The microseconds from one connection's send to another's receipt of it, about once a millisecond.
/// A queue's messages are persistent.
fn latencies(target: &Target, destination: &str, is_over: impl Fn() -> bool) -> Result<Vec<f64>> {
    let (mut reader, mut publisher) = (subscriber(target, destination, "auto", BUFFER)?, target.connect(BUFFER)?);
    let message =
        publisher.message(destination, if destination.starts_with("/queue/") { "persistent:true\n" } else { "" });
    let mut samples = Vec::new();
    while !is_over() {
        let sent = Instant::now();
        publisher.write(&message)?;
        while reader.count()? == 0 {}
        samples.push(sent.elapsed().as_secs_f64() * 1e6);
        thread::sleep(Duration::from_millis(1));
    }
    Ok(samples)
}

fn fill(target: &Target, queue: &str, messages: u64) -> Result<f64> {
    let (mut client, [_, last]) = target.producer(queue, BUFFER)?;
    let batch = client.message(queue, "persistent:true\n").repeat(BATCH as usize);
    (0..messages / BATCH).try_for_each(|_| client.write(&batch))?;
    client.write(&last)?;
    client.frame().map(|_| messages as f64)
}

fn subscribed(target: &Target, destination: &str, subscriptions: u64) -> Result<()> {
    let mut client = target.connect(BUFFER)?;
    let frames = (2..=subscriptions).map(|id| format!("SUBSCRIBE\nid:{id}\ndestination:{destination}\n\n\0"));
    client.write(frames.collect::<String>().as_bytes())?;
    client.subscribe(destination, "auto")?;
    println!("{subscriptions}");
    thread::spawn(move || while client.count().is_ok() {});
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

/// Each connection subscribes to a topic of its own.
fn idle(target: &Target, topic: &str, connections: u64) -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let open = |number| subscriber(target, &format!("{topic}.{number}"), "auto", 1024);
    let clients = (0..connections).map(open).collect::<Result<Vec<_>>>()?;
    println!("{}", clients.len());
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
