//! Which bits come out: the deterministic mode, and the edges of each type.

use crate::harness::{Transport, config, ranks};
use crate::program::mix;
use ferrule::{Bf16, Config, Element, F8E4M3, F8E5M2, F16, Op, Operation};
use std::fmt::Debug;

const RANKS: u32 = 5;
const VALUES: usize = 101;

/// One of a rank's inputs, whose sizes differ enough for the order of a sum to show.
fn value(rank: u32, index: usize) -> f32 {
    let random = mix(u64::from(rank) << 32 | (index % VALUES) as u64);
    (random as i32 as f32 / 2e9) * (1 << (random >> 62)) as f32
}

/// For several ways to run, whether every sum is that of float32 in rank order, rounded once.
fn sums_are_in_rank_order<T: Element + PartialEq>(
    deterministic: &str,
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
) -> Vec<bool> {
    let sum = |index| narrow((0..RANKS).map(|rank| widen(narrow(value(rank, index)))).sum());
    let sums: Vec<T> = (0..VALUES).map(sum).collect();
    let ways = Transport::ALL.into_iter().zip([
        ("Ring", "1"),
        ("Tree", "2"),
        ("Ring", "3"),
        ("Auto", "1"),
    ]);
    let outcomes = ways.map(|(transport, (algorithm, channels))| {
        let config = |rank| {
            (transport.config(rank).setting("FERRULE_DETERMINISTIC", deterministic))
                .setting("NCCL_ALGO", algorithm)
                .setting("NCCL_MIN_NCHANNELS", channels)
        };
        let each = ranks(RANKS, config, |world| {
            let (rank, mut all_match) = (world.rank(), true);
            // The same values lie at other offsets, and other addresses, in each call.
            for (first, count) in [(0, 1), (3, 77), (50, 4001), (7, 20_003)] {
                let whole = count * RANKS as usize;
                let values = Vec::from_iter((0..VALUES).map(|index| narrow(value(rank, index))));
                let (input, mut output) = (values.repeat(whole / VALUES + 2), vec![sums[0]; whole]);
                let input = &input[first..][..whole];
                let mut compare = |output: &[T], first: usize| {
                    all_match &= output.iter().zip(first..).all(|(x, at)| *x == sums[at % VALUES]);
                };
                world.all_reduce(input, &mut output, Op::Sum).unwrap();
                compare(&output, first);
                world.run(Operation::reduce_scatter(input, &mut output[..count], Op::Sum)).unwrap();
                compare(&output[..count], first + rank as usize * count);
                world.run(Operation::reduce(input, &mut output, Op::Sum, 2)).unwrap();
                compare(if rank == 2 { &output } else { &[] }, first);
            }
            all_match
        });
        !each.contains(&false)
    });
    outcomes.collect()
}

#[test]
fn deterministic_sums_have_the_same_bits_however_they_run() {
    assert_eq!(sums_are_in_rank_order("1", |x| x, |x| x), [true; 4]);
    assert_eq!(sums_are_in_rank_order("1", Bf16::from_f32, Bf16::to_f32), [true; 4]);
    assert_eq!(sums_are_in_rank_order("1", F16::from_f32, F16::to_f32), [true; 4]);
    assert_eq!(sums_are_in_rank_order("1", F8E4M3::from_f32, F8E4M3::to_f32), [true; 4]);
}

#[test]
fn without_the_deterministic_mode_rings_and_trees_give_other_bits() {
    assert_eq!(sums_are_in_rank_order("0", |x| x, |x| x)[..3], [false; 3]);
    assert_eq!(sums_are_in_rank_order("0", Bf16::from_f32, Bf16::to_f32)[..3], [false; 3]);
}

/// An operator, three ranks' inputs, and the result.
type Case<T> = (Op<T>, [T; 3], T);

/// Runs each case under each algorithm, with its inputs on each rank in turn.
fn assert_results<T: Element + Debug, B: PartialEq + Debug>(cases: &[Case<T>], bits: fn(T) -> B) {
    for algorithm in ["Ring", "Tree", "OneShot", "TwoShot"] {
        let config = |_| -> Config { config().setting("NCCL_ALGO", algorithm) };
        ranks(3, config, |world| {
            for &(op, inputs, result) in cases {
                let mut data = inputs.repeat(50).split_off(world.rank() as usize);
                world.all_reduce_in_place(&mut data[..147], op).unwrap();
                for &found in &data[..147] {
                    assert_eq!(bits(found), bits(result), "{op:?} of {inputs:?} by {algorithm}");
                }
            }
        });
    }
}

/// What every float with infinities does. `nan` has a sign and a payload, and `canonical` neither.
fn special_cases<T: Copy>(of: fn(f32) -> T, most: T, nan: T, canonical: T) -> Vec<Case<T>> {
    let (infinity, one) = (of(f32::INFINITY), of(1.0));
    vec![
        (Op::Sum, [nan, one, one], canonical),
        (Op::Avg, [nan, one, one], canonical),
        (Op::Sum, [infinity, one, one], infinity),
        (Op::Sum, [infinity, of(f32::NEG_INFINITY), one], canonical),
        (Op::Prod, [infinity, of(0.0), one], canonical),
        (Op::Sum, [most, most, most], infinity),
        (Op::Prod, [most, most, of(-1.0)], of(f32::NEG_INFINITY)),
        (Op::Max, [nan, of(-2.0), nan], of(-2.0)),
        (Op::Min, [nan, of(2.0), infinity], of(2.0)),
        (Op::Max, [nan, nan, nan], canonical),
        (Op::Max, [of(-0.0), of(0.0), of(-0.0)], of(0.0)),
        (Op::Min, [of(0.0), of(-0.0), of(0.0)], of(-0.0)),
        (Op::Sum, [of(-0.0); 3], of(-0.0)),
    ]
}

#[test]
fn nans_infinities_and_zeros_behave_as_documented() {
    let (nan, canonical) = (f32::from_bits(0xffc0_0123), f32::from_bits(u32::MAX >> 1));
    assert_results(&special_cases(|x| x, f32::MAX, nan, canonical), f32::to_bits);
    let (nan, canonical) = (f64::from_bits(0xfff8 << 48 | 5), f64::from_bits(u64::MAX >> 1));
    assert_results(&special_cases(f64::from, f64::MAX, nan, canonical), f64::to_bits);
    let [most, nan, canonical] = [0x7bff, 0xfe01, 0x7fff].map(F16::from_bits);
    assert_results(&special_cases(F16::from_f32, most, nan, canonical), F16::to_bits);
    let [most, nan, canonical] = [0x7f7f, 0xffc1, 0x7fff].map(Bf16::from_bits);
    assert_results(&special_cases(Bf16::from_f32, most, nan, canonical), Bf16::to_bits);
}

#[test]
fn eight_bit_floats_saturate() {
    // 448, -448, 1, and two NaNs.
    let [most, least, one, nan, canonical] = [0x7e, 0xfe, 0x38, 0xff, 0x7f].map(F8E4M3::from_bits);
    assert_eq!(most.to_f32(), 448.0);
    let cases = [
        (Op::Sum, [most, most, one], most),
        (Op::Prod, [most, least, one], least),
        (Op::PreMulSum(most), [least; 3], least),
        (Op::Sum, [nan, one, one], canonical),
        (Op::Min, [nan, one, most], one),
    ];
    assert_results(&cases, F8E4M3::to_bits);

    let [most, least, one, infinity, nan, canonical] =
        [0x7b, 0xfb, 0x3c, 0x7c, 0xfd, 0x7f].map(F8E5M2::from_bits);
    assert_eq!((most.to_f32(), infinity.to_f32()), (57_344.0, f32::INFINITY));
    let cases = [
        (Op::Sum, [most, most, one], most),
        (Op::Prod, [most, least, one], least),
        (Op::Sum, [infinity, one, one], most),
        (Op::Max, [infinity, one, nan], most),
        (Op::Sum, [nan, one, one], canonical),
    ];
    assert_results(&cases, F8E5M2::to_bits);
}

#[test]
fn integers_wrap_and_averages_round_toward_zero() {
    let cases = [
        (Op::Sum, [127i8, 1, 1], -127),
        (Op::Prod, [16, 16, 3], 0),
        (Op::Avg, [-3, -3, -2], -2),
        (Op::Avg, [100, 100, 100], 14),
        (Op::PreMulSum(-2), [100, 1, 2], 50),
        (Op::Min, [-128, 127, 0], -128),
    ];
    assert_results(&cases, |x| x);
    assert_results(
        &[(Op::Max, [u64::MAX, 1, 0], u64::MAX), (Op::Avg, [u64::MAX, 0, 0], u64::MAX / 3)],
        |x| x,
    );
}
