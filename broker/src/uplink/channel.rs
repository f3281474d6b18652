//! What each of the uplink's connections carries, as the settings give it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use tenantry_core::policy::TenantPolicy;
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use super::ACCOUNT;
use super::replies::Routes;
use crate::address::Address;
use crate::config::UplinkConfig;
use crate::engine::DurableName;
use crate::stomp;

/// What stands for the tenant of the one channel that brings the inbound `T.*.` patterns of all tenants.
pub(super) const EVERY_TENANT: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    Outbound,
    Inbound,
    /// The inbound `T.*.` queues of a tenant that has been at a limit here, so that they wait apart from the others'.
    InboundApart,
    Replies,
}

impl Job {
    /// Its name in client ids, logs and metrics.
    pub(super) fn direction(self) -> &'static str {
        match self {
            Self::Outbound => "outbound",
            Self::Inbound => "inbound",
            Self::InboundApart => "inbound-apart",
            Self::Replies => "replies",
        }
    }
}

/// One tenant's destinations in one direction, which have a connection of their own.
pub(super) struct Channel {
    pub(super) tenant: String,
    pub(super) job: Job,
    /// The patterns that the settings list for this very tenant.
    pub(super) listed: Vec<Address>,
    pub(super) routes: Routes,
    pub(super) is_up: AtomicBool,
}

impl Channel {
    pub(super) fn new(tenant: &str, job: Job, listed: Vec<Address>) -> Self {
        Self { tenant: tenant.into(), job, listed, routes: Routes::default(), is_up: false.into() }
    }

    pub(super) fn name(&self) -> String {
        channel_name(&self.tenant, self.job)
    }
}

fn channel_name(tenant: &str, job: Job) -> String {
    format!("{tenant}/{}", job.direction())
}

/// The durable subscription that collects an outbound topic. The name is stored, so it cannot change.
pub(super) fn durable_name(tenant: &str, topic: &Address) -> DurableName {
    DurableName { account: ACCOUNT.into(), client: channel_name(tenant, Job::Outbound), name: topic.name.to_string() }
}

/// The patterns of the settings by tenant and direction. The `T.*.` ones are under [`EVERY_TENANT`].
pub(super) fn group(config: &UplinkConfig, policy: &TenantPolicy) -> Result<BTreeMap<(String, Job), Vec<Address>>> {
    let mut grouped = BTreeMap::<(String, Job), Vec<Address>>::new();
    let listed = [(&config.outbound, Job::Outbound), (&config.inbound, Job::Inbound)];
    for (text, job) in listed.iter().flat_map(|(texts, job)| texts.iter().map(|text| (text, *job))) {
        let bad = |why: &str| ErrorKind::InvalidArgument.because(format!("uplink: {} {why}", Quoted(text)));
        let pattern = match &stomp::members(text)?[..] {
            [one] if !one.kind.is_temporary() && text.starts_with('/') && one.for_policy().is_well_formed() => {
                one.clone()
            }
            _ => return Err(bad("is not one queue or topic; write /queue/T.<tenant>.NAME or /topic/T.<tenant>.>")),
        };
        let tenant = pattern.for_policy().below_every_tenant().map(|_| EVERY_TENANT).or(policy.owner(&pattern.name));
        let tenant = tenant.ok_or_else(|| bad("is not within one tenant; start it T.<tenant>., or T.*. for each"))?;
        let may_overlap = |other: &str| other == tenant || other == EVERY_TENANT || tenant == EVERY_TENANT;
        let others = grouped.iter().filter(|((other, way), _)| *way == job && may_overlap(other));
        if let Some(other) = others.flat_map(|(_, patterns)| patterns).find(|other| other.overlaps(&pattern)) {
            return Err(bad(&format!("overlaps {}; list each destination once", Quoted(&stomp::spell(other)))));
        }
        let key = (tenant.to_owned(), job);
        grouped.entry(key).or_default().push(pattern);
    }
    Ok(grouped)
}
