//! Where things go: CPUs on top, the PCI tree under them, all cards in one row, NVLinks below.

use ferrule_topo::{DeviceId, DeviceKind, Link, LinkKind, Topology};

use super::canvas::{Curve, Point};

pub(super) const MARGIN: f64 = 24.0;
const CARD_WIDTH: f64 = 78.0;
const GAP: f64 = 10.0;
const LEVEL: f64 = 74.0;
const HEIGHT: f64 = 38.0;
/// The height of each port's two lines in its card.
pub(super) const PORT_HEIGHT: f64 = 28.0;

pub(super) struct Placement<'a> {
    topology: &'a Topology,
    pub(super) children: Vec<Vec<DeviceId>>,
    /// The middle of each device's top edge.
    tops: Vec<Point>,
    sizes: Vec<Point>,
    pub(super) width: f64,
    pub(super) bottom: f64,
}

impl<'a> Placement<'a> {
    pub(super) fn new(topology: &'a Topology, top: f64, least_width: f64) -> Self {
        let devices = topology.devices();
        let (mut children, mut depths) = (vec![Vec::new(); devices.len()], vec![0; devices.len()]);
        for (index, device) in devices.iter().enumerate() {
            if let Some(parent) = device.parent {
                children[parent.0].push(DeviceId(index));
                depths[index] = depths[parent.0] + usize::from(device.kind != DeviceKind::Port);
            }
        }
        let ids = || (0..devices.len()).map(DeviceId);
        let cpus: Vec<DeviceId> =
            ids().filter(|id| matches!(devices[id.0].kind, DeviceKind::Cpu(_))).collect();
        let top = top + if cpus.len() > 2 { 0.75 * cpu_arc(cpus.len() as f64) } else { 0.0 };
        let cards = top + LEVEL * depths.iter().copied().max().unwrap_or(0) as f64;
        let (tops, sizes) = (vec![(0.0, 0.0); devices.len()], vec![(0.0, 0.0); devices.len()]);
        let mut placement = Self { topology, children, tops, sizes, width: 0.0, bottom: 0.0 };

        let mut right = MARGIN;
        for &cpu in &cpus {
            placement.place(cpu, top, cards, &mut right);
            right += 2.0 * GAP;
        }
        let natural = right - 3.0 * GAP + MARGIN;
        placement.width = natural.max(least_width);
        placement.tops.iter_mut().for_each(|top| top.0 += (placement.width - natural) / 2.0);
        let lowest =
            ids().map(|id| placement.tops[id.0].1 + placement.sizes[id.0].1).fold(top, f64::max);
        let fabric = ids().filter(|id| devices[id.0].kind == DeviceKind::NvSwitch);
        for id in fabric {
            placement.tops[id.0] = (placement.width / 2.0, lowest + 44.0);
            placement.sizes[id.0] = (natural - 2.0 * MARGIN, 24.0);
        }
        let arcs = topology.links().iter().filter_map(|link| placement.curve(link));
        let arcs = arcs.flat_map(|curve| [curve.at(0.5).1, curve.at(1.0).1 + 24.0]);
        placement.bottom = arcs.fold(lowest, f64::max);
        placement
    }

    fn place(&mut self, id: DeviceId, y: f64, cards: f64, right: &mut f64) {
        let children = self.children[id.0].clone();
        let (y, size) = match self.topology.device(id).kind {
            DeviceKind::Nic => (cards, (CARD_WIDTH, 10.0 + PORT_HEIGHT * children.len() as f64)),
            DeviceKind::Gpu { .. } => (cards, (CARD_WIDTH, HEIGHT)),
            DeviceKind::Cpu(_) => (y, (CARD_WIDTH, 30.0)),
            _ => (y, (CARD_WIDTH, 22.0)),
        };
        let left = *right;
        if self.topology.device(id).kind == DeviceKind::Nic || children.is_empty() {
            *right += CARD_WIDTH + GAP;
        } else {
            children.into_iter().for_each(|child| self.place(child, y + LEVEL, cards, right));
        }
        (self.tops[id.0], self.sizes[id.0]) = (((left + *right - GAP) / 2.0, y), size);
    }

    /// The centre and the size of a device's box; none for what is drawn as part of another.
    pub(super) fn frame(&self, id: DeviceId) -> Option<(Point, Point)> {
        let (top, size) = (self.tops[id.0], self.sizes[id.0]);
        (size.0 > 0.0).then_some(((top.0, top.1 + size.1 / 2.0), size))
    }

    /// The line of a link, in its direction.
    pub(super) fn curve(&self, link: &Link) -> Option<Curve> {
        let (a, b) = (self.shown(link.from), self.shown(link.to));
        self.frame(a).and(self.frame(b)).filter(|_| a != b)?;
        let curve = self.between(a.min(b), a.max(b), link.kind);
        Some(if a < b { curve } else { curve.reversed() })
    }

    /// Where a GPU's partitions join is drawn as their CPU.
    fn shown(&self, id: DeviceId) -> DeviceId {
        let is = |id: DeviceId, test: fn(&DeviceKind) -> bool| test(&self.topology.device(id).kind);
        if !is(id, |kind| *kind == DeviceKind::Junction) {
            return id;
        }
        let mut ends =
            self.topology.links().iter().filter(|link| link.from == id).map(|link| link.to);
        ends.find(|&end| is(end, |kind| matches!(kind, DeviceKind::Cpu(_)))).unwrap_or(id)
    }

    /// Devices are numbered from the top down and from left to right, and `a` is before `b`.
    fn between(&self, a: DeviceId, b: DeviceId, kind: LinkKind) -> Curve {
        let ((ax, ay), (bx, by)) = (self.tops[a.0], self.tops[b.0]);
        let (a_bottom, span) = (ay + self.sizes[a.0].1, (bx - ax).abs() / (CARD_WIDTH + GAP));
        match (&self.topology.device(a).kind, &self.topology.device(b).kind) {
            (_, DeviceKind::NvSwitch) => Curve::straight((ax, a_bottom), (ax, by)),
            (DeviceKind::Gpu { .. }, DeviceKind::Gpu { .. }) => {
                // Longer arcs start farther out and hang lower, so that they nest.
                let inset = 32.0 - 60.0 * span / (span + 4.0);
                Curve::arc(
                    (ax + inset, a_bottom),
                    (bx - inset, a_bottom),
                    18.0 + 32.0 * span.powf(0.85).min(12.0),
                )
            }
            _ if kind == LinkKind::Interconnect || kind == LinkKind::Local => {
                let in_line = |top: &&Point| top.1 == ay && ax < top.0 && top.0 < bx;
                match self.tops.iter().filter(in_line).count() {
                    0 => {
                        let middle = self.sizes[a.0].1 / 2.0;
                        Curve::straight(
                            (ax + CARD_WIDTH / 2.0, ay + middle),
                            (bx - CARD_WIDTH / 2.0, by + middle),
                        )
                    }
                    passed => Curve::arc((ax, ay), (bx, by), -cpu_arc(passed as f64 + 2.0)),
                }
            }
            _ => {
                // A GPU's other link to its CPU runs beside the PCIe link.
                let side = if kind == LinkKind::Pcie { 0.0 } else { 28.0 };
                let start = (ax + ((bx - ax + side) / 6.0).clamp(-32.0, 32.0), a_bottom);
                let turn = (a_bottom + LEVEL / 3.0).min(by);
                Curve([start, (start.0, turn), (bx + side, turn - 6.0), (bx + side, by)])
            }
        }
    }
}

/// How high the arc between the ends of a row of `cpus` goes.
fn cpu_arc(cpus: f64) -> f64 {
    (18.0 * (cpus - 1.0)).min(130.0)
}
