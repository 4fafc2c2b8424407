//! Probing made-up `/sys` and `/proc` trees, and laying files over the result.

use std::{fs, os::unix::fs::symlink, path::Path};

use ferrule_topo::{HostCpu, Machine, PathKind, Port, Probe};
use tempfile::TempDir;

use crate::{brief, has_note, parse, topology};

struct Root(TempDir);

impl Root {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn two_sockets(flags: &str) -> Self {
        let root = Self::empty();
        root.write(
            "proc/cpuinfo",
            &format!(
                "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nflags\t: {flags}"
            ),
        );
        for (node, cores) in ["00ff", "ff00", "0000"].iter().enumerate() {
            root.write(&format!("sys/devices/system/node/node{node}/cpumap"), cores);
        }
        root
    }

    fn write(&self, file: &str, text: &str) {
        let file = self.0.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        let name = self.0.path().join(name);
        fs::create_dir_all(name.parent().unwrap()).unwrap();
        _ = fs::remove_file(&name);
        symlink(self.0.path().join(target), name).unwrap();
    }

    /// A card at the end of `chain`, with PCIe 4 bridges above it. Returns the card's folder.
    fn card(&self, chain: &[&str], numa_id: i32, [class, vendor, device]: [&str; 3]) -> String {
        let mut folder = "sys/devices/pci0000:00".to_owned();
        for address in chain {
            folder += &format!("/0000:{address}");
            self.link(&format!("sys/bus/pci/devices/0000:{address}"), &folder);
            let files = [
                ("class", "0x060400"),
                ("max_link_speed", "16.0 GT/s PCIe"),
                ("max_link_width", "16"),
            ];
            files.iter().for_each(|(file, text)| self.write(&format!("{folder}/{file}"), text));
        }
        let files = [
            ("class", class),
            ("vendor", vendor),
            ("device", device),
            ("numa_node", &numa_id.to_string()),
        ];
        files.iter().for_each(|(file, text)| self.write(&format!("{folder}/{file}"), text));
        folder
    }

    fn gpu(&self, chain: &[&str], numa_id: i32) -> String {
        self.card(chain, numa_id, ["0x030200", "0x10de", "0x20b0"])
    }

    fn rdma(&self, chain: &[&str], numa_id: i32, name: &str, state: &str) {
        let (card, class) = (
            self.card(chain, numa_id, ["0x020700", "0x15b3", "0x101b"]),
            format!("sys/class/infiniband/{name}"),
        );
        self.link(&format!("{class}/device"), &card);
        self.write(&format!("{class}/ports/1/state"), state);
        self.write(&format!("{class}/ports/1/rate"), "100 Gb/sec (2X HDR)");
    }

    fn interface(&self, name: &str, state: &str, card: Option<&str>) {
        self.write(&format!("sys/class/net/{name}/operstate"), state);
        self.write(
            &format!("sys/class/net/{name}/speed"),
            if card.is_some() { "25000" } else { "-1" },
        );
        card.into_iter().for_each(|card| self.link(&format!("sys/class/net/{name}/device"), card));
    }

    fn probe(&self) -> Probe {
        Probe::new().root(self.0.path()).nvml(Some(Path::new("/nonexistent/libnvidia-ml.so.1")))
    }
}

fn names(machine: &Machine) -> Vec<String> {
    topology(machine).nets().iter().map(|net| net.port.name.clone()).collect()
}

#[test]
fn sysfs_gives_switches_numa_nodes_rates_and_ports() {
    let root = Root::two_sockets("fpu");
    root.gpu(&["00:01.0", "01:00.0", "02:00.0", "03:00.0"], 0);
    root.gpu(&["00:01.0", "01:00.0", "02:04.0", "04:00.0"], 0);
    root.write("sys/bus/pci/devices/0000:02:04.0/max_link_width", "8");
    root.gpu(&["80:01.0", "81:00.0"], 1);
    root.card(&["00:02.0"], 0, ["0x030000", "0x1a03", "0x2000"]);
    root.rdma(&["00:01.0", "01:00.0", "02:08.0", "05:00.0"], 0, "mlx5_2", "4: ACTIVE");
    root.rdma(&["00:01.0", "01:00.0", "02:08.0", "05:00.1"], 0, "mlx5_10", "4: ACTIVE");
    root.rdma(&["80:02.0", "82:00.0"], 1, "mlx5_0", "1: DOWN");
    root.interface("eth0", "up", None);

    let machine = root.probe().run();
    let graph = topology(&machine);
    assert_eq!((machine.cpus.len(), graph.gpus().len(), graph.gpus()[0].gpu.sm), (2, 3, 80));
    assert_eq!([1, 2].map(|peer| brief(graph.gpu_to_gpu(0, peer))), ["PIX 12", "SYS 22"]);
    assert_eq!(names(&machine), ["mlx5_2", "mlx5_10"]);
    assert_eq!(brief(graph.gpu_to_net(0, 1)), "PIX 12.5");
    let cards = Vec::from_iter(graph.nets().iter().map(|net| graph.device(net.device).parent));
    assert_eq!(cards[0], cards[1], "two functions of a card share its link");
    assert!(has_note(&machine, "NVLinks and P2P support are unknown"));
}

#[test]
fn virtual_interfaces_count_only_where_there_is_nothing_else() {
    let root = Root::empty();
    root.interface("lo", "unknown", None);
    root.interface("veth0", "up", None);
    assert_eq!(names(&root.probe().run()), ["veth0"]);
    assert!(has_note(&root.probe().run(), "veth0 reports no speed"));
    let card = root.card(&["00:03.0"], -1, ["0x020000", "0x8086", "0x1592"]);
    root.interface("eth0", "up", Some(&card));
    root.interface("eth1", "down", Some(&card));
    assert_eq!(names(&root.probe().run()), ["eth0"]);

    let bus_id = Probe::bus_id_of(&root.0.path().join("sys/class/net/eth0/device"));
    let given = root.probe().ports([(Port::new(5, "plugin", 8000), bus_id)]).run();
    assert_eq!(
        (names(&given), given.cpus[0].devices[0].bus_id.to_string()),
        (vec!["plugin".into()], "0000:00:03.0".into())
    );
}

#[test]
fn nothing_to_see_is_a_model_with_notes() {
    let machine = Root::empty().probe().run();
    assert_eq!((machine.cpus.len(), topology(&machine).gpus().len()), (1, 0));
    assert!(
        ["no NUMA nodes", "no NVIDIA GPU", "no network port"]
            .iter()
            .all(|words| has_note(&machine, words))
    );
}

#[test]
fn a_skeleton_gives_a_flat_virtual_machine_its_tree() {
    let root = Root::two_sockets("fpu hypervisor");
    ["00:10.0", "00:11.0", "00:12.0"].iter().for_each(|address| drop(root.gpu(&[address], -1)));
    root.rdma(&["00:20.0"], -1, "efa0", "4: ACTIVE");
    let probed = root.probe().run();
    assert!(has_note(&probed, "flat PCI tree"));
    assert_eq!(topology(&probed).gpu_to_net(1, 0).kind, PathKind::Phb);

    let skeleton = parse(
        "<system><cpu numaid='0'><pci busid='0000:00:10.0'/><pci busid='0000:00:99.0'/></cpu>
         <cpu numaid='1'><pci busid='ffff:ff:01.0' link_speed='16 GT/s'>
           <pci busid='0000:00:11.0' link_speed='8 GT/s'/><pci busid='0000:00:20.0'/>
         </pci></cpu></system>",
    );
    assert!(has_note(&skeleton, "skeleton"));
    let machine = probed.overlaid(&skeleton);
    let graph = topology(&machine);
    assert_eq!(
        [0, 1, 2].map(|gpu| brief(graph.gpu_to_net(gpu, 0))),
        ["SYS 12.5", "PIX 12", "SYS 12.5"]
    );
    assert_eq!((machine.devices().count(), machine.cpus[1].model.interconnect()), (5, Some(22.0)));
    assert!(has_note(&machine, "does not list these GPUs: 0000:00:12.0"));
}

#[test]
fn a_skeleton_that_lists_only_switches_keeps_the_gpus_under_them() {
    let root = Root::two_sockets("fpu");
    root.gpu(&["00:01.0", "01:00.0", "02:00.0", "03:00.0"], 0);
    root.rdma(&["00:20.0"], 0, "efa0", "4: ACTIVE");
    let skeleton =
        "<system><cpu numaid='1'><pci busid='1:0.0'><pci busid='0:20.0'/></pci></cpu></system>";
    let machine = root.probe().run().overlaid(&parse(skeleton));
    assert_eq!(
        (brief(topology(&machine).gpu_to_net(0, 0)), machine.cpus.len()),
        ("PIX 12.5".into(), 1)
    );
}

#[test]
fn a_full_dump_keeps_its_values_for_the_devices_that_are_there() {
    let root = Root::empty();
    ["11:00.0", "41:00.0"].iter().for_each(|address| drop(root.gpu(&[address], 0)));
    let port = Port::new(0, "mlx5_1", 0).with_gdr();
    let graph = topology(&root.probe().ports([(port, None)]).run().overlaid(&Machine::dgx1()));
    assert_eq!((graph.gpus().len(), graph.nets().len()), (2, 1));
    assert_eq!(
        [brief(graph.gpu_to_gpu(0, 1)), brief(graph.gpu_to_net(1, 0))],
        ["NVL 40", "PIX 12"]
    );
}

#[test]
fn usable_cores_are_the_fewer_of_affinity_and_quota() {
    let root = Root::empty();
    root.write("proc/self/status", "Name:\tx\nCpus_allowed_list:\t2-5,8");
    for (index, [level, kind, size]) in
        [["1", "Data", "48K"], ["2", "Unified", "2048K"], ["3", "Unified", "105M"]]
            .iter()
            .enumerate()
    {
        let files = [("level", level), ("type", kind), ("size", size)];
        files.iter().for_each(|(file, text)| {
            root.write(&format!("sys/devices/system/cpu/cpu2/cache/index{index}/{file}"), text)
        });
    }
    let cpu = HostCpu::probe_at(root.0.path());
    assert_eq!((cpu.cores(), &cpu.allowed[..]), (5, &[2, 3, 4, 5, 8][..]));
    assert_eq!((cpu.l2_bytes, cpu.last_level_bytes), (Some(2 << 20), Some(105 << 20)));
    assert_eq!(cpu.last_level_cpus, None);
    root.write("sys/devices/system/cpu/cpu2/cache/index2/shared_cpu_list", "0-7,64-71\n");
    assert_eq!(HostCpu::probe_at(root.0.path()).last_level_cpus, Some(16));

    root.write("proc/self/cgroup", "0::/job/task");
    root.write("sys/fs/cgroup/job/task/cpu.max", "max 100000");
    root.write("sys/fs/cgroup/job/cpu.max", "350000 100000");
    assert_eq!(HostCpu::probe_at(root.0.path()).cores(), 3);
    root.write("proc/self/cgroup", "4:cpu,cpuacct:/outside/the/container");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
    assert_eq!(HostCpu::probe_at(root.0.path()).cores(), 1);
}
