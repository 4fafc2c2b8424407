//! Packing channels onto links by negotiation, as chip routers do: each channel takes its cheapest
//! tour, links that are overfull get dearer, and the channels on them choose again.

use super::{
    Pattern,
    cut::Cut,
    problem::{Leg, Level, Problem, Tour},
    tour::{Costs, ranked},
};

/// Figures this close are equal.
pub(super) const TOLERANCE: f64 = 1e-6;
/// Rounds of negotiation before a goal is given up.
const ROUNDS: usize = 40;
/// Up to this many channels are cheap to try from the start.
const FEW: usize = 8;
/// How many sets of ports are tried for each tour, the most promising first.
const PORT_SETS_TRIED: usize = 3;

#[derive(Clone)]
pub(super) struct Packing {
    pub(super) tours: Vec<Tour>,
    pub(super) width: f64,
}

impl Packing {
    pub(super) fn bandwidth(&self) -> f64 {
        self.width * self.tours.len() as f64
    }
}

/// What a search must reach to be of use, and may spend.
pub(super) struct Goal {
    /// GB/s of all channels together, to be passed.
    pub(super) beat: f64,
    /// The factor by which a packing must pass the best so far.
    pub(super) gain: f64,
    pub(super) least_width: f64,
    pub(super) most_channels: usize,
    pub(super) steps: u64,
}

pub(super) struct Packer<'a> {
    problem: &'a Problem,
    level: Level,
    /// Each link's load, in channel widths.
    load: Vec<f64>,
    /// The channels that enter by each port.
    entering: Vec<usize>,
    /// What each link has come to cost by being overfull.
    history: Vec<f64>,
    table: Vec<f64>,
    /// The steps taken so far.
    pub(super) work: u64,
}

impl<'a> Packer<'a> {
    pub(super) fn new(problem: &'a Problem, level: Level) -> Self {
        let (load, history) =
            (vec![0.0; problem.capacity.len()], vec![0.0; problem.capacity.len()]);
        Self {
            problem,
            level,
            load,
            entering: vec![0; problem.ports()],
            history,
            table: vec![],
            work: 0,
        }
    }

    /// The widest single channel, if there is any.
    pub(super) fn widest(&mut self) -> Option<Packing> {
        let mut best = self.negotiate(&[], 1, TOLERANCE, 1, u64::MAX)?;
        loop {
            match self.negotiate(&[], 1, best.width * 1.001, 3, u64::MAX) {
                Some(wider) if wider.width > best.width * (1.0 + TOLERANCE) => best = wider,
                _ => return Some(best),
            }
        }
    }

    /// The best packing found that passes the goal, with as few channels as give its bandwidth.
    pub(super) fn pack(&mut self, cuts: &[Cut], goal: &Goal) -> Option<Packing> {
        let mut ceilings = vec![f64::INFINITY; goal.most_channels];
        for cut in cuts {
            let widths = ceilings.iter_mut().zip(cut.widths(goal.most_channels));
            widths.for_each(|(ceiling, width)| *ceiling = ceiling.min(width));
        }
        ceilings.retain(|&width| width >= goal.least_width);
        let limit = |count: usize| ceilings[count - 1] * count as f64;
        let top = (1..=ceilings.len()).map(limit).fold(0.0, f64::max);
        let mut best = None::<Packing>;
        let mut attempt = |packer: &mut Self, count: usize, width: Option<f64>, rounds, until| {
            let needed = match &best {
                None => goal.beat * (1.0 + TOLERANCE),
                Some(best) if count < best.tours.len() => {
                    best.bandwidth() * (1.0 - TOLERANCE / 4.0)
                }
                Some(best) => best.bandwidth() * goal.gain,
            };
            let needed = goal.least_width.max(needed / count as f64);
            if needed > ceilings[count - 1] || packer.work >= until {
                return false;
            }
            // The best so far fits as well when each of its channels is split in equal parts.
            let tours = best.as_ref().map_or(&[][..], |best| &best.tours);
            let parts = if count > FEW { (count / tours.len().max(1)).max(1) } else { 1 };
            let start = &Vec::from_iter(tours.iter().cycle().take(parts * tours.len()).cloned());
            let found = packer.negotiate(start, count, width.unwrap_or(needed), rounds, until);
            let Some(found) = found.filter(|found| found.width >= needed) else { return false };
            best = Some(found);
            true
        };

        // Most machines reach what their cuts allow, and then nothing is left to try.
        let (first_part, end) = (self.work + goal.steps / 4, self.work + goal.steps);
        let at_top = (1..=ceilings.len()).filter(|&count| limit(count) * (1.0 + TOLERANCE) >= top);
        for count in at_top.take(2) {
            attempt(self, count, Some(ceilings[count - 1]), ROUNDS, first_part);
        }
        // Otherwise climb, briefly at first: with few channels, where most gains are, and then by
        // adding to parts of those.
        let mut few = 0;
        for count in 1..=ceilings.len().min(FEW) {
            while attempt(self, count, None, ROUNDS / 8, end) {
                few = count;
            }
        }
        let mut count = (2 * few + 1).max(FEW + 1);
        while count <= ceilings.len() && attempt(self, count, None, ROUNDS / 8, end) {
            count += 1;
        }
        for count in 1..=ceilings.len() {
            while attempt(self, count, None, ROUNDS, end) {}
        }
        best
    }

    /// Moves each channel to the shortest tour that has room for it.
    pub(super) fn shorten(&mut self, packing: &mut Packing) {
        self.reset(&packing.tours);
        let problem = self.problem;
        let length = |tour: &Tour| problem.legs_of(tour).map(|leg| leg.length).sum::<f64>();
        for tour in &mut packing.tours {
            self.add(tour, -1);
            if let Some(shorter) = self.route(packing.width, 1e3, 0.0)
                && length(&shorter) <= length(tour)
            {
                self.add(&shorter, 1);
                let fits = self.width() >= packing.width * (1.0 - 1e-12);
                self.add(&shorter, -1);
                if fits {
                    *tour = shorter;
                }
            }
            self.add(tour, 1);
        }
        self.reset(&packing.tours);
        packing.width = self.width();
    }

    /// Tries for `count` channels of `width`, and gives the best that it saw on the way.
    fn negotiate(
        &mut self,
        start: &[Tour],
        count: usize,
        width: f64,
        rounds: usize,
        until: u64,
    ) -> Option<Packing> {
        let mut tours = start[..start.len().min(count)].to_vec();
        self.reset(&tours);
        while tours.len() < count {
            let tour = self.route(width, 1.0, 0.1)?;
            self.add(&tour, 1);
            tours.push(tour);
        }
        let mut best = Packing { tours: tours.clone(), width: self.width() };
        let reached = |best: &Packing| best.width >= width * (1.0 - 1e-9);
        for round in 1..rounds {
            if reached(&best) || self.work >= until {
                break;
            }
            for link in 0..self.load.len() {
                if self.overfull(link, 0.0, width) {
                    // Uneven steps break the ties that would send channels round in circles.
                    self.history[link] += 0.2 + 0.02 * ((link * 7 + round * 13) % 11) as f64;
                }
            }
            for index in (0..count).map(|turn| (turn + round) % count) {
                let mut charges = self.problem.legs_of(&tours[index]).flat_map(|leg| &leg.charges);
                if !charges.any(|&(link, _)| self.overfull(link, 0.0, width)) {
                    continue;
                }
                drop(charges);
                self.add(&tours[index], -1);
                if let Some(tour) = self.route(width, 1.0, 0.1) {
                    tours[index] = tour;
                }
                self.add(&tours[index], 1);
                let width = self.width();
                if width > best.width {
                    best = Packing { tours: tours.clone(), width };
                }
            }
        }
        Some(best)
    }

    fn reset(&mut self, tours: &[Tour]) {
        self.load.fill(0.0);
        self.history.fill(0.0);
        self.entering.fill(0);
        tours.iter().for_each(|tour| self.add(tour, 1));
    }

    fn add(&mut self, tour: &Tour, times: i8) {
        for &(link, charge) in self.problem.legs_of(tour).flat_map(|leg| &leg.charges) {
            self.load[link] += charge * f64::from(times);
        }
        if let Some((entry, _)) = tour.ports {
            self.entering[entry] = self.entering[entry].wrapping_add_signed(times.into());
        }
    }

    /// The width at which the present channels just fit.
    fn width(&self) -> f64 {
        let loaded =
            self.problem.capacity.iter().zip(&self.load).filter(|&(_, &load)| load > TOLERANCE);
        loaded.map(|(capacity, load)| capacity / load).fold(f64::INFINITY, f64::min)
    }

    fn overfull(&self, link: usize, more: f64, width: f64) -> bool {
        (self.load[link] + more) * width > self.problem.capacity[link] * (1.0 + 1e-9)
    }

    /// The cheapest tour for one more channel. Overfilling a link costs `penalty`; `spread` draws
    /// channels toward emptier links.
    fn route(&mut self, width: f64, penalty: f64, spread: f64) -> Option<Tour> {
        let (problem, level, count) = (self.problem, self.level, self.problem.gpus);
        let prices: Vec<f64> = (self.history.iter().zip(&self.load).zip(&problem.capacity))
            .map(|((history, load), capacity)| history + spread * (load + 1.0) * width / capacity)
            .collect();
        let cost = |leg: Option<&Leg>| {
            let Some(leg) = leg else { return f64::INFINITY };
            let charge = |&(link, charge): &(usize, f64)| {
                charge * prices[link]
                    + if self.overfull(link, charge, width) { penalty } else { 0.0 }
            };
            leg.charges.iter().map(charge).sum::<f64>() + leg.length * 1e-3
        };
        let mut step = Vec::with_capacity(count * count);
        for from in 0..count {
            step.extend((0..count).map(|to| cost(problem.inside(level, from, to))));
        }
        let (mut entry, mut exit) = (Vec::new(), Vec::new());
        for port in 0..problem.ports() {
            let open = self.entering[port] < problem.connections[port];
            entry.extend(
                (0..count).map(|gpu| cost(problem.entry(level, port, gpu).filter(|_| open))),
            );
            exit.extend((0..count).map(|gpu| cost(problem.exit(level, port, gpu))));
        }
        self.work += (prices.len() * 2 + (step.len() + entry.len() * 2) * 20) as u64;

        if problem.ports() == 0 {
            let (mut start, mut end) = (vec![0.0; count], vec![0.0; count]);
            if problem.pattern == Pattern::Ring {
                start[1..].fill(f64::INFINITY);
                (0..count).for_each(|gpu| end[gpu] = step[gpu * count]);
            }
            let costs = Costs { start: &start, step: &step, end: &end };
            let (order, _) = costs.cheapest(&mut self.table, &mut self.work)?;
            return Some(Tour { order, ports: None });
        }
        self.route_between_ports(&step, &entry, &exit)
    }

    fn route_between_ports(&mut self, step: &[f64], entry: &[f64], exit: &[f64]) -> Option<Tour> {
        let (sets, count) = (self.problem.port_sets(self.level), self.problem.gpus);
        let cheapest_port = |costs: &[f64], set: &[usize], gpu: usize| {
            let port = |a: &&usize, b: &&usize| {
                costs[*a * count + gpu].total_cmp(&costs[*b * count + gpu])
            };
            set.iter().min_by(port).copied().unwrap_or(0)
        };
        let by_gpu = |costs: &[f64], set: &[usize]| -> Vec<f64> {
            (0..count).map(|gpu| costs[cheapest_port(costs, set, gpu) * count + gpu]).collect()
        };
        let ends: Vec<_> = sets.iter().map(|set| (by_gpu(entry, set), by_gpu(exit, set))).collect();
        let least = |costs: &[f64]| costs.iter().copied().fold(f64::INFINITY, f64::min);
        let promising = ranked(ends.iter().map(|(start, end)| least(start) + least(end)));

        let mut best: Option<(Tour, f64)> = None;
        for (tried, index) in promising.into_iter().enumerate() {
            if tried >= PORT_SETS_TRIED
                && best.as_ref().is_some_and(|best| best.1 < 1.0 || tried >= 2 * PORT_SETS_TRIED)
            {
                break;
            }
            let costs = Costs { start: &ends[index].0, step, end: &ends[index].1 };
            let Some((order, cost)) = costs.cheapest(&mut self.table, &mut self.work) else {
                continue;
            };
            if best.as_ref().is_none_or(|best| cost < best.1 - 1e-12) {
                let entry = cheapest_port(entry, &sets[index], order[0]);
                let exit = cheapest_port(exit, &sets[index], order[count - 1]);
                best = Some((Tour { order, ports: Some((entry, exit)) }, cost));
            }
        }
        best.map(|(tour, _)| tour)
    }
}
