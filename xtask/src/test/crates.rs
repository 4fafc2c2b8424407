//! The crates that others may depend on: they can be packaged, and their rustdoc is clean.

use crate::dist::locked;
use crate::shell::{self, cargo};
use anyhow::{Context, Result};
use serde_json::Value;

pub(super) fn check() -> Result<()> {
    let metadata = shell::output(cargo().args(["metadata", "--format-version=1", "--no-deps"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("no packages")?;
    let private = packages.iter().filter(|package| !package["publish"].is_null());
    let private =
        private.filter_map(|package| Some(format!("--exclude={}", package["name"].as_str()?)));

    // Verifying would compile every crate once more.
    let package = ["package", "--quiet", "--workspace", "--allow-dirty", "--no-verify"];
    shell::run(cargo().args(package).args(private).args(locked()))?;
    // The whole workspace, so that features are clippy's and its work is used again.
    let doc = ["doc", "--quiet", "--workspace", "--no-deps", "--lib"];
    shell::run(cargo().args(doc).args(locked()).env("RUSTDOCFLAGS", "--deny warnings"))
}
