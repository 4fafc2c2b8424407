//! What stands between GPUs and their peers on PCIe: ACS, the IOMMU, and the address map.

use super::report::{Area, Host, Notes, some_of};
use super::system::{Card, Function, System, hex};
use std::collections::BTreeSet;
use std::fs;

pub(super) fn examine(system: &System, host: &mut Host) {
    let notes = &mut host.on(Area::P2p);
    address_map(system, notes);
    let has_rdma = system.ports.iter().any(|port| port.is_active() && port.pci_path.is_some());
    match system.gpus().count() + usize::from(has_rdma) {
        2.. if system.gpus().count() > 0 => {
            access_control(system, notes);
            iommu(system, notes);
        }
        _ => notes.else_ok("no GPU has a peer on the PCI bus"),
    }
}

fn address_map(system: &System, notes: &mut Notes) {
    const MEMORY_64: u64 = 0x0010_0000;
    const UNSET: u64 = 0x2000_0000;
    const REMEDY: &str = "turn on Above 4G Decoding in the firmware's set-up, and Resizable BAR if it \
        is offered; give a virtual machine a larger 64-bit MMIO space";
    let (mut unmapped, mut low) = (Vec::new(), Vec::new());
    for gpu in system.gpus() {
        let Some(table) = gpu.function.read("resource") else { continue };
        let rows = table.lines().take(6).filter_map(|row| {
            <[u64; 3]>::try_from(row.split(' ').filter_map(hex).collect::<Vec<_>>()).ok()
        });
        // Peers reach a GPU's memory through its largest window.
        let windows = rows.filter(|[.., flags]| flags & MEMORY_64 != 0);
        match windows.max_by_key(|[start, end, _]| end.saturating_sub(*start)) {
            Some([start, _, flags]) if start != 0 && flags & UNSET == 0 => {
                low.extend((start < 1 << 32).then(|| gpu.to_string()));
            }
            _ => unmapped.push(gpu.to_string()),
        }
    }
    if !unmapped.is_empty() {
        notes.error(
            format!("no address was found for the memory of {}", some_of(&unmapped)),
            REMEDY,
        );
    }
    if !low.is_empty() {
        let gpus = some_of(&low);
        notes.warning(
            format!("{gpus}: mapped below 4 GiB, so peers see little of its memory"),
            REMEDY,
        );
    }
}

/// Only a switch that two cards share could have passed their traffic straight across.
fn access_control(system: &System, notes: &mut Notes) {
    let shares_a_switch = |card: &&Card| {
        let is_peer =
            |other: &&Card| other.function != card.function && (card.is_gpu() || other.is_gpu());
        let mut peers = system.cards.iter().filter(is_peer);
        card.bridges.len() > 2 && peers.any(|other| other.bridges.get(1) == card.bridges.get(1))
    };
    let cards = system.cards.iter().filter(shares_a_switch);
    let ports: BTreeSet<_> = cards.flat_map(|card| &card.bridges[2..]).collect();
    let states: Vec<_> = ports.iter().map(|port| (port.to_string(), redirects(port))).collect();
    let redirecting: Vec<_> =
        states.iter().filter(|it| it.1 == Some(true)).map(|it| &it.0).collect();
    if !redirecting.is_empty() {
        let summary = format!("ACS sends peer traffic up to the CPU at {}", some_of(&redirecting));
        match system.is_virtual_machine() {
            true => {
                notes.note(summary, "a virtual machine needs ACS: have ATS turned on in its NICs")
            }
            false => notes.warning(
                summary,
                format!(
                    "turn ACS off in the firmware's set-up, or after each boot, for each of them: \
                     setpci -s {} ECAP_ACS+6.w=0000",
                    redirecting[0]
                ),
            ),
        }
    } else if states.iter().any(|(_, redirects)| redirects.is_none()) {
        notes.note("whether ACS is on cannot be read", "run this as root, outside any container");
    } else if !states.is_empty() {
        notes.ok("ACS is off on the switches between GPUs and their peers");
    }
}

/// Whether a port's Access Control Services redirect peer traffic. Only root can read that far into
/// its configuration space.
fn redirects(port: &Function) -> Option<bool> {
    const ACS: u32 = 0x0D;
    const REDIRECTS_REQUESTS_OR_COMPLETIONS: u32 = 0x04 | 0x08;
    let space = fs::read(port.path("config")).ok()?;
    let word = |at: usize| Some(u32::from_le_bytes(*space.get(at..)?.first_chunk()?));
    let mut at = 0x100;
    // The list of extended capabilities, which a faulty device may close into a ring.
    for _ in 0..space.len() / 4 {
        let header = word(at)?;
        if header & 0xFFFF == ACS {
            return Some(word(at + 4)? >> 16 & REDIRECTS_REQUESTS_OR_COMPLETIONS != 0);
        }
        at = (header >> 20 & 0xFFC) as usize;
        if at < 0x100 {
            return Some(false);
        }
    }
    None
}

fn iommu(system: &System, notes: &mut Notes) {
    let is_translated =
        |gpu: &&Card| gpu.function.read("iommu_group/type").is_some_and(|it| it.starts_with("DMA"));
    let translated: Vec<_> = system.gpus().filter(is_translated).map(Card::to_string).collect();
    // Intel's and AMD's. NVIDIA's own CPUs are meant to run with theirs on.
    let is_x86 = |name: &str| name.starts_with("dmar") || name.starts_with("ivhd");
    if translated.is_empty() {
        notes.ok("no IOMMU translates the GPUs' addresses");
    } else if system.list("sys/class/iommu").iter().any(|(name, _)| is_x86(name)) {
        notes.warning(
            format!(
                "the IOMMU translates for {}: peer writes may be slow or lost",
                some_of(&translated)
            ),
            "boot with iommu=pt, or turn VT-d or AMD-Vi off in the firmware's set-up",
        );
    }
}
