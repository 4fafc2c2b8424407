//! The machine as a Graphviz graph.

use ferrule_graph::plan::{Ends, HostPlan, Pattern};
use ferrule_topo::{DeviceKind, LinkKind};

use super::{
    printable, rate,
    source::Study,
    svg::{colours, distinct_rings},
};

pub(crate) fn draw(Study { title, topology, .. }: &Study, plan: Option<&HostPlan>) -> String {
    let mut lines = vec![
        format!(
            "label=\"{}\\nGB/s in each direction\" labelloc=t fontname=Helvetica",
            quoted(title)
        ),
        "node [shape=box style=\"rounded,filled\" fontname=Helvetica fontsize=11]".into(),
        "edge [dir=none fontname=Helvetica fontsize=9]".into(),
    ];
    for (index, device) in topology.devices().iter().enumerate() {
        let detail = match topology.nets().iter().find(|net| net.device.0 == index) {
            Some(net) => Some(net.port.name.clone()),
            None if matches!(device.kind, DeviceKind::Gpu { .. }) => {
                device.bus_id.map(|id| id.to_string())
            }
            None => None,
        };
        let detail = detail.map_or(String::new(), |detail| format!("\\n{}", quoted(&detail)));
        let (label, (fill, edge)) = (quoted(&device.label), colours::device(&device.kind));
        lines.push(format!(
            "d{index} [label=\"{label}{detail}\" fillcolor=\"{fill}\" color=\"{edge}\"]"
        ));
    }
    for link in topology.links() {
        let back = link.reverse.map(|id| topology.link(id).bandwidth);
        // Two equal directions make one line.
        if link.from > link.to && back == Some(link.bandwidth) {
            continue;
        }
        let arrow = if back == Some(link.bandwidth) { "" } else { " dir=forward" };
        let tree = matches!(link.kind, LinkKind::Pcie | LinkKind::Network) && link.from < link.to;
        // Stepping GPUs down along their NVLinks keeps those links from piling up in one row.
        let fabric = link.kind == LinkKind::NvLink;
        lines.push(format!(
            "d{} -> d{} [label=\"{}\" color=\"{}\" constraint={}{arrow}]",
            link.from.0,
            link.to.0,
            rate(link.bandwidth),
            colours::link(link.kind),
            tree || fabric,
        ));
    }
    for (index, ring) in plan.map(distinct_rings).unwrap_or_default().iter().enumerate() {
        let colour = colours::ring(index);
        for hop in ring.channel.hops(topology, Pattern::Ring) {
            let (Some(&first), Some(&last)) = (hop.path.links.first(), hop.path.links.last())
            else {
                continue;
            };
            let style = if matches!(hop.ends, Ends::Gpus(..)) { "solid" } else { "dashed" };
            lines.push(format!(
                "d{} -> d{} [dir=forward constraint=false penwidth=2 color=\"{colour}\" \
                 style={style} tooltip=\"ring {}: {}\"]",
                topology.link(first).from.0,
                topology.link(last).to.0,
                ring.first,
                hop.path.kind,
            ));
        }
    }
    let body: String = lines.iter().map(|line| format!("  {line}\n")).collect();
    format!("digraph topology {{\n{body}}}\n")
}

/// Text for a quoted label, in which Graphviz gives meaning to backslashes and entities.
fn quoted(text: &str) -> String {
    printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
