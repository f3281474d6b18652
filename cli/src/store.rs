//! `tenantry store`.

use std::path::PathBuf;

use tenantry_broker::store::{self, Report};
use tenantry_core::{ErrorKind, Result};

use crate::args::{print, print_json};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check every record, and list any damage. The broker may be running
    #[command(after_help = "Example:\n  tenantry store check --data data")]
    Check(Args),
    /// Keep all that is whole, and list what was lost. The broker must be stopped
    #[command(after_help = "Example:\n  tenantry store repair --data data")]
    Repair(Args),
    /// Copy the store as it is at one moment. The broker may be running
    #[command(after_help = "Example:\n  tenantry store backup --data data --to backups/monday")]
    Backup {
        #[command(flatten)]
        args: Args,
        /// A new or empty directory, which a broker can then be given as its --data
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
    },
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The broker's data directory
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Check(args) => {
            let report = store::check(&args.data)?;
            let is_whole = report.damage.is_empty();
            show(&args, &report, if is_whole { "the store is whole" } else { "still whole" })?;
            let remedy = "restore a backup, or keep all that is whole with `tenantry store repair`";
            let damaged =
                || ErrorKind::Io.because(format!("the store in {} is damaged; {remedy}", args.data.display()));
            is_whole.then_some(()).ok_or_else(damaged)
        }
        Command::Repair(args) => {
            let report = store::repair(&args.data)?;
            show(&args, &report, if report.damage.is_empty() { "nothing needed repair" } else { "repaired, keeping" })
        }
        Command::Backup { args, to } => show(&args, &store::backup(&args.data, &to)?, "copied"),
    }
}

fn show(args: &Args, report: &Report, outcome: &str) -> Result<()> {
    if args.json {
        return print_json(report);
    }
    report.damage.iter().try_for_each(print)?;
    print(format!("{outcome}: {} messages in {} queues and durable subscriptions", report.messages, report.queues))
}
