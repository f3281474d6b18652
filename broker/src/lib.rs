//! The standalone STOMP broker.
