//! Ring bandwidth against NCCL's own, and against exhaustive search.

use std::{fs, path::Path};

use ferrule_graph::plan::Pattern;
use ferrule_topo::{Machine, PathKind, Topology};
use serde_json::Value;

use super::{planned, total};

#[test]
fn rings_are_never_below_nccls_on_real_machines() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/topologies");
    let Ok(answers) = fs::read_dir(folder.join("expected")) else {
        return eprintln!("skipped: {} is absent", folder.display());
    };
    for answer in answers {
        let answer: Value =
            serde_json::from_slice(&fs::read(answer.unwrap().path()).unwrap()).unwrap();
        let name = answer["topology"].as_str().unwrap();
        let read = |kind| Machine::read(folder.join(kind).join(name));
        let machine = read("xml").or_else(|_| read("derived")).unwrap();
        for (case, hosts) in [("singleNode", 1), ("multiNode", 4)] {
            let number = |key: &str| answer[case]["ring"][key].as_f64().unwrap();
            let width = number(if answer[case]["inter"] == 1 { "bwInter" } else { "bwIntra" });
            let better = answer["betterSingleNodeRings"]["bw"].as_f64().filter(|_| hosts == 1);
            let (ours, theirs) =
                (total(&machine, hosts), better.unwrap_or(number("nChannels") * width));
            assert!(ours >= theirs - 1e-3, "{name} on {hosts}: {ours} against {theirs}");
        }
    }
}

#[test]
fn a_dgx1_with_any_one_or_two_links_down_gets_the_best_packing_of_half_links() {
    let pairs = Vec::from_iter((0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b))));
    let mut failures: Vec<Vec<(u32, u32)>> = pairs.iter().map(|&pair| vec![pair]).collect();
    for (index, &first) in pairs.iter().enumerate() {
        failures.extend(pairs[index..].iter().map(|&second| vec![first, second]));
    }
    let mut cases = 0;
    for failure in failures {
        let mut machine = Machine::dgx1();
        if failure.iter().any(|&(a, b)| machine.fail_nvlink(a, b).is_err()) {
            continue;
        }
        cases += 1;
        let (topology, host) = planned(&machine, 1);
        let rings = &host.nodes[0].rings;
        assert_eq!(rings.worst_kinds(&topology, Pattern::Ring).0, PathKind::Nvl, "{failure:?}");
        let one_more = (rings.bandwidth() / 10.0 + 1e-6) as u32 + 1;
        assert!(!HalfLinks::of(&topology).hold(one_more), "{failure:?}: {}", rings.bandwidth());
    }
    assert_eq!(cases, 144);
}

#[test]
fn the_exhaustive_search_finds_what_is_there() {
    let mut links = HalfLinks::of(&planned(&Machine::dgx1(), 1).0);
    assert!(!links.hold(13));
    assert!(links.hold(8));
}

/// The direct NVLinks of eight GPUs in units of 10 GB/s, and every ring over them.
struct HalfLinks {
    room: [u32; 64],
    rings: Vec<[usize; 8]>,
}

impl HalfLinks {
    fn of(topology: &Topology) -> Self {
        let room = std::array::from_fn(|pair| match topology.gpu_to_gpu(pair / 8, pair % 8) {
            path if path.kind == PathKind::Nvl => path.bandwidth as u32 / 10,
            _ => 0,
        });
        let mut orders = vec![vec![0]];
        for _ in 1..8 {
            let longer = |order: &Vec<usize>| {
                let open = |next: &usize| {
                    !order.contains(next) && room[order[order.len() - 1] * 8 + next] > 0
                };
                (0..8).filter(open).map(|next| [&order[..], &[next]].concat()).collect::<Vec<_>>()
            };
            orders = orders.iter().flat_map(longer).collect();
        }
        let links =
            |order: &Vec<usize>| std::array::from_fn(|at| order[at] * 8 + order[(at + 1) % 8]);
        Self { room, rings: orders.iter().map(links).collect() }
    }

    /// Whether `count` rings fit together.
    fn hold(&mut self, count: u32) -> bool {
        let rings = self.rings.clone();
        self.fit(count, &rings)
    }

    fn fit(&mut self, count: u32, rings: &[[usize; 8]]) -> bool {
        let open = |ring: &&[usize; 8]| ring.iter().all(|&link| self.room[link] > 0);
        let rings: Vec<[usize; 8]> = rings.iter().filter(open).copied().collect();
        if count == 0 || !self.prices_allow(count, &rings) {
            return count == 0;
        }
        // The first ring is either used once more, or never again.
        rings[0].iter().for_each(|&link| self.room[link] -= 1);
        let with_it = self.fit(count - 1, &rings);
        rings[0].iter().for_each(|&link| self.room[link] += 1);
        with_it || self.fit(count, &rings[1..])
    }

    /// Whatever prices the links have, no more rings fit than the price of all room over that of
    /// the cheapest ring. Raising the prices along the cheapest ring makes that limit tight.
    fn prices_allow(&self, count: u32, rings: &[[usize; 8]]) -> bool {
        let mut prices = [1.0f64; 64];
        (0..4000).all(|_| {
            let price = |ring: &[usize; 8]| ring.iter().map(|&link| prices[link]).sum::<f64>();
            let Some(cheapest) = rings.iter().min_by(|a, b| price(a).total_cmp(&price(b))) else {
                return false;
            };
            let all_room: f64 = (0..64).map(|link| prices[link] * f64::from(self.room[link])).sum();
            let allowed = all_room / price(cheapest) > f64::from(count) - 1e-9;
            cheapest
                .iter()
                .for_each(|&link| prices[link] *= 1.0 + 0.2 / f64::from(self.room[link]));
            allowed
        })
    }
}
