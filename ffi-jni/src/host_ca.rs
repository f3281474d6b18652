//! Both ends of an enrolment over a host program's own handshake.

use tenantry_core::host_ca::HostCa;
use tenantry_node::{hosted, now};

use crate::handles::Held;

natives! {
    "request" fn request(dir: String) -> String {
        hosted::request(dir.as_ref())
    }

    "install" fn install(dir: String, certificate: Option<String>, bundle: String) -> String {
        Ok(hosted::install(dir.as_ref(), certificate.as_deref().map(str::as_bytes), bundle.as_bytes())?.to_string())
    }

    "caOpen" fn open(region: String, pem: Option<String>) -> Held<HostCa> {
        pem.map_or_else(|| HostCa::generate(&region, now()), |pem| HostCa::from_pem(&region, pem.as_bytes())).map(Held::new)
    }

    "caPem" fn pem(ca: Held<HostCa>, with_key: bool) -> String {
        if with_key { Ok(ca.to_pem().to_string()) } else { ca.certificates(now()) }
    }

    "caIssue" fn issue(ca: Held<HostCa>, request: String, identity: String, hosts: Vec<String>, seconds: i64) -> String {
        Ok(ca.issue(request.as_bytes(), &identity, &hosts, seconds.try_into().unwrap_or(0), now())?.to_pem())
    }

    "caBundle" fn bundle(ca: Held<HostCa>, revoked: Vec<String>) -> String {
        ca.bundle(&revoked, now())
    }
}
