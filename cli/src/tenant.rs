//! `tenantry tenant`.

mod against;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tenantry_authority::api::{self, Administration, Governance};
use tenantry_authority::{Applied, Authority, BrokerState, BrokerStatus};
use tenantry_core::policy::{PolicyFile, Subject};
use tenantry_core::{ErrorKind, Groups, Result, Tenant};

use crate::args::{self, note, print, print_json, print_table, read_file};
use crate::service::{Administered, trimmed, warn_of_case};

/// How often `--wait` looks at what the brokers have said.
const POLL: Duration = Duration::from_millis(25);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Sign policy files, all or none, and print what changes
    #[command(after_help = "Examples:\n  tenantry tenant apply --dir east acme.toml --wait 10s\n  \
                            tenantry tenant apply --dir east acme.toml --dry-run --against data/audit.jsonl")]
    Apply(Apply),
    /// List tenants, with their state and whose policy governs them
    #[command(after_help = "Example:\n  tenantry tenant list --dir east")]
    List {
        #[command(flatten)]
        service: Administered,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the policy that governs a tenant, as a file
    #[command(after_help = "Example:\n  tenantry tenant show --dir east acme > acme.toml")]
    Show {
        #[command(flatten)]
        service: Administered,
        /// The tenant, or '*'
        #[arg(value_parser = trimmed::<Subject>)]
        tenant: Subject,
    },
    /// Close a tenant's connections and refuse new ones. Its messages stay
    #[command(after_help = "Example:\n  tenantry tenant suspend --dir east acme")]
    Suspend(Named),
    /// End this region's suspension of a tenant
    #[command(after_help = "Example:\n  tenantry tenant resume --dir east acme")]
    Resume(Named),
    /// Revoke a tenant's nodes and tokens, end its shares, and refuse it until a new apply
    #[command(after_help = "Example:\n  tenantry tenant remove --dir east acme --purge --yes")]
    Remove {
        #[command(flatten)]
        named: Named,
        /// Also make each broker of this region delete the tenant's destinations, subscriptions and messages
        #[arg(long)]
        purge: bool,
        /// Go ahead. Neither revoking nor purging can be undone
        #[arg(long)]
        yes: bool,
    },
    /// Drop this region's policy for a tenant, so that the followed region's or a '*' policy governs it
    #[command(after_help = "Example:\n  tenantry tenant unset --dir east acme")]
    Unset {
        #[command(flatten)]
        service: Administered,
        /// The tenant, or '*'
        #[arg(value_parser = trimmed::<Subject>)]
        tenant: Subject,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(clap::Args)]
pub(crate) struct Apply {
    #[command(flatten)]
    service: Administered,
    /// Policy files, one for each tenant
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only print what would change
    #[arg(long)]
    dry_run: bool,
    /// Also list the operations in this broker's audit log that the change would deny. It may be repeated
    #[arg(long, value_name = "AUDIT_LOG", requires = "dry_run", conflicts_with = "identity")]
    against: Vec<PathBuf>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub(crate) struct Named {
    #[command(flatten)]
    service: Administered,
    /// The tenant
    #[arg(value_parser = tenant)]
    tenant: Tenant,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub(crate) struct Wait {
    /// Wait this long for the region's brokers to enforce it. Name those that lag or are too old, and exit with 1
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    wait: Option<u64>,
}

fn tenant(text: &str) -> Result<Tenant> {
    if text.trim() == "*" {
        let message = "name one tenant; `tenantry tenant unset '*'` drops the policy for the others";
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    Tenant::ordinary(text.trim())
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Apply(apply) => apply.run(),
        Command::List { service, json } => list(&service.open()?, json),
        Command::Show { service, tenant } => show(&service.open()?, &tenant),
        Command::Suspend(Named { service, tenant, wait }) => {
            let region = service.open()?;
            let changed = region.call(api::SuspendTenant { tenant: tenant.clone(), suspended: true })?.changed;
            let state = if changed { "is suspended" } else { "was already suspended" };
            print(format!("tenant {tenant} {state}"))?;
            wait.run(&region)
        }
        Command::Resume(Named { service, tenant, wait }) => {
            let region = service.open()?;
            resume(&region, &tenant).and_then(|()| wait.run(&region))
        }
        Command::Remove { named: Named { service, tenant, wait }, purge, yes } => {
            let region = service.open()?;
            remove(&region, &tenant, purge, yes).and_then(|()| wait.run(&region))
        }
        Command::Unset { service, tenant, wait } => {
            let region = service.open()?;
            let done = if region.call(api::UnsetPolicy { tenant: tenant.clone() })?.changed {
                "no longer has a"
            } else {
                "had no"
            };
            let governing =
                governance(&region, &tenant)?.record.map_or("no policy".into(), |record| record.to_string());
            print(format!("tenant {tenant} {done} policy of this region; {governing} governs it"))?;
            wait.run(&region)
        }
    }
}

impl Apply {
    fn run(self) -> Result<()> {
        let region = self.service.open()?;
        let files = self.read_files()?;
        if let Administration::Local(region) = &region {
            warn_of_cases(region, &files)?;
        }
        let texts = files.iter().map(|file| file.text.clone()).collect();
        let applied = region.call(api::ApplyPolicies { files: texts, dry_run: self.dry_run })?;
        applied.iter().try_for_each(report)?;
        if !self.dry_run {
            return self.wait.run(&region);
        }
        if let Administration::Local(region) = &region
            && !self.against.is_empty()
        {
            against::report(region, &files, &self.against)?;
        }
        print("nothing was applied, since this is a dry run")
    }

    /// Reads every file, and reports the first mistake of each, before anything is applied.
    fn read_files(&self) -> Result<Vec<PolicyFile>> {
        let (mut files, mut mistakes, mut paths) = (Vec::new(), Vec::new(), HashMap::new());
        for path in &self.files {
            match read_file(path, PolicyFile::parse) {
                Err(mistake) => mistakes.push(mistake),
                Ok(file) => {
                    mistakes.extend(paths.insert(file.subject.clone(), path).map(|other| {
                        let (other, path, tenant) = (other.display(), path.display(), &file.subject);
                        let message =
                            format!("{other} and {path} are both for tenant '{tenant}'; give one file for it");
                        ErrorKind::InvalidArgument.because(message)
                    }));
                    files.push(file);
                }
            }
        }
        let Some(last) = mistakes.pop() else { return Ok(files) };
        mistakes.iter().for_each(|mistake| note(format!("error: {mistake}")));
        Err(last.kind().because(format!("{last}\nno file was applied")))
    }
}

fn warn_of_cases(region: &Authority, files: &[PolicyFile]) -> Result<()> {
    let enrolled = region.tenants()?;
    let mut by_lower_case = HashMap::<_, Vec<_>>::new();
    for tenant in &enrolled {
        by_lower_case.entry(tenant.as_str().to_ascii_lowercase()).or_default().push(tenant.as_str());
    }
    for name in files.iter().map(|file| file.subject.as_str()) {
        warn_of_case("tenant", name, by_lower_case.get(&name.to_ascii_lowercase()).into_iter().flatten().copied());
    }
    Ok(())
}

fn governance(region: &Administration, tenant: &Subject) -> Result<Governance> {
    region.call(api::ShowTenant { tenant: tenant.clone() })
}

fn report(applied: &Applied) -> Result<()> {
    let Applied { subject, previous, changed, difference, suspended_by, removed_guests, .. } = applied;
    let heading = match previous {
        _ if !changed => "unchanged".to_owned(),
        None => "new policy".to_owned(),
        Some(previous) => format!("replaces {previous}"),
    };
    print(format!("tenant {subject}: {heading}"))?;
    difference.iter().try_for_each(|line| print(format!("  {line}")))?;
    if let Some(region) = suspended_by {
        note(format!(
            "warning: tenant '{subject}' stays suspended, until `tenantry tenant resume` in region '{region}'"
        ));
    }
    for guest in removed_guests {
        note(format!(
            "warning: '{subject}' shares with '{guest}', which is removed; a later '{guest}' would get the share"
        ));
    }
    Ok(())
}

fn list(region: &Administration, json: bool) -> Result<()> {
    let tenants = region.call(api::ListTenants {})?;
    if json {
        return print_json(&tenants);
    }
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let rows = tenants.into_iter().map(|it| {
        let (policy, region) =
            (or_dash(it.policy.map(|it| it.to_string())), or_dash(it.region.map(|it| it.to_string())));
        [it.tenant.to_string(), it.state, policy, region, it.groups.to_string(), it.shares.to_string()]
    });
    print_table(["TENANT", "STATE", "POLICY", "SIGNED BY", "GROUPS", "SHARES"], rows)
}

fn show(region: &Administration, tenant: &Subject) -> Result<()> {
    let refuse = |why: String| Err(ErrorKind::InvalidArgument.because(why));
    let Governance { record, text, suspended_by } = governance(region, tenant)?;
    let Some(record) = record else {
        return refuse(format!("tenant '{tenant}' has no policy; `tenantry tenant list` shows those that have"));
    };
    let Some(text) = text else {
        return refuse(format!("tenant '{tenant}' was removed by region '{}', and has no policy", record.region));
    };
    note(format!("this is {record}"));
    if let Some(by) = suspended_by {
        note(format!("the tenant is suspended by region '{by}'"));
    }
    print(text.trim_end())
}

fn resume(region: &Administration, tenant: &Tenant) -> Result<()> {
    let changed = region.call(api::SuspendTenant { tenant: tenant.clone(), suspended: false })?.changed;
    let Governance { record, suspended_by, .. } = governance(region, &Subject::Tenant(tenant.clone()))?;
    if let Some(by) = suspended_by {
        let message = format!("tenant '{tenant}' stays suspended by region '{by}'; resume it there");
        return Err(ErrorKind::Denied.because(message));
    }
    if let Some(tombstone) = record.filter(|record| record.removed) {
        let by = tombstone.region;
        return Err(
            ErrorKind::Denied.because(format!("tenant '{tenant}' was removed by region '{by}'; apply a new policy"))
        );
    }
    print(format!("tenant {tenant} {}", if changed { "is resumed" } else { "was not suspended" }))
}

fn remove(region: &Administration, tenant: &Tenant, purge: bool, yes: bool) -> Result<()> {
    if !yes {
        let messages = if purge { " and deletes its messages" } else { "" };
        return Err(ErrorKind::InvalidArgument.because(format!(
            "removing '{tenant}' revokes its nodes and tokens{messages}, and cannot be undone; add --yes, or suspend it"
        )));
    }
    let cas = crate::ca::bound_to(region, tenant)?;
    let removed = region.call(api::RemoveTenant { tenant: tenant.clone(), purge })?;
    cas.iter().try_for_each(|name| print(format!("revoked the foreign CA {name}")))?;
    removed.nodes.iter().try_for_each(|node| print(format!("revoked {} {}", node.identity, node.uid)))?;
    removed
        .hosts
        .iter()
        .try_for_each(|host| print(format!("ended what {host} shared with it; drop that from its file too")))?;
    let messages = if purge { "each broker of this region deletes its messages" } else { "brokers keep its messages" };
    print(format!("tenant {tenant} is removed, and {messages}"))
}

impl Wait {
    /// Without `--wait`, it only warns of the brokers that would ignore the change however long one waited.
    fn run(self, region: &Administration) -> Result<()> {
        let (api::Brokers { cursor, mut brokers }, started) =
            (region.call(api::ListBrokers { cursor: None })?, Instant::now());
        let Some(seconds) = self.wait else {
            warn_of_ignoring(&brokers);
            return Ok(());
        };
        // A broker that has never reported may be starting, so it too is given the whole time.
        while started.elapsed().as_secs() < seconds && !brokers.iter().all(|broker| broker.state.is_current()) {
            std::thread::sleep(POLL);
            brokers = region.call(api::ListBrokers { cursor: Some(cursor) })?.brokers;
        }
        brokers.iter().try_for_each(|broker| print(describe(broker)))?;
        if brokers.is_empty() {
            note("the region has no broker to wait for");
        }
        check_brokers(&brokers).map_err(|error| error.context("the change is made"))
    }
}

fn warn_of_ignoring(brokers: &[BrokerStatus]) {
    let ignoring = brokers.iter().filter(|it| matches!(it.state, BrokerState::TooOld | BrokerState::NotEnforcing));
    ignoring.for_each(|broker| note(format!("warning: {}", describe(broker))));
}

/// Warns of groups that the tenant's policy does not define, and of brokers at which no group binds an agent.
pub(crate) fn warn_about_groups(region: &Administration, tenant: &Tenant, groups: &Groups) -> Result<()> {
    let record = governance(region, &Subject::Tenant(tenant.clone()))?.record;
    let rules = record.as_ref().and_then(|record| record.rules());
    for group in groups.iter().filter(|group| rules.is_none_or(|rules| !rules.groups().contains_key(*group))) {
        note(format!("warning: no policy of tenant '{tenant}' defines group '{group}', so it has no rights yet"));
    }
    region.call(api::ListBrokers { cursor: Some(0) }).map(|it| warn_of_ignoring(&it.brokers))
}

fn describe(broker: &BrokerStatus) -> String {
    format!("broker {} {}", broker.identity.agent, broker.state.describe())
}

/// Fails, naming them, if any brokers lag or are too old.
pub(crate) fn check_brokers(brokers: &[BrokerStatus]) -> Result<()> {
    let behind = brokers.iter().filter(|broker| !broker.state.is_current());
    match behind.map(|broker| broker.identity.agent.as_str()).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => Ok(()),
        names => {
            Err(ErrorKind::Unavailable.because(format!("these brokers do not enforce the newest policies: {names}")))
        }
    }
}
