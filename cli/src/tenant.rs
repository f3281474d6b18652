//! `tenantry tenant`.

mod against;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tenantry_authority::{Applied, Authority, BrokerState, BrokerStatus, Role};
use tenantry_core::policy::{PolicyFile, Subject};
use tenantry_core::{ErrorKind, Groups, Result, Tenant};

use crate::args::{self, note, print, print_json, print_table, read_file};
use crate::service::{Dir, trimmed, warn_of_case};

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
        dir: Dir,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the policy that governs a tenant, as a file
    #[command(after_help = "Example:\n  tenantry tenant show --dir east acme > acme.toml")]
    Show {
        #[command(flatten)]
        dir: Dir,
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
        dir: Dir,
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
    dir: Dir,
    /// Policy files, one for each tenant
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only print what would change
    #[arg(long)]
    dry_run: bool,
    /// Also list the operations in this broker's audit log that the change would deny. It may be repeated
    #[arg(long, value_name = "AUDIT_LOG", requires = "dry_run")]
    against: Vec<PathBuf>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub(crate) struct Named {
    #[command(flatten)]
    dir: Dir,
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
        Command::List { dir, json } => list(&dir.open(Role::Region)?, json),
        Command::Show { dir, tenant } => show(&dir.open(Role::Region)?, &tenant),
        Command::Suspend(Named { dir, tenant, wait }) => {
            let region = dir.open(Role::Region)?;
            let state = if region.set_suspended(&tenant, true)? { "is suspended" } else { "was already suspended" };
            print(format!("tenant {tenant} {state}"))?;
            wait.run(&region)
        }
        Command::Resume(Named { dir, tenant, wait }) => {
            let region = dir.open(Role::Region)?;
            resume(&region, &tenant).and_then(|()| wait.run(&region))
        }
        Command::Remove { named: Named { dir, tenant, wait }, purge, yes } => {
            let region = dir.open(Role::Region)?;
            remove(&region, &tenant, purge, yes).and_then(|()| wait.run(&region))
        }
        Command::Unset { dir, tenant, wait } => {
            let region = dir.open(Role::Region)?;
            let done = if region.unset_policy(&tenant)? { "no longer has a" } else { "had no" };
            let governing = region.policy_of(&tenant)?.map_or("no policy".into(), |record| record.to_string());
            print(format!("tenant {tenant} {done} policy of this region; {governing} governs it"))?;
            wait.run(&region)
        }
    }
}

impl Apply {
    fn run(self) -> Result<()> {
        let region = self.dir.open(Role::Region)?;
        let files = self.read_files()?;
        let enrolled = region.tenants()?;
        let mut by_lower_case = HashMap::<_, Vec<_>>::new();
        for tenant in &enrolled {
            by_lower_case.entry(tenant.as_str().to_ascii_lowercase()).or_default().push(tenant.as_str());
        }
        for name in files.iter().map(|file| file.subject.as_str()) {
            warn_of_case("tenant", name, by_lower_case.get(&name.to_ascii_lowercase()).into_iter().flatten().copied());
        }

        let applied = region.apply_policies(&files, self.dry_run)?;
        applied.iter().try_for_each(report)?;
        if !self.dry_run {
            return self.wait.run(&region);
        }
        if !self.against.is_empty() {
            against::report(&region, &files, &self.against)?;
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

fn list(region: &Authority, json: bool) -> Result<()> {
    let tenants = region.list_tenants()?;
    if json {
        return print_json(&tenants);
    }
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let rows = tenants.into_iter().map(|it| {
        let (policy, region) =
            (or_dash(it.policy.map(|it| it.to_string())), or_dash(it.region.map(|it| it.to_string())));
        [it.tenant.to_string(), it.state.into(), policy, region, it.groups.to_string(), it.shares.to_string()]
    });
    print_table(["TENANT", "STATE", "POLICY", "SIGNED BY", "GROUPS", "SHARES"], rows)
}

fn show(region: &Authority, tenant: &Subject) -> Result<()> {
    let refuse = |why: String| Err(ErrorKind::InvalidArgument.because(why));
    let Some(record) = region.policy_of(tenant)? else {
        return refuse(format!("tenant '{tenant}' has no policy; `tenantry tenant list` shows those that have"));
    };
    let Some(text) = region.policy_text(&record)? else {
        return refuse(format!("tenant '{tenant}' was removed by region '{}', and has no policy", record.region));
    };
    note(format!("this is {record}"));
    if let Some(by) = tenant.tenant().map(|tenant| region.suspended_by(tenant)).transpose()?.flatten() {
        note(format!("the tenant is suspended by region '{by}'"));
    }
    print(text.trim_end())
}

fn resume(region: &Authority, tenant: &Tenant) -> Result<()> {
    let changed = region.set_suspended(tenant, false)?;
    if let Some(by) = region.suspended_by(tenant)? {
        let message = format!("tenant '{tenant}' stays suspended by region '{by}'; resume it there");
        return Err(ErrorKind::Denied.because(message));
    }
    if let Some(tombstone) = region.policy_of(&Subject::Tenant(tenant.clone()))?.filter(|record| record.removed) {
        let by = tombstone.region;
        return Err(
            ErrorKind::Denied.because(format!("tenant '{tenant}' was removed by region '{by}'; apply a new policy"))
        );
    }
    print(format!("tenant {tenant} {}", if changed { "is resumed" } else { "was not suspended" }))
}

fn remove(region: &Authority, tenant: &Tenant, purge: bool, yes: bool) -> Result<()> {
    if !yes {
        let messages = if purge { " and deletes its messages" } else { "" };
        return Err(ErrorKind::InvalidArgument.because(format!(
            "removing '{tenant}' revokes its nodes and tokens{messages}, and cannot be undone; add --yes, or suspend it"
        )));
    }
    let removed = region.remove_tenant(tenant, purge)?;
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
    fn run(self, region: &Authority) -> Result<()> {
        let (wanted, started) = (region.policy_cursor()?, Instant::now());
        let mut brokers = region.brokers(wanted)?;
        let Some(seconds) = self.wait else {
            warn_of_ignoring(&brokers);
            return Ok(());
        };
        // A broker that has never reported may be starting, so it too is given the whole time.
        while started.elapsed().as_secs() < seconds && !brokers.iter().all(|broker| broker.state.is_current()) {
            std::thread::sleep(POLL);
            brokers = region.brokers(wanted)?;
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
pub(crate) fn warn_about_groups(region: &Authority, tenant: &Tenant, groups: &Groups) -> Result<()> {
    let record = region.policy_of(&Subject::Tenant(tenant.clone()))?;
    let rules = record.as_ref().and_then(|record| record.rules());
    for group in groups.iter().filter(|group| rules.is_none_or(|rules| !rules.groups().contains_key(*group))) {
        note(format!("warning: no policy of tenant '{tenant}' defines group '{group}', so it has no rights yet"));
    }
    region.brokers(0).map(|brokers| warn_of_ignoring(&brokers))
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
