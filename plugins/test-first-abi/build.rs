//! Stamps the layouts as the first release of `ferrule-net` stamped them.

fn main() {
    println!("cargo::rustc-env=CARGO_PKG_NAME=ferrule-net");
    println!("cargo::rustc-env=CARGO_PKG_VERSION=1.0.0");
    println!("cargo::rerun-if-changed=build.rs");
}
