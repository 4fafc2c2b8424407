//! The algorithms that tell hosts apart, on two unequal hosts.

use crate::harness::{SMALL, passes};
use ferrule_net::Host;
use ferrule_net_sharp::Aggregator;

const JOB: &str = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=TUNING --ranks 3 --mode processes --hosts 2";

#[test]
fn hosts_of_gpus_reduce_hierarchically() {
    let text = passes(&format!("{SMALL} {JOB} NCCL_ALGO=Hierarchical all-reduce"));
    assert!(text.contains("Hierarchical"), "{text}");
}

#[test]
fn the_proxy_reaches_a_collnet() {
    let host = Host::with_settings(&[("NCCL_SOCKET_IFNAME", "lo"), ("FERRULE_SECRET", "sesame")]);
    let aggregator = Aggregator::bind("127.0.0.1:0", 1 << 30, host).unwrap();
    let plugin = std::env::current_exe().unwrap().with_file_name("libnccl_net_sharp.so");
    let network = format!(
        "NCCL_NET_PLUGIN={} FERRULE_AGGREGATORS={} FERRULE_AGGREGATOR_SECRET=sesame",
        plugin.display(),
        aggregator.address()
    );
    std::thread::spawn(|| aggregator.run());
    for (algorithm, checks) in [("CollNetChain", "all-reduce"), ("CollNetDirect", "graphs")] {
        let text = passes(&format!("{SMALL} {JOB} {network} NCCL_ALGO={algorithm} {checks}"));
        let mut plans = text.lines().filter(|line| line.contains("INFO AllReduce(")).peekable();
        assert!(plans.peek().is_some() && plans.all(|plan| plan.contains(algorithm)), "{text}");
    }
    // With one rank a host, only the CollNet lies between those that disagree.
    passes(&format!(
        "{SMALL} {network} NCCL_ALGO=CollNet --ranks 2 --mode processes --hosts 2 mismatch"
    ));
}
