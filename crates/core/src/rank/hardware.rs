//! What a rank runs on.

use super::RankState;
use crate::Result;
use ferrule_base::stable_hash;
use ferrule_topo::HostCpu;
use ferrule_transport::Network;
use ferrule_transport::process::{PerProcess, lock};
use std::sync::Mutex;

type Mask = [u64; 64];

/// The last processor that was probed, with the affinity mask that it was probed under.
static PROBED: PerProcess<Mutex<Option<(Mask, Processor)>>> = PerProcess::new();

/// The processor as the calling thread may use it.
#[derive(Clone)]
pub(super) struct Processor {
    pub cpu: HostCpu,
    /// Equal under one kernel.
    pub kernel: u64,
}

impl Processor {
    /// Probing reads dozens of files, which would be most of a split's time.
    pub(super) fn current() -> Self {
        let mut mask: Mask = [0; 64];
        // SAFETY: the kernel writes no more than the mask's size.
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
        let mut probed = lock(PROBED.get());
        probed.take_if(|(before, _)| *before != mask);
        let probe = || {
            let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
            (mask, Self { cpu: HostCpu::probe(), kernel: stable_hash(&boot) })
        };
        probed.get_or_insert_with(probe).1.clone()
    }
}

/// What limits a rank's speed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hardware {
    /// Equal for ranks on one host.
    pub host: u64,
    /// The stated Mbit/s of its fastest network devices together; 0 if there is no other host.
    pub network_megabits: u64,
    /// On GPUs, the GB/s of the planned rings inside a host.
    pub ring_bandwidth: Option<f64>,
}

impl RankState {
    pub(crate) fn hardware(&self) -> Result<Hardware> {
        let member = self.membership()?;
        let (members, mut network_megabits) = (member.mailbox.members(), 0);
        let host = members[member.rank.index()].host;
        if members.iter().any(|other| other.host != host) {
            let devices = Network::new(&self.settings).get()?.devices().iter();
            let speeds =
                devices.map(|device| self.settings.net_speed.unwrap_or(device.speed_mbps.into()));
            let fastest = speeds.clone().max();
            network_megabits = speeds.filter(|&speed| Some(speed) == fastest).sum();
        }
        let ring_bandwidth =
            (!self.is_host()).then(|| member.model.machine().inside.bandwidth.into());
        Ok(Hardware { host, network_megabits, ring_bandwidth })
    }
}
