//! `tenantry tenant apply --dry-run --against`: the logged operations that new policies would deny.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use tenantry_authority::Authority;
use tenantry_core::policy::{Action, Destination, PolicyFile, Settings, TenantPolicy};
use tenantry_core::{Groups, Identity, Result};
use tenantry_node::audit::{Event, Kind};

use crate::args::{note, print, print_table};
use crate::audit::{Tally, printable, read_logs};

/// A read or a write that a broker let an agent do.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Operation {
    agent: Identity,
    is_write: bool,
    destination: String,
}

impl Operation {
    /// In audit mode, an operation that is logged as `would_deny` went ahead too.
    fn of(event: &Event) -> Option<Self> {
        let is_write = match (event.event, event.action.as_deref()?) {
            (Kind::Allowed | Kind::WouldDeny, "READ") => false,
            (Kind::Allowed | Kind::WouldDeny, "WRITE") => true,
            _ => return None,
        };
        let agent = event.identity.as_ref()?.parse::<Identity>().ok().filter(|agent| agent.tenant.is_ordinary())?;
        Some(Self { agent, is_write, destination: event.destination.clone()? })
    }

    fn action(&self) -> Action {
        if self.is_write { Action::Write } else { Action::Read }
    }
}

pub(super) fn report(region: &Authority, files: &[PolicyFile], logs: &[PathBuf]) -> Result<()> {
    let (mut operations, mut logs_allowed) = (BTreeMap::<Operation, Tally>::new(), false);
    read_logs(logs, |line| {
        logs_allowed |= line.event.event == Kind::Allowed;
        if let Some(operation) = Operation::of(&line.event) {
            operations.entry(operation).or_default().add(line);
        }
    })?;
    if !logs_allowed {
        note("warning: the log holds no allowed operation; a broker logs those with broker_security_log_allow=true");
    }

    let (preview, settings) = (region.preview_policies(files)?, Arc::new(Settings::new([])?));
    let [before, after] = [preview.before, preview.after].map(|bundle| TenantPolicy::new(settings.clone(), bundle));
    let groups = groups_by_identity(region)?;
    if let Some(unknown) = operations.keys().find(|operation| !groups.contains_key(&operation.agent)) {
        let agent = &unknown.agent;
        note(format!("warning: agents that this region does not list, such as {agent}, are taken to have no group"));
    }

    let (checked, mut rows) = (operations.len(), Vec::new());
    for (operation, tally) in operations {
        let (agent, action) = (&operation.agent, operation.action());
        let destination = Destination::parse(&operation.destination);
        let mut candidates = groups.get(agent).map_or(&[Groups::NONE][..], Vec::as_slice).iter();
        if let Some(reason) = candidates.find_map(|it| after.would_break(&before, agent, it, action, destination)) {
            let (count, address) = (tally.count.to_string(), tally.address_cell());
            let (agent, action, reason) = (agent.to_string(), action.to_string(), reason.to_string());
            rows.push([agent, action, operation.destination, count, tally.last, address, reason].map(printable));
        }
    }
    print(format!("the change would deny {} of the {checked} different operations in the log", rows.len()))?;
    if rows.is_empty() {
        return Ok(());
    }
    print_table(["IDENTITY", "ACTION", "DESTINATION", "COUNT", "LAST", "ADDRESS", "REASON"], rows)
}

/// The sets of groups under each name. Replicas may differ in theirs, and the log does not say which replica acted.
/// A name that only revoked nodes hold has no set, since a new policy takes nothing from those.
fn groups_by_identity(region: &Authority) -> Result<HashMap<Identity, Vec<Groups>>> {
    let mut found = HashMap::<_, Vec<_>>::new();
    for node in region.nodes()? {
        let sets = found.entry(node.identity).or_default();
        if node.revoked.is_none() && !sets.contains(&node.groups) {
            sets.push(node.groups);
        }
    }
    Ok(found)
}
