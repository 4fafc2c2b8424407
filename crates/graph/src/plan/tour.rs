//! The cheapest way to visit every GPU once: exact for the sizes of most hosts, and by local
//! search above them.

/// The most GPUs for which the answer is exact.
const EXACT: usize = 10;

/// What it costs to start at, move between and end at each GPU; infinite where not allowed.
pub(super) struct Costs<'a> {
    pub(super) start: &'a [f64],
    /// By source, then destination.
    pub(super) step: &'a [f64],
    pub(super) end: &'a [f64],
}

impl Costs<'_> {
    /// The order and its cost, if one is found. Adds the steps that it took to `work`.
    pub(super) fn cheapest(
        &self,
        table: &mut Vec<f64>,
        work: &mut u64,
    ) -> Option<(Vec<usize>, f64)> {
        let order =
            if self.start.len() <= EXACT { self.exact(table, work) } else { self.local(work) }?;
        let steps: f64 = order.windows(2).map(|pair| self.step(pair[0], pair[1])).sum();
        let cost = self.start[order[0]] + steps + self.end[order[order.len() - 1]];
        Some((order, cost))
    }

    fn step(&self, from: usize, to: usize) -> f64 {
        self.step[from * self.start.len() + to]
    }

    /// Held and Karp's table: the cheapest way through each set of GPUs to each last one.
    fn exact(&self, table: &mut Vec<f64>, work: &mut u64) -> Option<Vec<usize>> {
        let count = self.start.len();
        let all = (1usize << count) - 1;
        table.clear();
        table.resize(count << count, f64::INFINITY);
        (0..count).for_each(|first| table[(count << first) + first] = self.start[first]);
        *work += table.len() as u64;
        for set in 1..all {
            for last in members(set) {
                let so_far = table[set * count + last];
                if so_far.is_infinite() {
                    continue;
                }
                *work += count as u64;
                let steps = &self.step[last * count..][..count];
                for next in members(all & !set) {
                    let (best, cost) =
                        (&mut table[(set | 1 << next) * count + next], so_far + steps[next]);
                    *best = if cost < *best { cost } else { *best };
                }
            }
        }
        let (mut order, mut set) = (Vec::<usize>::with_capacity(count), all);
        while set != 0 {
            let onward = |gpu| order.last().map_or(self.end[gpu], |&next| self.step(gpu, next));
            let gpu = cheapest_of(members(set), |gpu| table[set * count + gpu] + onward(gpu))?;
            order.push(gpu);
            set &= !(1 << gpu);
        }
        order.reverse();
        Some(order)
    }

    /// Fixes the two ends, goes to the nearest GPU each time, and then improves the order.
    fn local(&self, work: &mut u64) -> Option<Vec<usize>> {
        let count = self.start.len();
        let least = |cost: &dyn Fn(usize) -> f64| (0..count).map(cost).fold(f64::MAX, f64::min);
        // The first GPU is spared a step in, and the last a step out.
        let firsts =
            ranked((0..count).map(|gpu| self.start[gpu] - least(&|from| self.step(from, gpu))));
        let lasts = ranked((0..count).map(|gpu| self.end[gpu] - least(&|to| self.step(gpu, to))));
        let ends = firsts
            .iter()
            .take(4)
            .flat_map(|&first| lasts.iter().take(4).map(move |&last| (first, last)));
        let mut order = ends.filter(|(first, last)| first != last).find_map(|(first, last)| {
            let (mut order, mut seen) = (vec![first], vec![false; count]);
            (seen[first], seen[last]) = (true, true);
            let mut tries = 64 * count;
            let found = self.extend(&mut order, &mut seen, last, &mut tries);
            *work += ((64 * count - tries) * count * 8) as u64;
            found.then_some(order)
        })?;
        for _ in 0..count {
            *work += (count * count * count) as u64 / 2;
            if !self.swap_segments(&mut order) {
                break;
            }
        }
        Some(order)
    }

    fn extend(
        &self,
        order: &mut Vec<usize>,
        seen: &mut [bool],
        last: usize,
        tries: &mut usize,
    ) -> bool {
        let here = order[order.len() - 1];
        if order.len() + 1 == seen.len() {
            order.extend(self.step(here, last).is_finite().then_some(last));
            return order.len() == seen.len();
        }
        let open =
            |(to, &seen): (usize, &bool)| if seen { f64::INFINITY } else { self.step(here, to) };
        for next in ranked(seen.iter().enumerate().map(open)) {
            let Some(left) = tries.checked_sub(1) else { break };
            (*tries, seen[next]) = (left, true);
            order.push(next);
            if self.extend(order, seen, last, tries) {
                return true;
            }
            order.pop();
            seen[next] = false;
        }
        false
    }

    /// Exchanges neighbouring stretches wherever that is cheaper. Costs differ by direction, so
    /// nothing is reversed.
    fn swap_segments(&self, order: &mut [usize]) -> bool {
        let count = order.len();
        // The cost from the GPU before position `a` to the one at position `b`.
        let join = |order: &[usize], a: usize, b: usize| match (a, b) {
            (0, _) => self.start[order[b]],
            _ if b == count => self.end[order[a - 1]],
            _ => self.step(order[a - 1], order[b]),
        };
        let mut improved = false;
        for a in 0..count {
            for b in a + 1..count {
                let gain = join(order, a, a) + join(order, b, b) - join(order, a, b);
                let gains = |&c: &usize| {
                    gain + join(order, c, c) - join(order, c, a) - join(order, b, c) > 1e-9
                };
                if let Some(c) = (b + 1..=count).find(gains) {
                    order[a..c].rotate_left(b - a);
                    improved = true;
                }
            }
        }
        improved
    }
}

fn members(mut set: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then_some(set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// The candidate of least finite cost; the last of equals, which walking backward gives 0, 1, 2….
fn cheapest_of(
    candidates: impl Iterator<Item = usize>,
    cost: impl Fn(usize) -> f64,
) -> Option<usize> {
    let finite = candidates.map(|index| (index, cost(index))).filter(|(_, cost)| cost.is_finite());
    finite
        .reduce(|best, next| if next.1 <= best.1 + 1e-12 { next } else { best })
        .map(|(index, _)| index)
}

/// The indexes of the finite costs, cheapest first.
pub(super) fn ranked(costs: impl Iterator<Item = f64>) -> Vec<usize> {
    let mut finite: Vec<(usize, f64)> =
        costs.enumerate().filter(|(_, cost)| cost.is_finite()).collect();
    finite.sort_by(|a, b| a.1.total_cmp(&b.1));
    finite.into_iter().map(|(index, _)| index).collect()
}
