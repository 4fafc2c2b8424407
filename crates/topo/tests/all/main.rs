//! The crate's tests, through its public API.

mod alone;
mod files;
mod other_formats;
mod paths;
mod probing;
mod real_machines;

use ferrule_topo::{Machine, Path, Rules, Topology};

fn topology(machine: &Machine) -> Topology {
    Topology::new(machine, &Rules::default())
}

/// A path as `NVL 40`.
fn brief(path: Path) -> String {
    format!("{} {}", path.kind, path.bandwidth)
}

fn parse(text: &str) -> Machine {
    Machine::parse("test", text.as_bytes()).unwrap()
}

/// The same machine, from its XML with some text replaced.
fn edited(machine: &Machine, from: &str, to: &str) -> Machine {
    let text = machine.to_xml();
    assert!(text.contains(from), "{from} is not in {text}");
    parse(&text.replace(from, to))
}

fn has_note(machine: &Machine, words: &str) -> bool {
    machine.notes.iter().any(|note| note.contains(words))
}

const MATRIX: &str = include_str!("../fixtures/matrix.txt");
const HWLOC: &str = include_str!("../fixtures/hwloc.xml");
