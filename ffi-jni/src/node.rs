//! Identity directories, names and chain validation.

use tenantry_core::bundle::ServerRegion;
use tenantry_core::{Identity, Region, cert};
use tenantry_node::wire::Enforcement;
use tenantry_node::{Node, now};

use crate::convert::Bytes;
use crate::handles::Held;
use crate::policy::action;

java_objects! {
    "Credential" struct Credential { chain: Vec<Bytes>, key: Bytes }
}

natives! {
    "enroll" fn enroll(dir: String, token: String, name: Option<String>) -> String {
        Ok(tenantry_node::enroll_named(dir.as_ref(), &token, name.as_deref())?.to_string())
    }

    "nodeOpen" fn open(dir: String, names: Vec<String>, values: Vec<String>) -> Held<Node> {
        let options: Vec<_> = names.iter().map(String::as_str).zip(values.iter().map(String::as_str)).collect();
        Node::open_named(dir, &options).map(Held::new)
    }

    "nodeIdentity" fn identity(node: Held<Node>) -> String {
        Ok(node.identity().to_string())
    }

    "nodeGeneration" fn generation(node: Held<Node>) -> i64 {
        Ok(node.snapshot().generation.cast_signed())
    }

    "nodeNotAfter" fn not_after(node: Held<Node>) -> i64 {
        Ok(node.snapshot().credential.leaf().validity().not_after.cast_signed())
    }

    "nodeCredential" fn credential(node: Held<Node>) -> Credential {
        let credential = &node.snapshot().credential;
        let chain = credential.certificates().map(|der| Bytes(der.into())).collect();
        Ok(Credential { chain, key: Bytes(credential.key().pkcs8().into()) })
    }

    "nodeHealth" fn health(node: Held<Node>) -> () {
        node.health()
    }

    "nodeCheckOwnLeaf" fn check_own_leaf(node: Held<Node>) -> () {
        node.check_own_leaf()
    }

    "nodeReportEnforcement" fn report_enforcement(node: Held<Node>, enforcing: bool) -> () {
        node.report_enforcement(if enforcing { Enforcement::Everything } else { Enforcement::Nothing });
        Ok(())
    }

    "nodeReportEnforced" fn report_enforced(node: Held<Node>, cursor: i64) -> () {
        node.report_enforced(cursor.cast_unsigned());
        Ok(())
    }

    "nodeRefresh" fn refresh(node: Held<Node>) -> () {
        node.refresh()
    }

    "nodeRenew" fn renew(node: Held<Node>, rekey: bool) -> () {
        if rekey { node.rekey() } else { node.renew() }
    }

    "verifyChain" fn verify_chain(node: Held<Node>, chain: Vec<Bytes>) -> String {
        Ok(node.verify_der(&chain)?.identity().to_string())
    }

    "verifyServer" fn verify_server(node: Held<Node>, chain: Vec<Bytes>, host: String, region: Option<String>) -> () {
        let named: Region;
        let from = match region.as_deref() {
            None => ServerRegion::Own,
            Some("*") => ServerRegion::Any,
            Some(name) => {
                named = name.parse()?;
                ServerRegion::Named(&named)
            }
        };
        node.snapshot().bundle.verify_server(&chain, &host, from, now()).map(drop)
    }

    "authorize" fn authorize(node: Held<Node>, chain: Vec<Bytes>, wanted: i32, destination: String) -> () {
        node.authorize(&node.verify_der(&chain)?, action(wanted)?, &destination)
    }

    "describe" fn describe(certificate: Bytes) -> String {
        Ok(cert::describe(&certificate.0))
    }

    "checkRegion" fn check_region(name: String) -> () {
        name.parse::<Region>().map(drop)
    }

    "qualify" fn qualify(identity: String, name: String) -> String {
        Ok(identity.parse::<Identity>()?.qualify(&name))
    }

    "inbox" fn inbox(identity: String) -> String {
        Ok(identity.parse::<Identity>()?.inbox())
    }
}
