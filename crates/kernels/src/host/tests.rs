//! Every level against a model that shares no code with it, and the rules against known answers.

use super::convert::*;
use super::*;
use DataType::*;
use OpKind::*;
use half::{bf16, f16};

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// Any bits, values close enough to round when added, or a special value.
    fn element(&mut self, data: DataType) -> u64 {
        let (all, sign) = (mask(data), mask(data) / 2 + 1);
        let specials = [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1.0];
        match self.below(8) {
            0 => [0, 1, sign, sign - 1, sign + 1, all][self.below(6)],
            1 if data.is_float() => encode(data, specials[self.below(6)]),
            2..=5 if data.is_float() => encode(data, self.next() as i64 as f64 / 2e18),
            _ => self.next() & all,
        }
    }
}

fn mask(data: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data.size())
}

/// An 8-bit float's value, from the definition of its format.
fn decode_fp8(data: DataType, bits: u64) -> f64 {
    let (mantissa_bits, bias) = if data == Float8E4M3 { (3, 7) } else { (2, 15) };
    let magnitude = bits as i32 & 0x7f;
    let (exponent, mantissa) = (magnitude >> mantissa_bits, magnitude % (1 << mantissa_bits));
    let fraction = f64::from(mantissa) / f64::from(1 << mantissa_bits);
    let value = match (data, magnitude) {
        (Float8E4M3, 0x7f) | (Float8E5M2, 0x7d..) => f64::NAN,
        (Float8E5M2, 0x7c) => f64::INFINITY,
        _ if exponent == 0 => fraction * 2f64.powi(1 - bias),
        _ => (1.0 + fraction) * 2f64.powi(exponent - bias),
    };
    if bits & 0x80 == 0 { value } else { -value }
}

/// The nearest finite 8-bit float, by search.
fn encode_fp8(data: DataType, value: f64) -> u64 {
    let (mut low, mut high) = (0, if data == Float8E4M3 { 0x7e } else { 0x7b });
    while high - low > 1 {
        let middle = (low + high) / 2;
        *if decode_fp8(data, middle) <= value.abs() { &mut low } else { &mut high } = middle;
    }
    let halfway = (decode_fp8(data, low) + decode_fp8(data, high)) / 2.0;
    let up = value.abs() > halfway || (value.abs() == halfway && low % 2 == 1);
    (if up { high } else { low }) | u64::from(value.is_sign_negative()) << 7
}

fn decode(data: DataType, bits: u64) -> f64 {
    match data {
        Float16 => f16::from_bits(bits as u16).to_f64(),
        Bfloat16 => bf16::from_bits(bits as u16).to_f64(),
        Float32 => f32::from_bits(bits as u32).into(),
        Float64 => f64::from_bits(bits),
        _ => decode_fp8(data, bits),
    }
}

fn encode(data: DataType, value: f64) -> u64 {
    match data {
        _ if value.is_nan() => mask(data) / 2,
        Float16 => f16::from_f32(value as f32).to_bits().into(),
        Bfloat16 => bf16::from_f32(value as f32).to_bits().into(),
        Float32 => (value as f32).to_bits().into(),
        Float64 => value.to_bits(),
        _ => encode_fp8(data, value),
    }
}

/// One element of a pass.
struct Model {
    data: DataType,
    op: OpKind,
    pre: Option<(usize, u64)>,
    post: Option<u32>,
}

impl Model {
    fn reduce(&self, inputs: &[u64]) -> u64 {
        match inputs {
            [only] if self.pre.is_none() && self.post.is_none() => *only,
            _ if self.data.is_float() => self.floats(inputs),
            _ => self.integers(inputs),
        }
    }

    /// One float32 operation done in float64 and rounded again gives the float32 answer.
    fn floats(&self, inputs: &[u64]) -> u64 {
        let data = self.data;
        let round = |value: f64| if data == Float64 { value } else { f64::from(value as f32) };
        let values = inputs.iter().enumerate().map(|(index, bits)| match self.pre {
            Some((scaled, factor)) if scaled == index => {
                let factor = decode(if data == Float64 { Float64 } else { Float32 }, factor);
                decode(data, encode(data, round(decode(data, *bits) * factor)))
            }
            _ => decode(data, *bits),
        });
        let total = values.reduce(|a, b| match self.op {
            Prod => round(a * b),
            Min | Max if a.is_nan() => b,
            Min | Max if b.is_nan() => a,
            Min => std::cmp::min_by(a, b, f64::total_cmp),
            Max => std::cmp::max_by(a, b, f64::total_cmp),
            _ => round(a + b),
        });
        encode(data, round(total.unwrap() / f64::from(self.post.unwrap_or(1))))
    }

    fn integers(&self, inputs: &[u64]) -> u64 {
        let unused = 128 - 8 * self.data.size();
        let signed = matches!(self.data, Int8 | Int32 | Int64);
        let wrap =
            |v: i128| if signed { v << unused >> unused } else { v & i128::from(mask(self.data)) };
        let values = inputs.iter().enumerate().map(|(index, bits)| match self.pre {
            Some((scaled, factor)) if scaled == index => wrap(bits.wrapping_mul(factor).into()),
            _ => wrap((*bits).into()),
        });
        let total = values.reduce(|a, b| match self.op {
            Prod => wrap(a.wrapping_mul(b)),
            Min => a.min(b),
            Max => a.max(b),
            _ => wrap(a + b),
        });
        (total.unwrap() / i128::from(self.post.unwrap_or(1))) as u64 & mask(self.data)
    }
}

/// Runs a pass of random shape at every level, and compares all of its memory with the model's.
fn compare_a_random_pass(random: &mut Random, data: DataType, op: OpKind) {
    let size = data.size();
    let count = [random.below(20), random.below(200), 256 + random.below(400)][random.below(3)];
    let (sources, sinks) = (1 + random.below(5), 1 + random.below(3));
    let scaling = [Scaling::new, Scaling::deterministic][random.below(2)];
    let ranks = [1, 2, 3, 7, 1000, 1 << 24][random.below(6)];
    let scaling = scaling(data, op, random.element(data), ranks);
    let pre = Some(random.below(sources + 1)).filter(|source| *source < sources);
    let stream = Some(random.below(sinks + 1)).filter(|sink| *sink < sinks);
    let (post, is_cold) = (random.below(2) == 0, random.below(2) == 0);

    let (room, grain) = (count * size + 128, [1, size][random.below(2)]);
    let mut starts: Vec<_> = (0..sources + sinks + 1)
        .map(|buffer| buffer * room + random.below(64) / grain * grain)
        .collect();
    let filling = starts.pop().unwrap();
    let refilled = (random.below(3) == 0).then(|| starts[random.below(sources)]);
    if random.below(2) == 0 {
        starts[sources + random.below(sinks)] = starts[random.below(sources)];
    }
    let model = Model {
        data,
        op,
        pre: if let Scaling::Pre(factor) = scaling { pre.map(|pre| (pre, factor)) } else { None },
        post: if let Scaling::Post(ranks) = scaling { post.then_some(ranks) } else { None },
    };
    let mut before = vec![0xa5; (starts.len() + 1) * room];
    before[filling..].fill_with(|| random.below(256) as u8);
    let mut expected = before.clone();
    for element in 0..count {
        let inputs: Vec<_> = (0..sources).map(|_| random.element(data)).collect();
        let put = |memory: &mut [u8], start: usize, bits: u64| {
            memory[start + element * size..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
        };
        for (start, bits) in starts.iter().zip(&inputs) {
            put(&mut before, *start, *bits);
            put(&mut expected, *start, *bits);
        }
        let result = model.reduce(&inputs);
        starts[sources..].iter().for_each(|start| put(&mut expected, *start, result));
    }
    refilled.inspect(|&to| expected.copy_within(filling..filling + count * size, to));

    for level in Level::available() {
        let mut memory = before.clone();
        let base = memory.as_mut_ptr();
        let addresses: Vec<_> = starts.iter().map(|start| base.wrapping_add(*start)).collect();
        let readable: Vec<_> = addresses[..sources].iter().map(|at| at.cast_const()).collect();
        let (sinks, bytes) = (&addresses[sources..], count * size);
        let refill =
            NonNull::new(base.wrapping_add(filling)).zip(refilled.map(|to| base.wrapping_add(to)));
        let pass = Pass { sources: &readable, sinks, bytes, pre, post, stream, is_cold, refill };
        // SAFETY: the buffers lie within `memory`, apart or exactly on one another.
        unsafe {
            if sources == 1
                && model.pre.is_none()
                && model.post.is_none()
                && count.is_multiple_of(2)
            {
                copy::copy_long(level, &pass);
            } else {
                Reducer::at(level, data, op, scaling).run(&pass);
            }
        }
        let wrong = memory.iter().zip(&expected).position(|(got, wanted)| got != wanted);
        assert_eq!(wrong, None, "{level:?} {data} {op} {scaling:?} {starts:?} {pass:?}");
    }
}

#[test]
fn every_level_agrees_with_the_model_bit_for_bit_and_writes_nothing_else() {
    println!("levels on this CPU: {:?}", Vec::from_iter(Level::available()));
    let mut random = Random(1);
    for data in DataType::ALL {
        for op in OpKind::ALL {
            (0..300).for_each(|_| compare_a_random_pass(&mut random, data, op));
        }
    }
}

#[test]
fn long_copies_reach_every_sink_and_nothing_else() {
    const ROOM: usize = 64 << 10;
    let mut random = Random(2);
    let before = Vec::from_iter((0..4 * ROOM).map(|_| random.below(256) as u8));
    for _ in 0..300 {
        let (bytes, sinks) = (random.below(ROOM - 128), 1 + random.below(3));
        // Offsets on both sides of the one at which a string move is avoided.
        let starts = Vec::from_iter((0..=sinks).map(|buffer| buffer * ROOM + random.below(128)));
        let (mut memory, mut expected) = (before.clone(), before.clone());
        starts.iter().for_each(|&to| expected.copy_within(starts[0]..starts[0] + bytes, to));
        let all = Vec::from_iter(starts.iter().map(|&at| memory.as_mut_ptr().wrapping_add(at)));
        let (sinks, stream) = (&all[random.below(2)..], Some(random.below(5)));
        let sources = &[all[0].cast_const()];
        let pass =
            Pass { stream, is_cold: random.below(2) == 0, ..Pass::new(sources, sinks, bytes) };
        // SAFETY: the buffers lie within `memory`, apart or exactly on one another.
        unsafe { Reducer::COPY.run(&pass) };
        assert!(memory == expected, "{starts:?} {pass:?}");
    }
}

#[test]
fn a_refill_makes_its_copies_at_every_level_and_writes_nothing_else() {
    const ROOM: usize = 1024;
    let mut random = Random(3);
    let before = Vec::from_iter((0..6 * ROOM).map(|_| random.below(256) as u8));
    for level in Level::available().flat_map(|level| [level; 300]) {
        let (bytes, streams) = (random.below(ROOM - 64), random.below(2) == 0);
        let [old, output, input, other, own, kept] =
            [0, 1, 2, 3, 4, 5].map(|buffer| buffer * ROOM + random.below(64));
        let new = [old, other][random.below(2)];
        let (mut memory, mut expected) = (before.clone(), before.clone());
        expected.copy_within(old..old + bytes, output);
        expected.copy_within(input..input + bytes, new);
        let has_third = random.below(2) == 0;
        if has_third {
            expected.copy_within(own..own + bytes, kept);
        }
        let start = memory.as_mut_ptr();
        let at = |offset| start.wrapping_add(offset);
        let refill = Refill {
            empty: (at(old), at(output)),
            fill: (at(input), at(new)),
            beside: has_third.then(|| (at(own).cast_const(), at(kept))),
            bytes,
            streams,
            is_cold: random.below(2) == 0,
        };
        // SAFETY: the buffers lie within `memory`, and apart but for the slot.
        unsafe { refill.run_at(level) };
        assert!(memory == expected, "{level:?} {refill:?}");
    }
}

#[test]
fn conversions_are_right_at_and_around_every_value_and_every_tie() {
    type Conversions = (DataType, fn(u64) -> f32, fn(f32) -> u64);
    let formats: [Conversions; 4] = [
        (Float16, |bits| f16_to_f32(bits as u16), |value| f32_to_f16(value).into()),
        (Bfloat16, |bits| bf16_to_f32(bits as u16), |value| f32_to_bf16(value).into()),
        (Float8E4M3, |bits| e4m3_to_f32(bits as u8), |value| f32_to_e4m3(value).into()),
        (Float8E5M2, |bits| e5m2_to_f32(bits as u8), |value| f32_to_e5m2(value).into()),
    ];
    for (data, widen, narrow) in formats {
        for bits in 0..=mask(data) {
            assert_eq!(encode(Float64, widen(bits).into()), encode(Float64, decode(data, bits)));
        }
        // A format's values and ties all have at most 11 bits of mantissa.
        for bits in (0..=u32::MAX).step_by(1 << 12) {
            for value in [bits.wrapping_sub(1), bits, bits + 1].map(f32::from_bits) {
                assert_eq!(narrow(value), encode(data, value.into()), "{value:e} as {data}");
            }
        }
    }
}

/// One pass over one element from each source, with the first one scaled.
fn reduce(reducer: Reducer, data: DataType, inputs: &[u64]) -> u64 {
    let mut result = 0u64;
    let sources: Vec<_> = inputs.iter().map(|input| std::ptr::from_ref(input).cast()).collect();
    let (sinks, bytes) = (&[(&raw mut result).cast()], data.size());
    let pass = Pass { pre: Some(0), post: true, ..Pass::new(&sources, sinks, bytes) };
    // SAFETY: each buffer is a distinct `u64`.
    unsafe { reducer.run(&pass) };
    result
}

fn reduce_floats(reducer: Reducer, data: DataType, inputs: &[f64]) -> f64 {
    let inputs: Vec<_> = inputs.iter().map(|input| encode(data, *input)).collect();
    decode(data, reduce(reducer, data, &inputs))
}

#[test]
fn special_values_follow_the_documented_rules() {
    let of = |data, op, inputs: &[u64]| reduce(Reducer::new(data, op, 0, 2), data, inputs);
    assert_eq!(of(Float32, Sum, &[0x7f80_0000, 0xff80_0000]), 0x7fff_ffff, "∞ - ∞");
    assert_eq!(of(Float16, Min, &[0x7e01, 0x3c00]), 0x3c00, "min(NaN, 1)");
    assert_eq!(of(Float16, Max, &[0x7e01, 0xfe02]), 0x7fff, "max(NaN, NaN)");
    assert_eq!(of(Bfloat16, Min, &[0, 0x8000]), 0x8000, "min(0, -0)");
    assert_eq!(of(Bfloat16, Max, &[0x8000, 0]), 0, "max(-0, 0)");
    assert_eq!(of(Float16, Sum, &[0x7bff, 0x7bff]), 0x7c00, "float16 overflows");
    assert_eq!(of(Float8E4M3, Sum, &[0xfe, 0xfe]), 0xfe, "float8 saturates");
    assert_eq!(of(Float8E5M2, Sum, &[0x7c, 0]), 0x7b, "even from infinity");
    assert_eq!(of(Float32, Sum, &[0xffc0_0001]), 0xffc0_0001, "a copy keeps a NaN's bits");
    assert_eq!(of(Int8, Avg, &[0xfc, 0xff]), 0xfe, "-5 / 2");
    assert_eq!(of(Uint8, Avg, &[200, 100]), 22, "the sum wraps before it is divided");
}

#[test]
fn narrow_floats_are_rounded_once_in_a_pass() {
    let sum = Reducer::new(Bfloat16, Sum, 0, 3);
    assert_eq!(reduce_floats(sum, Bfloat16, &[256.0, 1.0, 1.0]), 258.0);
}

#[test]
fn an_average_of_the_largest_float16_is_finite() {
    let average = Reducer::new(Float16, Avg, 0, 3);
    let third = reduce_floats(average, Float16, &[65504.0]);
    assert_eq!((average.has_pre(), average.has_post(), third), (true, false, 21824.0));
    assert_eq!(reduce_floats(average, Float16, &[65504.0, third, third]), 65472.0);

    let exact = Reducer::deterministic(Float16, Avg, 0, 3);
    assert_eq!((exact.has_pre(), exact.has_post()), (false, true));
    assert_eq!(reduce_floats(exact, Float16, &[65504.0; 3]), 65504.0);
}

#[test]
fn a_scalar_has_the_type_of_the_elements_and_an_average_scales_by_the_reciprocal() {
    for data in DataType::ALL {
        let bits =
            |value: u8| if data.is_float() { encode(data, value.into()) } else { value.into() };
        let scaled = Reducer::new(data, PreMulSum, bits(3) | !mask(data), 2);
        assert_eq!(reduce(scaled, data, &[bits(2), bits(1)]), bits(7), "{data}");
        assert_eq!(reduce(Reducer::new(data, Avg, 0, 4), data, &[bits(12)]), bits(3), "{data}");
        assert_eq!(reduce(Reducer::COPY, data, &[bits(12)]), bits(12));
    }
}
