//! The machine as a picture, with a plan's first ring on its links and every ring below it.

pub(crate) mod canvas;
pub(crate) mod colours;
mod place;

use std::f64::consts::TAU;

use ferrule_graph::plan::{Ends, HostPlan, NodeChannel, Pattern};
use ferrule_topo::{DeviceId, DeviceKind, Link, LinkKind, PathKind, Topology};

use super::{counted, printable, rate, source::Study};
use canvas::{Canvas, Curve, Point};
use colours::{FAULT, INK, QUIET};
use place::{MARGIN, PORT_HEIGHT, Placement};

/// A ring, and the channels that take it.
pub(crate) struct Ring<'a> {
    pub(crate) channel: &'a NodeChannel,
    /// The first channel's number.
    pub(crate) first: usize,
    pub(crate) count: usize,
    /// GB/s of all of them.
    pub(crate) bandwidth: f64,
}

pub(crate) fn distinct_rings(plan: &HostPlan) -> Vec<Ring<'_>> {
    let mut rings: Vec<Ring> = Vec::new();
    for node in &plan.nodes {
        for (first, channel) in node.rings.list.iter().enumerate() {
            let index =
                rings.iter().position(|ring| ring.channel == channel).unwrap_or_else(|| {
                    rings.push(Ring { channel, first, count: 0, bandwidth: 0.0 });
                    rings.len() - 1
                });
            rings[index].count += 1;
            rings[index].bandwidth += node.rings.width;
        }
    }
    rings
}

pub(crate) fn draw(study: &Study, plan: Option<&HostPlan>) -> String {
    let (topology, title) = (&study.topology, printable(&study.title));
    // The healthy machine has every device and link of the damaged one, and so sets the places.
    let whole = study.healthy.as_ref().unwrap_or(topology);
    let placement =
        Placement::new(whole, 76.0, 600.0 + 9.0 * title.chars().take(36).count() as f64);
    let damage = Damage::new(whole, topology);
    let mut canvas = Canvas::default();

    let mut summary = format!(
        "{}, {}",
        counted(topology.gpus().len(), "GPU"),
        counted(topology.nets().len(), "network port")
    );
    if let Some(rings) = plan.map(|plan| &plan.nodes[0].rings) {
        summary += &format!(
            "; {}, {} GB/s in all",
            counted(rings.list.len(), "ring"),
            rate(rings.bandwidth())
        );
    }
    let key = [
        (true, "Links show GB/s in each direction."),
        (plan.is_some(), " Blue: ring 0."),
        (study.healthy.is_some(), " Red: failed or narrowed."),
    ];
    let key: String = key.into_iter().filter(|&(shown, _)| shown).map(|(_, text)| text).collect();
    canvas.caption((MARGIN, 26.0), 17.0, INK, &format!("{}: {summary}", shortened(&title, 36)));
    canvas.caption((MARGIN, 48.0), 11.0, QUIET, &key);

    let tags = draw_links(&mut canvas, &placement, whole, &damage);
    let rings = plan.map(distinct_rings).unwrap_or_default();
    for ring in rings.iter().filter(|ring| ring.first == 0) {
        for link in
            ring.channel.hops(topology, Pattern::Ring).iter().flat_map(|hop| &hop.path.links)
        {
            let link = topology.link(*link);
            let (from, to) = (damage.places[link.from.0], damage.places[link.to.0]);
            let same = whole
                .links()
                .iter()
                .find(|old| (old.from, old.to, old.kind) == (from, to, link.kind));
            if let Some(curve) = same.and_then(|link| placement.curve(link)) {
                canvas.line(curve.beside(3.0), colours::ring(0), 2.2, false);
                let along = if link.kind == LinkKind::Pcie { 0.55 } else { 0.3 };
                canvas.arrowhead(curve.beside(3.0), along, colours::ring(0));
            }
        }
    }
    tags.into_iter().for_each(|(at, colour, text)| canvas.tag(at, colour, &text));
    draw_devices(&mut canvas, &placement, whole, &damage);

    let mut bottom =
        draw_panels(&mut canvas, topology, &rings, placement.width, placement.bottom + MARGIN);
    for note in &study.machine.notes {
        let room = (placement.width / 6.0) as usize;
        canvas.caption((MARGIN, bottom), 11.0, QUIET, &shortened(&format!("Note: {note}"), room));
        bottom += 16.0;
    }
    canvas.finish(&title, (placement.width, bottom + 4.0))
}

/// How a damaged machine lies on the healthy one.
struct Damage<'a> {
    damaged: &'a Topology,
    /// For each of its devices, the healthy machine's.
    places: Vec<DeviceId>,
}

impl<'a> Damage<'a> {
    fn new(whole: &Topology, damaged: &'a Topology) -> Self {
        // Faults only take devices away, so the rest keep their order.
        let mut candidates = whole.devices().iter().enumerate();
        let place = |device: &ferrule_topo::Device| {
            let same =
                candidates.find(|(_, old)| (&old.label, old.host) == (&device.label, device.host));
            DeviceId(same.map_or(0, |(index, _)| index))
        };
        Self { damaged, places: damaged.devices().iter().map(place).collect() }
    }

    /// The GB/s that one of the healthy machine's links has left.
    fn left(&self, link: &Link) -> f64 {
        let now = |id| self.places.binary_search(&id).ok().map(DeviceId);
        let Some((from, to)) = now(link.from).zip(now(link.to)) else { return 0.0 };
        let links = self.damaged.links();
        let found = links
            .binary_search_by_key(&(from, to, link.kind), |link| (link.from, link.to, link.kind));
        found.map_or(0.0, |index| links[index].bandwidth)
    }
}

/// Draws the lines, and returns their tags, which go on top of all lines.
fn draw_links(
    canvas: &mut Canvas,
    placement: &Placement,
    whole: &Topology,
    damage: &Damage,
) -> Vec<(Point, &'static str, String)> {
    let mut tags = Vec::new();
    for link in whole.links().iter().filter(|link| link.from < link.to || link.reverse.is_none()) {
        let Some(curve) = placement.curve(link) else { continue };
        let left = damage.left(link);
        let back = link.reverse.map_or(0.0, |id| damage.left(whole.link(id)));
        let hurt = left < link.bandwidth;
        let width = (link.bandwidth / 12.0).sqrt().clamp(1.0, 4.0) * 1.3;
        canvas.line(curve, if hurt { FAULT } else { colours::link(link.kind) }, width, hurt);
        let text = match () {
            () if hurt => format!("{} of {}", rate(left), rate(link.bandwidth)),
            () if back != left => format!("{} / {}", rate(left), rate(back)),
            () if left >= 5000.0 => continue,
            () => rate(left),
        };
        let from_cpu = matches!(whole.device(link.from).kind, DeviceKind::Cpu(_));
        let along = match link.kind {
            LinkKind::Pcie => 0.78,
            // A GPU's other link to its CPU has its tag higher up, clear of the PCIe link's.
            LinkKind::C2c | LinkKind::NvLink if from_cpu => 0.35,
            _ => 0.5,
        };
        tags.push((curve.at(along), if hurt { FAULT } else { QUIET }, text));
    }
    tags
}

fn draw_devices(canvas: &mut Canvas, placement: &Placement, whole: &Topology, damage: &Damage) {
    let ink = |id, colour| if damage.places.binary_search(&id).is_ok() { colour } else { FAULT };
    for (index, device) in whole.devices().iter().enumerate() {
        let id = DeviceId(index);
        let Some(((x, y), size)) = placement.frame(id) else { continue };
        let (fill, edge) = colours::device(&device.kind);
        canvas.frame((x, y), size, 5.0, (fill, ink(id, edge)));
        let address = device.bus_id.map_or(String::new(), |bus_id| bus_id.to_string());
        let address = address.strip_prefix("0000:").unwrap_or(&address);
        match device.kind {
            DeviceKind::Gpu { .. } => {
                canvas.label((x, y - 6.0), 13.0, INK, &shortened(&device.label, 10));
                canvas.label((x, y + 9.0), 9.0, QUIET, address);
            }
            DeviceKind::Switch => canvas.label(
                (x, y),
                9.0,
                QUIET,
                &if address.len() > 7 { address.into() } else { format!("PCIe {address}") },
            ),
            DeviceKind::Nic => {
                let nets = whole
                    .nets()
                    .iter()
                    .filter(|net| placement.children[index].contains(&net.device));
                for (row, net) in nets.enumerate() {
                    let y = y - size.1 / 2.0 + 13.0 + PORT_HEIGHT * row as f64;
                    let label = format!("NET {} · {}", net.port.dev, rate(net.port.bandwidth()));
                    let size = if label.chars().count() > 12 { 9.0 } else { 10.5 };
                    canvas.label((x, y), size, ink(net.device, INK), &label);
                    canvas.label(
                        (x, y + 13.0),
                        9.0,
                        ink(net.device, QUIET),
                        &shortened(&net.port.name, 13),
                    );
                }
            }
            _ => canvas.label((x, y), 13.0, INK, &device.label),
        }
    }
}

/// Each ring by itself, over its GPUs' direct NVLinks. Returns where the panels end.
fn draw_panels(
    canvas: &mut Canvas,
    topology: &Topology,
    rings: &[Ring],
    width: f64,
    top: f64,
) -> f64 {
    let most = rings.iter().map(|ring| ring.channel.order.len()).max().unwrap_or(0);
    let radius = (most as f64 * 6.5).max(56.0).min(width / 2.0 - 2.0 * MARGIN);
    let size = (2.0 * radius + 56.0, 2.0 * radius + 76.0);
    let room = (((width - MARGIN) / size.0) as usize).max(1);
    let rows = rings.len().div_ceil(room);
    let columns = rings.len().div_ceil(rows.max(1));
    for (index, ring) in rings.iter().enumerate() {
        let x = (width - columns as f64 * size.0) / 2.0 + size.0 * ((index % columns) as f64 + 0.5);
        let y = top + size.1 * (index / columns) as f64;
        let colour = colours::ring(index);
        let times = if ring.count > 1 { format!(" ×{}", ring.count) } else { String::new() };
        canvas.label(
            (x, y + 6.0),
            11.0,
            colour,
            &format!("ring {}{times}: {} GB/s", ring.first, rate(ring.bandwidth)),
        );
        if let Some(ports) = ring.channel.ports {
            let (first, last) =
                (ring.channel.order[0], ring.channel.order[ring.channel.order.len() - 1]);
            let ends = format!("NET {} → {first} … {last} → NET {}", ports.entry, ports.exit);
            canvas.label((x, y + 20.0), 10.0, QUIET, &ends);
        }
        draw_panel(canvas, topology, ring.channel, (x, y + 42.0 + radius), radius, colour);
    }
    top + size.1 * rows as f64
}

fn draw_panel(
    canvas: &mut Canvas,
    topology: &Topology,
    ring: &NodeChannel,
    centre: Point,
    radius: f64,
    colour: &str,
) {
    const DOT: f64 = 10.0;
    let mut ranks = ring.order.clone();
    ranks.sort_unstable();
    let at = |rank: u32| {
        let angle =
            TAU * (ranks.binary_search(&rank).unwrap_or(0) as f64 + 0.5) / ranks.len() as f64;
        (centre.0 - radius * angle.sin(), centre.1 - radius * angle.cos())
    };
    let rank_at = |device| {
        topology.gpus().iter().find(|gpu| gpu.device == device && ranks.contains(&gpu.rank))
    };
    for link in
        topology.links().iter().filter(|link| link.kind == LinkKind::NvLink && link.from < link.to)
    {
        if let Some((a, b)) = rank_at(link.from).zip(rank_at(link.to)) {
            canvas.line(Curve::straight(at(a.rank), at(b.rank)), "#dfe8d9", 1.5, false);
        }
    }
    let mut tags = Vec::new();
    for hop in ring.hops(topology, Pattern::Ring) {
        let Ends::Gpus(from, to) = hop.ends else { continue };
        let (a, b) = (at(from), at(to));
        let length = (b.0 - a.0).hypot(b.1 - a.1);
        if length > 0.0 {
            let curve = Curve::straight(a, b).beside(if ranks.len() == 2 { 4.0 } else { 0.0 });
            let slow = hop.path.kind > PathKind::Nvl;
            canvas.line(curve, colour, 1.8, slow);
            canvas.arrowhead(curve, 1.0 - DOT / length, colour);
            tags.extend(slow.then(|| (curve.at(0.42), hop.path.kind)));
        }
    }
    // Where hops are too short to hold a tag, the dashes must do.
    let worst = tags.iter().map(|&(_, kind)| kind).max();
    for (at, kind) in tags.into_iter().filter(|&(_, kind)| ranks.len() <= 6 || Some(kind) == worst)
    {
        let inward = if ranks.len() <= 6 { 1.0 } else { 0.72 };
        let at = (centre.0 + (at.0 - centre.0) * inward, centre.1 + (at.1 - centre.1) * inward);
        canvas.tag(at, colour, kind.name());
    }
    for &rank in &ranks {
        canvas.frame(
            at(rank),
            (2.0 * DOT, 2.0 * DOT),
            DOT,
            colours::device(&DeviceKind::Gpu { sm: 0 }),
        );
        canvas.label(at(rank), 10.0, INK, &rank.to_string());
    }
}

fn shortened(text: &str, most: usize) -> String {
    match text.chars().count() > most {
        true => text.chars().take(most - 1).chain(['…']).collect(),
        false => text.into(),
    }
}
