//! What a broker needs in order to follow tenant policy: limits, purges, durable subscriptions and answers to guests.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tenantry_core::policy::{
    Action, Creator, Destination, Holder, Kind, OverQuota, Principal, Quota, ReplyGrants, ReplyTo,
};
use tenantry_node::now;

use crate::handles::{Held, Maybe};
use crate::policy::{Policy, Verdict, answer, creator};
use crate::settings::Limit;

type Grants = Mutex<ReplyGrants>;

java_objects! {
    "Limits" struct Limits {
        connections: Option<Limit>,
        subscriptions: Option<Limit>,
        destinations: Option<Limit>,
        bytes: Option<Limit>,
        rate: Option<Limit>,
    }
    "Purge" struct Purge { tenant: String, number: i64, before: i64 }
    "DurableVerdict" struct DurableVerdict { allowed: bool, reason: String, account: Option<String> }
}

fn lock(grants: &Grants) -> MutexGuard<'_, ReplyGrants> {
    grants.lock().unwrap_or_else(PoisonError::into_inner)
}

natives! {
    "policyCursor" fn policy_cursor(policy: Held<Policy>) -> i64 {
        let policy = policy.current();
        let policies = policy.bundle().policies();
        Ok(if policies.is_incomplete() { 0 } else { policies.cursor().cast_signed() })
    }

    "limits" fn limits(policy: Held<Policy>, tenant: String) -> Limits {
        let limits = policy.current().limits(&tenant);
        let [connections, subscriptions, destinations, bytes, rate] = Quota::ALL.map(|quota| {
            let limit = limits.of(quota)?;
            Some(Limit { maximum: limit.cast_signed(), refusal: OverQuota { quota, limit }.to_string() })
        });
        Ok(Limits { connections, subscriptions, destinations, bytes, rate })
    }

    "purges" fn purges(policy: Held<Policy>, tenant: Option<String>) -> Vec<Purge> {
        let policy = policy.current();
        let wanted = policy.purges().filter(|(it, _)| tenant.as_deref().is_none_or(|tenant| it.as_str() == tenant));
        let purges = wanted.map(|(tenant, purge)| Purge {
            tenant: tenant.to_string(),
            number: purge.number.cast_signed(),
            before: purge.before.map_or(i64::MAX, u64::cast_signed),
        });
        Ok(purges.collect())
    }

    "holderOf" fn holder_of(who: Held<Principal>) -> String {
        Ok(Holder::from(&*who).to_string())
    }

    "holderOfClientId" fn holder_of_client_id(id: String) -> String {
        let tenant = id.split_once('|').and_then(|(tenant, _)| tenant.parse().ok());
        Ok(tenant.map_or_else(|| Holder::from(&Principal::local()), Holder::of_tenant).to_string())
    }

    "holderTenant" fn holder_tenant(holder: String) -> Option<String> {
        Ok(holder.parse::<Holder>()?.tenant().map(ToString::to_string))
    }

    "holderIsBridge" fn holder_is_bridge(holder: String) -> bool {
        let holder: Holder = holder.parse()?;
        Ok(holder.tenant().is_none() && holder != Holder::from(&Principal::local()))
    }

    "decideDurable" fn decide_durable(policy: Held<Policy>, holder: String, topic: String) -> DurableVerdict {
        let (policy, holder) = (policy.current(), holder.parse()?);
        let decision = policy.decide_durable(&holder, Destination::topic(&topic));
        Ok(DurableVerdict {
            allowed: decision.is_allowed(),
            reason: decision.reason().to_string(),
            account: policy.durable_account(&holder, &topic).map(String::from),
        })
    }

    "grantsNew" fn grants_new() -> Held<Grants> {
        Ok(Held::new(Grants::default()))
    }

    "grantReply" fn grant_reply(
        policy: Held<Policy>,
        grants: Held<Grants>,
        from: Held<Principal>,
        sender: Option<String>,
        request: String,
        reply_to: String,
        made_by: Maybe<Principal>,
    ) -> bool {
        let reply_to = match Destination::parse(&reply_to) {
            Destination { kind: Kind::Temporary, name } => ReplyTo::Temporary(name, creator(false, &made_by)),
            named => ReplyTo::Named(named),
        };
        let made = policy.current().reply_grants(&from, sender.as_deref(), Destination::parse(&request), reply_to);
        let any = !made.is_empty();
        made.into_iter().for_each(|grant| lock(&grants).insert(grant, now()));
        Ok(any)
    }

    "mayReply" fn may_reply(policy: Held<Policy>, grants: Held<Grants>, who: Held<Principal>, uri: String) -> Verdict {
        let (policy, to) = (policy.current(), Destination::parse(&uri));
        let denied = match to.kind {
            Kind::Temporary => policy.decide_named_temporary(&who, Action::Write, to.name, Creator::Unknown),
            _ => policy.decide(&who, Action::Write, to),
        };
        Ok(answer(policy.decide_reply(denied, &lock(&grants), &who, to, now()), &who, Action::Write, to.name))
    }

    "grantsForget" fn grants_forget(grants: Held<Grants>, temporary: String) -> () {
        lock(&grants).forget_temporary(&temporary);
        Ok(())
    }

    "grantsExpire" fn grants_expire(grants: Held<Grants>) -> () {
        lock(&grants).expire(now());
        Ok(())
    }
}
