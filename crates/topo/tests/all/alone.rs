//! The crate as a stranger gets it: in a package outside the workspace, from its documentation.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

#[test]
fn the_manuals_examples_run_in_a_crate_that_depends_on_nothing_else() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = fs::read_to_string(here.join("../../docs/topology.md")).unwrap();
    let examples = manual.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next());
    let examples: Vec<String> = examples.map(|code| format!("{{\n{code}}}\n")).collect();
    assert!(!examples.is_empty());

    let folder = tempfile::tempdir().unwrap();
    let write = |file, text: String| fs::write(folder.path().join(file), text).unwrap();
    let result = "Result<(), Box<dyn std::error::Error>>";
    write("main.rs", format!("fn main() -> {result} {{\n{}Ok(())\n}}\n", examples.concat()));
    write(
        "Cargo.toml",
        format!(
            "[package]\nname = 'stranger'\nedition = '2024'\n[[bin]]\nname = 'stranger'\n\
             path = 'main.rs'\n[dependencies]\nferrule-topo = {{ path = {here:?} }}\n\
             [profile.dev]\ndebug = false\n[workspace]\n"
        ),
    );
    // The workspace's versions are the ones that are sure to be on this machine.
    _ = fs::copy(here.join("../../Cargo.lock"), folder.path().join("Cargo.lock"));

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--quiet", "--offline"]).current_dir(folder.path());
    cargo.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("stranger"));
    let (mut child, deadline) = (cargo.spawn().unwrap(), Instant::now() + Duration::from_secs(600));
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
    _ = child.kill();
    assert!(child.wait().unwrap().success());
    let lock = fs::read_to_string(folder.path().join("Cargo.lock")).unwrap();
    assert_eq!(lock.matches("name = \"ferrule").count(), 1, "{lock}");
}
