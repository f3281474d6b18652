//! Link options of the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // A node's thread ends shortly after the node, so dlclose must not unmap its code.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtenantry.so,-z,nodelete");
    }
}
