//! The `tenantry` command: arguments and output only.

mod broker;
mod dev;
mod signing;

use std::process::ExitCode;

use clap::Parser;

/// Lets tenants that distrust each other share message brokers.
#[derive(Parser)]
#[command(name = "tenantry", version)]
enum Command {
    #[command(flatten)]
    Signing(signing::Command),
    Broker(broker::Args),
    Dev(dev::Args),
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let outcome = match Command::parse() {
        Command::Signing(command) => signing::run(command),
        Command::Broker(args) => broker::run(args),
        Command::Dev(args) => dev::run(args),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
