//! The refusals that a broker's protocols have codes of their own for.

use crate::error::area_errors;
use crate::text::Quoted;

area_errors! {
    /// Why a broker refuses a request that policy allows, or ends a connection.
    Broker: BrokerError {
        AtLimit { explanation: String } => Denied("{explanation}"),
        ClientIdInUse { id: String } => Denied("the client id {} is already connected; use another", Quoted(id)),
        TakenOver => Unavailable("another connection has taken over this one's id"),
        NoHeartBeat => Unavailable("no heart-beat came in the agreed time"),
        ShuttingDown => Unavailable("the broker is shutting down"),
    }
}
