use super::*;
use crate::bench::args::MAX_RANKS;

fn patterns(ranks: u32, count: usize) -> impl Iterator<Item = Pattern> {
    let collective = Collective::ReduceScatter;
    DataType::ALL.into_iter().flat_map(move |data| {
        OpKind::ALL.map(|op| Pattern::new(Case { collective, data, op, root: 0, count }, ranks, 7))
    })
}

/// Block 0 of `order`'s inputs, reduced one at a time and rounded at every step, as in a ring.
fn ring(pattern: &Pattern, order: &[u32]) -> Vec<u8> {
    let Case { data, op, .. } = pattern.case;
    let inputs: Vec<_> = order.iter().map(|&rank| (rank, pattern.input(rank, 0))).collect();
    let round = |value| decode(data, &encode(data, value).to_le_bytes());
    let share = 1.0 / f64::from(pattern.ranks);
    pattern.period(|position| {
        let elements = inputs.iter().map(|(rank, input)| {
            (pattern.scalar(*rank), &input[position * data.size()..][..data.size()])
        });
        if data.is_float() {
            let terms = elements.map(|(scalar, element)| match (op, decode(data, element)) {
                (OpKind::PreMulSum, x) => round(x * decode(data, &scalar.to_le_bytes())),
                (OpKind::Avg, x) => round(x * if data.size() == 1 { share } else { round(share) }),
                (_, x) => x,
            });
            let result = terms.reduce(|a, b| match op {
                OpKind::Prod => round(a * b),
                OpKind::Max => a.max(b),
                OpKind::Min => a.min(b),
                _ => round(a + b),
            });
            return encode(data, result.unwrap());
        }
        let terms = elements.map(|(scalar, element)| {
            let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            bits.wrapping_mul(if op == OpKind::PreMulSum { scalar } else { 1 })
        });
        let result = terms.reduce(|a, b| match op {
            OpKind::Prod => a.wrapping_mul(b),
            OpKind::Max => std::cmp::max_by_key(a, b, |&bits| widen(data, bits)),
            OpKind::Min => std::cmp::min_by_key(a, b, |&bits| widen(data, bits)),
            _ => a.wrapping_add(b),
        });
        let divisor = if op == OpKind::Avg { pattern.ranks } else { 1 };
        (widen(data, result.unwrap()) / i128::from(divisor)) as u64
    })
}

#[test]
fn a_right_result_passes_in_any_order() {
    for ranks in [1, 2, 3, 7, 8, 19, MAX_RANKS - 1, MAX_RANKS] {
        for pattern in patterns(ranks, if ranks < 100 { 200 } else { 4 }) {
            let (expected, mut order) = (pattern.expected(0, 0), Vec::from_iter(0..ranks));
            for _ in 0..2 {
                let wrong = expected.count_wrong(&ring(&pattern, &order));
                assert_eq!(wrong, 0, "{:?} on {ranks} ranks", pattern.case);
                order.sort_by_key(|&rank| mix(rank.into()));
            }
        }
    }
}

#[test]
fn every_kind_of_wrong_result_is_counted() {
    for ranks in [2, 3, 8] {
        for pattern in patterns(ranks, 100) {
            let (case, expected) = (pattern.case, pattern.expected(0, 0));
            assert_eq!(expected.count_wrong(&expected.poison()), 100, "{case:?}");
            let mut faults = vec![
                ("shifted", expected.bytes[case.data.size()..].to_vec()),
                ("another block", pattern.expected(1, 0).bytes),
                ("an earlier call", Pattern::new(case, ranks, 6).expected(0, 0).bytes),
            ];
            for rank in 0..ranks {
                let others: Vec<_> = (0..ranks).filter(|&other| other != rank).collect();
                faults.push(("a rank left out", ring(&pattern, &others)));
            }
            if !matches!(case.op, OpKind::Max | OpKind::Min) {
                faults
                    .push(("a rank twice", ring(&pattern, &Vec::from_iter((0..ranks).chain([0])))));
            }
            for (fault, found) in faults {
                assert!(expected.count_wrong(&found) > 0, "{fault}: {case:?} on {ranks} ranks");
            }
        }
    }
}

#[test]
fn one_flipped_bit_in_a_later_period_is_one_wrong_element() {
    let pattern = patterns(2, 3 * PERIOD).find(|pattern| pattern.case.data.size() == 4).unwrap();
    let expected = pattern.expected(0, 0);
    let mut found = expected.bytes.repeat(3);
    found.truncate(found.len() - 40);
    assert_eq!(expected.count_wrong(&found), 0);
    *found.last_mut().unwrap() ^= 1;
    assert_eq!(expected.count_wrong(&found), 1);
}
