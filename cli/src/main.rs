//! The `tenantry` command: arguments and output only.

mod admin;
mod args;
mod broker;
mod dev;
mod identity;
mod region;
mod service;
mod signing;

use std::process::ExitCode;

use clap::Parser;

/// Lets tenants that distrust each other share message brokers.
#[derive(Parser)]
#[command(name = "tenantry", version)]
enum Command {
    /// Run a region, the certificate authority of its nodes
    #[command(subcommand)]
    Region(region::Command),
    #[command(flatten)]
    Admin(admin::Command),
    #[command(flatten)]
    Identity(identity::Command),
    #[command(flatten)]
    Signing(signing::Command),
    Broker(broker::Args),
    Dev(dev::Args),
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let outcome = match Command::parse() {
        Command::Region(command) => region::run(command),
        Command::Admin(command) => admin::run(command),
        Command::Identity(command) => identity::run(command),
        Command::Signing(command) => signing::run(command),
        Command::Broker(args) => broker::run(args),
        Command::Dev(args) => dev::run(args),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
