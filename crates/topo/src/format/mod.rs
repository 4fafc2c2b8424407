//! Files: telling the formats apart, and the limits that hold for all of them.

mod hwloc;
mod nccl_read;
mod nccl_write;
mod smi;
mod text;
pub mod xml;

use std::{fs::File, io::Read, path::Path};

use crate::{Error, Machine};

/// The largest file that is read.
pub const MAX_FILE_BYTES: usize = 16 << 20;
/// The deepest nesting of XML elements.
pub const MAX_DEPTH: usize = 64;
/// The most devices in a file: CPUs, PCI switches and cards, and network ports.
pub const MAX_DEVICES: usize = 4096;
/// The most NUMA nodes in a file.
pub const MAX_NUMA_NODES: usize = 256;

use xml::Fault;

impl Machine {
    /// Reads a file in any format that [`Machine::parse`] knows.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| Error::Io { path: path.into(), cause })?;
        Self::read_from(&path.display().to_string(), file)
    }

    /// Like [`Machine::read`], from a stream that `name` stands for in errors.
    pub fn read_from(name: &str, source: impl Read) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let read = source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
        read.map_err(|cause| Error::Io { path: name.into(), cause })?;
        Self::parse(name, &bytes)
    }

    /// Reads NCCL's topology XML, the output of `nvidia-smi topo -m` or hwloc's XML, telling them
    /// apart by content. `name` stands for the file in errors. Whatever had to be assumed is in
    /// [`Machine::notes`].
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        parse(bytes).map_err(|fault| fault.in_file(name))
    }
}

fn parse(bytes: &[u8]) -> Result<Machine, Fault> {
    let text = text::decode(bytes)?;
    let markup = text::markup_start(&text).is_some();
    let known_root = text.contains("<system") || text.contains("<topology");
    if !(markup && known_root) && smi::recognises(&text) {
        return smi::read(&text);
    }
    if !markup {
        let found = if text.trim().is_empty() { "the file is empty" } else { "unknown format" };
        let expected = "expected NCCL's XML, the output of `nvidia-smi topo -m` or hwloc's XML";
        return Err(Fault::new(1, format!("{found}; {expected}")));
    }
    let root = xml::parse_text(&text)?;
    match root.name.as_str() {
        "system" => nccl_read::read(&root),
        "topology" => hwloc::read(&root),
        "graphs" => Err(root.fault("this is a graph file (NCCL_GRAPH_FILE), not a topology")),
        other => Err(root.fault(format!(
            "the root element is <{other:.40}>; expected NCCL's <system> or hwloc's <topology>"
        ))),
    }
}

fn too_many_devices(line: usize) -> Fault {
    Fault::new(line, format!("more than {MAX_DEVICES} devices, which is the limit"))
}

fn too_many_numa_nodes(line: usize) -> Fault {
    Fault::new(line, format!("more than {MAX_NUMA_NODES} NUMA nodes, which is the limit"))
}
