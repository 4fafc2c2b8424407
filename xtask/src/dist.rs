//! `cargo xtask dist`: the release build, laid out as it is installed.

use crate::release::Release;
use crate::{ptx, shell, verbs};
use anyhow::{Context, Result};
use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

#[derive(clap::Args)]
pub(crate) struct Args {}

/// Each shipped package, the file that cargo makes of it, and its place in `dist/`.
const BUILT: &[(&str, &str, &str)] = &[
    ("ferrule-capi", "libnccl.so", "lib/libnccl.so.2"),
    ("ferrule-cli", "ferrule", "bin/ferrule"),
    ("ferrule-plugin-sharp", "libnccl_net_sharp.so", "lib/libnccl-net-sharp.so"),
    ("ferrule-plugin-socket", "libnccl_net_socket.so", "lib/libnccl-net-socket.so"),
];

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What packages call their folder.
pub(crate) const NAME: &str = concat!("ferrule-", env!("CARGO_PKG_VERSION"));
/// The parts of `dist/` that are installed.
const FOLDERS: [&str; 3] = ["bin", "include", "lib"];

/// `nccl.pc` has the version of NCCL's API, which is what build scripts test. `ferrule.pc` has our
/// own, and makes a program load this very library, whatever other libnccl the system has.
pub(crate) fn pkg_config(name: &str, prefix: &str) -> String {
    let (version, run_path) =
        if name == "nccl" { ("2.32.7", "") } else { (VERSION, " -Wl,-rpath,${libdir}") };
    format!(
        "prefix={prefix}\nlibdir=${{prefix}}/lib\nincludedir=${{prefix}}/include\n\n\
         Name: {name}\n\
         Description: Ferrule, a collective communication library with NCCL's API\n\
         Version: {version}\n\
         Libs: -L${{libdir}}{run_path} -lnccl\n\
         Cflags: -I${{includedir}}\n"
    )
}

pub(crate) fn run(_: Args) -> Result<()> {
    eprintln!("built {}", build()?.display());
    Ok(())
}

/// [`build_as`], for this machine.
pub(crate) fn build() -> Result<PathBuf> {
    build_as(&Release::default())
}

/// The command that compiles all that is shipped.
pub(crate) fn cargo(release: &Release) -> Result<Command> {
    let mut cargo = release.cargo()?;
    for (package, ..) in BUILT {
        cargo.args(["--package", package]);
    }
    cargo.args(release.has_python.then_some("--package=ferrule-python"));
    Ok(cargo)
}

/// Brings `dist/` up to date and returns its path. Only `bin`, `include` and `lib` are touched.
pub(crate) fn build_as(release: &Release) -> Result<PathBuf> {
    shell::run(&mut cargo(release)?)?;

    let mut tree = Tree { root: shell::root().join("dist"), written: HashSet::new() };
    for (_, file, place) in BUILT {
        tree.copy(&release.folder().join(file), place, 0o755)?;
    }
    if let Some(plugin) = verbs::build(release)? {
        tree.copy(&plugin, "lib/libnccl-net-ib.so", 0o755)?;
    }
    for cubin in ptx::cubins()? {
        let name = cubin.file_name().unwrap_or_default().display();
        tree.copy(&cubin, format!("lib/ferrule/{name}"), 0o644)?;
    }
    for header in ["nccl.h", "nccl_properties.h", "ferrule.h"] {
        let place = format!("include/{header}");
        tree.copy(&shell::root().join(&place), &place, 0o644)?;
    }
    for name in ["nccl", "ferrule"] {
        // Relative to its own place, so that the tree can be moved.
        let text = pkg_config(name, "${pcfiledir}/../..");
        tree.write(format!("lib/pkgconfig/{name}.pc"), text.as_bytes(), 0o644)?;
    }
    for name in ["FerruleConfig.cmake", "FerruleConfigVersion.cmake"] {
        let text = fs::read_to_string(shell::root().join("xtask/cmake").join(name))?;
        let text = text.replace("@VERSION@", VERSION);
        tree.write(format!("lib/cmake/Ferrule/{name}"), text.as_bytes(), 0o644)?;
    }
    tree.link("lib/libnccl.so", "libnccl.so.2")?;
    for folder in FOLDERS {
        tree.prune(&tree.root.join(folder))?;
    }
    Ok(tree.root)
}

/// The files and links of `dist/` that are installed, relative to it.
pub(crate) fn places() -> Result<Vec<PathBuf>> {
    let dist = shell::root().join("dist");
    let (mut folders, mut places) = (FOLDERS.map(PathBuf::from).to_vec(), Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(dist.join(&folder)).context("dist/ has not been built")? {
            let entry = entry?;
            let list = if entry.file_type()?.is_dir() { &mut folders } else { &mut places };
            list.push(folder.join(entry.file_name()));
        }
    }
    places.sort();
    Ok(places)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Links {
    Keep,
    Follow,
}

/// Copies the [`places`] to under `prefix`.
pub(crate) fn copy_to(prefix: &Path, links: Links) -> Result<()> {
    let mut tree = Tree { root: prefix.into(), written: HashSet::new() };
    for place in places()? {
        let source = shell::root().join("dist").join(&place);
        match fs::read_link(&source) {
            Ok(target) if links == Links::Keep => tree.link(place, target)?,
            _ => tree.copy(&source, place, fs::metadata(&source)?.permissions().mode())?,
        }
    }
    Ok(())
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
    fn copy(&mut self, source: &Path, place: impl AsRef<Path>, mode: u32) -> Result<()> {
        let contents = fs::read(source).with_context(|| format!("reading {}", source.display()))?;
        self.write(place, &contents, mode)
    }

    fn write(&mut self, place: impl AsRef<Path>, contents: &[u8], mode: u32) -> Result<()> {
        let place = place.as_ref();
        let is_current = fs::read(self.root.join(place)).is_ok_and(|old| old == contents);
        self.replace(place, is_current, |draft| {
            fs::write(draft, contents)?;
            fs::set_permissions(draft, Permissions::from_mode(mode))
        })
    }

    fn link(&mut self, place: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        let (place, target) = (place.as_ref(), target.as_ref());
        let is_current = fs::read_link(self.root.join(place)).is_ok_and(|old| old == target);
        self.replace(place, is_current, |draft| symlink(target, draft))
    }

    /// Renames a draft into place: writing over a mapped library would crash its users.
    fn replace(
        &mut self,
        place: &Path,
        is_current: bool,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let path = self.root.join(place);
        if !is_current {
            let draft = path.with_file_name(format!(".draft-{}", std::process::id()));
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
