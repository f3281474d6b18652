//! The `tenantry` command: arguments and output only.

mod admin;
mod args;
mod audit;
mod broker;
mod ca;
mod dev;
mod dial;
mod explain;
mod export;
mod global;
mod identity;
mod inspect;
mod issuer;
mod messages;
mod placement;
mod proxy;
mod region;
mod root;
mod service;
mod signing;
mod status;
mod store;
mod tenant;
mod ticket;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// A broker frees most messages on another thread than the one that made them, which the C library's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Lets tenants that distrust each other share message brokers.
#[derive(Parser)]
#[command(name = "tenantry", version)]
#[command(after_help = "Example:\n  \
    tenantry region init --dir east --name east --url https://127.0.0.1:7443\n  \
    tenantry region serve --dir east &\n  \
    tenantry token create --dir east --tenant acme > a1.token\n  \
    tenantry enroll --dir ids/a1 --agent a1 --token-file a1.token")]
enum Command {
    /// Run a region, the certificate authority of its nodes
    #[command(subcommand)]
    Region(region::Command),
    #[command(flatten)]
    Admin(admin::Command),
    /// Give tenants limits, groups and shares; suspend and remove them
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Let workloads enrol with their platform's JWTs, and no shared secret
    #[command(subcommand)]
    Issuer(issuer::Command),
    /// Let the certificates of a company's own CA connect as a tenant's agents
    #[command(subcommand)]
    Ca(ca::Command),
    #[command(flatten)]
    Identity(identity::Command),
    /// Show the state of an identity, a region or a global
    Status(status::Args),
    /// Show, step by step, whether a broker would allow a client an operation
    Explain(explain::Args),
    /// Write an identity as PKCS#12, for stock Java clients
    Export(export::Args),
    Proxy(proxy::Args),
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Messages(messages::Command),
    /// Read audit logs
    #[command(subcommand)]
    Audit(audit::Command),
    /// Run a global, which introduces regions to each other
    #[command(subcommand)]
    Global(global::Command),
    /// Keep an offline root, which certifies regions
    #[command(subcommand)]
    Root(root::Command),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  tenantry completions bash > /etc/bash_completion.d/tenantry")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Signing(signing::Command),
    Ticket(ticket::Args),
    Broker(broker::Args),
    /// Check, repair or back up the standalone broker's store
    #[command(subcommand)]
    Store(store::Command),
    Dev(dev::Args),
}

/// Parses the command line. A usage error quotes the argument at fault, which must not reveal a misplaced token,
/// password or PIN.
fn parse_arguments() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        if error.context().any(|(_, value)| value.to_string().contains(tenantry_node::token::PREFIX)) {
            let message = "a token stands where none is expected; give it as --token TOKEN, in quotes\n";
            clap::Error::raw(error.kind(), message).exit();
        }
        if error.context().any(|(_, value)| {
            ["postgres://", "postgresql://", "pkcs11:"].iter().any(|it| value.to_string().contains(it))
        }) {
            let message = "a URL stands where none is expected; give it as --store URL or --keys URI, in quotes\n";
            clap::Error::raw(error.kind(), message).exit();
        }
        error.exit()
    })
}

fn main() -> ExitCode {
    // Reporting that the log cannot be written would panic, and a full disk must not stop a service.
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let outcome = match parse_arguments() {
        Command::Region(command) => region::run(command),
        Command::Admin(command) => admin::run(command),
        Command::Tenant(command) => tenant::run(command),
        Command::Issuer(command) => issuer::run(command),
        Command::Ca(command) => ca::run(command),
        Command::Identity(command) => identity::run(command),
        Command::Status(args) => status::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Export(args) => export::run(args),
        Command::Proxy(args) => proxy::run(args),
        Command::Inspect(command) => inspect::run(command),
        Command::Messages(command) => messages::run(command),
        Command::Audit(command) => audit::run(command),
        Command::Global(command) => global::run(command),
        Command::Root(command) => root::run(command),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "tenantry", &mut script);
            args::print(String::from_utf8_lossy(&script).trim_end())
        }
        Command::Signing(command) => signing::run(command),
        Command::Ticket(args) => ticket::run(args),
        Command::Broker(args) => broker::run(args),
        Command::Store(command) => store::run(command),
        Command::Dev(args) => dev::run(args),
    };
    outcome.inspect_err(|error| args::note(format!("error: {error}"))).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
