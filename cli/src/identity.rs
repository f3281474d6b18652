//! `tenantry enroll` and `refresh`: filling an identity directory, and keeping it fresh.

use std::path::{Path, PathBuf};

use tenantry_authority::Signals;
use tenantry_core::text::timestamp;
use tenantry_core::{Agent, Result};
use tenantry_node::{Node, Options};

use crate::args::{TokenSource, print};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Turn a join token into an identity directory
    #[command(after_help = "Example:\n  tenantry enroll --dir ids/a1 --agent a1 --token-file a1.token")]
    Enroll {
        /// The identity directory, made if need be
        #[arg(long)]
        dir: PathBuf,
        /// The name to take, unless the token fixes it
        #[arg(long)]
        agent: Option<Agent>,
        #[command(flatten)]
        token: TokenSource,
        /// Enrol with a new key, in place of an identity that is revoked, lapsed or damaged
        #[arg(long)]
        replace: bool,
    },
    /// Fetch the bundle, and renew the certificate when that is due
    #[command(after_help = "Examples:\n  tenantry refresh --dir ids/a1\n  tenantry refresh --dir ids/a1 --watch")]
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
        /// Keep the directory fresh until stopped, also through outages
        #[arg(long)]
        watch: bool,
    },
}

/// Opens an identity directory, with no thread.
pub(crate) fn open(dir: &Path) -> Result<Node> {
    Node::open_with(dir, Options { no_refresh: true, ..Options::default() })
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Enroll { dir, agent, token, replace } => {
            let enroll = if replace { tenantry_node::enroll_again } else { tenantry_node::enroll };
            print(enroll(&dir, &token.read()?, agent.as_ref())?)
        }
        Command::Refresh { dir, renew, rekey, watch } => {
            let node = open(&dir)?;
            match (rekey, renew, watch) {
                (true, ..) => node.rekey()?,
                (_, true, _) => node.renew()?,
                (.., false) => node.refresh()?,
                (.., true) => {}
            }
            let leaf = node.snapshot().credential.leaf().clone();
            if !watch {
                return print(format!("{} holds until {}", leaf.identity(), timestamp(leaf.validity().not_after)));
            }
            let (signals, _kept_fresh) = (Signals::catch()?, Node::open(&dir)?);
            tracing::info!("keeping {} fresh", leaf.identity());
            signals.wait();
            Ok(())
        }
    }
}
