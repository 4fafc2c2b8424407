#![no_main]

use ferrule_base::Rank;
use ferrule_graph::plan::{HostPlan, join};

// A host's plan, as the other hosts get it.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [gpus, bytes @ ..] = bytes else { return };
    let Ok(plan) = HostPlan::from_bytes(bytes) else { return };
    let gpus = u32::from(gpus % 4) + 1;
    let [first, second] = [0, gpus].map(|first| Vec::from_iter((first..first + gpus).map(Rank)));
    for hosts in [&[(&plan, &first[..])][..], &[(&plan, &first), (&plan, &second)]] {
        if let Ok(job) = join(hosts) {
            drop((job.layout(), job.machine()));
        }
    }
});
