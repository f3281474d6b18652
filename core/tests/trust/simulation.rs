//! Seeded runs of the mesh logic, with gossip that is lost, repeated, reordered and partitioned.
//!
//! The expected scopes come from a search for each tenant over what the operators did, which shares no code with
//! the mesh. At every step, a scope must lie within what was ever granted; at the end, it must be what is granted.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use tenantry_core::mesh::{Batch, Edge, Mesh, Viewpoint};
use tenantry_core::{Fingerprint, Region, TenantSet, Uid};

use crate::mesh::Global;
use crate::{Issuer, NOW, parse};

const TENANTS: [&str; 4] = ["acme", "globex", "initech", "unnamed"];
const GLOBALS: usize = 5;
const SERVICES: usize = GLOBALS + 5;

/// The tenants that one service allows on its edge to another, as a bit for each.
type Words = BTreeMap<(usize, usize), u8>;

enum Keys {
    Global(Box<Global>),
    Region(Box<Issuer>),
}

struct Service {
    keys: Keys,
    from: Viewpoint,
    mesh: Mesh,
    /// How far it has heard each neighbour.
    since: [u64; SERVICES],
}

#[derive(Clone)]
struct Message {
    from: usize,
    to: usize,
    cursor: u64,
    batch: Batch,
}

struct World {
    services: Vec<Service>,
    now: Words,
    ever: Words,
    in_flight: Vec<Message>,
    clock: u64,
}

fn name(service: usize) -> Region {
    parse(&format!("s{service}"))
}

/// All four bits stand for `*`, which alone holds the tenant that no list names.
fn set(bits: u8) -> TenantSet {
    let listed: Vec<_> = (0..3).filter(|bit| bits >> bit & 1 == 1).map(|bit| TENANTS[bit]).collect();
    if bits == 0b1111 { TenantSet::All } else { parse(&listed.join(",")) }
}

fn bits(tenants: &TenantSet) -> u8 {
    (0..4).filter(|bit| tenants.contains(TENANTS[*bit])).map(|bit| 1 << bit).sum()
}

/// The globals that `viewer` reaches over edges whose two ends both allow all of `wanted`.
fn reached(words: &Words, viewer: usize, wanted: u8) -> BTreeSet<usize> {
    let allows = |a, b| words.get(&(a, b)).is_some_and(|bits| bits & wanted == wanted);
    let mut seen = BTreeSet::from([viewer]);
    for _ in 0..GLOBALS {
        let next: Vec<_> = (0..GLOBALS).filter(|&to| seen.iter().any(|&at| allows(at, to) && allows(to, at))).collect();
        seen.extend(next);
    }
    seen.into_iter().filter(|service| *service < GLOBALS).collect()
}

fn expected(words: &Words, viewer: usize, region: usize) -> Option<u8> {
    let granted = |wanted: u8| {
        let grants = |global| words.get(&(global, region)).is_some_and(|bits| bits & wanted == wanted);
        reached(words, viewer, wanted).into_iter().any(grants)
    };
    granted(0).then(|| [1, 2, 4, 8].into_iter().filter(|bit| granted(*bit)).sum())
}

impl World {
    fn new() -> Self {
        let services = (0..SERVICES).map(|n| {
            let (keys, key) = if n < GLOBALS {
                let global = Global::new(name(n).as_str());
                let key = global.pin();
                (Keys::Global(global.into()), key)
            } else {
                let region = Issuer::new(name(n).as_str());
                let key = region.pin();
                (Keys::Region(region.into()), key)
            };
            let from = Viewpoint { name: name(n), key, joined: None, root: None };
            Service { keys, from, mesh: Mesh::default(), since: [0; SERVICES] }
        });
        let mut world =
            Self { services: services.collect(), now: [].into(), ever: [].into(), in_flight: vec![], clock: 1 };
        (0..SERVICES).for_each(|service| world.publish(service));
        world
    }

    fn key(&self, service: usize) -> Fingerprint {
        self.services[service].from.key
    }

    /// Makes a service sign what its operator has said so far. A region revokes a node, too.
    fn publish(&mut self, service: usize) {
        let edges = |others: std::ops::Range<usize>| -> BTreeMap<_, _> {
            let edge = |to, bits| (name(to), Edge { key: self.key(to), tenants: set(bits), certificate: None });
            others.filter_map(|to| Some(edge(to, *self.now.get(&(service, to))?))).collect()
        };
        let (globals, regions) = (edges(0..GLOBALS), edges(GLOBALS..SERVICES));
        let Service { keys, from, mesh, .. } = &mut self.services[service];
        match keys {
            Keys::Global(global) => {
                let Global { key, record } = global.as_mut();
                (record.peers, record.regions, record.sequence) = (globals, regions, record.sequence + 1);
                mesh.publish_global(record.clone(), key, self.clock).unwrap();
            }
            Keys::Region(region) => {
                from.joined = Some(globals.into_values().collect());
                region.record.revoked.nodes.insert(Uid::random().unwrap(), NOW);
                region.record.sequence += 1;
                mesh.publish_region(&region.record, &region.key, self.clock).unwrap();
            }
        }
        mesh.recompute(from, self.clock);
    }

    fn say(&mut self, service: usize, other: usize, word: Option<u8>) {
        match word {
            Some(bits) => {
                self.now.insert((service, other), bits);
                *self.ever.entry((service, other)).or_default() |= bits;
            }
            None => drop(self.now.remove(&(service, other))),
        }
        self.publish(service);
    }

    /// Joins, narrows or withdraws a random edge.
    fn operate(&mut self, rng: &mut Rng) {
        let (a, b) = (rng.usize(..GLOBALS), rng.usize(..SERVICES));
        let [ours, theirs] = [(); 2].map(|()| Some(if rng.bool() { 0b1111 } else { rng.u8(..8) }));
        match rng.u8(..6) {
            _ if a == b => {}
            0 => self.say(a, b, None),
            1 => self.say(b, a, None),
            _ => {
                self.say(a, b, ours);
                self.say(b, a, theirs);
            }
        }
    }

    /// What `to` would get if it asked `from` now. One end's word keeps two services talking, so that the other
    /// end's withdrawal reaches it, as a dismissal does on the wire. A region relays nothing.
    fn ask(&self, from: usize, to: usize) -> Option<Message> {
        if !self.now.contains_key(&(from, to)) && !self.now.contains_key(&(to, from)) {
            return None;
        }
        let (sender, receiver) = (&self.services[from], &self.services[to]);
        let mut batch = sender.mesh.gossip(self.key(to), receiver.since[from], &receiver.mesh.misses(&receiver.from));
        if from >= GLOBALS {
            let own = &sender.mesh.regions()[&name(from)].record.as_ref().unwrap().signed;
            batch = Batch { globals: vec![], regions: batch.regions.into_iter().filter(|it| it == own).collect() };
        }
        Some(Message { from, to, cursor: sender.mesh.cursor(), batch })
    }

    /// Returns whether anything changed.
    fn deliver(&mut self, Message { from, to, cursor, batch }: Message) -> bool {
        let (source, receiver) = (self.key(from), &mut self.services[to]);
        let before = receiver.mesh.clone();
        assert_eq!(receiver.mesh.merge(&receiver.from, &batch, source, self.clock).problems, []);
        receiver.since[from] = cursor;
        for (region, old) in before.regions() {
            let sequence = |member: &tenantry_core::mesh::Member| member.record.as_ref().map(|held| held.sequence);
            assert!(sequence(&receiver.mesh.regions()[region]) >= sequence(old), "a record went backwards");
        }
        receiver.mesh.cursor() != before.cursor()
    }

    fn scope(&self, viewer: usize, region: usize) -> Option<u8> {
        self.services[viewer].mesh.regions().get(&name(region))?.scope.as_ref().map(bits)
    }

    fn check_nothing_widened(&self, viewer: usize) {
        for region in (GLOBALS..SERVICES).filter(|region| *region != viewer) {
            if let Some(scope) = self.scope(viewer, region) {
                let widest = expected(&self.ever, viewer, region).expect("a path that once was");
                assert_eq!(scope & !widest, 0, "s{viewer} widened s{region}");
            }
        }
    }

    fn heal(&mut self) {
        for round in 0.. {
            assert!(round < 4 * SERVICES, "gossip does not settle");
            let mut changed = false;
            for (from, to) in (0..SERVICES).flat_map(|from| (0..SERVICES).map(move |to| (from, to))) {
                changed |= self.ask(from, to).is_some_and(|message| self.deliver(message));
            }
            if !changed {
                return;
            }
        }
    }

    /// Returns how many scopes there are.
    fn check_converged(&self) -> usize {
        let pairs = (0..SERVICES).flat_map(|viewer| (GLOBALS..SERVICES).map(move |region| (viewer, region)));
        let trusted = pairs.filter(|(viewer, region)| viewer != region).filter(|&(viewer, region)| {
            assert_eq!(self.scope(viewer, region), expected(&self.now, viewer, region), "s{viewer} on s{region}");
            self.scope(viewer, region).is_some()
        });
        let record = |at: usize, of| self.services[at].mesh.regions()[&name(of)].record.as_ref().map(|it| it.sequence);
        trusted.inspect(|&(viewer, region)| assert_eq!(record(viewer, region), record(region, region))).count()
    }
}

#[test]
fn gossip_always_converges_and_never_widens_a_scope() {
    let seeds = std::env::var("TENANTRY_SEEDS").map_or(12, |count| count.parse().unwrap());
    let mut scopes = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut rng, mut world) = (Rng::with_seed(seed), World::new());
        for _ in 0..3 {
            let cut_off: u16 = rng.u16(..) & rng.u16(..);
            for _ in 0..400 {
                world.clock = rng.u64(..1000);
                let (from, to, pick) = (rng.usize(..SERVICES), rng.usize(..SERVICES), rng.usize(..));
                match (rng.u8(..40), world.in_flight.len()) {
                    (0, _) => world.operate(&mut rng),
                    (1, _) => world.publish(from),
                    (2, count @ 1..) => drop(world.in_flight.swap_remove(pick % count)),
                    (3, count @ 1..) => world.in_flight.push(world.in_flight[pick % count].clone()),
                    (4..9, count @ 1..) => {
                        let message = world.in_flight.swap_remove(pick % count);
                        let to = message.to;
                        world.deliver(message);
                        world.check_nothing_widened(to);
                    }
                    _ if cut_off >> from & 1 == cut_off >> to & 1 => world.in_flight.extend(world.ask(from, to)),
                    _ => {}
                }
            }
            world.heal();
            scopes += world.check_converged();
        }
    }
    assert!(scopes as u64 > 20 * seeds, "the runs built too small a mesh to show anything: {scopes}");
}
