//! Elements as numbers, and their reduction as docs/algorithms.md defines it.

use ferrule::DataType::{self, *};
use ferrule::raw::OpKind;
use ferrule::{Bf16, F8E4M3, F8E5M2, F16};

/// SplitMix64.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub(super) fn load(data: DataType, bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..data.size()].copy_from_slice(&bytes[..data.size()]);
    u64::from_le_bytes(word)
}

pub(super) fn store(data: DataType, bits: u64, bytes: &mut [u8]) {
    bytes[..data.size()].copy_from_slice(&bits.to_le_bytes()[..data.size()]);
}

/// An input for `op`. Unless they are `rough`, a few floats reduce without rounding.
pub(super) fn sample(data: DataType, op: OpKind, rough: bool, random: u64) -> u64 {
    let sign = if random >> 63 == 0 { 1.0 } else { -1.0 };
    match op {
        OpKind::Prod if !data.is_float() => random | 1,
        _ if !data.is_float() => random,
        // NaNs, infinities and subnormals too.
        OpKind::Max | OpKind::Min if rough => random,
        _ if rough => encode(data, sign * (0.5 + f64::from(random as u32) / 3e9)),
        OpKind::Prod => encode(data, sign * [0.5, 1.0, 2.0][(random % 3) as usize]),
        _ => encode(data, sign * (random % (1 << (format(data).0 - 3).clamp(1, 20))) as f64),
    }
}

/// A float's significant bits, its least normal value, and a value that is safely finite.
fn format(float: DataType) -> (i32, f64, f64) {
    match float {
        Float8E4M3 => (4, 1.0 / 64.0, 128.0),
        Float8E5M2 => (3, 1.0 / 16384.0, 16384.0),
        Float16 => (11, 1.0 / 16384.0, 32768.0),
        Bfloat16 => (8, f32::MIN_POSITIVE.into(), 1e38),
        Float32 => (24, f32::MIN_POSITIVE.into(), 1e38),
        _ => (53, f64::MIN_POSITIVE, 1e307),
    }
}

fn encode(float: DataType, value: f64) -> u64 {
    match float {
        _ if value.is_nan() => u64::MAX >> (65 - 8 * float.size()),
        Float8E4M3 => F8E4M3::from_f32(value as f32).to_bits().into(),
        Float8E5M2 => F8E5M2::from_f32(value as f32).to_bits().into(),
        Float16 => F16::from_f32(value as f32).to_bits().into(),
        Bfloat16 => Bf16::from_f32(value as f32).to_bits().into(),
        Float32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn decode(float: DataType, bits: u64) -> f64 {
    match float {
        Float8E4M3 => F8E4M3::from_bits(bits as u8).to_f32().into(),
        Float8E5M2 => F8E5M2::from_bits(bits as u8).to_f32().into(),
        Float16 => F16::from_bits(bits as u16).to_f32().into(),
        Bfloat16 => Bf16::from_bits(bits as u16).to_f32().into(),
        Float32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// An operator on a type, among as many ranks as it has scalars.
pub(super) struct Reduction {
    pub data: DataType,
    pub op: OpKind,
    pub scalars: Vec<u64>,
    pub deterministic: bool,
}

impl Reduction {
    /// Whether the result's bits may depend on the order of the ranks.
    pub(super) fn may_vary(&self) -> bool {
        let rounds = self.data.is_float() && !matches!(self.op, OpKind::Max | OpKind::Min);
        rounds && self.scalars.len() > 2 && !self.deterministic
    }

    /// The result in one step, in rank order.
    pub(super) fn of(&self, inputs: &[u64]) -> u64 {
        match inputs {
            [only] if !matches!(self.op, OpKind::Avg | OpKind::PreMulSum) => *only,
            _ if self.data.is_float() => encode(self.data, self.of_floats(inputs)),
            _ => self.of_integers(inputs) as u64,
        }
    }

    fn of_integers(&self, inputs: &[u64]) -> i128 {
        let spare = 64 - 8 * self.data.size();
        let value = |bits: u64| match self.data {
            Int8 | Int32 | Int64 => i128::from((bits << spare).cast_signed() >> spare),
            _ => i128::from(bits << spare >> spare),
        };
        let values = inputs.iter().map(|&bits| value(bits));
        match self.op {
            OpKind::Sum => values.sum(),
            OpKind::Prod => values.fold(1, i128::wrapping_mul),
            OpKind::Max => values.max().unwrap(),
            OpKind::Min => values.min().unwrap(),
            OpKind::Avg => value(values.sum::<i128>() as u64) / inputs.len() as i128,
            OpKind::PreMulSum => {
                inputs.iter().zip(&self.scalars).map(|(x, y)| value(x.wrapping_mul(*y))).sum()
            }
            other => unreachable!("{other} is not handled here"),
        }
    }

    fn of_floats(&self, inputs: &[u64]) -> f64 {
        let total = self.terms(inputs).reduce(|a, b| match self.op {
            OpKind::Max | OpKind::Min if a.is_nan() => b,
            OpKind::Max | OpKind::Min if b.is_nan() => a,
            OpKind::Max => std::cmp::max_by(a, b, f64::total_cmp),
            OpKind::Min => std::cmp::min_by(a, b, f64::total_cmp),
            OpKind::Prod => self.working(a * b),
            _ => self.working(a + b),
        });
        match self.op {
            OpKind::Avg if self.deterministic => self.working(total.unwrap() / inputs.len() as f64),
            _ => total.unwrap(),
        }
    }

    /// The inputs after the pre-step.
    fn terms(&self, inputs: &[u64]) -> impl Iterator<Item = f64> {
        let (data, share) = (self.data, 1.0 / inputs.len() as f64);
        let round = move |value| decode(data, encode(data, value));
        let share = if data.size() == 1 { self.working(share) } else { round(share) };
        inputs.iter().zip(&self.scalars).map(move |(&input, &scalar)| match self.op {
            OpKind::PreMulSum => round(decode(data, input) * decode(data, scalar)),
            OpKind::Avg if !self.deterministic => round(decode(data, input) * share),
            _ => decode(data, input),
        })
    }

    /// `value` in the precision that steps work in.
    fn working(&self, value: f64) -> f64 {
        if self.data == Float64 { value } else { (value as f32).into() }
    }

    /// Whether some order of the ranks, rounded at each step, could give `found`.
    pub(super) fn allows(&self, inputs: &[u64], found: u64) -> bool {
        let model = self.of(inputs);
        if found == model {
            return true;
        }
        let (bits, least, most) = format(self.data);
        let sizes: Vec<_> = self.terms(inputs).map(f64::abs).collect();
        let (scale, is_in_range, is_exact);
        if self.op == OpKind::Prod {
            scale = sizes.iter().product();
            is_in_range = sizes.iter().map(|size| size.max(1.0)).product::<f64>() < most
                && sizes.iter().map(|size| size.min(1.0)).product::<f64>() >= 4.0 * least;
            is_exact = sizes.iter().all(|&size| lowest_bit(size) == size);
        } else {
            scale = sizes.iter().sum::<f64>();
            is_in_range = scale < most;
            is_exact =
                sizes.iter().all(|&size| size == 0.0 || scale < lowest_bit(size) * 2f64.powi(bits));
        }
        // Where one order overflows and another does not, nothing is promised.
        if !is_in_range || !scale.is_finite() {
            return true;
        }
        // Each step rounds, here and in the model.
        let error = (2.0 * inputs.len() as f64 * 0.5f64.powi(bits)).exp_m1() * scale;
        !is_exact && (decode(self.data, found) - decode(self.data, model)).abs() <= error
    }
}

/// The value of the lowest bit that is set in `size`.
fn lowest_bit(size: f64) -> f64 {
    let bits = size.to_bits();
    if bits << 12 == 0 { size } else { size - f64::from_bits(bits & (bits - 1)) }
}
