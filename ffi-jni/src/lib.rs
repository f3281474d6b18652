//! The native half of the Java API.
