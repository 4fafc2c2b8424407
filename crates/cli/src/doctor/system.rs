//! The host's files and settings, as the checks read them. Any file may be missing.

use ferrule_base::settings::Variables;
use ferrule_net::Level;
use ferrule_net_ib::Port;
use ferrule_topo::BusId;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

const NVIDIA: u64 = 0x10de;
const DISPLAY_CLASS: u64 = 0x03;

pub(super) struct System {
    root: PathBuf,
    pub(super) variables: Variables,
    /// NVIDIA's GPUs, and the cards behind RDMA ports and interfaces that are up.
    pub(super) cards: Vec<Card>,
    pub(super) ports: Vec<Port>,
}

/// A PCI function. It prints as its address.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Function(PathBuf);

/// It prints as `GPU 0000:06:00.0` or `mlx5_0 (0000:0c:00.0)`.
pub(super) struct Card {
    pub(super) function: Function,
    /// The bridges above it, from its root port down.
    pub(super) bridges: Vec<Function>,
    /// Its adapter or interface, unless it is a GPU.
    nic: Option<String>,
}

impl System {
    pub(super) fn new(root: &Path, variables: Variables) -> Self {
        let ports = ferrule_net_ib::ports(&root.join("sys"));
        let mut system = Self { root: root.into(), variables, cards: Vec::new(), ports };
        let functions = system.list("sys/bus/pci/devices").into_iter();
        let gpus = functions.filter_map(|(_, folder)| Card::at(&folder, None)).filter(|card| {
            let number = |file| card.function.hex(file).unwrap_or(0);
            number("vendor") == NVIDIA && number("class") >> 16 == DISPLAY_CLASS
        });
        let active = system.ports.iter().filter(|port| port.is_active());
        let adapters =
            active.filter_map(|port| Card::at(port.pci_path.as_ref()?, Some(&port.adapter)));
        let interfaces = system.list("sys/class/net").into_iter().filter_map(|(name, folder)| {
            let is_up = read(folder.join("operstate")).is_some_and(|state| state == "up");
            Card::at(&folder.join("device"), Some(&name)).filter(|_| is_up)
        });
        for card in gpus.chain(adapters).chain(interfaces).collect::<Vec<_>>() {
            if system.cards.iter().all(|known| known.function != card.function) {
                system.cards.push(card);
            }
        }
        system
    }

    pub(super) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    pub(super) fn read(&self, name: impl AsRef<Path>) -> Option<String> {
        read(self.path(name))
    }

    /// The entries of a folder, by name.
    pub(super) fn list(&self, name: &str) -> Vec<(String, PathBuf)> {
        let entries = fs::read_dir(self.path(name)).into_iter().flatten().flatten();
        let mut entries: Vec<_> = entries
            .map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
            .collect();
        entries.sort();
        entries
    }

    pub(super) fn gpus(&self) -> impl Iterator<Item = &Card> {
        self.cards.iter().filter(|card| card.is_gpu())
    }

    pub(super) fn host_name(&self) -> String {
        self.read("proc/sys/kernel/hostname").unwrap_or_else(|| "this host".into())
    }

    pub(super) fn is_virtual_machine(&self) -> bool {
        let cpus = self.read("proc/cpuinfo").unwrap_or_default();
        field(&cpus, "flags").is_some_and(|flags| flags.contains("hypervisor"))
    }

    pub(super) fn is_set(&self, flag: &str) -> bool {
        self.variables.get(flag).is_some_and(|value| value != "0")
    }

    /// What a network back end would be given in a job, but for the log.
    pub(super) fn plugin_host(
        &self,
        log: impl Fn(Level, &str) + Send + Sync + 'static,
    ) -> ferrule_net::Host {
        let variables = self.variables.clone();
        let look_up = move |name: &str| variables.get(name).map(String::from);
        ferrule_net::Host::new(log, move |name| look_up(name).or_else(|| std::env::var(name).ok()))
    }
}

impl Card {
    /// The card that a folder under `/sys/devices` is, or belongs to.
    fn at(folder: &Path, nic: Option<&str>) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        let is_function = |folder: &&Path| {
            folder.file_name().is_some_and(|name| name.to_string_lossy().parse::<BusId>().is_ok())
        };
        let upwards = folder.ancestors().skip_while(|it| !is_function(it)).take_while(is_function);
        let mut bridges: Vec<_> = upwards.map(|folder| Function(folder.into())).collect();
        bridges.reverse();
        Some(Self { function: bridges.pop()?, bridges, nic: nic.map(String::from) })
    }

    pub(super) fn is_gpu(&self) -> bool {
        self.nic.is_none()
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.nic {
            None => write!(f, "GPU {}", self.function),
            Some(name) => write!(f, "{name} ({})", self.function),
        }
    }
}

impl Function {
    pub(super) fn path(&self, file: &str) -> PathBuf {
        self.0.join(file)
    }

    pub(super) fn read(&self, file: &str) -> Option<String> {
        read(self.path(file))
    }

    fn hex(&self, file: &str) -> Option<u64> {
        hex(&self.read(file)?)
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.file_name().unwrap_or_default().display().fmt(f)
    }
}

pub(super) fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim().into())
}

pub(super) fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// The value on the first line of the form `key: value`.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.trim_start().strip_prefix(':')?.trim()))
}

/// A size in the largest unit of which it is a whole number, or nearly.
pub(super) fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(4);
    let amount = count as f64 / (1_u64 << (10 * power)) as f64;
    format!(
        "{} {}",
        (amount * 10.0).round() / 10.0,
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}
