//! Which GPU and which CPUs each rank gets.

use super::args::MAX_RANKS;
use super::crew::Team;
use anyhow::{Result, ensure};
use ferrule_base::settings::{DeviceKind, Settings};
use ferrule_cuda::Driver;
use ferrule_topo::HostCpu;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

pub(super) struct Placement {
    /// The number of all ranks, and those that this process starts.
    pub size: u32,
    pub ours: Range<u32>,
    /// The number of ranks on this host, and how many of them come before ours.
    pub on_this_host: u32,
    before_ours: u32,
    /// The CPUs near each GPU. Empty for host ranks.
    pub gpus: Vec<Vec<usize>>,
    /// The hardware threads that we may use, by core.
    cores: Vec<Vec<usize>>,
}

impl Placement {
    /// For so many `ranks` from each of the team's processes.
    pub(super) fn new(team: &Team, ranks: Option<u32>) -> Result<Self> {
        let settings = ferrule::raw::load_settings()?;
        let cpu = HostCpu::probe();
        let mut cores = BTreeMap::<_, Vec<_>>::new();
        for number in cpu.allowed.iter().map(|&number| number as usize) {
            let file = format!("/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list");
            cores.entry(cpu_list(&file).first().map_or(number, |&n| n)).or_default().push(number);
        }

        let mut gpus = Vec::new();
        if settings.device != DeviceKind::Host
            && let Some(driver) = Driver::load(settings.cuda_driver.as_deref().map(Path::new))?
        {
            for ordinal in 0..driver.device_count()? {
                let bus_id = driver.device(ordinal)?.properties()?.bus_id;
                let mut near = cpu_list(&format!("/sys/bus/pci/devices/{bus_id}/local_cpulist"));
                near.retain(|&number| cpu.allowed.contains(&(number as u32)));
                gpus.push(near);
            }
        }
        ensure!(
            settings.device != DeviceKind::Cuda || !gpus.is_empty(),
            "FERRULE_DEVICE=cuda, but there is no NVIDIA driver or device"
        );
        let natural = if gpus.is_empty() { cores.len().min(cpu.cores()) } else { gpus.len() };
        let natural = if team.is_launched() { 1 } else { (natural as u32).clamp(2, MAX_RANKS) };
        let (count, host) = (ranks.unwrap_or(natural), host_name(&settings));
        let all = team.pool((host.clone(), count))?;
        let earlier = &all[..team.number()];
        let sum = |processes: &[(String, u32)], is_anywhere: bool| -> u32 {
            processes.iter().filter(|each| is_anywhere || each.0 == host).map(|each| each.1).sum()
        };
        Ok(Self {
            size: sum(&all, true),
            ours: sum(earlier, true)..sum(earlier, true) + count,
            on_this_host: sum(&all, false),
            before_ours: sum(earlier, false),
            gpus,
            // A launcher binds its processes to cores as it has been told to.
            cores: cores.into_values().filter(|_| !team.is_launched()).collect(),
        })
    }

    /// Where ranks outnumber GPUs, neighbours share one.
    pub(super) fn gpu(&self, rank: u32) -> Option<u32> {
        let gpus = self.gpus.len() as u32;
        let place = rank - self.ours.start + self.before_ours;
        (gpus > 0).then(|| place * gpus.min(self.on_this_host) / self.on_this_host)
    }

    /// Those near its GPU; else a core, or a hardware thread, if each rank can have its own.
    pub(super) fn cpus(&self, rank: u32) -> Vec<usize> {
        let (index, ranks, threads) = (rank as usize, self.size as usize, self.cores.concat());
        match self.gpu(rank) {
            Some(gpu) => self.gpus[gpu as usize].clone(),
            None if ranks <= self.cores.len() => self.cores[index].clone(),
            None if ranks <= threads.len() => vec![threads[index]],
            None => Vec::new(),
        }
    }
}

/// This host's name, as the library's messages give it.
pub(super) fn host_name(settings: &Settings) -> String {
    settings.host_id.clone().unwrap_or_else(ferrule_base::log::host_name)
}

/// The numbers in a file that reads as `0-3,8`; none if it cannot be read.
fn cpu_list(file: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let text = std::fs::read_to_string(file).unwrap_or_default();
    text.trim().split(',').filter_map(range).flatten().map(usize::from).collect()
}

/// Confines this thread, and those that it starts, to `cpus`. Whether it did.
pub(super) fn pin(cpus: &[usize]) -> bool {
    let bits = libc::c_ulong::BITS as usize;
    let Some(last) = cpus.iter().max() else { return false };
    let mut mask: Vec<libc::c_ulong> = vec![0; last / bits + 1];
    cpus.iter().for_each(|cpu| mask[cpu / bits] |= 1 << (cpu % bits));
    // SAFETY: the kernel reads no more than the mask's size.
    unsafe { libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alone(size: u32) -> Placement {
        Placement {
            size,
            ours: 0..size,
            on_this_host: size,
            before_ours: 0,
            gpus: vec![],
            cores: vec![],
        }
    }

    #[test]
    fn ranks_get_cores_then_threads_then_no_pinning() {
        let cpus = |ranks| {
            let placement = Placement { cores: vec![vec![0, 2], vec![1, 3]], ..alone(ranks) };
            (0..ranks).map(|rank| placement.cpus(rank)).collect::<Vec<_>>()
        };
        assert_eq!(cpus(2), [[0, 2], [1, 3]]);
        assert_eq!(cpus(4), [[0], [2], [1], [3]]);
        assert!(cpus(5).concat().is_empty());
    }

    #[test]
    fn ranks_spread_over_the_gpus() {
        let gpus = |ranks| {
            let placement = Placement { gpus: vec![vec![]; 3], ..alone(ranks) };
            (0..ranks).filter_map(|rank| placement.gpu(rank)).collect::<Vec<_>>()
        };
        assert_eq!(gpus(2), [0, 1]);
        assert_eq!(gpus(6), [0, 0, 1, 1, 2, 2]);
        let launched = Placement {
            ours: 13..14,
            on_this_host: 8,
            before_ours: 5,
            gpus: vec![vec![]; 8],
            ..alone(16)
        };
        assert_eq!(launched.gpu(13), Some(5));
    }
}
