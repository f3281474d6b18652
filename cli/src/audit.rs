//! `tenantry audit`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tenantry_core::policy::{self, Destination};
use tenantry_core::{ErrorKind, Result};
use tenantry_node::audit::{Audit, Event, Kind, Line};
use tenantry_node::files::cannot;

use crate::args::{note, print_json, print_table};

/// The most bytes in a line. An event whose fields are all full needs far fewer.
const MAX_LINE: u64 = 256 << 10;
/// The most addresses in a row.
const MAX_ADDRESSES: usize = 16;
/// Stands for every temporary destination, since each has a name that is used only once.
const TEMPORARY: &str = "(temporary)";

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
    /// Whether it is a plain name that enforcement would store under another name, rather than deny.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    renamed: bool,
}

/// How often something was logged, when last, and from where.
#[derive(Default, Serialize)]
pub(crate) struct Tally {
    pub(crate) count: u64,
    pub(crate) last: String,
    /// The first few different addresses, without their ports.
    addresses: BTreeSet<String>,
    /// Whether there were more addresses than those.
    more_addresses: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    denial: Denial,
    #[serde(flatten)]
    tally: Tally,
}

impl Tally {
    pub(crate) fn add(&mut self, line: &Line) {
        self.count = self.count.saturating_add(line.count.unwrap_or(1));
        if line.time > self.last {
            self.last.clone_from(&line.time);
        }
        let Some(address) = line.event.remote.as_deref().map(host).filter(|it| !self.addresses.contains(it)) else {
            return;
        };
        if self.addresses.len() < MAX_ADDRESSES {
            self.addresses.insert(address);
        } else {
            self.more_addresses = true;
        }
    }

    /// The addresses, short enough for a table.
    pub(crate) fn address_cell(&self) -> String {
        let shown: Vec<_> = self.addresses.iter().take(2).map(String::as_str).collect();
        match self.addresses.len() - shown.len() {
            0 => shown.join(","),
            others => format!("{} and {others}{} more", shown.join(","), if self.more_addresses { " or" } else { "" }),
        }
    }
}

/// The IP address in `remote`, which ActiveMQ writes as `tcp://IP:PORT`, the standalone broker as `IP:PORT` and a
/// service as `IP`. Anything else, such as `vm://broker`, is kept as it is.
fn host(remote: &str) -> String {
    let address = remote.split_once("://").map_or(remote, |(_, address)| address);
    let ip = address.parse::<SocketAddr>().map(|it| it.ip()).or_else(|_| address.parse::<IpAddr>());
    ip.map_or_else(|_| remote.to_owned(), |ip| ip.to_canonical().to_string())
}

pub(crate) fn run(Command::Summarize { logs, json }: Command) -> Result<()> {
    let mut denials = BTreeMap::<Denial, Tally>::new();
    read_logs(&logs, |line| {
        if let Some(denial) = Denial::of(&line.event) {
            denials.entry(denial).or_default().add(line);
        }
    })?;
    let rows = denials.into_iter().map(|(denial, tally)| Row { denial, tally });
    if json {
        return print_json(&rows.collect::<Vec<_>>());
    }
    let rows =
        rows.map(|Row { denial: Denial { identity, action, destination, reason, enforced, renamed }, tally }| {
            let verdict = match (enforced, renamed) {
                (true, _) => "denied",
                (false, true) => "would rename",
                (false, false) => "would deny",
            };
            let (verdict, address) = (verdict.into(), tally.address_cell());
            [identity, verdict, action, destination, tally.count.to_string(), tally.last, address, reason]
                .map(printable)
        });
    print_table(["IDENTITY", "VERDICT", "ACTION", "DESTINATION", "COUNT", "LAST", "ADDRESS", "REASON"], rows)
}

impl Denial {
    fn of(event: &Event) -> Option<Self> {
        let enforced = match event.event {
            Kind::Denied | Kind::Refused => true,
            Kind::WouldDeny | Kind::WouldRefuse | Kind::WouldRename => false,
            _ => return None,
        };
        let destination = event.destination.as_deref().unwrap_or_default();
        let is_temporary = Destination::parse(destination).kind == policy::Kind::Temporary;
        Some(Self {
            identity: event.identity.clone().unwrap_or_default(),
            action: event.action.as_deref().unwrap_or("CONNECT").into(),
            destination: if is_temporary { TEMPORARY } else { destination }.into(),
            reason: event.reason.clone().unwrap_or_default(),
            enforced,
            renamed: event.event == Kind::WouldRename,
        })
    }
}

/// Calls `visit` with each event of the logs and their rotated files, and warns of what they leave out.
pub(crate) fn read_logs(logs: &[PathBuf], mut visit: impl FnMut(&Line)) -> Result<()> {
    let (mut seen, mut suppressed, mut unknown) = (BTreeSet::new(), 0_u64, 0_u64);
    let mut sort = |line: &Line| match line.event.event {
        Kind::Suppressed => suppressed = suppressed.saturating_add(line.count.unwrap_or(1)),
        Kind::Unknown => unknown += 1,
        _ => visit(line),
    };
    for log in logs {
        let mut files = Audit::files(log);
        if files.is_empty() {
            files.push(log.clone());
        }
        // `audit.jsonl*` names the rotated files a second time.
        files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
        files.iter().try_for_each(|file| read_file(file, &mut sort))?;
    }
    if suppressed > 0 {
        note(format!("warning: the log left out {suppressed} events, so this list may lack some"));
    }
    if unknown > 0 {
        note(format!("warning: skipped {unknown} events of an unknown kind; a later release may know them"));
    }
    Ok(())
}

/// Clients chose some of this text, and must not steer the terminal with it.
pub(crate) fn printable(text: String) -> String {
    let escape = |c: char| if matches!(c, '\'' | '"') { c.to_string() } else { c.escape_debug().to_string() };
    if text.is_empty() { "-".into() } else { text.chars().map(escape).collect() }
}

fn read_file(path: &Path, visit: &mut impl FnMut(&Line)) -> Result<()> {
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
                visit(&line);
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
