//! Plain names. Java passes a destination as `queue://NAME` or `topic://NAME`, and receives a bare name.

use tenantry_core::policy::{Destination, Form, Principal};

use crate::handles::Held;
use crate::policy::Policy;

java_objects! {
    "Resolution" struct Resolution { stored: String, is_plain: bool, is_mixed: bool }
}

natives! {
    "hasPlainNames" fn has_plain_names(policy: Held<Policy>, who: Held<Principal>) -> bool {
        Ok(policy.current().has_plain_names(&who))
    }

    "resolve" fn resolve(policy: Held<Policy>, who: Held<Principal>, uri: String) -> Resolution {
        let (policy, given) = (policy.current(), Destination::parse(&uri));
        let (stored, form) = (policy.resolve(&who, given).into(), policy.form(&who, given));
        Ok(Resolution { stored, is_plain: form != Form::Stored, is_mixed: form == Form::Mixed })
    }

    "resolveSelector" fn resolve_selector(
        policy: Held<Policy>,
        who: Held<Principal>,
        uri: String,
        selector: String,
    ) -> String {
        Ok(policy.current().resolve_selector(&who, Destination::parse(&uri), &selector).into())
    }

    "present" fn present(policy: Held<Policy>, who: Held<Principal>, uri: String) -> String {
        Ok(policy.current().present(&who, Destination::parse(&uri)).into())
    }

    "fenceReplyTo" fn fence_reply_to(policy: Held<Policy>, who: Held<Principal>, uri: String) -> String {
        Ok(policy.current().fence_reply_to(&who, Destination::parse(&uri)).into())
    }

    "takesAsStored" fn takes_as_stored(given: String, stored: String) -> bool {
        Ok(Destination::parse(&given).takes_as_stored(Destination::parse(&stored)))
    }
}
