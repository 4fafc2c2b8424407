//! Builds the variadic logger, and pins the version recorded in the ABI's type layouts.

fn main() {
    cc::Build::new().file("src/nccl/logger.c").compile("ferrule_net_logger");
    println!("cargo::rerun-if-changed=src/nccl/logger.c");

    // abi_stable stamps each layout with the package's version and refuses a plugin whose stamp
    // differs. The ABI outlives Ferrule's releases, so the stamp is the ABI's own version.
    println!("cargo::rustc-env=CARGO_PKG_VERSION=1.0.0");
}
