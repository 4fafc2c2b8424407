//! PCIe links that are narrower or slower than their devices.

use super::report::{Area, Host, tally};
use super::system::{Function, System};
use crate::topo::counted;
use std::collections::BTreeSet;

/// `which` is `current` or `max`. A function with no link of its own reads as 0 or 255.
fn width(function: &Function, which: &str) -> Option<f64> {
    let width = function.read(&format!("{which}_link_width"))?.parse().ok()?;
    (1.0..=32.0).contains(&width).then_some(width)
}

/// In GT/s.
fn speed(function: &Function, which: &str) -> Option<f64> {
    function.read(&format!("{which}_link_speed"))?.split(' ').next()?.parse().ok()
}

pub(super) fn examine(system: &System, host: &mut Host) {
    for (fact, of_gpus) in [("GPU link widths", true), ("NIC link widths", false)] {
        let cards = system.cards.iter().filter(|card| card.is_gpu() == of_gpus);
        let widths = cards.filter_map(|card| width(&card.function, "current"));
        host.fact(fact, tally("at", widths.map(|width| format!("x{width}"))));
    }

    let (notes, mut seen) = (&mut host.on(Area::Pcie), BTreeSet::new());
    // NICs first: a link that leads to one is not slowed to save power.
    for card in system.cards.iter().rev() {
        // Below a root port, every other bridge is the upper end of a switch.
        let switches = card.bridges.chunks_exact(2).map(|pair| (&pair[1], pair.first()));
        for (device, slot) in switches.chain([(&card.function, card.bridges.last())]) {
            if width(device, "current").is_none() || !seen.insert(device) {
                continue;
            }
            let name = match *device == card.function {
                true => card.to_string(),
                false => format!("the switch {device}, above {card},"),
            };
            type Measure = fn(&Function, &str) -> Option<f64>;
            for (measure, is_width) in [(width as Measure, true), (speed, false)] {
                let show =
                    |value| if is_width { format!("x{value}") } else { format!("{value} GT/s") };
                let Some(own) = measure(device, "max") else { continue };
                let allowed =
                    slot.and_then(|slot| measure(slot, "max")).map_or(own, |it| it.min(own));
                // An idle GPU lowers its link's speed.
                let now = measure(device, "current").filter(|_| is_width || !card.is_gpu());
                if let Some(now) = now.filter(|&now| now < allowed) {
                    notes.warning(
                        format!("{name} runs at {}, though its link can do {}", show(now), show(allowed)),
                        "reseat the card and its riser or cable, and check the slot's settings in the \
                         firmware's set-up",
                    );
                } else if allowed < own {
                    notes.note(
                        format!("{name} can do {}, but its slot only {}", show(own), show(allowed)),
                        "move it to a better slot, if the machine has one",
                    );
                }
            }
        }
    }
    match seen.len() {
        0 => notes.ok("no GPU or NIC shows its link"),
        links => notes.else_ok(format!("no slow link, of {}", counted(links, "link"))),
    }
}
