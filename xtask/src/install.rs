//! `cargo xtask install`: `dist/` under a prefix, without touching any file that is not Ferrule's.

use crate::dist::{self, Links};
use anyhow::{Result, bail, ensure};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask install --prefix ~/opt/ferrule")]
pub(crate) struct Args {
    /// The folder that gets bin, include and lib; each version that is to stay needs its own
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Install dist/ as it is, without building
    #[arg(long)]
    no_build: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let prefix = std::path::absolute(&args.prefix)?;
    ensure!(prefix.is_dir() || !prefix.exists(), "{} is not a folder", prefix.display());
    if !args.no_build {
        dist::build()?;
    }
    let paths = dist::places()?.into_iter().map(|place| prefix.join(place));
    let foreign: Vec<_> = paths.filter(|path| is_foreign(path)).collect();
    if !foreign.is_empty() {
        let list: String = foreign.iter().map(|path| format!("\n  {}", path.display())).collect();
        bail!(
            "nothing was installed, since it would replace files that are not Ferrule's:{list}\n\
             Choose a prefix of its own, such as {}",
            prefix.join(dist::NAME).display()
        );
    }
    dist::copy_to(&prefix, Links::Keep)?;
    eprintln!("installed; to build against it:");
    eprintln!(
        "  PKG_CONFIG_PATH={:?} pkg-config --cflags --libs ferrule",
        prefix.join("lib/pkgconfig")
    );
    Ok(())
}

/// Whether something is at `path` that does not bear our name, as each file of ours does.
fn is_foreign(path: &Path) -> bool {
    let is_ours =
        |bytes: Vec<u8>| bytes.windows(7).any(|word| word.eq_ignore_ascii_case(b"ferrule"));
    path.symlink_metadata().is_ok() && !fs::read(path).is_ok_and(is_ours)
}
