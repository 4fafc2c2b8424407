//! The drawings' colours.

use ferrule_topo::{DeviceKind, LinkKind};

pub(crate) const INK: &str = "#1f2933";
pub(crate) const QUIET: &str = "#66727f";
pub(crate) const FAULT: &str = "#d62728";

/// The fill and the outline.
pub(crate) fn device(kind: &DeviceKind) -> (&'static str, &'static str) {
    match kind {
        DeviceKind::Cpu(_) => ("#e4e8ee", "#66727f"),
        DeviceKind::Gpu { .. } | DeviceKind::NvSwitch => ("#e3f3d9", "#4c8c2b"),
        DeviceKind::Nic | DeviceKind::Port => ("#fdeed7", "#c47f17"),
        _ => ("#f7f8fa", "#9aa5b1"),
    }
}

pub(crate) fn link(kind: LinkKind) -> &'static str {
    match kind {
        LinkKind::NvLink | LinkKind::Local => "#93c47d",
        LinkKind::C2c => "#6cc0c0",
        LinkKind::Interconnect => "#7b8794",
        _ => "#b4bdc7",
    }
}

pub(crate) fn ring(index: usize) -> &'static str {
    ["#1f63c6", "#d9730d", "#8e44ad", "#0b8793", "#c2357d", "#7a5230", "#3d4d9e", "#8a8a00"]
        [index % 8]
}
