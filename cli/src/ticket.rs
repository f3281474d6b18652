//! `tenantry ticket`.

use std::path::PathBuf;

use tenantry_core::Result;
use tenantry_core::text::timestamp;
use tenantry_core::ticket::Terms;
use tenantry_node::now;

use crate::args::{note, print, seconds};

/// Print a short-lived password for a client that has no certificate, such as a web page
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tenantry ticket --dir ids/web --group viewers --as alice --ttl 5m")]
pub(crate) struct Args {
    /// The identity directory of the agent that signs
    #[arg(long)]
    dir: PathBuf,
    /// Give only this group's rights, in place of all of the signer's; repeat it for several
    #[arg(long, value_name = "GROUP")]
    group: Vec<String>,
    /// The holder's name; by default a random one
    #[arg(long = "as", value_name = "NAME")]
    holder: Option<String>,
    /// How long it holds: at most 1h, and no longer than the signer's certificate
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = seconds)]
    ttl: u64,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let terms = Terms::new(args.holder.as_deref(), &args.group, args.ttl)?;
    let node = crate::identity::open(&args.dir)?;
    let ticket = node.ticket(&terms)?;
    let leaf_end = node.snapshot().credential.leaf().validity().not_after;
    if leaf_end < now() + args.ttl {
        note(format!(
            "warning: the ticket ends early, with its signer's certificate, at {}; `tenantry refresh --renew` renews that",
            timestamp(leaf_end)
        ));
    }
    // This is no error, because the directory's copy of the policy may be older than the broker's.
    if let Err(why) = node.verifier()?.policy().admit_ticket(&ticket, true, now()) {
        note(format!("warning: by the bundle that `tenantry refresh` last fetched, a broker will refuse it: {why}"));
    }
    print(ticket)
}
