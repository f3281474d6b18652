//! `tenantry send` and `receive`: messages from standard input, and to standard output.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use tenantry_broker::client::{MAX_BODY, Received, printable};
use tenantry_core::policy::Destination;
use tenantry_core::{Error, ErrorKind, Result};

use crate::args::{self, note};
use crate::dial::{self, Dial};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Send standard input as one persistent message
    #[command(
        after_help = "Example:\n  echo hello | tenantry send --dir ids/a1 --broker 127.0.0.1:61614 T.acme.orders"
    )]
    Send(Target),
    /// Take messages, and write their bodies to standard output
    #[command(
        after_help = "With --count 1, the output is exactly the body. Otherwise a line end follows each body that \
        lacks one.\n\nExamples:\n  \
        tenantry receive --dir ids/a1 --broker 127.0.0.1:61614 --count 1 T.acme.orders\n  \
        tenantry receive --dir ids/a1 --broker 127.0.0.1:61614 --json '/topic/T.acme.>'"
    )]
    Receive(Receive),
}

#[derive(clap::Args)]
pub(crate) struct Target {
    #[command(flatten)]
    dial: Dial,
    /// /queue/NAME, /topic/NAME, or a queue's bare NAME
    #[arg(value_name = "DEST", value_parser = dial::destination)]
    destination: String,
}

#[derive(clap::Args)]
pub(crate) struct Receive {
    #[command(flatten)]
    target: Target,
    /// Stop after N messages. Without it, go on until interrupted
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop when no message has come for this long, such as 5s. With --count, that is a failure
    #[arg(long, value_name = "TIME", value_parser = patience)]
    timeout: Option<Duration>,
    /// Write each message as one line of JSON, with its headers
    #[arg(long)]
    json: bool,
}

fn patience(text: &str) -> Result<Duration, String> {
    match args::seconds(text)? {
        0 => Err("give at least 1s".into()),
        seconds => Ok(Duration::from_secs(seconds)),
    }
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Send(target) => send(target),
        Command::Receive(args) => receive(args),
    }
}

fn send(Target { dial, destination }: Target) -> Result<()> {
    let (caller, mut body) = (dial.open()?, Vec::new());
    if io::stdin().is_terminal() {
        note("type the message, and end it with Ctrl-D");
    }
    let read = io::stdin().take(MAX_BODY as u64 + 1).read_to_end(&mut body);
    read.map_err(|error| ErrorKind::Io.because(format!("cannot read standard input: {error}")))?;
    if body.len() > MAX_BODY {
        let message = format!("standard input has more than {MAX_BODY} bytes, the most for one message; split it");
        return Err(ErrorKind::TooLarge.because(message));
    }
    caller.call(|client| client.send(Destination::parse(&destination), &body))
}

fn receive(Receive { target: Target { dial, destination }, count, timeout, json }: Receive) -> Result<()> {
    let (caller, mut output) = (dial.open()?, Output::new(json, count == Some(1)).map_err(cannot_write)?);
    let (mut client, mut taken) = (caller.connect()?, 0);
    client.subscribe(Destination::parse(&destination))?;
    while count != Some(taken) {
        let Some(message) = client.next(timeout)? else { break };
        if let Err(error) = output.write(&message) {
            _ = client.disconnect();
            return Err(cannot_write(error).context("a message was not acknowledged"));
        }
        client.acknowledge(&message)?;
        taken += 1;
    }
    client.disconnect().map_err(|error| error.context("what was written may be delivered again"))?;
    match count.filter(|count| taken < *count) {
        Some(count) => Err(ErrorKind::Unavailable.because(format!("timed out after {taken} of {count} messages"))),
        None => Ok(()),
    }
}

/// Standard output with no buffer, so that a message has left the process before it is acknowledged.
struct Output {
    file: File,
    is_on_disk: bool,
    form: Form,
}

enum Form {
    Json,
    /// A terminal would act on a sender's control characters, so it gets escapes.
    Escaped,
    Exact,
    Lines,
}

impl Output {
    fn new(json: bool, is_single: bool) -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let form = match () {
            () if json => Form::Json,
            () if file.is_terminal() => Form::Escaped,
            () if is_single => Form::Exact,
            () => Form::Lines,
        };
        Ok(Self { is_on_disk: file.metadata()?.is_file(), file, form })
    }

    fn write(&mut self, message: &Received) -> io::Result<()> {
        let body = &message.body;
        match self.form {
            Form::Json => self.file.write_all(format!("{}\n", to_json(message)).as_bytes())?,
            Form::Escaped => self.file.write_all(escaped(body).as_bytes())?,
            Form::Lines if !body.ends_with(b"\n") => self.file.write_all(&[body, &b"\n"[..]].concat())?,
            Form::Exact | Form::Lines => self.file.write_all(body)?,
        }
        if self.is_on_disk { self.file.sync_data() } else { Ok(()) }
    }
}

/// A body as lines for a terminal.
fn escaped(body: &[u8]) -> String {
    let mut shown = String::new();
    for line in body.strip_suffix(b"\n").unwrap_or(body).split(|byte| *byte == b'\n') {
        for chunk in line.utf8_chunks() {
            shown += &printable(chunk.valid());
            shown += &chunk.invalid().escape_ascii().to_string();
        }
        shown.push('\n');
    }
    shown
}

/// A message's headers, and its body as `body` if that is UTF-8 or else as `body_base64`.
pub(crate) fn to_json(message: &Received) -> Value {
    // The first of a repeated header counts, so it is inserted last. `ack` and `subscription` belong to the connection.
    let headers = message.headers.iter().rev().filter(|(name, _)| !matches!(name.as_str(), "ack" | "subscription"));
    let headers: Map<_, _> = headers.map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    match str::from_utf8(&message.body) {
        Ok(text) => json!({"headers": headers, "body": text}),
        Err(_) => json!({"headers": headers, "body_base64": STANDARD.encode(&message.body)}),
    }
}

pub(crate) fn cannot_write(error: io::Error) -> Error {
    ErrorKind::Io.because(format!("cannot write to standard output: {error}"))
}
