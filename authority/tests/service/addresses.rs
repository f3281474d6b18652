//! Several URLs, and new ones.

use tenantry_node::client::Url;

use super::*;

fn url(address: SocketAddr) -> Url {
    parse(&format!("https://{address}"))
}

impl Service {
    /// A free address on the service's own loopback host.
    fn spare_address(&self) -> SocketAddr {
        TcpListener::bind((self.address.ip(), 0)).unwrap().local_addr().unwrap()
    }

    fn set_urls(&self, addresses: &[SocketAddr]) {
        let urls: Vec<_> = addresses.iter().copied().map(url).collect();
        self.configure(|settings| (settings.url, settings.more_urls) = (urls[0].clone(), urls[1..].to_vec())).unwrap();
    }

    fn restart_at(&mut self, address: SocketAddr) {
        self.stop();
        self.address = address;
        self.server = Some(self.serve(TcpListener::bind(address).unwrap().into()).unwrap());
    }
}

#[test]
fn nodes_learn_a_new_address_and_keep_the_old_one_until_it_answers() {
    let mut east = Service::region("east");
    let (idle, live, new) = (east.enrol("acme", "a1"), east.live("_broker", "mq"), east.spare_address());
    east.set_urls(&[new]);
    idle.refresh().unwrap();
    wait_until(|| live.url() == url(new));
    open(idle.dir()).renew().unwrap();

    east.restart_at(new);
    open(idle.dir()).renew().unwrap();
    east.revoke_node(&idle);
    wait_until(|| verdict(&live, &leaf(&idle)) == Err(ErrorKind::Revoked));
    // The first release reads only this file.
    let home = |node: &Node| fs::read_to_string(node.dir().join("node.json")).unwrap();
    wait_until(|| [&idle, &live].iter().all(|node| home(node).contains(&format!(r#""url":"https://{new}""#))));
}

#[test]
fn tokens_and_nodes_fail_over_between_urls() {
    let mut east = Service::region("east");
    let addresses = [east.spare_address(), east.address, east.spare_address()];
    east.set_urls(&addresses);
    let token = east.standing_token("acme");
    let wrapped: Vec<_> = token.as_bytes().chunks(60).map(|line| str::from_utf8(line).unwrap()).collect();
    let nodes: Vec<_> = (0..6).map(|it| east.try_enrol(&wrapped.join("\r\n"), &format!("a{it}")).unwrap()).collect();
    east.restart_at(addresses[2]);
    nodes.iter().for_each(|node| node.renew().unwrap());
    east.stop();
    let refusal = message(nodes[0].renew());
    assert!(addresses.iter().all(|address| refusal.contains(&address.to_string())), "{refusal}");
}

#[test]
fn enrolling_again_takes_the_tokens_address_or_says_why_not() {
    let mut east = Service::region("east");
    let (old_token, new) = (east.standing_token("acme"), east.spare_address());
    let node = east.try_enrol(&old_token, "a1").unwrap();
    east.stop();
    east.set_urls(&[new]);
    let token = east.token("acme", |_| {});
    let enrol = |token: &str| tenantry_node::enroll(node.dir(), token, None);
    assert!(message(enrol(&token)).contains(&format!("keeps its address: cannot reach https://{new}")));

    east.restart_at(new);
    assert_eq!(kind(node.refresh()), ErrorKind::Unavailable);
    assert_eq!(enrol(&token).unwrap(), node.identity());
    // A start-up script may go on giving the first token.
    enrol(&old_token).unwrap();
    node.renew().unwrap();
    east.try_enrol(&token, "a2").unwrap();
}

#[test]
fn a_restore_does_not_send_nodes_back_to_the_address_in_its_backup() {
    let mut east = Service::region("east");
    let (node, backup, new) = (east.enrol("acme", "a1"), east.backed_up(), east.spare_address());
    east.set_urls(&[new]);
    node.refresh().unwrap();
    east.stop();
    east.authority = east.restored(&backup);
    east.restart_at(new);
    node.renew().unwrap();
    assert_eq!([east.status().unwrap().settings.url, node.url()], [url(new), url(new)]);
}

#[test]
fn a_region_follows_its_global_to_a_new_address() {
    let [mut global, east, west] = crate::mesh::pair("acme");
    let (node, broker, new) = (east.enrol("acme", "a1"), west.live("_broker", "mq"), global.spare_address());
    // A region that knows of this later grant has the global's record with the new address too.
    let south = Service::region("south");
    global.set_urls(&[new, global.address]);
    global.admit(&south, "acme");
    wait_until(|| [&east, &west].iter().all(|region| region.scope("south").is_some()));
    global.restart_at(new);
    east.revoke_node(&node);
    wait_until(|| verdict(&broker, &leaf(&node)) == Err(ErrorKind::Revoked));
}
