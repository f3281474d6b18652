//! A global with any number of made-up regions behind it, which speaks to a real global over the wire.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tenantry_authority::{Authority, Role};
use tenantry_core::ca::RegionCa;
use tenantry_core::mesh::{Edge, GlobalRecord};
use tenantry_core::record::{Record, Revocations};
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Fingerprint, Result, SigningKey, TenantSet, Uid};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::{now, now_millis};

const YEAR: u64 = 365 * 86_400;

#[derive(Serialize, Deserialize)]
struct Caller(Value);

impl Claims for Caller {
    const TYP: &'static str = "tenantry-service";
    const LIMIT: usize = 64 << 10;
}

pub(crate) struct MadeUp {
    pub(crate) key: SigningKey,
    pub(crate) record: Record,
}

impl MadeUp {
    /// Revokes `count` more nodes, and returns the signed record.
    pub(crate) fn revoke(&mut self, count: usize) -> Result<String> {
        for _ in 0..count {
            self.record.revoked.nodes.insert(Uid::random()?, now() + YEAR);
        }
        self.record.sequence += 1;
        self.record.sign(&self.key)
    }
}

pub(crate) struct Crowd {
    key: SigningKey,
    client: Client,
    pub(crate) regions: Vec<MadeUp>,
}

impl Crowd {
    /// Peers with `global`, and introduces the regions `r0`, `r1`, ... with `revocations` each. Every one is granted
    /// a tenant of its own, `t0`, `t1`, ..., and the tenant `everywhere`.
    pub(crate) fn join(global: &Authority, regions: usize, revocations: usize) -> Result<Self> {
        let token: Token = global.invite(Role::Global, &"crowd".parse()?, TenantSet::All, Some(600))?.parse()?;
        let mut crowd =
            Self { key: SigningKey::generate()?, client: Client::new(&token.endpoint)?, regions: Vec::new() };
        crowd.call("/v1/join", &json!({"secret": *token.secret(), "tenants": "*"}))?;

        let peer = Edge { key: token.endpoint.key, tenants: TenantSet::All, certificate: None };
        let peers = [(global.status()?.name, peer)].into();
        let mut own = GlobalRecord { peers, ..GlobalRecord::new("crowd".parse()?, now_millis()) };
        for n in 0..regions {
            let (region, key) = (format!("r{n}").parse()?, SigningKey::generate()?);
            let cas = vec![RegionCa::generate(&region, now(), YEAR)?.certificate().clone()];
            let tenants = format!("t{n},everywhere").parse()?;
            own.regions.insert(region.clone(), Edge { key: key.public().fingerprint(), tenants, certificate: None });
            let revoked = Revocations::default();
            let record = Record::new(region, now_millis(), cas, revoked, 14 * 86_400);
            crowd.regions.push(MadeUp { key, record });
        }
        let records = crowd.regions.iter_mut().map(|region| region.revoke(revocations)).collect::<Result<Vec<_>>>()?;
        crowd.push(&[statement::sign_with_key(&own, &crowd.key)?], &records)?;
        Ok(crowd)
    }

    /// Sends signed records of globals and of regions.
    pub(crate) fn push(&self, globals: &[String], regions: &[String]) -> Result<()> {
        let records = json!({"globals": globals, "regions": regions});
        self.call("/v1/sync", &json!({"since": 1, "wait": 0, "misses": [], "records": records, "leave": false}))
    }

    fn call(&self, route: &str, body: &Value) -> Result<()> {
        let body = body.to_string();
        let (aud, sha256) = (self.client.endpoint().key, Fingerprint::of(body.as_bytes()));
        let caller = Caller(json!({"iat": now(), "aud": aud, "role": "global", "name": "crowd", "sha256": sha256}));
        self.client.upload(route, &statement::sign_with_key(&caller, &self.key)?, &body, 60).map(drop)
    }
}
