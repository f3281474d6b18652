//! Arguments and output that several commands share.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tenantry_core::{Agent, ErrorKind, Result, Tenant, TenantSet};
use tenantry_node::files;
use zeroize::Zeroizing;

/// Where a token comes from.
#[derive(clap::Args)]
pub(crate) struct TokenSource {
    /// The token. Other users can see arguments, so prefer --token-file or the variable
    #[arg(long, env = "TENANTRY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A file that holds the token; /dev/stdin reads a pipe
    #[arg(long, value_name = "FILE", required_unless_present = "token")]
    token_file: Option<PathBuf>,
}

impl TokenSource {
    /// The token. A file wins over the variable.
    pub(crate) fn read(self) -> Result<Zeroizing<String>> {
        match (self.token_file, self.token) {
            (Some(file), _) => tenantry_node::read_token(&file),
            (None, token) => Ok(Zeroizing::new(token.unwrap_or_default())),
        }
    }
}

/// A limit, or none.
#[derive(Clone, Copy)]
pub(crate) struct Limit<T>(pub(crate) Option<T>);

/// Whole seconds, from `90s`, `10m`, `24h` or `14d`.
pub(crate) fn seconds(text: &str) -> Result<u64, String> {
    let time = humantime::parse_duration(text).ok().filter(|time| time.subsec_nanos() == 0);
    time.map(|time| time.as_secs()).ok_or_else(|| "give whole seconds with a unit, such as 90s, 10m, 24h or 14d".into())
}

pub(crate) fn lifetime(text: &str) -> Result<Limit<u64>, String> {
    match (text.trim().to_lowercase().as_str(), seconds(text)) {
        ("unlimited", _) => Ok(Limit(None)),
        (_, Ok(seconds @ 1..)) => Ok(Limit(Some(seconds))),
        _ => Err("give a time such as 90s, 10m, 24h or 14d, or 'unlimited'".into()),
    }
}

pub(crate) fn uses(text: &str) -> Result<Limit<u32>, String> {
    match (text.trim().to_lowercase().as_str(), text.trim().parse()) {
        ("unlimited", _) => Ok(Limit(None)),
        (_, Ok(uses @ 1..)) => Ok(Limit(Some(uses))),
        _ => Err("give a number from 1, or 'unlimited'".into()),
    }
}

pub(crate) fn tenant(text: &str) -> Result<Tenant> {
    Tenant::ordinary(text.trim())
}

pub(crate) fn agent(text: &str) -> Result<Agent> {
    text.trim().parse()
}

pub(crate) fn tenants_in_words(tenants: &TenantSet) -> String {
    match tenants {
        TenantSet::All => "every tenant".into(),
        none if *none == TenantSet::NONE => "no tenant".into(),
        some => some.to_string(),
    }
}

/// Parses a small file, and names it in any error.
pub(crate) fn read_file<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    parse(&Zeroizing::new(files::read(path, files::MAX_TEXT)?)).map_err(|error| error.context(path.display()))
}

/// Writes a line of the result. A reader that has left, as `head` does, is no error.
pub(crate) fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(ErrorKind::Io.because(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when nobody reads that any more.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let failed = |error| ErrorKind::Internal.because(format!("cannot encode JSON: {error}"));
    print(serde_json::to_string_pretty(value).map_err(failed)?)
}

/// Writes rows under a heading, in aligned columns.
pub(crate) fn print_table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    // One long cell must not pad every other row.
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count().min(80)).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        print(line.trim_end())
    })
}
