//! The audit log.

use tenantry_core::{ErrorKind, Fingerprint};
use tenantry_node::audit::{Audit, Event};

use crate::convert::Bytes;
use crate::handles::Held;

natives! {
    "auditOpen" fn open(path: String) -> Held<Audit> {
        Audit::open(path).map(Held::new)
    }

    "auditRecord" fn record(audit: Held<Audit>, kind: String, leaf: Option<Bytes>, fields: Vec<Option<String>>) -> bool {
        let unknown = |_| ErrorKind::Internal.because("unknown kind of audit event");
        let mut event = Event::new(serde_json::from_value(kind.into()).map_err(unknown)?);
        if let Some(leaf) = leaf {
            event = event.fingerprint(Fingerprint::of(&leaf.0));
        }
        let setters: [fn(Event, String) -> Event; 5] =
            [Event::identity, Event::remote, Event::action, Event::destination, Event::reason];
        for (set, value) in setters.into_iter().zip(fields) {
            event = value.into_iter().fold(event, set);
        }
        Ok(audit.record(event))
    }

    "auditFlush" fn flush(audit: Held<Audit>) -> () {
        audit.flush();
        Ok(())
    }
}
