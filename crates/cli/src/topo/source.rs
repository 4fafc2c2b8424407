//! Which machine to look at, and what to break in it first.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use ferrule_base::settings::{Settings, Variables};
use ferrule_topo::{BusId, Machine, PathKind, Probe, Rules, Topology};

#[derive(clap::Args)]
pub(crate) struct Source {
    /// NCCL topology XML, `nvidia-smi topo -m` output or hwloc XML; `-` for standard input; or a
    /// built-in model: dgx1, dgx-a100, dgx-h100, pcie [default: this machine, with NCCL_TOPO_FILE]
    pub(super) file: Option<PathBuf>,
    /// Use only the GPUs with these ranks, such as 0,1,4-7
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// Take out one NVLink between two GPUs, or with A-switch to the NVSwitches; may be repeated
    #[arg(long, value_name = "A-B")]
    fail_link: Vec<String>,
    /// Take out a network port, by number or name; may be repeated
    #[arg(long, value_name = "PORT")]
    fail_nic: Vec<String>,
    /// Narrow the PCIe link above gpuN, netN or a bus id, as in gpu3=4; may be repeated
    #[arg(long, value_name = "DEVICE=LANES")]
    narrow_pcie: Vec<String>,
    /// Let no GPU forward between two others (NVB), as in Ferrule's own communicators
    #[arg(long)]
    no_relay: bool,
}

/// A machine as asked for.
pub(crate) struct Study {
    pub(crate) title: String,
    pub(crate) settings: Settings,
    pub(crate) machine: Machine,
    pub(crate) topology: Topology,
    /// The same GPUs without the faults, if any were asked for.
    pub(crate) healthy: Option<Topology>,
}

impl Source {
    pub(crate) fn study(&self) -> anyhow::Result<Study> {
        let (settings, warnings) = Settings::new(Variables::load())?;
        warnings.iter().for_each(|warning| eprintln!("ferrule: {warning}"));
        let (title, mut healthy) = self.read(&settings)?;
        let mut machine = healthy.clone();
        self.damage(&mut machine)?;
        if let Some(list) = &self.gpus {
            let keep = ranks(list)
                .and_then(|ranks| Ok(machine.keep_gpus(&ranks).and(healthy.keep_gpus(&ranks))?));
            keep.with_context(|| format!("--gpus {list}"))?;
        }
        let rules = rules(&settings, !self.no_relay)?;
        Ok(Study {
            title: machine.name.clone().filter(|name| !name.trim().is_empty()).unwrap_or(title),
            topology: Topology::new(&machine, &rules),
            healthy: (healthy != machine).then(|| Topology::new(&healthy, &rules)),
            machine,
            settings,
        })
    }

    fn read(&self, settings: &Settings) -> anyhow::Result<(String, Machine)> {
        let Some(path) = &self.file else {
            let mut machine = Probe::new().run();
            if let Some(file) = &settings.topology_file {
                machine = machine.overlaid(&Machine::read(file).context("NCCL_TOPO_FILE")?);
            }
            return Ok(("This machine".into(), machine));
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if path == Path::new("-") {
            let machine = Machine::read_from("standard input", std::io::stdin())?;
            return Ok(("Standard input".into(), machine));
        }
        match path.to_str().and_then(Machine::built_in).filter(|_| !path.is_file()) {
            Some(model) => Ok((name, model)),
            None if !path.exists() && !name.contains('.') => bail!(
                "there is no file {}, and the built-in models are {}",
                path.display(),
                Machine::BUILT_IN.join(", ")
            ),
            None => Ok((name, Machine::read(path)?)),
        }
    }

    fn damage(&self, machine: &mut Machine) -> anyhow::Result<()> {
        // Narrowing comes first, since it may name a port that is then taken out.
        for text in &self.narrow_pcie {
            narrow(machine, text).with_context(|| format!("--narrow-pcie {text}"))?;
        }
        for text in &self.fail_link {
            fail_link(machine, text).with_context(|| format!("--fail-link {text}"))?;
        }
        for text in &self.fail_nic {
            let fail = port(machine, text).and_then(|dev| Ok(machine.fail_port(dev)?));
            fail.with_context(|| format!("--fail-nic {text}"))?;
        }
        Ok(())
    }
}

fn rules(settings: &Settings, relay: bool) -> anyhow::Result<Rules> {
    let level = |text: &Option<String>| text.as_deref().map(PathKind::from_level).transpose();
    let mut rules = Rules::default();
    rules.p2p_level =
        if settings.p2p_disable { Some(PathKind::Loc) } else { level(&settings.p2p_level)? };
    rules.gdr_level = level(&settings.gdr_level)?;
    (rules.nvb, rules.pxn) = (relay, !settings.pxn_disable);
    Ok(rules)
}

/// A number, with or without a word such as `gpu` before it.
fn number(text: &str, prefix: &str) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    text.strip_prefix(prefix).unwrap_or(&text).trim().parse().ok()
}

fn ranks(list: &str) -> anyhow::Result<Vec<u32>> {
    let mut ranks = Vec::new();
    for part in list.trim().trim_end_matches(',').split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range =
            number(first, "gpu").zip(number(last, "gpu")).filter(|(first, last)| first <= last);
        let (first, last) =
            range.ok_or_else(|| anyhow!("{part:?} is not a rank or a range such as 4-7"))?;
        // One rank more than a file can hold is enough to be told that it is not there.
        for rank in (first..=last).take(ferrule_topo::MAX_DEVICES + 1) {
            if ranks.contains(&rank) {
                bail!("GPU {rank} is listed twice");
            }
            ranks.push(rank);
        }
    }
    Ok(ranks)
}

fn fail_link(machine: &mut Machine, text: &str) -> anyhow::Result<()> {
    let (a, b) = text.split_once('-').unwrap_or((text, ""));
    let is_switch = |end: &str| ["switch", "nvswitch"].contains(&&*end.trim().to_ascii_lowercase());
    match (number(a, "gpu"), number(b, "gpu")) {
        (Some(a), Some(b)) => {
            machine.fail_nvlink(a, b).map_err(|error| match machine.clone().fail_switch_link(a) {
                Ok(()) => anyhow!("{error}, so try --fail-link {a}-switch"),
                Err(_) => error.into(),
            })
        }
        (Some(gpu), None) if is_switch(b) => Ok(machine.fail_switch_link(gpu)?),
        (None, Some(gpu)) if is_switch(a) => Ok(machine.fail_switch_link(gpu)?),
        _ => bail!("expected two ranks, as in 0-1, or a rank and the NVSwitches, as in 0-switch"),
    }
}

fn port(machine: &Machine, text: &str) -> anyhow::Result<u32> {
    let named = machine.ports().find(|port| port.name == text.trim()).map(|port| port.dev);
    named.or(number(text, "net")).ok_or_else(|| {
        let names = machine.ports().map(|port| format!("{} ({:?})", port.dev, port.name));
        anyhow!("there is no such port; the ports are: {}", names.collect::<Vec<_>>().join(", "))
    })
}

fn narrow(machine: &mut Machine, text: &str) -> anyhow::Result<()> {
    let parts =
        text.split_once('=').and_then(|(device, lanes)| Some((device, number(lanes, "x")?)));
    let (device, lanes) = parts.context("expected a device and its lanes, as in gpu3=4")?;
    let card = if let Ok(bus_id) = device.parse::<BusId>() {
        bus_id
    } else if let Some(rank) = number(device, "gpu") {
        let found = machine.gpus().find(|(.., gpu)| gpu.rank == Some(rank));
        found.with_context(|| format!("there is no GPU {rank}"))?.1.bus_id
    } else {
        let dev = port(machine, device)?;
        let found = machine.devices().find(|(_, pci)| pci.ports.iter().any(|port| port.dev == dev));
        found.with_context(|| format!("there is no port {dev} on a PCIe link"))?.1.bus_id
    };
    Ok(machine.narrow_pcie(card, lanes)?)
}
