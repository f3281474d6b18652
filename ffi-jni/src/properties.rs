//! The names that brokers write, and the rules for message properties.

use tenantry_core::policy::{NO_REPLY_ACROSS_BRIDGE, QUARANTINE, Quarantined, properties};

java_objects! {
    "Names" struct Names {
        tenant_property: String,
        relayed_sender_property: String,
        failure_cause_property: String,
        original_expiration_property: String,
        original_message_id_property: String,
        quarantine_queue: String,
        no_reply_queue: String,
        frame_breaks: String,
    }
    "PropertyRule" struct PropertyRule { reserved: bool, crosses_bridges: bool, fits_stomp: bool }
    "Property" struct Property { name: String, value: String }
}

natives! {
    "names" fn names() -> Names {
        Ok(Names {
            tenant_property: properties::TENANT.into(),
            relayed_sender_property: properties::RELAYED_SENDER.into(),
            failure_cause_property: properties::FAILURE_CAUSE.into(),
            original_expiration_property: properties::ORIGINAL_EXPIRATION.into(),
            original_message_id_property: properties::ORIGINAL_MESSAGE_ID.into(),
            quarantine_queue: QUARANTINE.into(),
            no_reply_queue: NO_REPLY_ACROSS_BRIDGE.into(),
            frame_breaks: properties::FRAME_BREAKS.iter().collect(),
        })
    }

    "propertyRule" fn property_rule(name: String) -> PropertyRule {
        Ok(PropertyRule {
            reserved: properties::is_reserved(&name),
            crosses_bridges: properties::crosses_bridges(&name),
            fits_stomp: properties::is_plain_name(&name) && !properties::is_stomp_header(&name),
        })
    }

    "quarantineProperties" fn quarantine_properties(
        destination: String,
        claimed_tenant: Option<String>,
        bridge: String,
        reason: String,
    ) -> Vec<Property> {
        let claimed_tenant = claimed_tenant.as_deref();
        let quarantined = Quarantined { destination: &destination, claimed_tenant, bridge: &bridge, reason: &reason };
        Ok(quarantined.properties().map(|(name, value)| Property { name: name.into(), value }).into())
    }
}
