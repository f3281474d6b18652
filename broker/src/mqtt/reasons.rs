//! The reason codes of version 5 for the broker's errors.

use bytestring::ByteString;
use rmqtt_codec::v5::{ConnectAckReason, DisconnectReasonCode, PublishAckReason, SubscribeAckReason};
use tenantry_core::policy::BrokerError;
use tenantry_core::{Cause, Error, ErrorKind};

/// What an error is, as far as MQTT tells errors apart.
enum Class {
    NotAuthorized,
    /// A tenant's limit, or a full disk.
    Quota,
    TooLarge,
    Malformed,
    Invalid,
    Unavailable,
}

fn refusal(error: &Error) -> Option<&BrokerError> {
    if let Some(Cause::Broker(refusal)) = error.cause() { Some(refusal) } else { None }
}

fn class(error: &Error) -> Class {
    match error.kind() {
        _ if matches!(refusal(error), Some(BrokerError::AtLimit { .. })) => Class::Quota,
        ErrorKind::Io => Class::Quota,
        ErrorKind::TooLarge => Class::TooLarge,
        ErrorKind::Malformed => Class::Malformed,
        ErrorKind::InvalidArgument | ErrorKind::UnsupportedVersion => Class::Invalid,
        ErrorKind::Unavailable | ErrorKind::Internal => Class::Unavailable,
        _ => Class::NotAuthorized,
    }
}

pub(super) fn text(error: &Error) -> Option<ByteString> {
    Some(error.to_string().replace(char::is_control, " ").into())
}

pub(super) fn for_connect(error: &Error) -> ConnectAckReason {
    match class(error) {
        _ if matches!(refusal(error), Some(BrokerError::ClientIdInUse { .. })) => {
            ConnectAckReason::ClientIdentifierNotValid
        }
        Class::NotAuthorized => ConnectAckReason::NotAuthorized,
        Class::Quota => ConnectAckReason::QuotaExceeded,
        Class::TooLarge => ConnectAckReason::PacketTooLarge,
        Class::Malformed => ConnectAckReason::MalformedPacket,
        Class::Invalid => ConnectAckReason::ImplementationSpecificError,
        Class::Unavailable => ConnectAckReason::ServerUnavailable,
    }
}

/// A ticket that cannot be read is a bad password. The packet that holds it is in order.
pub(super) fn for_admission(error: &Error) -> ConnectAckReason {
    match class(error) {
        Class::Malformed | Class::Invalid | Class::TooLarge => ConnectAckReason::BadUserNameOrPassword,
        _ => for_connect(error),
    }
}

pub(super) fn for_publish(error: &Error) -> PublishAckReason {
    match class(error) {
        Class::NotAuthorized => PublishAckReason::NotAuthorized,
        Class::Quota => PublishAckReason::QuotaExceeded,
        _ => PublishAckReason::ImplementationSpecificError,
    }
}

pub(super) fn for_subscribe(error: &Error) -> SubscribeAckReason {
    match class(error) {
        Class::NotAuthorized => SubscribeAckReason::NotAuthorized,
        Class::Quota => SubscribeAckReason::QuotaExceeded,
        Class::Invalid => SubscribeAckReason::TopicFilterInvalid,
        _ => SubscribeAckReason::ImplementationSpecificError,
    }
}

pub(super) fn for_disconnect(error: &Error) -> DisconnectReasonCode {
    match (refusal(error), class(error)) {
        (Some(BrokerError::TakenOver), _) => DisconnectReasonCode::SessionTakenOver,
        (Some(BrokerError::NoHeartBeat), _) => DisconnectReasonCode::KeepAliveTimeout,
        (Some(BrokerError::ShuttingDown), _) => DisconnectReasonCode::ServerShuttingDown,
        (_, Class::NotAuthorized) => DisconnectReasonCode::NotAuthorized,
        (_, Class::Quota) => DisconnectReasonCode::QuotaExceeded,
        (_, Class::TooLarge) => DisconnectReasonCode::PacketTooLarge,
        (_, Class::Malformed) => DisconnectReasonCode::MalformedPacket,
        (_, Class::Invalid) => DisconnectReasonCode::ProtocolError,
        (_, Class::Unavailable) => DisconnectReasonCode::ImplementationSpecificError,
    }
}
