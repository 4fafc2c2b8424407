//! Links the library under the driver's name.

fn main() {
    // Its threads and its signal handler outlive any `dlclose`.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    println!("cargo:rerun-if-changed=build.rs");
}
