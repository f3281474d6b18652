//! The TLS configurations that follow a node.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, HandshakeKind, ServerConfig, ServerConnection};
use tenantry_core::bundle::ServerRegion;
use tenantry_core::{ErrorKind, Fingerprint, Leaf, Result};
use tenantry_node::{Node, tls};

use crate::peer::Crowd;
use crate::{Service, kind, leaf, message, parse, wait_until};

/// Returns the server's leaf as the client saw it, or the refusal of whichever end refused.
fn handshake(server: &Arc<ServerConfig>, client: &Arc<ClientConfig>) -> Result<Leaf> {
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let mut server = ServerConnection::new(server.clone()).unwrap();
    let mut client = ClientConnection::new(client.clone(), "127.0.0.1".try_into().unwrap()).unwrap();
    let accepting = std::thread::spawn(move || server.complete_io(&mut far));
    let outcomes = [client.complete_io(&mut near), accepting.join().unwrap()];
    if let Some(refusal) = outcomes.iter().find_map(|outcome| tls::refusal(outcome.as_ref().err()?)) {
        return Err(refusal);
    }
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    assert_eq!(client.handshake_kind(), Some(HandshakeKind::Full));
    assert_eq!(client.negotiated_key_exchange_group().unwrap().name(), rustls::NamedGroup::X25519);
    Leaf::from_der(&client.peer_certificates().unwrap()[0])
}

fn own(node: &Node) -> Arc<ClientConfig> {
    node.client_config(ServerRegion::Own).unwrap()
}

#[test]
fn one_configuration_follows_rekeys_and_revocations_and_names_whom_it_refuses() {
    let east = Service::region("east");
    let (broker, agent) = (east.enrol("_broker", "mq"), east.enrol("acme", "a1"));
    let (server, client) = (broker.server_config().unwrap(), own(&agent));
    for _ in 0..2 {
        assert_eq!(handshake(&server, &client), Ok(leaf(&broker)));
        broker.rekey().unwrap();
        agent.rekey().unwrap();
    }
    east.revoke_node(&agent);
    broker.refresh().unwrap();
    let refusal = message(handshake(&server, &client));
    for part in ["CN=a1, OU=east, O=acme", &Fingerprint::of(leaf(&agent).der()).to_string(), "is revoked"] {
        assert!(refusal.contains(part), "{refusal}");
    }
    assert_eq!(kind(agent.server_config()), ErrorKind::WrongPurpose);
}

#[test]
fn a_client_takes_another_regions_broker_only_if_it_names_that_region() {
    let [_global, east, west] = crate::mesh::pair("acme");
    let (server, agent) = (west.enrol("_broker", "mq").server_config().unwrap(), east.enrol("acme", "a1"));
    assert_eq!(kind(handshake(&server, &own(&agent))), ErrorKind::OutOfScope);
    handshake(&server, &agent.client_config(ServerRegion::Named(&parse("west"))).unwrap()).unwrap();
}

#[test]
fn a_client_connects_to_a_broker_that_trusts_2000_regions() {
    let (global, east) = (Service::global("g1"), Service::region("east"));
    let mut crowd = Crowd::join(&global, 2000, 0).unwrap();
    global.admit(&east, "*");
    wait_until(|| east.scope("r999").is_some());
    let (broker, agent) = (east.live("_broker", "mq"), east.enrol("t7", "a1"));
    assert_eq!([&broker, &agent].map(|node| node.snapshot().bundle.regions().count()), [2001, 2]);
    handshake(&broker.server_config().unwrap(), &own(&agent)).unwrap();

    // A bad record is skipped alone, and the one beside it arrives.
    let record = crowd.regions[7].revoke(1).unwrap();
    crowd.push(&[], &["not.a.record".into(), record]).unwrap();
    wait_until(|| broker.snapshot().bundle.get("r7").unwrap().record.as_ref().unwrap().revoked.nodes.len() == 1);
    assert!(global.audit_log().contains("skipped a region's record"));
}
