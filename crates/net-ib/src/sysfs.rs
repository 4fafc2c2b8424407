//! RDMA ports as the kernel describes them. This needs no verbs library, and opens no device.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::{Gid, GidKind};

/// What a port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// InfiniBand, where a subnet manager hands out addresses.
    InfiniBand,
    /// Ethernet, where addresses come from a network interface.
    Roce,
    /// One with no reliable queue pairs that we could connect ourselves, such as iWARP or EFA.
    Other,
}

/// One port of an RDMA adapter. It prints as `mlx5_0:1`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The adapter's name, such as `mlx5_0`.
    pub adapter: String,
    /// The port's number, from 1.
    pub number: u8,
    /// What it is attached to.
    pub fabric: Fabric,
    /// The logical state: `DOWN`, `INIT`, `ARMED` or `ACTIVE`.
    pub state: String,
    /// The physical state, such as `Polling`, `Disabled` or `LinkUp`.
    pub physical_state: String,
    /// Speed in Mb/s, or 0 if unknown.
    pub speed_mbps: u32,
    /// The adapter's firmware version, or nothing.
    pub firmware: String,
    /// The adapter's GUID.
    pub guid: u64,
    /// The adapter's folder under `/sys/devices`, unless it is software.
    pub pci_path: Option<PathBuf>,
    /// The entries of its GID table that are in use and visible from this network namespace.
    pub gids: Vec<Gid>,
    /// Whether it is the kernel's Soft-RoCE.
    pub is_soft_roce: bool,
    folder: PathBuf,
}

/// Every port under `sysfs`, which is normally `/sys`, with `mlx5_2` before `mlx5_10`.
pub fn ports(sysfs: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for (name, adapter) in children::<String>(&sysfs.join("class/infiniband")) {
        let numbered = children(&adapter.join("ports"));
        ports.extend(numbered.map(|(number, folder)| Port::read(&name, &adapter, number, folder)));
    }
    ports.sort_by_cached_key(|port| {
        let stem = port.adapter.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), port.adapter.len(), port.adapter.clone(), port.number)
    });
    ports
}

/// Whether a kernel module is loaded that lets adapters register GPU memory by its address.
pub fn has_peer_memory(sysfs: &Path) -> bool {
    ["module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem", "kernel/mm/memory_peers/nv_mem_nc"]
        .iter()
        .any(|module| sysfs.join(module).exists())
}

impl Port {
    fn read(name: &str, adapter: &Path, number: u8, folder: PathBuf) -> Self {
        let is_channel_adapter = named_state(adapter.join("node_type")) == "CA";
        let gigabits = text(folder.join("rate")).split(' ').next().and_then(|n| n.parse().ok());
        let guid = text(adapter.join("node_guid")).replace(':', "");
        let mut port = Self {
            adapter: name.into(),
            number,
            fabric: match &*text(folder.join("link_layer")) {
                "InfiniBand" if is_channel_adapter => Fabric::InfiniBand,
                "Ethernet" if is_channel_adapter => Fabric::Roce,
                _ => Fabric::Other,
            },
            state: named_state(folder.join("state")),
            physical_state: named_state(folder.join("phys_state")),
            speed_mbps: gigabits.map_or(0, |gigabits: f64| (gigabits * 1000.0) as u32),
            firmware: text(adapter.join("fw_ver")),
            guid: u64::from_str_radix(&guid, 16).unwrap_or(0),
            pci_path: fs::canonicalize(adapter.join("device")).ok(),
            gids: Vec::new(),
            is_soft_roce: text(adapter.join("node_desc")) == "rxe",
            folder,
        };
        port.gids = port.read_gids();
        port
    }

    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    /// The GID table as it is now.
    pub(crate) fn read_gids(&self) -> Vec<Gid> {
        let read = |(index, file): (u8, PathBuf)| {
            let address: Ipv6Addr = text(file).parse().ok()?;
            // An unused entry is all zeros, but for a link-local prefix on some drivers.
            if address.to_bits() as u64 == 0 {
                return None;
            }
            let attribute = |name| text(self.folder.join(format!("gid_attrs/{name}/{index}")));
            let kind = match self.fabric {
                Fabric::InfiniBand => GidKind::InfiniBand,
                _ if attribute("types") == "RoCE v2" => GidKind::RoceV2,
                _ => GidKind::RoceV1,
            };
            Some(Gid { index, address, kind, interface: attribute("ndevs") })
        };
        let mut gids: Vec<_> = children(&self.folder.join("gids")).filter_map(read).collect();
        gids.sort_by_key(|gid| gid.index);
        gids
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.adapter, self.number)
    }
}

/// The entries of a folder whose names parse.
fn children<T: std::str::FromStr>(folder: &Path) -> impl Iterator<Item = (T, PathBuf)> + use<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// Reading an attribute that does not apply fails; that reads as nothing.
fn text(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

/// The word in the likes of `4: ACTIVE`.
fn named_state(file: PathBuf) -> String {
    text(file).rsplit(": ").next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(files: &[(&str, &str)]) -> Vec<Port> {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let file = sysfs.path().join("class/infiniband").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{contents}\n")).unwrap();
        }
        ports(sysfs.path())
    }

    #[test]
    fn ports_are_described_and_come_in_natural_order() {
        let found = survey(&[
            ("mlx5_10/node_type", "1: CA"),
            ("mlx5_10/ports/1/link_layer", "InfiniBand"),
            ("mlx5_10/ports/1/state", "2: INIT"),
            ("mlx5_10/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("mlx5_10/ports/1/gids/0", "fe80:0000:0000:0000:0c42:a103:0001:0002"),
            ("mlx5_10/ports/1/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"),
            ("mlx5_2/node_type", "1: CA"),
            ("mlx5_2/node_guid", "0c42:a103:0001:0004"),
            ("mlx5_2/ports/1/link_layer", "Ethernet"),
            ("mlx5_2/ports/1/state", "4: ACTIVE"),
            ("mlx5_2/ports/1/rate", "400 Gb/sec (4X NDR)"),
            ("mlx5_2/ports/1/gids/4", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("mlx5_2/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:0a01:0005"),
            ("mlx5_2/ports/1/gid_attrs/types/3", "RoCE v2"),
            ("mlx5_2/ports/1/gid_attrs/ndevs/3", "eth2"),
            ("irdma0/node_type", "4: RNIC"),
            ("irdma0/ports/1/link_layer", "Ethernet"),
        ]);
        let [iwarp, roce, ib] = &found[..] else { panic!("{found:?}") };
        assert_eq!((iwarp.to_string(), iwarp.fabric), ("irdma0:1".into(), Fabric::Other));
        assert_eq!((roce.fabric, roce.is_active(), roce.speed_mbps), (Fabric::Roce, true, 400_000));
        assert_eq!((roce.guid, roce.gids.len()), (0x0c42_a103_0001_0004, 1));
        assert_eq!(roce.gids[0].to_string(), "GID 3 = 10.1.0.5 (RoCE v2 on eth2)");
        assert_eq!((ib.fabric, &*ib.state, ib.speed_mbps), (Fabric::InfiniBand, "INIT", 2500));
        assert_eq!(ib.gids.len(), 1);
    }

    #[test]
    fn a_kernel_without_rdma_has_no_ports() {
        assert!(survey(&[]).is_empty());
    }
}
