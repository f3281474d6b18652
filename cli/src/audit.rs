//! `tenantry audit`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tenantry_core::{ErrorKind, Result};
use tenantry_node::audit::{Audit, Event, Kind, Line};
use tenantry_node::files::cannot;

use crate::args::{note, print_json, print_table};

/// The most bytes in a line. An event whose fields are all full needs far fewer.
const MAX_LINE: u64 = 256 << 10;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List who was, or in audit mode would be, denied what
    #[command(after_help = "Example:\n  tenantry audit summarize data/tenantry-audit.jsonl")]
    Summarize {
        /// Audit logs. The rotated files NAME.1 to NAME.3 are read with each
        #[arg(required = true)]
        logs: Vec<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Denial {
    identity: String,
    action: String,
    destination: String,
    reason: String,
    /// False for what audit mode let through.
    enforced: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    denial: Denial,
    count: u64,
    last: String,
}

#[derive(Default)]
struct Summary {
    /// Each with its count and the time of its last line.
    denials: BTreeMap<Denial, (u64, String)>,
    suppressed: u64,
    /// How many lines hold a kind of event that this release does not know.
    unknown: u64,
}

pub(crate) fn run(Command::Summarize { logs, json }: Command) -> Result<()> {
    let (mut summary, mut seen) = (Summary::default(), BTreeSet::new());
    for log in logs {
        let mut files = Audit::files(&log);
        if files.is_empty() {
            files.push(log);
        }
        // `audit.jsonl*` names the rotated files a second time.
        files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
        files.iter().try_for_each(|file| summary.read(file))?;
    }
    if summary.suppressed > 0 {
        note(format!("warning: the log left out {} events, so this list may lack some", summary.suppressed));
    }
    if summary.unknown > 0 {
        note(format!("warning: skipped {} events of an unknown kind; a later release may know them", summary.unknown));
    }
    let rows = summary.denials.into_iter().map(|(denial, (count, last))| Row { denial, count, last });
    if json {
        return print_json(&rows.collect::<Vec<_>>());
    }
    let rows = rows.map(|Row { denial, count, last }| {
        let verdict = if denial.enforced { "denied" } else { "would deny" }.into();
        [denial.identity, verdict, denial.action, denial.destination, count.to_string(), last, denial.reason]
            .map(printable)
    });
    print_table(["IDENTITY", "VERDICT", "ACTION", "DESTINATION", "COUNT", "LAST", "REASON"], rows)
}

/// Clients chose some of this text, and must not steer the terminal with it.
fn printable(text: String) -> String {
    let escape = |c: char| if matches!(c, '\'' | '"') { c.to_string() } else { c.escape_debug().to_string() };
    if text.is_empty() { "-".into() } else { text.chars().map(escape).collect() }
}

impl Summary {
    fn read(&mut self, path: &Path) -> Result<()> {
        let malformed = |what: String| ErrorKind::Malformed.because(format!("{}: {what}", path.display()));
        let mut file = BufReader::new(File::open(path).map_err(cannot("read", path))?);
        let (mut bytes, mut good, mut bad) = (Vec::new(), 0_u64, Vec::new());
        for number in 1_u64.. {
            bytes.clear();
            match (&mut file).take(MAX_LINE).read_until(b'\n', &mut bytes).map_err(cannot("read", path))? as u64 {
                0 => break,
                MAX_LINE => return Err(malformed(format!("line {number} is past the limit of {MAX_LINE} bytes"))),
                _ => {}
            }
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            match serde_json::from_slice::<Line>(text) {
                Ok(line) if line.v != 1 => {
                    return Err(malformed(format!("line {number} is of a later format; upgrade")));
                }
                Ok(line) => {
                    good += 1;
                    self.add(line);
                }
                Err(_) if text.is_empty() => {}
                Err(_) => bad.push(number),
            }
        }
        match bad.first() {
            Some(_) if good == 0 => {
                return Err(malformed(
                    "no line is an audit event; give the JSON-lines log, in UTF-8 and not compressed".into(),
                ));
            }
            Some(first) => {
                note(format!("warning: {}: skipped {} unreadable lines, from line {first}", path.display(), bad.len()));
            }
            None => {}
        }
        Ok(())
    }

    fn add(&mut self, Line { time, event, count, .. }: Line) {
        let Event { event, identity, action, destination, reason, .. } = event;
        let count = count.unwrap_or(1);
        match event {
            Kind::Suppressed => self.suppressed = self.suppressed.saturating_add(count),
            Kind::Unknown => self.unknown += 1,
            Kind::Denied | Kind::Refused | Kind::WouldDeny | Kind::WouldRefuse => {
                let denial = Denial {
                    identity: identity.unwrap_or_default(),
                    action: action.unwrap_or_else(|| "CONNECT".into()),
                    destination: destination.unwrap_or_default(),
                    reason: reason.unwrap_or_default(),
                    enforced: matches!(event, Kind::Denied | Kind::Refused),
                };
                let (total, last) = self.denials.entry(denial).or_default();
                *total = total.saturating_add(count);
                *last = time.max(std::mem::take(last));
            }
            _ => {}
        }
    }
}
