//! The audit log.

use tenantry_core::{ErrorKind, Fingerprint};
use tenantry_node::audit::{Audit, Event};

use crate::convert::Bytes;
use crate::handles::Held;

natives! {
    "auditOpen" fn open(path: String) -> Held<Audit> {
        Audit::open(path).map(Held::new)
    }

    "auditRecord" fn record(
        audit: Held<Audit>,
        kind: String,
        leaf: Option<Bytes>,
        identity: String,
        remote: Option<String>,
        action: Option<String>,
        destination: Option<String>,
        reason: Option<String>,
    ) -> bool {
        let unknown = |_| ErrorKind::Internal.because("unknown kind of audit event");
        let event = Event::new(serde_json::from_value(kind.into()).map_err(unknown)?).identity(identity);
        let event = leaf.map(|leaf| Fingerprint::of(&leaf.0)).into_iter().fold(event, Event::fingerprint);
        let event = remote.into_iter().fold(event, Event::remote);
        let event = action.into_iter().fold(event, Event::action);
        let event = destination.into_iter().fold(event, Event::destination);
        Ok(audit.record(reason.into_iter().fold(event, Event::reason)))
    }

    "auditFlush" fn flush(audit: Held<Audit>) -> () {
        audit.flush();
        Ok(())
    }
}
