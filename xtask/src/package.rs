//! `cargo xtask package`: the tarball and the .deb. Each holds one folder, named for the version,
//! so it meets neither NVIDIA's files nor another version's.

use crate::dist::{self, Links, NAME, VERSION};
use crate::release::{GLIBC, Release};
use crate::shell;
use anyhow::Result;
use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> Result<()> {
    build(&Release::portable()?)?.iter().for_each(|package| println!("{}", package.display()));
    Ok(())
}

/// Leaves the tarball and the .deb in `dist/packages/`, and returns their paths.
pub(crate) fn build(release: &Release) -> Result<[PathBuf; 2]> {
    let packages = shell::empty_folder(dist::build_as(release)?.join("packages"))?;
    let work = shell::empty_folder(shell::target_dir().join("packaging"))?;
    let prefix = work.join("data/opt").join(NAME);
    dist::copy_to(&prefix, Links::Keep)?;
    let documents = shell::empty_folder(prefix.join("share/doc/ferrule"))?;
    let mut copy = Command::new("cp");
    shell::run(copy.current_dir(shell::root()).args(["-r", "LICENSE", "examples"]).arg(documents))?;

    let tarball = packages.join(format!("{NAME}-linux-{ARCH}.tar.gz"));
    tar(&tarball, &work.join("data/opt"), NAME)?;
    Ok([tarball, deb(&work, &packages)?])
}

/// Made with tar and ar, so that any system can. `work/data` holds its files.
fn deb(work: &Path, packages: &Path) -> Result<PathBuf> {
    let architecture = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let prefix = format!("/opt/{NAME}");
    // Reached through a link, the usual file would not know where it is.
    let anchored = format!("{prefix}/share/ferrule.pc");
    fs::write(work.join("data").join(&anchored[1..]), dist::pkg_config("ferrule", &prefix))?;

    let control = shell::empty_folder(work.join("control"))?;
    let fields = format!(
        "Package: {NAME}\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Maintainer: The Ferrule project\nSection: libs\nPriority: optional\n\
         Depends: libc6 (>= {GLIBC})\nSuggests: libibverbs1\nProvides: ferrule (= {VERSION})\n\
         Description: collective communication library with NCCL's API\n \
         The library, its plugins, headers and the ferrule command, in {prefix}.\n"
    );
    fs::write(control.join("control"), fields)?;
    // The newest version that is installed is the one on PATH and in pkg-config's path.
    let numbers = VERSION.split(['.', '-']).take(3).map(|part| part.parse().unwrap_or(0));
    let priority = numbers.fold(0u32, |priority, number| priority * 1000 + number);
    let postinst = format!(
        "#!/bin/sh\nset -e\nmkdir -p \"$DPKG_ROOT/usr/share/pkgconfig\"\n\
         update-alternatives --install /usr/bin/ferrule ferrule {prefix}/bin/ferrule {priority} \
         --slave /usr/share/pkgconfig/ferrule.pc ferrule.pc {anchored}\n"
    );
    shell::write_program(&control.join("postinst"), &postinst)?;
    let prerm = format!("#!/bin/sh\nupdate-alternatives --remove ferrule {prefix}/bin/ferrule\n");
    shell::write_program(&control.join("prerm"), &prerm)?;

    fs::write(work.join("debian-binary"), "2.0\n")?;
    tar(&work.join("control.tar.gz"), &control, ".")?;
    tar(&work.join("data.tar.gz"), &work.join("data"), ".")?;
    let deb = packages.join(format!("{NAME}_{VERSION}_{architecture}.deb"));
    let members = ["debian-binary", "control.tar.gz", "data.tar.gz"];
    shell::run(Command::new("ar").current_dir(work).arg("rcD").arg(&deb).args(members))?;
    Ok(deb)
}

fn tar(archive: &Path, folder: &Path, member: &str) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--format=gnu", "--sort=name", "--owner=root:0", "--group=root:0"]);
    tar.args(["--mode=go=rX", "--exclude=__pycache__", "-czf"]).arg(archive);
    shell::run(tar.arg("-C").arg(folder).arg(member))
}
