//! Building the IB plugin. rdma-sys needs rdma-core's headers, and a libclang that its old bindgen
//! understands.

use crate::debian::{self, Apt};
use crate::release::Release;
use crate::{dist, shell, tools};
use anyhow::{Context, Result};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const PLUGIN: [&str; 2] = ["--package=ferrule-plugin-ib", "--features=ferrule-plugin-ib/verbs"];
/// From 16, clang names anonymous types in a way that makes that bindgen panic.
const CLANG_VERSIONS: RangeInclusive<u32> = 9..=15;

/// Builds the plugin and gives its path, or says why it does not. The feature gets a build of its
/// own, so that nothing else that is shipped can come to link libibverbs.
pub(crate) fn build(release: &Release) -> Result<Option<PathBuf>> {
    if let Some(why) = obstacle() {
        eprintln!("leaving out libnccl-net-ib.so: {why}");
        return Ok(None);
    }
    // Naming the other packages keeps the features, and so the builds, of all that they share with
    // it. `--lib` leaves out the command, which alone would get the feature too.
    run_with_libclang(dist::cargo(release)?.args(PLUGIN).arg("--lib"))?;
    Ok(Some(release.folder().join("libnccl_net_ib.so")))
}

/// Clippy for the code that the workspace's run of it leaves out. The profile is the build's, so
/// that bindgen is compiled once.
pub(crate) fn lint(release: &Release) -> Result<()> {
    let mut clippy = shell::cargo();
    clippy.args(["clippy", "--release"]).args(release.target()).args(PLUGIN).args(dist::locked());
    run_with_libclang(clippy.args(["--", "--deny", "warnings"]))
}

/// Why the plugin is not to be built here.
pub(crate) fn obstacle() -> Option<&'static str> {
    if env::var_os("FERRULE_BUILD_IB").is_some_and(|value| value == "0") {
        return Some("FERRULE_BUILD_IB=0");
    }
    let query = Command::new("pkg-config").args(["--exists", "libibverbs", "librdmacm"]).status();
    (!query.is_ok_and(|status| status.success())).then_some(
        "it needs pkg-config and rdma-core's headers (Debian: libibverbs-dev librdmacm-dev; \
         Red Hat: rdma-core-devel)",
    )
}

fn run_with_libclang(cargo: &mut Command) -> Result<()> {
    if env::var_os("LIBCLANG_PATH").is_some() {
        return shell::run(cargo);
    }
    let library = match find_libclang(Path::new("/")) {
        Some(library) => library,
        None => {
            let folder = install_libclang().context(
                "the IB plugin needs libclang 9 to 15: set LIBCLANG_PATH, or FERRULE_BUILD_IB=0",
            )?;
            let inherited = env::var("LD_LIBRARY_PATH").map(|path| format!(":{path}"));
            cargo.env(
                "LD_LIBRARY_PATH",
                debian::library_path(&folder) + &inherited.unwrap_or_default(),
            );
            find_libclang(&folder).unwrap_or(folder.join("clang/native"))
        }
    };
    // A bare libclang lacks `stddef.h` and the like; the C compiler's will do.
    let headers = shell::output(Command::new("cc").arg("-print-file-name=include"))?;
    let flags = env::var("BINDGEN_EXTRA_CLANG_ARGS").unwrap_or_default();
    cargo.env("BINDGEN_EXTRA_CLANG_ARGS", format!("{flags} -idirafter '{}'", headers.trim()));
    shell::run(cargo.env("LIBCLANG_PATH", library))
}

fn find_libclang(root: &Path) -> Option<PathBuf> {
    let multiarch = format!("usr/lib/{}-linux-gnu", env::consts::ARCH);
    let versioned = CLANG_VERSIONS.map(|version| format!("usr/lib64/llvm{version}/lib"));
    let folders = [multiarch, "usr/lib64".into(), "usr/lib".into()].into_iter().chain(versioned);
    let files = folders.flat_map(|folder| fs::read_dir(root.join(folder))).flatten().flatten();
    // A link's name need not tell the version: `libclang.so.13` is the interface of later ones too.
    let mut files = files.filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
    files.find(|file| is_fit(&file.file_name().to_string_lossy())).map(|file| file.path())
}

fn is_fit(name: &str) -> bool {
    let version = name.strip_prefix("libclang-").or(name.strip_prefix("libclang.so."));
    let major = version.and_then(|version| version.split('.').next()?.parse().ok());
    major.is_some_and(|major| CLANG_VERSIONS.contains(&major))
}

/// Debian's where the system's apt has one, else PyPI's.
fn install_libclang() -> Result<PathBuf> {
    tools::cached("libclang", &["libclang 14"], |folder| {
        let from_debian = Apt::update()
            .and_then(|apt| apt.unpack(&apt.with_missing_dependencies("libclang1-14")?, folder));
        from_debian.or_else(|_| {
            let install = ["-m", "pip", "install", "--quiet", "libclang==14.0.6", "--target"];
            shell::run(Command::new("python3").args(install).arg(folder))
        })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_libclang_before_16_will_do() {
        for name in ["libclang-14.so.14.0.6", "libclang.so.15.0.7", "libclang-10.so.1"] {
            assert!(super::is_fit(name), "{name}");
        }
        for name in ["libclang-19.so.19", "libclang.so.17.0.6", "libclang-cpp.so.14", "libc.so.6"] {
            assert!(!super::is_fit(name), "{name}");
        }
    }
}
