//! The ways to make a release build. Each is one run of cargo, and another for the IB plugin.

use crate::{dist, shell, tools};
use anyhow::Result;
use std::env::consts::ARCH;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

/// The oldest glibc that portable builds run on.
pub(crate) const GLIBC: &str = "2.28";

const PACKAGERS: &[&str] =
    &["--no-compile", "maturin==1.16.0", "cargo-zigbuild==0.24.1", "ziglang==0.16.0"];

/// By default a build is for this machine, and needs only Rust and a C compiler.
#[derive(Default)]
pub(crate) struct Release {
    /// Where maturin and zig are, if zig is to link for [`GLIBC`].
    packagers: Option<PathBuf>,
    /// Whether the Python package's native module is built as well.
    pub(crate) has_python: bool,
}

impl Release {
    /// For this machine, with the native module.
    pub(crate) fn with_python() -> Self {
        Self { packagers: None, has_python: true }
    }

    /// For any system with [`GLIBC`] or later, with the native module.
    pub(crate) fn portable() -> Result<Self> {
        Ok(Self { packagers: Some(tools::pip("packagers", PACKAGERS)?), has_python: true })
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.packagers.is_some()
    }

    /// `cargo build --release`, without its packages.
    pub(crate) fn cargo(&self) -> Result<Command> {
        let mut command = shell::cargo();
        if let Some(packagers) = &self.packagers {
            command = Command::new(packagers.join("bin/cargo-zigbuild"));
            command.current_dir(shell::root());
            command.args(["zigbuild", "--target", &format!("{}.{GLIBC}", triple())]);
            let cache = tools::cache_dir()?.join("zig");
            command.env("CARGO_ZIGBUILD_ZIG_PATH", packagers.join("ziglang/zig"));
            command.env("CARGO_ZIGBUILD_CACHE_DIR", &cache).env("ZIG_GLOBAL_CACHE_DIR", &cache);
        } else {
            command.arg("build");
        }
        command.arg("--release").args(dist::locked());
        Ok(command)
    }

    /// The flag that makes another of cargo's commands share that one's build scripts.
    pub(crate) fn target(&self) -> Option<String> {
        self.is_portable().then(|| format!("--target={}", triple()))
    }

    /// Where a build puts what it makes.
    pub(crate) fn folder(&self) -> PathBuf {
        let target = if self.is_portable() { triple() } else { String::new() };
        shell::target_dir().join(target).join("release")
    }

    /// Ours, or else the one on `PATH`.
    pub(crate) fn maturin(&self) -> OsString {
        self.packagers.as_ref().map_or("maturin".into(), |folder| folder.join("bin/maturin").into())
    }
}

fn triple() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}
