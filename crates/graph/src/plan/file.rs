//! NCCL's graph files: `NCCL_GRAPH_FILE` and `NCCL_GRAPH_DUMP_FILE`.

use ferrule_topo::{
    PathKind, Topology,
    xml::{self, Element, Fault},
};

use super::{
    Channels, HostPlan, MAX_CHANNELS, NodeChannel, Pattern, PlanError, Ports,
    validate::{check_channel, widest},
};

/// In a file of several hosts, the top byte of a `dev` is the host.
const HOST_SHIFT: u32 = 56;

impl HostPlan {
    /// The first node's channels as a graph file, which NCCL reads too.
    pub fn to_graph_xml(&self, topology: &Topology) -> String {
        let mut text = String::from("<graphs version=\"1\">\n");
        let node = self.nodes.iter().take(1);
        for (pattern, channels) in
            node.flat_map(|node| Pattern::ALL.map(|one| (one, node.channels(one))))
        {
            let Channels { list, width } = channels;
            let (inside, between) = channels.worst_kinds(topology, pattern);
            let crosses = |ports: Ports| ports.entry != ports.exit;
            text += &format!(
                "  <graph id=\"{}\" pattern=\"{}\" crossnic=\"{}\" nchannels=\"{}\" \
                 speedintra=\"{width}\" speedinter=\"{width}\" latencyinter=\"0\" \
                 typeintra=\"{inside}\" typeinter=\"{}\" samechannels=\"{}\">\n",
                pattern as usize,
                if pattern == Pattern::Ring { 4 } else { 3 },
                u8::from(list.iter().filter_map(|channel| channel.ports).any(crosses)),
                list.len(),
                between.unwrap_or(PathKind::Pix),
                u8::from(list.iter().all(|channel| channel.order == list[0].order)),
            );
            list.iter().for_each(|channel| write_channel(topology, channel, &mut text));
            text += "  </graph>\n";
        }
        text + "</graphs>\n"
    }

    /// This plan with the channels of a graph file in place of its own; `name` stands for the file
    /// in errors. Patterns that the file lacks stay as they are. Channels get the width that the
    /// links have for them, whatever speed the file claims.
    pub fn with_graph_xml(
        &self,
        topology: &Topology,
        name: &str,
        bytes: &[u8],
    ) -> Result<Self, PlanError> {
        let read = || {
            let root = xml::parse(bytes)?;
            if root.name != "graphs" {
                return Err(
                    root.fault(format!("the root element is <{}>, not <graphs>", root.name))
                );
            }
            let mut plan = self.clone();
            for graph in root.all("graph") {
                let id: usize = graph.number("id")?.ok_or_else(|| graph.lacks("id"))?;
                // The ids above these are for NVLS and direct CollNet.
                if let Some(&pattern) = Pattern::ALL.get(id) {
                    plan.replace(topology, pattern, graph)?;
                }
            }
            Ok(plan)
        };
        read().map_err(|fault: Fault| fault.in_file(name).into())
    }

    fn replace(
        &mut self,
        topology: &Topology,
        pattern: Pattern,
        graph: &Element,
    ) -> Result<(), Fault> {
        let count = graph.all("channel").count();
        if let Some(stated) = graph.number::<usize>("nchannels")?.filter(|&stated| stated != count)
        {
            return Err(
                graph.fault(format!("nchannels is {stated}, but there are {count} channels"))
            );
        }
        if count > MAX_CHANNELS {
            return Err(
                graph.fault(format!("more than {MAX_CHANNELS} channels, which is the limit"))
            );
        }
        let networked =
            self.nodes.iter().flat_map(|node| &node.rings.list).any(|ring| ring.ports.is_some());
        let read = |element| read_channel(topology, element, pattern, networked);
        let mut list = graph.all("channel").map(read).collect::<Result<Vec<_>, _>>()?;
        let Some(rank) = list.first().and_then(|channel| channel.order.first()) else {
            return if count == 0 { Ok(()) } else { Err(graph.fault("a channel holds no <gpu>")) };
        };
        let ranks = |node: &super::NodePlan| {
            node.rings.list.first().map_or(vec![], |ring| ring.order.clone())
        };
        let split = self.nodes.len() > 1;
        let node = self.nodes.iter_mut().find(|node| ranks(node).contains(rank));
        let node = node.ok_or_else(|| graph.fault("the plan is for another machine"))?;
        if pattern == Pattern::CollNet && node.collnet.list.is_empty() {
            return Ok(());
        }
        let mut group = ranks(node);
        group.sort_unstable();
        for (channel, element) in list.iter().zip(graph.all("channel")) {
            check_channel(topology, pattern, channel, &group, networked)
                .map_err(|cause| element.fault(format!("this channel {cause}")))?;
        }
        let paired = list.chunks(2).all(|pair| pair.first() == pair.get(1));
        if pattern == Pattern::Tree && networked && !paired {
            list = list
                .into_iter()
                .flat_map(|chain| [chain.clone(), chain])
                .take(MAX_CHANNELS)
                .collect();
        }
        // The search knew what the host's other nodes leave of shared links; do not claim more.
        let searched = node.channels(pattern).bandwidth() / list.len() as f64;
        let width = widest(topology, pattern, &list).unwrap_or(searched);
        *node.channels_mut(pattern) =
            Channels { list, width: if split { width.min(searched) } else { width } };
        if !networked {
            node.inside_bandwidth = node.rings.bandwidth();
        }
        Ok(())
    }
}

fn write_channel(topology: &Topology, channel: &NodeChannel, text: &mut String) {
    let gpus = channel.order.iter().filter_map(|&rank| topology.gpu_of_rank(rank));
    let gpus: Vec<u64> = gpus.map(|gpu| gpu_dev(topology, gpu)).collect();
    let net = |dev: u32, gpu: Option<&u64>| {
        ("net", gpu.map_or(0, |gpu| gpu >> HOST_SHIFT << HOST_SHIFT) | u64::from(dev))
    };
    let entry = channel.ports.map(|ports| net(ports.entry, gpus.first()));
    let exit = channel.ports.map(|ports| net(ports.exit, gpus.last()));
    *text += "    <channel>\n";
    for (tag, dev) in entry.into_iter().chain(gpus.iter().map(|&dev| ("gpu", dev))).chain(exit) {
        *text += &format!("      <{tag} dev=\"{dev:#x}\"/>\n");
    }
    *text += "    </channel>\n";
}

fn gpu_dev(topology: &Topology, gpu: usize) -> u64 {
    let gpu = &topology.gpus()[gpu];
    (topology.device(gpu.device).host as u64) << HOST_SHIFT | u64::from(gpu.gpu.dev)
}

fn read_channel(
    topology: &Topology,
    channel: &Element,
    pattern: Pattern,
    networked: bool,
) -> Result<NodeChannel, Fault> {
    // NCCL writes `0x` before a hexadecimal number; its older versions wrote decimal.
    let dev = |element: &Element| {
        let hex =
            element.get("dev").is_some_and(|text| text.contains(|c: char| c.is_ascii_alphabetic()));
        if hex { element.hex::<u64>("dev")? } else { element.number("dev")? }
            .ok_or_else(|| element.lacks("dev"))
    };
    let mut order: Vec<u32> = Vec::new();
    for element in channel.all("gpu") {
        let dev = dev(element)?;
        let there = (0..topology.gpus().len()).filter(|&gpu| gpu_dev(topology, gpu) == dev);
        let there: Vec<u32> = there.map(|gpu| topology.gpus()[gpu].rank).collect();
        if there.is_empty() {
            return Err(element.fault(format!("GPU {dev} is not among this job's GPUs")));
        }
        // Ranks that share a GPU go together, at its first mention.
        if there.len() == 1 || !order.contains(&there[0]) {
            order.extend(there);
        }
        if order.len() > topology.gpus().len() {
            return Err(element.fault(format!("GPU {dev} is one more than this job has")));
        }
    }
    let nets = channel.all("net").map(|element| Ok(dev(element)? as u32));
    let ports = match nets.collect::<Result<Vec<u32>, Fault>>()?[..] {
        _ if !networked => None,
        [] => None,
        [entry, exit] if pattern == Pattern::Ring => Some(Ports { entry, exit }),
        [entry] | [entry, _] => Some(Ports { entry, exit: entry }),
        _ => return Err(channel.fault("a channel has at most two <net>")),
    };
    Ok(NodeChannel { order, ports })
}
