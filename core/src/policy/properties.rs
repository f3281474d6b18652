//! The message properties that brokers write, and the rules that keep a sender's property from passing for one.

/// The tenant of a message's destination.
pub const TENANT: &str = "cresco_tenant";
/// The sender's identity.
pub const SENDER: &str = "JMSXUserID";
/// The sender's identity in a SEND frame from a bridge, since ActiveMQ drops a [`SENDER`] header there.
pub const RELAYED_SENDER: &str = "tenantry_user";
/// The brokers that a message has left through an uplink, as `[region/broker]` each.
pub const PATH: &str = "tenantry_path";
/// Why a message became a dead letter, or was quarantined.
pub const FAILURE_CAUSE: &str = "dlqDeliveryFailureCause";
/// Where a copy or a dead letter was first sent. ActiveMQ keeps this in a field, and STOMP shows it as a header.
pub const ORIGINAL_DESTINATION: &str = "original-destination";
/// When a dead letter would have expired.
pub const ORIGINAL_EXPIRATION: &str = "originalExpiration";
/// The id that a copy or a dead letter had, where ActiveMQ would have taken it for a duplicate under that id.
pub const ORIGINAL_MESSAGE_ID: &str = "originalMessageId";
/// Where a quarantined message was going.
pub const QUARANTINE_DESTINATION: &str = "tenantry_destination";
/// The stamp that a quarantined message came with.
pub const QUARANTINE_CLAIMED_TENANT: &str = "tenantry_claimed_tenant";
/// The peer that brought a quarantined message.
pub const QUARANTINE_BRIDGE: &str = "tenantry_bridge";
/// Why a message was quarantined.
pub const QUARANTINE_REASON: &str = "tenantry_reason";
/// On an uplink, the kind of a message whose typed properties and body travel together in the frame's body.
pub const WRAPPED: &str = "tenantry_wrapped";
/// With this property, ActiveMQ gives an AMQP receiver the body as a whole message, stamps and all.
const NATIVE_AMQP: &str = "JMS_AMQP_NATIVE";

/// The properties that only brokers write. See [`is_reserved`].
pub const RESERVED: [&str; 14] = [
    TENANT,
    SENDER,
    RELAYED_SENDER,
    PATH,
    FAILURE_CAUSE,
    ORIGINAL_DESTINATION,
    ORIGINAL_EXPIRATION,
    ORIGINAL_MESSAGE_ID,
    QUARANTINE_DESTINATION,
    QUARANTINE_CLAIMED_TENANT,
    QUARANTINE_BRIDGE,
    QUARANTINE_REASON,
    WRAPPED,
    NATIVE_AMQP,
];

/// The headers of a STOMP frame that a broker writes from a message's own fields, or acts on. See [`is_stomp_header`].
pub const STOMP_HEADERS: [&str; 15] = [
    "ack",
    "amq-msg-type",
    "browser",
    "content-length",
    "destination",
    "expires",
    "message-id",
    "persistent",
    "priority",
    "receipt",
    "redelivered",
    "reply-to",
    "subscription",
    "timestamp",
    "transaction",
];

/// The characters that end a header or a frame, where a STOMP version or a broker does not escape them.
pub const FRAME_BREAKS: [char; 3] = ['\n', '\r', '\0'];

/// A name as the most lenient client library reads it. Several trim names, each with its own idea of a space.
fn as_clients_read(name: &str) -> &str {
    name.trim_matches(|c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}')
}

/// Whether a property could be read as one that only brokers write. A broker removes it from a client's message.
///
/// Case is ignored, because some client libraries fold it.
pub fn is_reserved(name: &str) -> bool {
    let name = as_clients_read(name);
    RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
}

/// Whether a bridge's message may keep this [reserved](is_reserved) property, which the broker before it wrote. The
/// stamp and the sender are settled by [`relayed_stamp`](super::TenantPolicy::relayed_stamp) instead.
pub fn crosses_bridges(name: &str) -> bool {
    [PATH, FAILURE_CAUSE, ORIGINAL_DESTINATION, ORIGINAL_EXPIRATION, ORIGINAL_MESSAGE_ID].contains(&name)
}

/// Whether a STOMP consumer would take a property for one of the frame's own headers.
///
/// Such a property is left out of STOMP frames only. Between JMS clients, `priority` is an ordinary name.
pub fn is_stomp_header(name: &str) -> bool {
    STOMP_HEADERS.contains(&as_clients_read(name))
}

/// Whether a name is still one header's name when it is written into a STOMP frame with no escapes.
pub fn is_plain_name(name: &str) -> bool {
    !as_clients_read(name).is_empty() && !name.contains(':') && is_plain_value(name)
}

/// Whether a value is still one header's value when it is written into a STOMP frame with no escapes.
pub fn is_plain_value(value: &str) -> bool {
    !value.contains(FRAME_BREAKS)
}
