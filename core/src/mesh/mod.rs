//! Grants, peerings and gossip: how a service comes to trust other regions.
