//! A made-up `/sys` and `/proc`: two GPUs and two RoCE adapters under one PCIe switch, all well.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

const ROOT_PORT: &str = "sys/devices/pci0000:00/0000:00:01.0";
/// In the names given to [`Server::set`], these stand for folders.
const PLACES: [(&str, &str); 9] = [
    ("SLOT0", "SWITCH/0000:02:00.0"),
    ("GPU0", "SWITCH/0000:02:00.0/0000:03:00.0"),
    ("GPU1", "SWITCH/0000:02:01.0/0000:04:00.0"),
    ("NIC0", "SWITCH/0000:02:02.0/0000:05:00.0"),
    ("NIC1", "SWITCH/0000:02:03.0/0000:06:00.0"),
    ("SWITCH", "ROOT_PORT/0000:01:00.0"),
    ("ROOT_PORT", ROOT_PORT),
    ("PORT0", "sys/class/infiniband/mlx5_0/ports/1"),
    ("PORT1", "sys/class/infiniband/mlx5_1/ports/1"),
];

pub(super) fn windows(start: u64, flags: u64) -> String {
    let row = |start: u64, len: u64, flags: u64| {
        format!("{start:#018x} {:#018x} {flags:#018x}\n", (start + len).saturating_sub(1))
    };
    row(0xa000_0000, 1 << 24, 0x4_0200) + &row(start, 1 << 28, flags) + &row(0, 0, 0)
}

pub(super) fn limits(locked: &str, files: &str) -> String {
    format!(
        "Limit                     Soft Limit           Hard Limit           Units\n\
         Max open files            1024                 {files:<20} files\n\
         Max locked memory         65536                {locked:<20} bytes"
    )
}

/// A bridge's configuration space, with another capability ahead of ACS.
pub(super) fn config(acs_control: u16) -> Vec<u8> {
    let mut space = vec![0; 4096];
    space[0x100..][..4].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
    space[0x148..][..6].copy_from_slice(&[0x0D, 0, 1, 0, 0x7F, 0]);
    space[0x14E..][..2].copy_from_slice(&acs_control.to_le_bytes());
    space
}

pub(super) struct Server(pub(super) PathBuf);

impl Server {
    pub(super) fn new(name: &str) -> Self {
        let server = Self(crate::folder(&format!("doctor-{name}")));
        server.set("proc/sys/kernel/hostname", name).set("proc/sys/kernel/osrelease", "6.8.0");
        server.set("proc/self/limits", limits("unlimited", "524288"));
        server
            .set("proc/self/status", "Cpus_allowed:\t00000000,0000ffff\nCpus_allowed_list:\t0-15");
        server
            .set("proc/self/cgroup", "0::/job/step")
            .set("sys/fs/cgroup/job/cpu.max", "max 100000");
        server.set(
            "proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue",
        );
        server.set("dev/infiniband/uverbs0", "").set("sys/module/nvidia_peermem/version", "550");
        server.set("sys/class/iommu/dmar0/uevent", "");

        let cards = ["GPU0", "GPU1", "NIC0", "NIC1"];
        let slots = (0..4).map(|slot| format!("SWITCH/0000:02:0{slot}.0"));
        for function in
            slots.chain(cards.into_iter().chain(["SWITCH", "ROOT_PORT"]).map(String::from))
        {
            for which in ["max", "current"] {
                server.set(&format!("{function}/{which}_link_width"), "16");
                server.set(&format!("{function}/{which}_link_speed"), "32.0 GT/s PCIe");
            }
            // Source validation alone, which redirects nothing.
            server.set(&format!("{function}/config"), config(0x01));
        }
        for (n, gpu) in ["GPU0", "GPU1"].into_iter().enumerate() {
            let address = format!("0000:0{}:00.0", 3 + n);
            server.link(&format!("sys/bus/pci/devices/{address}"), gpu);
            server.set(
                &format!("proc/driver/nvidia/gpus/{address}/information"),
                "Video BIOS: \t 96.00.74",
            );
            server.link(&format!("{gpu}/driver"), "sys/bus/pci/drivers/nvidia");
            for (file, text) in [
                ("vendor", "0x10de"),
                ("class", "0x030200"),
                ("current_link_speed", "2.5 GT/s PCIe"),
                ("iommu_group/type", "identity"),
                ("resource", &windows(0x3800_0000_0000, 0x14_220c)),
            ] {
                server.set(&format!("{gpu}/{file}"), text);
            }
        }
        for n in 0..2 {
            let adapter = format!("sys/class/infiniband/mlx5_{n}");
            server.link(&format!("{adapter}/device"), &format!("NIC{n}"));
            server
                .set(&format!("{adapter}/node_type"), "1: CA")
                .set(&format!("{adapter}/fw_ver"), "28.39.1002");
            for (file, text) in [
                ("state", "4: ACTIVE"),
                ("phys_state", "5: LinkUp"),
                ("link_layer", "Ethernet"),
                ("rate", "400 Gb/sec (4X NDR)"),
                ("gids/1", "fe80:0000:0000:0000:0e42:a1ff:fe00:0001"),
                ("gid_attrs/types/1", "RoCE v2"),
                ("gids/3", "0000:0000:0000:0000:0000:ffff:0a01:0005"),
                ("gid_attrs/types/3", "RoCE v2"),
            ] {
                server.set(&format!("PORT{n}/{file}"), text);
            }
        }
        server
    }

    fn path(&self, name: &str) -> PathBuf {
        let name =
            PLACES.iter().fold(name.to_owned(), |name, (short, long)| name.replace(short, long));
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(super) fn set(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub(super) fn remove(&self, name: &str) -> &Self {
        let path = self.path(name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        self
    }

    pub(super) fn link(&self, name: &str, target: &str) -> &Self {
        symlink(self.path(target), self.path(name)).unwrap();
        self
    }
}
