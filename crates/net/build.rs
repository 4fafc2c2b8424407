//! Pins the version recorded in the ABI's type layouts.

fn main() {
    // abi_stable stamps each layout with the package's version and refuses a plugin whose stamp
    // differs. The ABI outlives Ferrule's releases, so the stamp is the ABI's own version.
    println!("cargo::rustc-env=CARGO_PKG_VERSION=1.0.0");
    println!("cargo::rerun-if-changed=build.rs");
}
