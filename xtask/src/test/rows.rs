//! The rule that keeps the layers apart: a crate uses only crates on rows below its own.

use crate::{dist, shell};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;

#[derive(Clone, Copy)]
enum Place {
    Row(u8),
    /// Never shipped: it may use anything, and nothing on a row may use it.
    Beside,
}

fn place(folder: &str) -> Option<Place> {
    Some(Place::Row(match folder {
        "crates/base" | "crates/topo" => 0,
        "crates/cuda" | "crates/net" => 1,
        "crates/graph" | "crates/kernels" | "crates/net-socket" | "crates/net-ib" => 2,
        "crates/transport" | "crates/net-sharp" => 3,
        "crates/core" => 4,
        "crates/capi" | "crates/cli" | "python" => 5,
        _ if folder.starts_with("plugins/") => 5,
        "xtask" | "tests" | "crates/gpu-check" | "crates/testbed" => return Some(Place::Beside),
        _ if folder.starts_with("crates/cuda-sim") => return Some(Place::Beside),
        _ => return None,
    }))
}

/// What is wrong with `user` depending on `used`, if anything.
fn objection(user: &str, used: &str) -> Option<String> {
    let is_back_end = matches!(user, "crates/net-socket" | "crates/net-ib");
    match (place(user)?, place(used)?) {
        (Place::Beside, _) => None,
        (_, Place::Beside) => Some(format!("{user} is shipped, so it cannot use {used}")),
        (Place::Row(own), Place::Row(other)) if other >= own => {
            Some(format!("{user} (row {own}) cannot use {used} (row {other})"))
        }
        _ if is_back_end && used != "crates/net" => {
            Some(format!("{user} cannot use {used}: like a vendor's, it has only crates/net"))
        }
        _ => None,
    }
}

/// Every breach in the output of `cargo metadata`. Dev-dependencies are exempt.
fn objections(metadata: &Value) -> Result<Vec<String>> {
    let root = metadata["workspace_root"].as_str().context("no workspace_root")?;
    let folder = |path: &Value| {
        let folder = Path::new(path.as_str()?.trim_end_matches("Cargo.toml")).strip_prefix(root);
        folder.ok()?.to_str().map(str::to_owned)
    };
    let mut found = Vec::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let user = folder(&package["manifest_path"]).context("a package outside the workspace")?;
        if place(&user).is_none() {
            found.push(format!("{user} has no row: give it one in {}", file!()));
        }
        let dependencies = package["dependencies"].as_array().context("no dependencies")?;
        let used = dependencies.iter().filter(|dependency| dependency["kind"] != "dev");
        found.extend(used.filter_map(|used| objection(&user, &folder(&used["path"])?)));
    }
    Ok(found)
}

pub(super) fn check() -> Result<()> {
    let query = ["metadata", "--format-version=1", "--no-deps"];
    let metadata = shell::output(shell::cargo().args(query).args(dist::locked()))?;
    let found = objections(&serde_json::from_str(&metadata)?)?;
    ensure!(found.is_empty(), "{}", found.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn verdict(user: &str, used: &str, kind: Option<&str>) -> String {
        let dependencies = json!([{"name": "libc"}, {"path": format!("/w/{used}"), "kind": kind}]);
        let package =
            json!({"manifest_path": format!("/w/{user}/Cargo.toml"), "dependencies": dependencies});
        objections(&json!({"workspace_root": "/w", "packages": [package]})).unwrap().concat()
    }

    #[test]
    fn the_workspace_keeps_to_its_rows() {
        check().unwrap();
    }

    #[test]
    fn dependencies_that_point_up_sideways_or_at_the_simulator_are_refused() {
        for (user, used, reason) in [
            ("crates/graph", "crates/core", "(row 2) cannot use crates/core (row 4)"),
            ("crates/topo", "crates/base", "(row 0) cannot use crates/base (row 0)"),
            ("plugins/socket", "crates/capi", "(row 5) cannot use"),
            ("crates/net-socket", "crates/base", "only crates/net"),
            ("crates/capi", "crates/cuda-sim", "is shipped"),
            ("crates/cli", "crates/cuda-sim-driver", "is shipped"),
        ] {
            assert!(verdict(user, used, None).contains(reason), "{user} using {used}");
            assert!(verdict(user, used, Some("build")).contains(reason), "{user} using {used}");
            assert_eq!(verdict(user, used, Some("dev")), "");
        }
    }

    #[test]
    fn a_new_crate_must_be_given_a_row() {
        assert!(verdict("crates/new", "crates/base", None).contains("crates/new has no row"));
        assert_eq!(verdict("crates/core", "crates/base", None), "");
    }
}
