//! Two simulated DGX H100s, or parts of them, whose NICs reach into their GPUs.

use crate::harness::{CHECKER, counted, folder, passes_with};
use ferrule_topo::{BusId, Cpu, CpuModel, Gpu, Machine, NvPeer, Pci, PcieLink, Port};
use std::collections::BTreeSet;
use std::process::Command;

/// Slots large enough for GPUDirect to be worth it.
const TWO_HOSTS: &str = "NCCL_NET_PLUGIN=sim NCCL_DEBUG=INFO FERRULE_SIM_COUNTERS=1 \
    FERRULE_SIM_GPUS=2 NCCL_MAX_NCHANNELS=2 NCCL_BUFFSIZE=32768 NCCL_ALGO=Ring --mode processes \
    --hosts 2 --bytes 131072";

#[track_caller]
fn passes_on(machine: &Machine, line: &str) -> String {
    let file = folder(std::thread::current().name().unwrap()).join("machine.xml");
    std::fs::write(&file, machine.to_xml()).unwrap();
    let mut command = Command::new(CHECKER);
    command.env("FERRULE_SIM_TOPOLOGY", &file).env("NCCL_TOPO_FILE", &file);
    passes_with(command, &format!("{TWO_HOSTS} {line}"))
}

/// The bytes that NICs have read from, or written to, the GPUs next to them and any others.
fn moved(text: &str, verb: &str) -> (u64, u64) {
    let by = |is_near: bool| {
        counted(text, |name| match Vec::from_iter(name.split('.'))[..] {
            [nic, gpu, done, "bytes"] if done == verb => (nic[3..] == gpu[3..]) == is_near,
            _ => false,
        })
    };
    (by(true), by(false))
}

#[test]
fn nics_read_and_write_gpu_memory() {
    for (way, call) in [("", "nicRegisterDmaBuf"), ("NCCL_DMABUF_ENABLE=0", "nicRegister")] {
        let text = passes_on(&Machine::dgx_h100(), &format!("{way} transfers graphs"));
        let ((read, far), written) = (moved(&text, "read"), moved(&text, "write"));
        assert!(read > 100_000 && (read, far) == written && far == 0, "{text}");
        assert!(counted(&text, |name| name.strip_prefix("calls.") == Some(call)) > 0, "{text}");
        assert!(text.contains("/GDRDMA") && !text.contains("WARN"), "{text}");
    }
}

#[test]
fn a_gpu_far_from_the_nic_sends_through_the_one_next_to_it() {
    let mut machine = Machine::dgx_h100();
    (1..8).for_each(|port| machine.fail_port(port).unwrap());
    let text = passes_on(&machine, "--ranks 4 --hide-gpus all-reduce");
    let (near, far) = moved(&text, "read");
    assert!(text.contains("1 -> 2 [send] via NET/Sim/0(0)/GDRDMA"), "{text}");
    assert!(near > 100_000 && far == 0, "{text}");

    // One end of each lane is then in host memory.
    let text = passes_on(&machine, "--ranks 4 NCCL_PXN_DISABLE=1 transfers");
    assert!(!text.contains(")/GDRDMA") && moved(&text, "write").0 > 0, "{text}");
}

#[test]
fn a_ring_leaves_a_host_by_another_nic_unless_nics_may_not_cross() {
    // Each CPU has a GPU and a NIC, so coming back to the same NIC means crossing between CPUs.
    let machine = (0..2).fold(Machine::default(), |machine, side: u8| {
        let (link, at) = (PcieLink::new(4, 16), |bus| BusId::new(0, 16 * side + bus, 0, 0));
        let gpu = Gpu::new(side.into(), 80).with_nvlinks(NvPeer::Switch, 12);
        let port = Port::new(side.into(), format!("mlx5_{side}"), 180_000).with_gdr();
        let switch = Pci::switch(at(1), link).with(Pci::gpu(at(2), link, gpu));
        let switch = switch.with(Pci::nic(at(3), link, port));
        machine.with(Cpu::new(side.into(), CpuModel::intel(85)).with(switch))
    });
    let nics_of_the_first_ring = |setting: &str| {
        let line = format!("--ranks 4 NCCL_PXN_DISABLE=1 {setting} all-reduce");
        let text = passes_on(&machine, &line);
        let ring = text.lines().filter(|line| line.contains("INFO Channel 00 :"));
        let nics = ring.filter_map(|line| line.split_once("via NET/Sim/")?.1.chars().next());
        BTreeSet::from_iter(nics).len()
    };
    assert_eq!(["", "NCCL_CROSS_NIC=0"].map(nics_of_the_first_ring), [2, 1]);
}

#[test]
fn a_transfer_resumes_on_another_nic() {
    for fault in ["0:7", "1:4 FERRULE_SIM_NIC_SILENT=1 FERRULE_NET_TIMEOUT=2"] {
        let text =
            passes_on(&Machine::dgx_h100(), &format!("FERRULE_SIM_NIC_FAULT={fault} all-reduce"));
        let warnings = Vec::from_iter(text.lines().filter(|line| line.contains("WARN")));
        assert!(warnings.iter().any(|line| line.contains("resumed on mlx5_")), "{text}");
        // Still from device memory, though now by a NIC that is farther from it.
        assert!(moved(&text, "read").1 > 100_000, "{text}");
    }
}

#[test]
fn memory_that_the_nic_refuses_is_staged_with_a_warning() {
    let text = passes_on(&Machine::dgx_h100(), "FERRULE_SIM_FAIL=nicRegisterDmaBuf:1 transfers");
    assert!(text.contains("nvidia-peermem") && moved(&text, "read") == (0, 0), "{text}");
    let text = passes_on(&Machine::dgx_h100(), "NCCL_NET_GDR_LEVEL=LOC transfers");
    assert!(!text.contains("GDRDMA") && !text.contains("WARN"), "{text}");
}

#[test]
fn the_proxy_keeps_to_the_cpus_next_to_its_nic() {
    let cpu = *ferrule_topo::HostCpu::probe().allowed.last().unwrap();
    let mask = format!("{:08x}{}", 1u32 << (cpu % 32), ",00000000".repeat(cpu as usize / 32));
    let mut machine = Machine::dgx_h100();
    machine.cpus[0].affinity = Some(mask);
    let text = passes_on(&machine, "streams");
    assert!(text.contains(&format!("proxy runs next to its NIC, on CPUs [{cpu}]")), "{text}");
}

#[test]
fn rings_for_nics_fit_a_communicators_memory() {
    passes_on(&Machine::dgx_h100(), "NCCL_BUFFSIZE= NCCL_MAX_NCHANNELS= --ranks 4 memory");
}
