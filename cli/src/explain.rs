//! `tenantry explain`: the decision that a broker would make, by the code that it runs, one step to a line.

use std::path::PathBuf;

use tenantry_core::cert::{self, certificates_from_pem};
use tenantry_core::foreign::{ClientPeer, ForeignPeer};
use tenantry_core::policy::{Action, Destination, Mode, Principal, Reason, Settings, TenantPolicy};
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{Bundle, Cause, Error, ErrorKind, Leaf, Result};
use tenantry_node::now;

use crate::args::{print, read_file, tenants_in_words};
use crate::identity;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if the operation is allowed, and with 1 if it is denied.\n\nExamples:\n  \
    tenantry explain --dir ids/mq --cert ids/a1/cert.pem write /queue/T.acme.orders\n  \
    tenantry explain --dir ids/mq --cert ids/a1/cert.pem --set legacy_destinations=acme=orders read /queue/orders")]
pub(crate) struct Args {
    /// The broker's identity directory, whose bundle is used as it is
    #[arg(long)]
    dir: PathBuf,
    /// The client's certificate
    #[arg(long, value_name = "PEM")]
    cert: PathBuf,
    /// A setting of the broker's that differs from the default
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    /// The standalone broker's settings file, in place of --set
    #[arg(long, value_name = "FILE", conflicts_with = "set")]
    config: Option<PathBuf>,
    /// What the client does
    #[arg(ignore_case = true)]
    action: Verb,
    /// /queue/NAME or /topic/NAME
    destination: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Verb {
    Read,
    Write,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).ok_or("give NAME=VALUE")
}

pub(crate) fn run(args: Args) -> Result<()> {
    let settings = match &args.config {
        Some(file) => tenantry_broker::Config::read(file)?.settings().clone(),
        None => Settings::new(args.set.iter().map(|(name, value)| (name.as_str(), value.as_str())))?.into(),
    };
    let policy = TenantPolicy::new(settings, identity::open(&args.dir)?.snapshot().bundle.clone());
    let chain = read_file(&args.cert, certificates_from_pem)?;
    let action = match args.action {
        Verb::Read => Action::Read,
        Verb::Write => Action::Write,
    };
    print(format!("{:19}{}", "certificate", cert::describe(&chain[0])))?;
    let verdict = admit(&policy, &chain).and_then(|who| decide(&policy, &who, action, &args.destination));
    match verdict {
        Err(error) if error.kind() == ErrorKind::Denied && policy.settings().mode() != Mode::Enforce => {
            print("ALLOW all the same, since broker_security_enabled does not enforce")
        }
        verdict => verdict,
    }
}

fn passed(step: &str, detail: impl std::fmt::Display) -> Result<()> {
    print(format!("{step:12}ok     {detail}"))
}

fn refuse<T>(step: &str, error: &Error) -> Result<T> {
    print(format!("{step:12}FAILED {error}\nDENY the connection"))?;
    Err(ErrorKind::Denied.because(format!("denied at the step '{step}'")))
}

fn admit(policy: &TenantPolicy, chain: &[Vec<u8>]) -> Result<Principal> {
    let now = now();
    if policy.settings().regional_ca() {
        check_chain(policy.bundle(), chain, now)?;
    } else {
        passed("chain", "left to the broker's own trust store, since security_regional_ca is false")?;
    }
    // The chain has been judged by now, so these kinds of error come from the tenant's policy.
    let step = |error: &Error| match error.kind() {
        ErrorKind::Denied | ErrorKind::Revoked | ErrorKind::Unavailable => "tenant",
        _ => "role",
    };
    let who = policy.admit(chain, now).or_else(|error| refuse(step(&error), &error))?;
    let groups = Some(who.groups()).filter(|groups| !groups.is_empty()).map(|groups| format!(", in group {groups}"));
    let carried = who.carries().map(|tenants| format!(", which carries {}", tenants_in_words(tenants)));
    passed("role", format!("{who} is a {}{}", who.role(), carried.or(groups).unwrap_or_default()))?;
    Ok(who)
}

/// The bundle makes its checks in this order, in one call. The kind of its error tells which one failed.
fn check_chain(bundle: &Bundle, chain: &[Vec<u8>], now: u64) -> Result<()> {
    let verdict = bundle.verify_client(chain, now);
    let step_of = |error: &Error| match error.kind() {
        ErrorKind::OutOfScope => "scope",
        ErrorKind::Revoked => "revocation",
        ErrorKind::Expired | ErrorKind::Clock => "validity",
        _ => "chain",
    };
    let leaf = match (&verdict, Leaf::from_der(&chain[0])) {
        (Ok(ClientPeer::Foreign(peer)), _) => return show_foreign(bundle, peer),
        (Err(error), leaf) if leaf.is_err() || matches!(error.cause(), Some(Cause::Foreign(_))) => {
            return refuse(step_of(error), error);
        }
        (_, leaf) => leaf?,
    };
    let failed = verdict.as_ref().err().map(|error| (step_of(error), error));
    let region = &leaf.identity().region;
    let steps = [
        ("chain", format!("a current CA of region '{region}' signed it")),
        ("scope", scope_in_words(bundle, region.as_str())),
        ("revocation", format!("the bundle revokes neither UID {} nor its tenant", leaf.uid())),
        ("validity", format!("it holds until {}", timestamp(leaf.validity().not_after))),
    ];
    steps.into_iter().try_for_each(|(step, detail)| match failed {
        Some((failed, error)) if failed == step => refuse(step, error),
        _ => passed(step, detail),
    })
}

fn show_foreign(bundle: &Bundle, peer: &ForeignPeer) -> Result<()> {
    let (who, region) = (peer.identity(), peer.identity().home_region());
    passed("chain", format!("the CA '{}' signed it, which region '{region}' binds to '{}'", peer.ca(), who.tenant))?;
    passed("scope", scope_in_words(bundle, region))?;
    passed("revocation", format!("the bundle revokes neither serial {} nor the name {}", peer.serial(), who.agent))?;
    passed("validity", format!("it holds until {}", timestamp(peer.not_after())))?;
    print(format!("{:19}{}", "inbox", who.inbox()))
}

fn scope_in_words(bundle: &Bundle, region: &str) -> String {
    let scope = bundle.get(region).and_then(|trust| trust.scope.as_ref()).map(tenants_in_words);
    format!("region '{region}' may speak for {}", scope.unwrap_or_default())
}

fn decide(policy: &TenantPolicy, who: &Principal, action: Action, destination: &str) -> Result<()> {
    let given = Destination::parse(destination);
    let name = policy.resolve(who, given);
    let stored = Destination { name: &name, ..given };
    if stored != given {
        print(format!(
            "{:19}the tenant has plain names, so {} is stored as {}",
            "name",
            Quoted(given.name),
            Quoted(&name)
        ))?;
    }
    let decision = policy.decide(who, action, stored);
    for (step, detail) in policy.explain(who, action, stored) {
        print(format!("{step:19}{detail}"))?;
    }
    let mark = if decision.is_allowed() { "ok" } else { "FAILED" };
    print(format!("{:12}{mark:7}{}\n{}", "rule", decision.reason(), decision.line(who, action, destination)))?;
    if decision.is_allowed() {
        return Ok(());
    }
    let allowed = |name: &String| policy.decide(who, action, Destination::parse(name)).is_allowed();
    let meant = who.identity().map(|identity| respell(destination, identity.tenant.as_str())).filter(allowed);
    // With a prefix, one of the broker's own names would be allowed, and would be another destination.
    let meant = meant.filter(|_| decision.reason() != Reason::BrokersOwn);
    let advice = meant.map(|meant| format!("; did you mean {}?", Quoted(&meant))).unwrap_or_default();
    Err(ErrorKind::Denied.because(format!("denied {action} {}{advice}", Quoted(destination))))
}

/// The destination as a client of `tenant` should spell it: with no quotes, and with both prefixes in the right case.
fn respell(destination: &str, tenant: &str) -> String {
    fn strip<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
        text.split_at_checked(prefix.len())
            .filter(|(start, _)| start.eq_ignore_ascii_case(prefix))
            .map(|(_, rest)| rest)
    }
    let text = destination.trim().trim_matches(['"', '\'', '/']);
    let of_kind = |kind| Some((kind, strip(text, kind)?.strip_prefix(['/', ':'])?.trim_start_matches('/')));
    let (kind, name) = of_kind("queue").or_else(|| of_kind("topic")).unwrap_or(("queue", text));
    match strip(name, &format!("T.{tenant}.")) {
        None if strip(name, "T.").is_some() => format!("/{kind}/{name}"),
        relative => format!("/{kind}/T.{tenant}.{}", relative.unwrap_or(name)),
    }
}
