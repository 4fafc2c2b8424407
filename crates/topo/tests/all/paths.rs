//! Link rates, and the rules that choose paths.

use ferrule_topo::{BusId, Gdr, Gpu, Machine, P2p, PathKind, PcieLink, Rules, Topology};

use crate::{brief, edited, parse, topology};

fn ruled(machine: &Machine, change: impl FnOnce(&mut Rules)) -> Topology {
    let mut rules = Rules::default();
    change(&mut rules);
    Topology::new(machine, &rules)
}

/// A PCIe 5 device at that bus.
fn pci(bus: u8, attributes: &str, body: &str) -> String {
    format!("<pci busid='{bus:x}:0.0' link_speed='32 GT/s' {attributes}>{body}</pci>")
}

fn gpu(rank: u8, body: &str) -> String {
    pci(0x80 + rank, "", &format!("<gpu dev='{rank}' rank='{rank}' sm='90'>{body}</gpu>"))
}

fn host(cpus: &[String]) -> Machine {
    let cpu = |(id, body)| format!("<cpu numaid='{id}' arch='arm64'>{body}</cpu>");
    parse(&format!("<system>{}</system>", String::from_iter(cpus.iter().enumerate().map(cpu))))
}

const TO_SWITCH: &str = "<nvlink count='18' tclass='0x068000'/>";

#[test]
fn rates_follow_the_generation() {
    assert_eq!(
        [1, 2, 3, 4, 5, 6].map(|era| PcieLink::new(era, 16).bandwidth()),
        [3.0, 6.0, 12.0, 24.0, 48.0, 96.0]
    );
    assert_eq!(
        [60, 70, 86, 90, 100].map(|sm| Gpu::new(0, sm).nvlink_bandwidth()),
        [18.0, 20.0, 12.0, 20.6, 40.1]
    );
    assert_eq!(brief(topology(&Machine::dgx_h100()).gpu_to_gpu(0, 7)), "NVL 370.8");
}

#[test]
fn a_path_lists_its_links_from_the_source_on() {
    let graph = topology(&Machine::pcie_host());
    let path = graph.gpu_to_gpu(0, 7);
    let stops =
        Vec::from_iter(path.links.iter().map(|&id| graph.device(graph.link(id).to).label.as_str()));
    assert_eq!(stops, ["PCI 0000:10:00.0", "CPU 0", "CPU 1", "PCI 0000:50:00.0", "GPU 7"]);
    assert_eq!((path.hops(), path.latency, brief(path)), (5, 1.5, "SYS 22".into()));
}

#[test]
fn gpus_relay_one_nvlink_and_no_more() {
    let graph = topology(&Machine::dgx1());
    assert_eq!(graph.gpu_to_gpu(0, 7).relay, Some(graph.gpus()[4].device));
    assert_eq!(brief(graph.gpu_to_gpu(0, 7)), "NVB 40");
    let unrelayed =
        ruled(&Machine::dgx1(), |rules| (rules.nvb, rules.net_inside_host) = (false, false));
    assert_eq!(brief(unrelayed.gpu_to_gpu(0, 7)), "SYS 6");
}

#[test]
fn the_p2p_level_sends_farther_pairs_through_the_cpu() {
    let machine = Machine::pcie_host();
    assert_eq!([1, 7].map(|peer| topology(&machine).p2p(0, peer)), [P2p::Allowed, P2p::TooFar]);
    assert_eq!(
        ruled(&machine, |rules| rules.p2p_level = Some(PathKind::Sys)).p2p(0, 7),
        P2p::Allowed
    );
    let off = ruled(&machine, |rules| rules.p2p_level = Some(PathKind::Loc));
    assert_eq!((off.p2p(0, 1), brief(off.gpu_to_gpu(0, 1))), (P2p::TooFar, "PHB 24".into()));

    let mut pair = edited(&machine, "GenuineIntel", "AuthenticAMD");
    assert_eq!(topology(&pair).p2p(0, 7), P2p::TooFar);
    pair.keep_gpus(&[0, 7]).unwrap();
    assert_eq!(topology(&pair).p2p(0, 1), P2p::Allowed);
}

#[test]
fn levels_are_names_or_the_old_numbers() {
    let levels =
        ["0", "1", "2", "3", "9", " nvl "].map(|text| PathKind::from_level(text).unwrap().name());
    assert_eq!(levels, ["LOC", "PIX", "PXB", "PHB", "SYS", "NVL"]);
    assert!(PathKind::from_level("NET").is_err());
}

#[test]
fn a_drivers_refusal_is_a_fault_only_over_nvlink() {
    for (mut machine, verdict) in
        [(Machine::pcie_host(), P2p::Refused), (Machine::dgx1(), P2p::Faulty)]
    {
        let peer = topology(&machine).gpus()[1].bus_id;
        machine.cpus[0].devices[0].children[0].gpus[0].p2p_refused.push(peer);
        let graph = topology(&machine);
        assert_eq!((graph.p2p(0, 1), graph.gpu_to_gpu(0, 1).kind), (verdict, PathKind::Phb));
    }
}

#[test]
fn gpudirect_needs_both_ends_and_a_short_path() {
    let (machine, both) = (Machine::pcie_host(), Gdr { send: true, receive: true });
    assert_eq!([0, 1].map(|net| topology(&machine).gdr(0, net)), [both, Gdr::default()]);
    assert_eq!(ruled(&machine, |rules| rules.gdr_level = Some(PathKind::Sys)).gdr(0, 1), both);
    let off = ruled(&machine, |rules| rules.gdr_level = Some(PathKind::Loc));
    assert_eq!([off.gpu_to_net(0, 0).kind, off.net_to_gpu(0, 0).kind], [PathKind::Phb; 2]);
    let plain_port = topology(&edited(&machine, "maxconn=\"64\" gdr=\"1\"", "gdr=\"0\""));
    assert_eq!(plain_port.gdr(0, 0), Gdr::default());
    let volta = topology(&edited(&machine, "sm=\"89\"", "sm=\"70\""));
    assert_eq!(volta.gdr(0, 0), Gdr { send: false, receive: true });
}

#[test]
fn pxn_sends_through_the_ports_owner() {
    let graph = topology(&Machine::dgx_h100());
    let path = graph.gpu_to_net(0, 6);
    assert_eq!((path.relay, brief(path)), (Some(graph.gpus()[6].device), "PXN 48".into()));
    assert!(graph.gdr(0, 6).send);
    assert_eq!(brief(graph.net_to_gpu(6, 0)), "SYS 22");
    assert_eq!(
        brief(ruled(&Machine::dgx_h100(), |rules| rules.pxn = false).gpu_to_net(0, 6)),
        "SYS 22"
    );
}

#[test]
fn gpus_spread_over_their_closest_ports() {
    let mut machine = Machine::dgx_a100();
    let graph = ruled(&machine, |rules| rules.pxn = false);
    assert!((0..8).all(|gpu| graph.net_for(gpu, 5) == Some(gpu)));
    machine.keep_gpus(&[2]).unwrap();
    assert_eq!(
        [0, 1, 2].map(|channel| topology(&machine).net_for(0, channel)),
        [2, 3, 2].map(Some)
    );
}

#[test]
fn a_network_that_beats_the_socket_link_splits_the_host() {
    let machine = edited(&Machine::pcie_host(), "modelid=\"143\"", "modelid=\"85\"");
    assert_eq!(brief(topology(&machine).gpu_to_gpu(0, 4)), "NET 10");
    assert_eq!(topology(&machine).groups(), [[0, 1, 2, 3], [4, 5, 6, 7]]);
    assert_eq!(ruled(&machine, |rules| rules.net_inside_host = false).groups().len(), 1);
}

#[test]
fn c2c_brings_a_port_under_the_cpu_close() {
    let nic = pci(1, "", "<nic><net dev='0' speed='400000' gdr='1'/></nic>");
    let graph = topology(&host(&[gpu(0, "<c2c bw='44712' count='10'/>") + &nic]));
    assert_eq!(brief(graph.path(graph.gpus()[0].device, graph.cpu_of(0))), "C2C 447.12");
    assert_eq!([brief(graph.gpu_to_net(0, 0)), brief(graph.net_to_gpu(0, 0))], ["P2C 48"; 2]);
}

#[test]
fn broadcom_switches_absorb_their_children() {
    let ids = |subsystem| {
        format!(
            "vendor='0x1000' device='0xc030' subsystem_vendor='0x1000' subsystem_device='{subsystem}'"
        )
    };
    let kind = |inner| {
        let inner = pci(2, &ids(inner), &gpu(0, "")) + &pci(3, &ids(inner), &gpu(1, ""));
        topology(&host(&[pci(1, &ids("0x0072"), &inner)])).gpu_to_gpu(0, 1).kind
    };
    assert_eq!([kind("0x1003"), kind("0x2003")], [PathKind::Pix, PathKind::Pxb]);
}

#[test]
fn a_cable_between_switches_avoids_the_cpu() {
    let switch = |own: u8, other: u8| {
        pci(own, "", &format!("{}<pcilink target='{other}:0.0'/>", gpu(own - 1, "")))
    };
    assert_eq!(brief(topology(&host(&[switch(1, 2) + &switch(2, 1)])).gpu_to_gpu(0, 1)), "PXB 48");
}

#[test]
fn the_halves_of_a_partitioned_gpu_share_its_links() {
    let half = |half| {
        format!("<gpu dev='9' rank='{}' sm='90' mlopart='{half}'>{TO_SWITCH}</gpu>", half + 1)
    };
    let graph = topology(&host(&[gpu(0, TO_SWITCH) + &pci(1, "", &(half(0) + &half(1)))]));
    assert_eq!(
        [brief(graph.gpu_to_gpu(1, 2)), brief(graph.gpu_to_gpu(1, 0))],
        ["LOC 2618", "NVL 185.4"]
    );
}

#[test]
fn hosts_in_one_file_meet_only_over_nvlink() {
    let between = |links| {
        let mut machine = host(&[gpu(0, links), gpu(1, links)]);
        machine.cpus[1].host_hash = Some(7);
        topology(&machine).gpu_to_gpu(0, 1).kind
    };
    assert_eq!([between(TO_SWITCH), between("")], [PathKind::Nvl, PathKind::Net]);
}

#[test]
fn routes_do_not_count_a_link_twice() {
    let graph = topology(&Machine::dgx1());
    let routes = |least| graph.routes(graph.gpus()[0].device, graph.gpus()[3].device, least);
    assert_eq!(
        Vec::from_iter(routes(0.0).paths.into_iter().map(brief)),
        ["NVL 40", "NVB 20", "NVB 20", "PHB 12"]
    );
    assert_eq!([0.0, 20.0, 21.0, 41.0].map(|least| routes(least).total), [92.0, 80.0, 40.0, 0.0]);
}

#[test]
fn ranks_may_share_a_gpu_or_name_one_that_was_not_found() {
    let mut machine = Machine::dgx1();
    let (known, stranger) = (topology(&machine).gpus()[5].bus_id, BusId::new(9, 9, 0, 0));
    machine.assign_ranks(&[known, stranger, known]);
    let graph = topology(&machine);
    assert_eq!(Vec::from_iter(graph.gpus().iter().map(|gpu| gpu.bus_id)), [known, stranger, known]);
    assert_eq!(
        [graph.gpu_to_gpu(0, 2).kind, graph.gpu_to_gpu(0, 1).kind],
        [PathKind::Loc, PathKind::Sys]
    );
    assert!(crate::has_note(&machine, "0009:09:00.0"));
}

#[test]
fn faults_that_name_nothing_are_refused() {
    let mut machine = Machine::dgx1();
    machine.fail_nvlink(3, 0).unwrap();
    assert_eq!(brief(topology(&machine).gpu_to_gpu(0, 3)), "NVL 20");
    machine.fail_nvlink(0, 3).unwrap();
    let before = machine.clone();
    let refusals = [
        (machine.fail_nvlink(0, 3), "no NVLink left between GPUs 0 and 3"),
        (machine.fail_nvlink(0, 8), "no GPU 8; the GPUs are: 0, 1,"),
        (machine.fail_switch_link(0), "GPU 0 and an NVSwitch"),
        (machine.fail_port(4), "no port 4"),
        (machine.keep_gpus(&[1, 9]), "no GPU 9"),
        (machine.narrow_pcie(BusId::new(0, 0x11, 0, 0), 32), "has 16 lanes"),
    ];
    for (outcome, words) in refusals {
        assert!(outcome.unwrap_err().to_string().contains(words), "{words}");
    }
    assert_eq!(machine, before);
}
