//! The C ABI: conversions only. The top of `include/tenantry.h` states the rules for pointers.
//!
//! Every exported function is `unsafe` for the same reason: each pointer must be NULL or valid as those rules say.

#![allow(clippy::missing_safety_doc, reason = "one contract covers every function, and the header states it once")]

pub mod error;

pub mod node;

pub mod peer;

pub mod message;

pub mod host;

pub mod blazingmq;

mod convert;

#[cfg(test)]
mod tests {
    /// `make header` sets the variable.
    #[test]
    fn the_committed_header_is_what_cbindgen_writes() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
        let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
        let mut header = Vec::new();
        bindings.unwrap().write(&mut header);
        let path = root.join("include/tenantry.h");
        if std::env::var_os("TENANTRY_WRITE_HEADER").is_some() {
            std::fs::write(&path, &header).unwrap();
        }
        assert!(std::fs::read(path).unwrap() == header, "include/tenantry.h has drifted; run `make header`");
    }
}
