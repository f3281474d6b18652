//! An identity directory that keeps itself fresh.
