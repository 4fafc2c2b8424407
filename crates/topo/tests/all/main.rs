//! The crate's tests, through its public API.

mod real_machines;

use ferrule_topo::{Machine, Path, Rules, Topology};

fn topology(machine: &Machine) -> Topology {
    Topology::new(machine, &Rules::default())
}

/// A path as `NVL 40`.
fn brief(path: Path) -> String {
    format!("{} {}", path.kind, path.bandwidth)
}
