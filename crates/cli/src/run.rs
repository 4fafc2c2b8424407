//! `ferrule run`: any program, on our libnccl in place of NVIDIA's.

use anyhow::{Context, Result, ensure};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const SONAME: &str = "libnccl.so.2";

/// Run a program, and all that it starts, on Ferrule's libnccl in place of NVIDIA's
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferrule run -- torchrun --nproc-per-node 8 train.py")]
pub(crate) struct Args {
    /// Ferrule's libnccl.so.2 [default: the one in the lib beside this command's bin]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let library = find(args.library)?;
    let folder = library.parent().expect("the path is absolute");
    let has = |marks: &[u8]| library.as_os_str().as_bytes().iter().any(|byte| marks.contains(byte));
    ensure!(!has(b":;"), "the loader cannot take {}: it has a `:` or a `;`", library.display());
    // LD_PRELOAD splits at spaces, but LD_LIBRARY_PATH does not.
    let mut preloads = vec![if has(b" ") { SONAME.as_ref() } else { library.as_os_str() }];

    let present = env::var_os("LD_PRELOAD").unwrap_or_default();
    for entry in present.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes) {
        let name = Path::new(entry).file_name().unwrap_or_default();
        if !name.as_bytes().starts_with(b"libnccl.so") {
            preloads.extend((!entry.is_empty()).then_some(entry));
        } else if entry != preloads[0] {
            let (theirs, ours) = (entry.display(), library.display());
            eprintln!("ferrule: LD_PRELOAD already loads an NCCL, {theirs}; using {ours} instead");
        }
    }

    // For programs that open `libnccl.so`, which is not the name that a preloaded library goes by.
    let search = env::var_os("LD_LIBRARY_PATH").filter(|paths| !paths.is_empty());
    let search: Vec<_> = [folder.as_os_str()].into_iter().chain(search.as_deref()).collect();

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env("LD_PRELOAD", preloads.join(":".as_ref()));
    command.env("LD_LIBRARY_PATH", search.join(":".as_ref()));
    if env::var_os("VLLM_NCCL_SO_PATH").is_some() {
        command.env("VLLM_NCCL_SO_PATH", &library);
    }
    Err(command.exec()).with_context(|| format!("cannot start {}", args.command[0].display()))
}

/// The library's absolute path. The loader would go on without one that it cannot load, and the
/// program would then run on NVIDIA's.
fn find(given: Option<PathBuf>) -> Result<PathBuf> {
    let beside = || Some(crate::library_folder()?.join(SONAME));
    let path = given.or_else(beside).context("cannot tell where this command is installed")?;
    let contents = std::fs::read(&path).with_context(|| {
        format!(
            "`run` needs Ferrule's library, which `cargo install` leaves out: install the wheel or \
             a package, or give --library; cannot read {}",
            path.display()
        )
    })?;
    let mark = b"ferruleGetVersionString";
    ensure!(
        contents.starts_with(b"\x7fELF") && contents.windows(mark.len()).any(|word| word == mark),
        "{} is not Ferrule's libnccl",
        path.display()
    );
    Ok(path.canonicalize()?)
}
