//! `cargo xtask dist`: the release build, laid out as it is installed.

use crate::shell;
use anyhow::{Context, Result};
use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

#[derive(clap::Args)]
pub(crate) struct Args {}

/// Each shipped package, the file that cargo makes of it, and its place in `dist/`.
const BUILT: &[(&str, &str, &str)] = &[
    ("ferrule-capi", "libnccl.so", "lib/libnccl.so.2"),
    ("ferrule-cli", "ferrule", "bin/ferrule"),
    ("ferrule-plugin-socket", "libnccl_net_socket.so", "lib/libnccl-net-socket.so"),
];

/// Relative to its own place, so that `dist/` can be moved. The version is that of NCCL's API,
/// which is what build scripts test.
const PKG_CONFIG: &str = "\
prefix=${pcfiledir}/../..
libdir=${prefix}/lib
includedir=${prefix}/include

Name: nccl
Description: Ferrule, a collective communication library with NCCL's API
Version: 2.32.7
Libs: -L${libdir} -lnccl
Cflags: -I${includedir}
";

pub(crate) fn run(_: Args) -> Result<()> {
    eprintln!("built {}", build()?.display());
    Ok(())
}

/// Brings `dist/` up to date and returns its path. Only `bin`, `include` and `lib` are touched.
pub(crate) fn build() -> Result<PathBuf> {
    let mut cargo = shell::cargo();
    cargo.args(["build", "--release"]).args(locked());
    for (package, ..) in BUILT {
        cargo.args(["--package", package]);
    }
    shell::run(&mut cargo)?;

    let mut tree = Tree { root: shell::root().join("dist"), written: HashSet::new() };
    for (_, file, place) in BUILT {
        tree.copy(&shell::target_dir().join("release").join(file), place, 0o755)?;
    }
    for header in ["nccl.h", "nccl_properties.h", "ferrule.h"] {
        let place = format!("include/{header}");
        tree.copy(&shell::root().join(&place), &place, 0o644)?;
    }
    tree.write("lib/pkgconfig/nccl.pc", PKG_CONFIG.as_bytes(), 0o644)?;
    tree.link("lib/libnccl.so", "libnccl.so.2")?;
    for folder in ["bin", "include", "lib"] {
        tree.prune(&tree.root.join(folder))?;
    }
    Ok(tree.root)
}

pub(crate) fn in_ci() -> bool {
    env::var_os("CI").is_some_and(|value| !value.is_empty())
}

/// In CI, a Cargo.lock that is out of date is an error.
pub(crate) fn locked() -> Option<&'static str> {
    in_ci().then_some("--locked")
}

/// A folder that is updated file by file, since programs may be running from it.
struct Tree {
    root: PathBuf,
    written: HashSet<PathBuf>,
}

impl Tree {
    fn copy(&mut self, source: &Path, place: &str, mode: u32) -> Result<()> {
        let contents = fs::read(source).with_context(|| format!("reading {}", source.display()))?;
        self.write(place, &contents, mode)
    }

    fn write(&mut self, place: &str, contents: &[u8], mode: u32) -> Result<()> {
        let is_current = fs::read(self.root.join(place)).is_ok_and(|old| old == contents);
        self.replace(place, is_current, |draft| {
            fs::write(draft, contents)?;
            fs::set_permissions(draft, Permissions::from_mode(mode))
        })
    }

    fn link(&mut self, place: &str, target: &str) -> Result<()> {
        let is_current =
            fs::read_link(self.root.join(place)).is_ok_and(|old| old == Path::new(target));
        self.replace(place, is_current, |draft| symlink(target, draft))
    }

    /// Renames a draft into place: writing over a mapped library would crash its users.
    fn replace(
        &mut self,
        place: &str,
        is_current: bool,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let path = self.root.join(place);
        if !is_current {
            let draft = self.root.join(format!(".draft-{}", std::process::id()));
            fs::create_dir_all(path.parent().expect("a place has a folder"))
                .and_then(|()| make(&draft))
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("writing {}", path.display()))?;
        }
        self.written.extend(path.ancestors().map(Path::to_owned));
        Ok(())
    }

    /// Removes what this build did not write.
    fn prune(&self, path: &Path) -> io::Result<()> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
        match (self.written.contains(path), metadata.is_dir()) {
            (true, true) => fs::read_dir(path)?.try_for_each(|entry| self.prune(&entry?.path())),
            (true, false) => Ok(()),
            (false, true) => fs::remove_dir_all(path),
            (false, false) => fs::remove_file(path),
        }
    }
}
