//! Which GPUs there are, as the driver and NVML tell it; and the counters.

use crate::harness::*;
use ferrule_topo::{Machine, NvPeer, Probe};
use std::ffi::CStr;

fn bus_id(device: i32) -> String {
    let mut text = [0; 16];
    cu!(cuDeviceGetPCIBusId(text.as_mut_ptr(), 16, device));
    unsafe { CStr::from_ptr(text.as_ptr()) }.to_str().unwrap().to_owned()
}

fn can_access(from: i32, to: i32) -> bool {
    get!(|out| cuDeviceCanAccessPeer(out, from, to)) == 1
}

#[test]
fn visible_devices_are_chosen_by_index_or_uuid_up_to_the_first_bad_entry() {
    case().with("FERRULE_SIM_GPUS", 4).with("CUDA_VISIBLE_DEVICES", "3, GPU-a1,7,0").run(|| {
        assert_eq!(get!(|out| cuDeviceGetCount(out)), 2);
        assert_eq!([bus_id(0), bus_id(1)], ["0000:A3:00.0", "0000:A1:00.0"]);
        assert_eq!(get!(|out| cuDeviceGetByPCIBusId(out, c"0000:a1:00.0".as_ptr())), 1);
    });
    case()
        .with("CUDA_VISIBLE_DEVICES", "")
        .run_uninitialised(|| cu!(cuInit(0) => CUDA_ERROR_NO_DEVICE));
}

#[test]
fn a_bad_setting_is_named() {
    let refused =
        |case: Case| case.run_uninitialised(|| cu!(cuInit(0) => CUDA_ERROR_INVALID_VALUE));
    refused(case().with("FERRULE_SIM_GPUS", "many").reports("FERRULE_SIM_GPUS=many: expected"));
    refused(case().with("FERRULE_SIM_TOPOLOGY", "absent.xml").reports("absent.xml"));
    refused(
        case().with("FERRULE_SIM_TOPOLOGY", "dgx1").with("FERRULE_SIM_GPUS", 9).reports("has 8"),
    );
}

#[test]
fn a_cube_mesh_has_p2p_only_where_it_has_links() {
    case().with("FERRULE_SIM_TOPOLOGY", "dgx1").reports("device 0 cannot reach device 5").run(
        || {
            assert_eq!(Vec::from_iter((0..8).filter(|&peer| can_access(0, peer))), [1, 2, 3, 4]);
            let (far, _) = (use_device(5), use_device(0));
            cu!(cuCtxEnablePeerAccess(far, 0) => CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        },
    );
}

fn probe() -> Machine {
    Probe::new().root(env!("CARGO_TARGET_TMPDIR")).run()
}

#[test]
fn probing_nvml_gives_back_the_topology_file() {
    let describe = |machine: &Machine| {
        let mut gpus = Vec::from_iter(machine.gpus().map(|(cpu, pci, gpu)| {
            let mut links = Vec::from_iter(gpu.nvlinks.iter().map(|link| (link.peer, link.count)));
            links.sort();
            (gpu.dev, format!("{:?}", (pci.bus_id, cpu.numa_id, pci.link, gpu.sm, links)))
        }));
        gpus.sort();
        gpus
    };
    for name in Machine::BUILT_IN {
        let model = Machine::built_in(name).unwrap();
        let file = format!("{}/{name}.xml", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&file, model.to_xml()).unwrap();
        let case = case().with("FERRULE_SIM_TOPOLOGY", file).with("CUDA_VISIBLE_DEVICES", 0);
        case.run_uninitialised(|| assert_eq!(describe(&probe()), describe(&model)));
    }
}

#[test]
fn by_default_the_gpus_share_an_nvswitch() {
    case().with("FERRULE_SIM_GPUS", 3).run(|| {
        let peers = Vec::from_iter(probe().gpus().map(|(.., gpu)| gpu.nvlinks[0].peer));
        assert_eq!(peers, [NvPeer::Switch; 3]);
        assert!(can_access(0, 2) && !can_access(0, 0));
    });
}

#[test]
fn counters_tell_coalesced_access_from_scattered() {
    case().with("FERRULE_SIM_COUNTERS", 1).reports("kernels=2 instructions=18 ").run(|| {
        let load = kernel("cvt.u32.u64 r0, b; mad.wide.u32 a, t, r0, a; ld.u64 d0, [a];");
        let words = upload(&[0; 1024]);
        assert_eq!(counter("calls.cuLaunchKernel"), 0);
        assert_eq!(load.run([1, 32], &[words, 8]), CUDA_SUCCESS);
        assert_eq!(counter("device.load.transactions"), 2);
        assert_eq!(load.run([1, 32], &[words, 256]), CUDA_SUCCESS);
        assert_eq!(counter("device.load.transactions"), 2 + 32);
        assert_eq!(counter("device.load.bytes"), 2 * 32 * 8);
        assert_eq!(counter("calls.cuLaunchKernel"), 2);
    });
}
