//! The GPUs that are simulated, and the links between them.

use crate::error::{Result, ensure};
use crate::settings::Settings;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BusId {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

pub(crate) struct Gpu {
    pub sm: u32,
    pub bus_id: BusId,
}

pub(crate) struct Machine {
    pub gpus: Vec<Gpu>,
}

impl Machine {
    pub(crate) fn new(settings: &Settings) -> Result<Machine> {
        ensure!(settings.topology.is_none(), NOT_SUPPORTED, "topology files are not read yet");
        let gpu = |index| Gpu { sm: 90, bus_id: BusId { domain: 0, bus: 0xa0 + index, device: 0 } };
        Ok(Machine { gpus: (0..settings.gpus.unwrap_or(2) as u32).map(gpu).collect() })
    }

    pub(crate) fn can_access_peer(&self, from: usize, to: usize) -> bool {
        from != to
    }

    /// The GPUs that `CUDA_VISIBLE_DEVICES` names, up to its first bad entry.
    pub(crate) fn visible(&self, list: Option<&str>) -> Result<Vec<usize>> {
        let all = 0..self.gpus.len();
        let Some(list) = list else { return Ok(all.collect()) };
        let find = |entry: &str| {
            if !entry.starts_with("GPU-") {
                return entry.parse().ok().filter(|index| all.contains(index));
            }
            let mut matches = all.clone().filter(|&i| self.gpus[i].uuid_text().starts_with(entry));
            matches.next().filter(|_| matches.next().is_none())
        };
        let visible: Vec<usize> = list.split(',').map(str::trim).map_while(find).collect();
        let is_distinct = (1..visible.len()).all(|i| !visible[..i].contains(&visible[i]));
        ensure!(is_distinct, INVALID_DEVICE, "CUDA_VISIBLE_DEVICES={list} names a GPU twice");
        Ok(visible)
    }
}

impl Gpu {
    pub(crate) fn name(&self) -> String {
        format!("Simulated sm_{} GPU", self.sm)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        match self.sm {
            ..80 => 80,
            80..90 => 108,
            90..100 => 132,
            _ => 148,
        }
    }

    /// The most shared memory that a block can opt in to.
    pub(crate) fn shared_bytes(&self) -> usize {
        1024 * match self.sm {
            ..80 => 96,
            80 => 163,
            81..90 => 99,
            _ => 227,
        }
    }

    pub(crate) fn uuid(&self) -> [u8; 16] {
        let (BusId { domain, bus, device }, mut uuid) = (self.bus_id, *b"....ferrule-sim.");
        uuid[..4].copy_from_slice(&(bus << 24 | device << 16 | (domain & 0xffff)).to_be_bytes());
        uuid
    }

    pub(crate) fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }
}

impl std::fmt::Display for BusId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:04X}:{:02X}:{:02X}.0", self.domain, self.bus, self.device)
    }
}
