//! How long planning takes: `cargo bench -p ferrule-graph --bench plan [-- FILE…]`.
//!
//! Each figure is the median of five runs, and covers finding paths and searching for rings and
//! trees. Files are topologies to time beside the built-in ones.

use std::{error::Error, hint::black_box, time::Instant};

use ferrule_base::Rank;
use ferrule_graph::plan::{HostPlan, Options, PlanError, join, plan};
use ferrule_topo::{Machine, Rules, Topology};

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:<44} {:>6} {:>10} {:>11}", "search", "cases", "median ms", "slowest ms");
    for name in Machine::BUILT_IN {
        report(name, &Vec::from_iter(Machine::built_in(name)));
    }
    report("dgx1, one or two links down", &dgx1_failures());
    report("dgx1, every subset of GPUs", &dgx1_subsets());
    let files = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let files = files.map(Machine::read).collect::<Result<Vec<_>, _>>()?;
    report("files", &files);

    let machine = Machine::dgx_h100();
    let milliseconds = time(|| plan_job(&machine, 1024))?;
    println!("\n1,024 dgx-h100 nodes, from one host's plan to the layout: {milliseconds:.1} ms");
    Ok(())
}

fn plan_host(machine: &Machine, hosts: usize) -> Result<HostPlan, PlanError> {
    plan(&Topology::new(machine, &Rules::default()), &Options::for_hosts(hosts))
}

/// All that one rank does: plan its host, decode every host's plan, and join them.
fn plan_job(machine: &Machine, hosts: usize) -> Result<ferrule_graph::Layout, PlanError> {
    let bytes = plan_host(machine, hosts)?.to_bytes();
    let plans = (0..hosts).map(|_| HostPlan::from_bytes(&bytes)).collect::<Result<Vec<_>, _>>()?;
    let ranks: Vec<Rank> = (0..8 * hosts as u32).map(Rank).collect();
    Ok(join(&plans.iter().zip(ranks.chunks(8)).collect::<Vec<_>>())?.layout())
}

fn time<T>(mut work: impl FnMut() -> Result<T, PlanError>) -> Result<f64, PlanError> {
    let mut runs = [0.0; 5];
    for run in &mut runs {
        let start = Instant::now();
        black_box(work()?);
        *run = start.elapsed().as_secs_f64() * 1e3;
    }
    runs.sort_by(f64::total_cmp);
    Ok(runs[2])
}

/// Machines that have no plan, such as skeletons, are not counted.
fn report(name: &str, machines: &[Machine]) {
    for (hosts, label) in [(1, "one node"), (4, "four nodes")] {
        let times = machines.iter().filter_map(|machine| time(|| plan_host(machine, hosts)).ok());
        let mut times: Vec<f64> = times.collect();
        times.sort_by(f64::total_cmp);
        if let Some(slowest) = times.last() {
            let (name, median) = (format!("{name}, {label}"), times[times.len() / 2]);
            println!("{name:<44} {:>6} {median:>10.1} {slowest:>11.1}", times.len());
        }
    }
}

fn dgx1_failures() -> Vec<Machine> {
    let pairs = Vec::from_iter((0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b))));
    let without = |machine: &Machine, &(a, b): &(u32, u32)| {
        let mut machine = machine.clone();
        machine.fail_nvlink(a, b).ok().map(|()| machine)
    };
    let mut machines = Vec::new();
    for (index, first) in pairs.iter().enumerate() {
        let Some(one_down) = without(&Machine::dgx1(), first) else { continue };
        machines.extend(pairs[index..].iter().filter_map(|second| without(&one_down, second)));
        machines.push(one_down);
    }
    machines
}

fn dgx1_subsets() -> Vec<Machine> {
    let subset = |set: u8| {
        let mut machine = Machine::dgx1();
        let ranks = Vec::from_iter((0..8).filter(|rank| set >> rank & 1 == 1));
        machine.keep_gpus(&ranks).ok().map(|()| machine)
    };
    (0..=255u8).filter(|set| set.count_ones() > 1).filter_map(subset).collect()
}
