//! Planning channels over a topology.

mod files;
mod jobs;
mod search;
mod validator;
mod yardsticks;

use ferrule_graph::plan::{Channels, HostPlan, Options, bound, plan, validate};
use ferrule_topo::{Machine, Rules, Topology};

/// A plan that has passed the validator, and keeps within its bound.
fn planned(machine: &Machine, hosts: usize) -> (Topology, HostPlan) {
    let (topology, options) =
        (Topology::new(machine, &Rules::default()), Options::for_hosts(hosts));
    let host = plan(&topology, &options).unwrap();
    validate(&topology, &host).unwrap();
    assert!(
        host.nodes[0].rings.bandwidth() <= bound(&topology, &options).unwrap().bandwidth + 1e-6
    );
    (topology, host)
}

fn rings(machine: &Machine, hosts: usize) -> Channels {
    planned(machine, hosts).1.nodes.swap_remove(0).rings
}

/// GB/s of all rings, to three places.
fn total(machine: &Machine, hosts: usize) -> f64 {
    (rings(machine, hosts).bandwidth() * 1e3).round() / 1e3
}

/// The same machine, from its XML with some text replaced.
fn edited(machine: &Machine, from: &str, to: &str) -> Machine {
    let text = machine.to_xml();
    assert!(text.contains(from), "{from} is not in {text}");
    Machine::parse("edited", text.replace(from, to).as_bytes()).unwrap()
}

/// Two sockets whose link (10 GB/s) is slower than their ports (12.5 GB/s).
fn split_host() -> Machine {
    edited(&Machine::pcie_host(), "modelid=\"143\"", "modelid=\"85\"")
}
