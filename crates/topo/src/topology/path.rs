use std::{fmt, str::FromStr};

use super::{DeviceId, LinkId, Topology};
use crate::Error;

/// How far apart two devices are, best first, by NCCL's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PathKind {
    /// The same device.
    Loc,
    /// NVLink, direct or through NVSwitches.
    Nvl,
    /// Two NVLinks with a GPU between.
    Nvb,
    /// Chip to chip, between a GPU and its CPU.
    C2c,
    /// One PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// Chip to chip to the CPU, then PCIe.
    P2c,
    /// NVLink to another GPU, then that GPU's network port.
    Pxn,
    /// PCIe through a CPU.
    Phb,
    /// Across the link between NUMA nodes.
    Sys,
    /// Through the network.
    Net,
    /// No path.
    Dis,
}

impl PathKind {
    /// Every kind, best first.
    pub const ALL: &[Self] = {
        use PathKind::*;
        &[Loc, Nvl, Nvb, C2c, Pix, Pxb, P2c, Pxn, Phb, Sys, Net, Dis]
    };

    /// The name in capitals, such as `NVL`.
    pub fn name(self) -> &'static str {
        ["LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS", "NET", "DIS"]
            [self as usize]
    }

    /// What the name stands for, in a few words.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Loc => "the same GPU",
            Self::Nvl => "NVLink, direct or through NVSwitches",
            Self::Nvb => "two NVLinks, relayed by a GPU",
            Self::C2c => "chip to chip, between a GPU and its CPU",
            Self::Pix => "one PCIe switch",
            Self::Pxb => "several PCIe switches",
            Self::P2c => "chip to chip to the CPU, then PCIe",
            Self::Pxn => "NVLink to the GPU that is next to the port",
            Self::Phb => "PCIe through a CPU",
            Self::Sys => "across the link between NUMA nodes",
            Self::Net => "through the network, which is faster than the path shown",
            Self::Dis => "no path",
        }
    }

    /// Reads a value of `NCCL_P2P_LEVEL` or `NCCL_NET_GDR_LEVEL`: a name up to `SYS`, or one of
    /// the old numbers 0 (`LOC`), 1 (`PIX`), 2 (`PXB`), 3 (`PHB`) and 4 or more (`SYS`).
    pub fn from_level(text: &str) -> Result<Self, Error> {
        let level = match text.trim().parse::<usize>() {
            Ok(number) => {
                Some([Self::Loc, Self::Pix, Self::Pxb, Self::Phb, Self::Sys][number.min(4)])
            }
            Err(_) => text.parse().ok().filter(|&kind| kind <= Self::Sys),
        };
        level.ok_or_else(|| {
            let allowed = "LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number";
            Error::Invalid(format!("{text:.40?} is not a level; use {allowed}"))
        })
    }
}

impl FromStr for PathKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found =
            Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Error::Invalid(format!("{text:.40?} is not a kind of path")))
    }
}

impl fmt::Display for PathKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A way from one device to another.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Path {
    /// Its worst step.
    pub kind: PathKind,
    /// GB/s of its narrowest link: [`Self::UNLIMITED`] if it has none, 0 where there is no path.
    pub bandwidth: f64,
    /// Microseconds, summed over its links.
    pub latency: f64,
    /// Its links, from the source on.
    pub links: Vec<LinkId>,
    /// The GPU that forwards its traffic, on an NVB or PXN path.
    pub relay: Option<DeviceId>,
}

impl Path {
    /// The bandwidth of a way that crosses no real link, such as that from a device to itself.
    pub const UNLIMITED: f64 = 5000.0;

    pub(super) fn new(
        topology: &Topology,
        kind: PathKind,
        bandwidth: f64,
        links: Vec<LinkId>,
    ) -> Self {
        let steps = || links.iter().map(|&id| topology.link(id));
        let latency = steps().fold(0.0, |sum, link| sum + link.latency);
        let relay = steps().skip(1).map(|link| link.from).find(|&device| topology.is_gpu(device));
        Self { kind, bandwidth, latency, links, relay }
    }

    /// The number of links.
    pub fn hops(&self) -> usize {
        self.links.len()
    }
}

/// Paths that can be used at the same time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routes {
    /// The paths, each with its share as its bandwidth.
    pub paths: Vec<Path>,
    /// The sum of their shares.
    pub total: f64,
}
