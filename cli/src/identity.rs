//! `tenantry enroll` and `refresh`: filling an identity directory, and keeping it fresh.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::text::timestamp;
use tenantry_core::{Agent, ErrorKind, Result};
use tenantry_node::{Enrolment, Node, Options};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{self, TokenSource, note, print};
use crate::export;
use crate::watch::{Contents, Follower, TICK};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Turn a join token into an identity directory
    #[command(after_help = "Example:\n  tenantry enroll --dir ids/a1 --agent a1 --token-file a1.token")]
    Enroll {
        /// The identity directory, made if need be
        #[arg(long)]
        dir: PathBuf,
        /// The name to take, unless the token fixes it
        #[arg(long, value_parser = args::agent)]
        agent: Option<Agent>,
        #[command(flatten)]
        token: TokenSource,
        /// With the token of an issuer: the file in which the platform keeps the workload's JWT. Each renewal reads it
        /// again [env: TENANTRY_JWT_FILE]
        #[arg(long, value_name = "FILE")]
        jwt_file: Option<PathBuf>,
        /// Enrol with a new key, in place of an identity that is revoked, lapsed or damaged
        #[arg(long)]
        replace: bool,
    },
    /// Fetch the bundle, renew the certificate when that is due, and rewrite the exports
    #[command(after_help = "Examples:\n  tenantry refresh --dir ids/a1\n  \
        tenantry refresh --dir ids/a1 --watch --exec 'systemctl reload orders'")]
    Refresh {
        /// The identity directory
        #[arg(long)]
        dir: PathBuf,
        /// Renew now
        #[arg(long)]
        renew: bool,
        /// Renew now, with a new key
        #[arg(long)]
        rekey: bool,
        /// Keep the directory fresh until stopped, also through outages. SIGHUP refreshes at once
        #[arg(long)]
        watch: bool,
        /// Run this with /bin/sh each time that the certificate, the CAs or an export have changed
        #[arg(long, value_name = "COMMAND", requires = "watch")]
        exec: Option<String>,
    },
}

/// Opens an identity directory, with no thread.
pub(crate) fn open(dir: &Path) -> Result<Node> {
    Node::open_with(dir, Options { no_refresh: true, ..Options::default() })
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Enroll { dir, agent, token, jwt_file, replace } => {
            let enrolment = Enrolment::new(&dir, &token.read()?, agent.as_ref(), jwt_file.as_deref())?;
            print(if replace { enrolment.replace() } else { enrolment.run() }?)
        }
        Command::Refresh { dir, renew, rekey, watch: true, exec } => watch(&dir, renew, rekey, exec),
        Command::Refresh { dir, renew, rekey, watch: false, .. } => {
            let node = refresh(&dir, renew, rekey)?;
            // The directory itself is fresh, which is all that the exit code has ever said.
            export::rewrite_all(&node, |_| {}).unwrap_or_else(|error| note(format!("warning: {error}")));
            print(describe(&node))
        }
    }
}

fn refresh(dir: &Path, renew: bool, rekey: bool) -> Result<Node> {
    let node = open(dir)?;
    match (rekey, renew) {
        (true, _) => node.rekey()?,
        (false, true) => node.renew()?,
        (false, false) => node.refresh()?,
    }
    Ok(node)
}

fn describe(node: &Node) -> String {
    let snapshot = node.snapshot();
    let leaf = snapshot.credential.leaf();
    format!("{} holds until {}", leaf.identity(), timestamp(leaf.validity().not_after))
}

/// Keeps `dir` fresh until SIGINT or SIGTERM arrives, and refreshes it at once on SIGHUP.
fn watch(dir: &Path, renew: bool, rekey: bool, command: Option<String>) -> Result<()> {
    let mut follower = Follower::new(Contents::of(dir), command);
    let cannot_start = |error: io::Error| ErrorKind::Io.because(format!("cannot catch signals: {error}"));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).enable_io().build().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let mut hangup = signal(SignalKind::hangup()).map_err(cannot_start)?;
        // A script that rotates logs may send these. Once they are caught, they no longer end the process.
        for ignored in [SignalKind::user_defined1(), SignalKind::user_defined2()] {
            drop(signal(ignored).map_err(cannot_start)?);
        }
        if renew || rekey {
            refresh(dir, renew, rekey)?;
        }
        let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
        let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
        let node = Arc::new(Node::open(dir)?);
        tracing::info!("keeping {} fresh", node.identity());
        let followed = node.clone();
        let follow = std::thread::Builder::new().spawn(move || {
            loop {
                follower.step(&followed);
                std::thread::sleep(TICK);
            }
        });
        follow.map_err(|error| ErrorKind::Io.because(format!("cannot start a thread: {error}")))?;
        let refresh_on_hangup = async {
            while hangup.recv().await.is_some() {
                let node = node.clone();
                let refreshed = tokio::task::spawn_blocking(move || match node.refresh() {
                    Ok(()) => tracing::info!("refreshed on SIGHUP: {}", describe(&node)),
                    Err(error) => tracing::warn!("cannot refresh on SIGHUP: {error}"),
                });
                let _ = refreshed.await;
            }
        };
        tokio::select! {
            () = refresh_on_hangup => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(())
    });
    // A refresh may be waiting for a region that does not answer, and stopping must not wait with it.
    runtime.shutdown_background();
    outcome
}
