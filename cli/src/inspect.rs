//! `tenantry queue` and `connections`: looking inside a running broker.

use std::io::{self, Write};

use tenantry_broker::client::{Received, printable};
use tenantry_core::policy::{ConnectionRow, InspectionRequest, Moved, QueueRow, properties};
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{ErrorKind, Result};

use crate::args::{note, print, print_json, print_table};
use crate::dial::{self, Caller, Dial};
use crate::messages::{cannot_write, to_json};

/// The most characters of a body that a table shows.
const PREVIEW: usize = 200;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List, read, empty and replay the queues of a running broker
    #[command(subcommand)]
    Queue(Queue),
    /// List the clients of a running broker
    #[command(after_help = "Example:\n  tenantry connections --dir ids/a1 --broker 127.0.0.1:61614")]
    Connections {
        #[command(flatten)]
        dial: Dial,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum Queue {
    /// List the queues that the identity may read
    #[command(after_help = "Example:\n  tenantry queue list --dir ids/a1 --broker 127.0.0.1:61614")]
    List {
        #[command(flatten)]
        dial: Dial,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the messages that wait in a queue, and leave them there
    #[command(after_help = "Example:\n  tenantry queue peek --dir ids/a1 --broker 127.0.0.1:61614 T.acme.orders")]
    Peek {
        #[command(flatten)]
        queue: Named,
        /// Show only the first N
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        count: Option<u64>,
        /// Print JSON, with every header and the whole body
        #[arg(long)]
        json: bool,
    },
    /// Drop the messages that wait in a queue
    #[command(after_help = "Example:\n  tenantry queue purge --dir ids/a1 --broker 127.0.0.1:61614 T.acme.orders")]
    Purge(Named),
    /// Send a queue's dead letters back to where they were sent
    #[command(after_help = "Exits with 1 if any stays behind.\n\n\
        Example:\n  tenantry queue replay --dir ids/a1 --broker 127.0.0.1:61614 T.acme.orders.DLQ")]
    Replay(Named),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    #[command(flatten)]
    dial: Dial,
    /// The queue, as NAME or /queue/NAME
    #[arg(value_parser = dial::queue)]
    name: String,
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Connections { dial, json } => connections(&dial.open()?, json),
        Command::Queue(Queue::List { dial, json }) => list(&dial.open()?, json),
        Command::Queue(Queue::Peek { queue: Named { dial, name }, count, json }) => {
            let peek = if json { peek_as_json } else { peek_as_table };
            peek(&dial.open()?, &name, count.unwrap_or(u64::MAX))
        }
        Command::Queue(Queue::Purge(Named { dial, name })) => {
            let moved = order(&dial.open()?, InspectionRequest::Purge(&name))?;
            print(format!("purged {} from {}", messages(moved.messages), Quoted(&name)))
        }
        Command::Queue(Queue::Replay(Named { dial, name })) => replay(&dial.open()?, &name),
    }
}

fn list(caller: &Caller, json: bool) -> Result<()> {
    let rows: Vec<QueueRow> = caller.call(|client| client.inspect(InspectionRequest::Queues))?;
    if json {
        return print_json(&rows);
    }
    let cells =
        |it: &QueueRow| [printable(&it.name), it.messages.to_string(), it.bytes.to_string(), it.consumers.to_string()];
    print_table(["NAME", "MESSAGES", "BYTES", "CONSUMERS"], rows.iter().map(cells))
}

fn connections(caller: &Caller, json: bool) -> Result<()> {
    let rows: Vec<ConnectionRow> = caller.call(|client| client.inspect(InspectionRequest::Connections))?;
    if json {
        return print_json(&rows);
    }
    let cells = |it: &ConnectionRow| {
        let client_id = it.client_id.as_deref().map_or("-".into(), printable);
        [printable(&it.identity), printable(&it.address), it.subscriptions.to_string(), client_id]
    };
    print_table(["IDENTITY", "ADDRESS", "SUBSCRIPTIONS", "CLIENT ID"], rows.iter().map(cells))
}

/// Shows `visit` up to `count` messages.
fn peek(caller: &Caller, name: &str, count: u64, mut visit: impl FnMut(&Received) -> Result<bool>) -> Result<()> {
    let (mut client, mut shown) = (caller.connect()?, 0);
    let is_whole = client.browse(name, |message| {
        shown += 1;
        Ok(visit(&message)? && shown < count)
    })?;
    // After an early end, the rest of the queue may be on its way, and is not worth waiting for.
    if is_whole {
        // A broker may show fewer messages than it has, and does not say so. An older one cannot be asked.
        let rows: Vec<QueueRow> = client.inspect(InspectionRequest::Queues).unwrap_or_default();
        if let Some(row) = rows.iter().find(|row| caller.means(name, &row.name) && row.messages > shown) {
            note(format!(
                "note: this shows {shown} of {}; the others are with a consumer, have just come, or lie past \
                 ActiveMQ's maxBrowsePageSize",
                messages(row.messages)
            ));
        }
        _ = client.disconnect();
    }
    Ok(())
}

fn peek_as_table(caller: &Caller, name: &str, count: u64) -> Result<()> {
    let mut rows = Vec::new();
    peek(caller, name, count, |message| {
        let millis = message.header("timestamp").and_then(|text| text.parse::<u64>().ok());
        let sent = millis.map_or("-".into(), |millis| timestamp(millis / 1000));
        let sender = message.header(properties::SENDER).map_or("-".into(), printable);
        rows.push([sent, sender, message.body.len().to_string(), preview(&message.body)]);
        Ok(true)
    })?;
    print_table(["SENT", "SENDER", "BYTES", "BODY"], rows)
}

/// Writes the array as the messages come, since a queue may hold more than memory does.
fn peek_as_json(caller: &Caller, name: &str, count: u64) -> Result<()> {
    let mut is_empty = true;
    peek(caller, name, count, |message| {
        let start = if std::mem::take(&mut is_empty) { "[" } else { "," };
        match write!(io::stdout(), "{start}\n  {}", to_json(message)) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).map_err(cannot_write),
        }
    })?;
    print(if is_empty { "[]" } else { "\n]" })
}

fn preview(body: &[u8]) -> String {
    let Ok(text) = str::from_utf8(body) else { return "(binary)".into() };
    match text.char_indices().nth(PREVIEW) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(text),
    }
}

fn order(caller: &Caller, request: InspectionRequest<'_>) -> Result<Moved> {
    let answer = caller.call(|client| client.inspect(request))?.pop();
    answer.ok_or_else(|| ErrorKind::Malformed.because("the broker did not say what it has done; see `queue list`"))
}

fn replay(caller: &Caller, name: &str) -> Result<()> {
    let moved = order(caller, InspectionRequest::Replay(name))?;
    print(format!("replayed {} from {}", messages(moved.messages), Quoted(name)))?;
    if moved.left == 0 {
        return Ok(());
    }
    let reason = moved.reason.as_deref().map_or("the broker gave no reason".into(), printable);
    Err(ErrorKind::Denied.because(format!("{} could not go back: {reason}", messages(moved.left))))
}

fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}
