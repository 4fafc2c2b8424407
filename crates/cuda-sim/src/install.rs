//! Puts the built library under the names of those that it stands in for.
//!
//! `xtask` includes this file too, so that it need not link the simulator.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

const BUILT: &str = "libferrule_cuda_sim.so";
const NAMES: [&str; 8] = [
    "libcuda.so.1",
    "libcuda.so",
    "libnvidia-ml.so.1",
    "libnvidia-ml.so",
    "libcudart.so.13",
    "libcudart.so",
    "libnccl-net-sim.so",
    "libsim-profiler.so",
];

/// Takes the library from the first of cargo's `folders` that has it.
pub(crate) fn environment<'a>(
    folders: impl IntoIterator<Item = &'a Path>,
) -> io::Result<Vec<(&'static str, OsString)>> {
    let mut folders = folders.into_iter().flat_map(|folder| [folder.join("deps"), folder.into()]);
    let absent = || io::Error::other(format!("no {BUILT}: run `cargo build -p ferrule-cuda-sim`"));
    let links = folders.find(|folder| folder.join(BUILT).exists()).ok_or_else(absent)?.join("sim");
    fs::create_dir_all(&links)?;
    for name in NAMES {
        match std::os::unix::fs::symlink(Path::new("..").join(BUILT), links.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    let mut path = links.into_os_string();
    if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        path.push(":");
        path.push(inherited);
    }
    Ok(vec![("LD_LIBRARY_PATH", path)])
}
