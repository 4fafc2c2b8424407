//! The best route to one device from every other.

use super::{DeviceId, DeviceKind, Link, LinkId, LinkKind, PathKind, Topology, UNLIMITED};

const END: u32 = u32::MAX;

/// Routes toward one destination. They are lists that share their tails, and a step is never
/// changed once written, so a route stays whole when a device on it later finds a better one.
#[derive(Clone, Debug)]
pub(super) struct Tree {
    best: Vec<Label>,
    /// A link, and the index of the step after it.
    steps: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Debug)]
struct Label {
    bandwidth: f64,
    first_step: u32,
    hops: u16,
    kind: PathKind,
}

impl Label {
    /// The better kind wins, then more bandwidth, then fewer hops.
    fn beats(&self, other: &Label) -> bool {
        (self.kind, other.bandwidth, self.hops) < (other.kind, self.bandwidth, other.hops)
    }
}

impl Tree {
    /// Searches breadth first from the destination, over the links that have a `width`.
    pub(super) fn search(
        topology: &Topology,
        destination: DeviceId,
        width: impl Fn(LinkId) -> Option<f64>,
    ) -> Self {
        let unreached = Label { bandwidth: 0.0, first_step: END, hops: 0, kind: PathKind::Dis };
        let mut best = vec![unreached; topology.devices.len()];
        best[destination.0] = Label { bandwidth: UNLIMITED, kind: PathKind::Loc, ..unreached };
        let mut steps = Vec::new();
        let mut queue = std::collections::VecDeque::from([destination]);
        let mut queued = vec![false; best.len()];

        while let Some(device) = queue.pop_front() {
            queued[device.0] = false;
            let onward = best[device.0];
            let relaying = device != destination && topology.is_gpu(device);
            if relaying && !(topology.rules.nvb && onward.hops == 1) {
                continue;
            }
            for &id in &topology.incoming[device.0] {
                let link = topology.link(id);
                if relaying && !(link.kind == LinkKind::NvLink && topology.is_gpu(link.from)) {
                    continue;
                }
                let Some(width) = width(id) else { continue };
                let kind = match step_kind(topology, link) {
                    PathKind::Nvl if relaying && onward.kind == PathKind::Nvl => PathKind::Nvb,
                    kind => kind.max(onward.kind),
                };
                let label = Label {
                    bandwidth: width.min(onward.bandwidth),
                    first_step: steps.len() as u32,
                    hops: onward.hops.saturating_add(1),
                    kind,
                };
                if label.beats(&best[link.from.0]) {
                    steps.push((id.0 as u32, onward.first_step));
                    best[link.from.0] = label;
                    if !std::mem::replace(&mut queued[link.from.0], true) {
                        queue.push_back(link.from);
                    }
                }
            }
        }
        Self { best, steps }
    }

    pub(super) fn reach(&self, from: DeviceId) -> (PathKind, f64) {
        (self.best[from.0].kind, self.best[from.0].bandwidth)
    }

    pub(super) fn links(&self, from: DeviceId) -> impl Iterator<Item = LinkId> {
        let step = |index: u32| self.steps.get(index as usize);
        std::iter::successors(step(self.best[from.0].first_step), move |&&(_, next)| step(next))
            .map(|&(link, _)| LinkId(link as usize))
    }
}

fn step_kind(topology: &Topology, link: &Link) -> PathKind {
    let is_switch = |id| topology.device(id).kind == DeviceKind::Switch;
    match link.kind {
        _ if is_switch(link.from) && is_switch(link.to) => PathKind::Pxb,
        LinkKind::Pcie if topology.is_cpu(link.from) || topology.is_cpu(link.to) => PathKind::Phb,
        LinkKind::Pcie => PathKind::Pix,
        LinkKind::NvLink => PathKind::Nvl,
        LinkKind::C2c => PathKind::C2c,
        LinkKind::Interconnect => PathKind::Sys,
        LinkKind::Local | LinkKind::Network => PathKind::Loc,
    }
}
