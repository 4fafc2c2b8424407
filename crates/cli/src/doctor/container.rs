//! What a container, or any control group, holds back.

use super::report::{Area, Host};
use super::system::{System, bytes, field, read};
use std::path::{Path, PathBuf};

const ENOUGH_MEMORY: u64 = 2 << 30;
const ENOUGH_TASKS: u64 = 1024;
const ENOUGH_SHM: u64 = 1 << 30;

pub(super) fn examine(system: &System, host: &mut Host) {
    let notes = &mut host.on(Area::Container);
    let number = |file: PathBuf| read(file)?.parse::<u64>().ok();
    let least = |controller, files: &[&str]| {
        let folders = groups(system, controller);
        folders.iter().flat_map(|it| files.iter().filter_map(|file| number(it.join(file)))).min()
    };

    let quotas = groups(system, "cpu").into_iter().filter_map(|folder| cpu_quota(&folder));
    if let Some((quota, cores)) = quotas.reduce(f64::min).zip(allowed_cores(system))
        && quota < cores as f64
    {
        notes.warning(
            format!("a quota gives {quota:.1} cores' time on {cores} cores: ranks that poll use it up, and are then stopped together"),
            "give whole cores instead: `--cpuset-cpus`, or Kubernetes' static CPU policy; or run no \
             more polling threads than the quota",
        );
    }
    // The first version writes "no limit" as a huge number.
    match least("memory", &["memory.max", "memory.limit_in_bytes"]).filter(|&it| it < 1 << 60) {
        Some(limit) if limit < ENOUGH_MEMORY => notes.warning(
            format!(
                "memory is limited to {}, which connections' buffers count against",
                bytes(limit)
            ),
            "raise the limit (`--memory`), or lower NCCL_BUFFSIZE",
        ),
        Some(limit) => notes.ok(format!("memory is limited to {}", bytes(limit))),
        None => {}
    }
    if let Some(limit) = least("pids", &["pids.max"]).filter(|&limit| limit < ENOUGH_TASKS) {
        let summary = format!("processes and threads are limited to {limit} in all");
        notes.warning(summary, "raise the limit (`--pids-limit`, TasksMax)");
    }
    if let Some(size) = shm_size(system).filter(|&size| size < ENOUGH_SHM) {
        notes.note(
            format!(
                "/dev/shm holds {}; Ferrule does not use it, but data loaders and MPI do",
                bytes(size)
            ),
            "start the container with `--shm-size 1g` or more",
        );
    }
    notes.else_ok("no limit on CPU time, memory or tasks is in the way");
}

/// Our control group's folder for a controller and those above it, in either version's layout.
fn groups(system: &System, controller: &str) -> Vec<PathBuf> {
    let memberships = system.read("proc/self/cgroup").unwrap_or_default();
    let mut folders = Vec::new();
    for line in memberships.lines() {
        if let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..]
            && (controllers.is_empty() || controllers.split(',').any(|it| it == controller))
        {
            // A container sees its own group as the top, whatever the path says.
            let top = system.path("sys/fs/cgroup").join(controllers);
            folders
                .extend(Path::new(path.trim_start_matches('/')).ancestors().map(|it| top.join(it)));
        }
    }
    folders
}

/// In cores.
fn cpu_quota(folder: &Path) -> Option<f64> {
    let file = |name| read(folder.join(name));
    let first_version = || Some(file("cpu.cfs_quota_us")? + " " + &file("cpu.cfs_period_us")?);
    let text = file("cpu.max").or_else(first_version)?;
    let (time, period) = text.split_once(' ')?;
    Some(time.parse::<f64>().ok()? / period.parse::<f64>().ok()?).filter(|&quota| quota > 0.0)
}

fn allowed_cores(system: &System) -> Option<u32> {
    let status = system.read("proc/self/status")?;
    let digits = field(&status, "Cpus_allowed")?.chars().filter_map(|digit| digit.to_digit(16));
    Some(digits.map(u32::count_ones).sum())
}

fn shm_size(system: &System) -> Option<u64> {
    let mounts = system.read("proc/self/mounts")?;
    let mount = mounts.lines().rfind(|line| line.split(' ').nth(1) == Some("/dev/shm"))?;
    let size = mount.split([' ', ',']).find_map(|option| option.strip_prefix("size="))?;
    size.strip_suffix('k')?.parse::<u64>().ok()?.checked_mul(1024)
}
