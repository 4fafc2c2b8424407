//! What work on the CPU needs to know: the cores that it may use, and their caches.

use std::path::Path;

use super::sysfs::{field, names, read};

/// The processor as the calling thread may use it.
///
/// ```
/// let cpu = ferrule_topo::HostCpu::probe();
/// assert!(cpu.cores() >= 1);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HostCpu {
    /// The logical CPUs in the thread's affinity mask; empty if `/proc` does not say.
    pub allowed: Vec<u32>,
    /// How many cores' worth of time the tightest cgroup limit grants, if there is one.
    pub quota: Option<f64>,
    /// The size of one level 2 cache.
    pub l2_bytes: Option<usize>,
    /// The size of one cache of the last level.
    pub last_level_bytes: Option<usize>,
    /// How many logical CPUs share that cache.
    pub last_level_cpus: Option<usize>,
}

impl HostCpu {
    /// Reads `/sys` and `/proc`.
    pub fn probe() -> Self {
        Self::probe_at(Path::new("/"))
    }

    /// Reads `sys` and `proc` in this folder.
    pub fn probe_at(root: &Path) -> Self {
        let own = |file| {
            let read = |whose| read(root.join("proc").join(whose).join(file));
            read("thread-self").or_else(|| read("self")).unwrap_or_default()
        };
        let allowed = field(&own("status"), "Cpus_allowed_list").map(cpu_list).unwrap_or_default();
        let first = allowed.first().unwrap_or(&0);
        let caches = caches(&root.join(format!("sys/devices/system/cpu/cpu{first}/cache")));
        let last = caches.iter().max_by_key(|cache| (cache.level, cache.bytes));
        Self {
            quota: quota(&root.join("sys/fs/cgroup"), &own("cgroup")),
            l2_bytes: caches.iter().find(|cache| cache.level == 2).map(|cache| cache.bytes),
            last_level_bytes: last.map(|cache| cache.bytes),
            last_level_cpus: last.and_then(|cache| cache.cpus),
            allowed,
        }
    }

    /// How many threads can run all the time, given both affinity and quota; at least one.
    pub fn cores(&self) -> usize {
        let allowed = match self.allowed.len() {
            0 => std::thread::available_parallelism().map_or(1, Into::into),
            count => count,
        };
        allowed.min(self.quota.map_or(usize::MAX, |quota| quota as usize)).max(1)
    }
}

/// Reads a list such as `0-3,8`.
fn cpu_list(text: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().map(u32::from).collect()
}

struct Cache {
    level: u32,
    bytes: usize,
    cpus: Option<usize>,
}

/// The caches that hold data.
fn caches(folder: &Path) -> Vec<Cache> {
    let cache = |name: &String| {
        let read = |file| read(folder.join(name).join(file));
        read("type").filter(|kind| kind != "Instruction")?;
        let size = read("size")?;
        let shift = [('K', 10), ('M', 20)].into_iter().find(|&(unit, _)| size.ends_with(unit));
        let count: usize = size.trim_end_matches(['K', 'M']).parse().ok()?;
        let bytes = count.checked_mul(1 << shift.map_or(0, |(_, shift)| shift))?;
        let cpus = read("shared_cpu_list").map(|list| cpu_list(&list).len());
        let (level, cpus) = (read("level")?.parse().ok()?, cpus.filter(|&cpus| cpus > 0));
        (bytes > 0).then_some(Cache { level, bytes, cpus })
    };
    names(folder).iter().filter_map(cache).collect()
}

/// The least quota of our cgroups and all above them. In a container the mount's top is our own.
fn quota(mount: &Path, memberships: &str) -> Option<f64> {
    let ratio = |time: &str, period: &str| {
        let ratio = time.parse::<f64>().ok()? / period.parse::<f64>().ok()?;
        (ratio > 0.0).then_some(ratio)
    };
    let mut quotas = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            if controllers.is_empty() {
                let limit = read(mount.join(group).join("cpu.max")).unwrap_or_default();
                quotas.extend(limit.split_once(' ').and_then(|(time, period)| ratio(time, period)));
            } else if controllers.split(',').any(|name| name == "cpu") {
                let read = |file| read(mount.join("cpu").join(group).join(file));
                let limit = read("cpu.cfs_quota_us").zip(read("cpu.cfs_period_us"));
                quotas.extend(limit.and_then(|(time, period)| ratio(&time, &period)));
            }
        }
    }
    quotas.into_iter().reduce(f64::min)
}
