//! Inputs whose result is known in whatever order they are combined, and the check of that result.
//!
//! Every value is a hash of the rank, the block, the position and a seed. Copies and integer
//! arithmetic take any bits. Floats are chosen so that no partial result needs rounding: small
//! integers for sums, powers of two for products. A narrow type has no room for many such terms, so
//! at each position only a window of ranks is *live*, and the rest give the operator's identity.
//! Only an average over a number of ranks that is no power of two must round, and gets a bound.

use super::case::Case;
use ferrule::{Bf16, F8E4M3, F8E5M2, F16};
use ferrule_base::{Collective, DataType, OpKind};

/// The elements after which a block repeats, so that filling and checking run at the speed of
/// `memcpy`. It is prime, so no slice that lands in another's place can match.
pub(super) const PERIOD: usize = 4093;

pub(super) struct Pattern {
    pub case: Case,
    ranks: u32,
    seed: u64,
    /// How many ranks are live at each position.
    live: u32,
}

/// One period of a block of output.
pub(super) struct Expected {
    data: DataType,
    bytes: Vec<u8>,
    /// For results that must round: the exact values, and the relative error allowed.
    bound: Option<(Vec<f64>, f64)>,
}

impl Pattern {
    pub(super) fn new(case: Case, ranks: u32, seed: u64) -> Self {
        let live = match (case.op, precision(case.data)) {
            // Among many, the winner would always be the type's limit.
            (OpKind::Max | OpKind::Min, _) => 4,
            (_, None) => ranks,
            (OpKind::Prod, _) => 4,
            (OpKind::Sum | OpKind::PreMulSum, Some(bits)) => 1 << (bits - 1).min(20),
            (OpKind::Avg, Some(bits)) => 1 << (bits / 3),
            (other, _) => unreachable!("{other} is not handled here"),
        };
        Self { case, ranks, seed: mix(seed), live: live.min(ranks) }
    }

    /// The bits of `rank`'s scalar, for `PreMulSum`.
    pub(super) fn scalar(&self, rank: u32) -> u64 {
        match self.case.data {
            data if data.is_float() => encode(data, float_scalar(rank)),
            data => truncate(data, 2 * u64::from(rank) + 3),
        }
    }

    /// One period of a block of `rank`'s input.
    pub(super) fn input(&self, rank: u32, block: u32) -> Vec<u8> {
        let data = self.case.data;
        self.period(|position| match self.case.collective.reduces() {
            false => self.hash(rank, block, position),
            true if data.is_float() => encode(data, self.float(rank, block, position)),
            true => self.integer(rank, block, position),
        })
    }

    /// What a block of `rank`'s output must hold.
    pub(super) fn expected(&self, rank: u32, block: u32) -> Expected {
        let Case { collective, data, root, .. } = self.case;
        let copy_of = |rank, block| Expected { data, bytes: self.input(rank, block), bound: None };
        match collective {
            Collective::AllReduce | Collective::Reduce => self.reduced(0),
            Collective::ReduceScatter => self.reduced(rank),
            Collective::Broadcast => copy_of(root, 0),
            Collective::AllGather | Collective::Gather => copy_of(block, 0),
            Collective::Scatter => copy_of(root, rank),
            Collective::AllToAll => copy_of(block, rank),
            Collective::SendRecv => copy_of((rank + self.ranks - 1) % self.ranks, 0),
            other => unreachable!("{other} is not handled here"),
        }
    }

    fn reduced(&self, block: u32) -> Expected {
        let Case { data, op, count, .. } = self.case;
        let Some(precision) = precision(data) else {
            let bytes = self.period(|position| self.integer_result(block, position));
            return Expected { data, bytes, bound: None };
        };
        let exact: Vec<_> = (0..count.min(PERIOD)).map(|at| self.float_result(block, at)).collect();
        let bytes = self.period(|position| encode(data, exact[position]));
        // A term is rounded when it is scaled, and by each addition after that. All but 8-bit floats
        // round the factor too, and `exact` is itself a rounded float64.
        let roundings = self.live + u32::from(data.size() > 1) + u32::from(data.size() == 8);
        let error = (f64::from(roundings) * 0.5f64.powi(precision as i32)).exp_m1();
        let must_round = op == OpKind::Avg && !self.ranks.is_power_of_two();
        Expected { data, bytes, bound: must_round.then_some((exact, error)) }
    }

    fn period(&self, bits: impl Fn(usize) -> u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        for position in 0..self.case.count.min(PERIOD) {
            bytes.extend_from_slice(&bits(position).to_le_bytes()[..self.case.data.size()]);
        }
        bytes
    }

    fn hash(&self, rank: u32, block: u32, position: usize) -> u64 {
        mix(self.seed ^ (u64::from(rank) << 40 | u64::from(block) << 16 | position as u64))
    }

    /// `rank`'s place in the window of live ranks, which moves on by one at each position.
    fn place(&self, rank: u32, block: u32, position: usize) -> Option<u32> {
        Some((rank + block + position as u32) % self.ranks).filter(|&place| place < self.live)
    }

    fn integer(&self, rank: u32, block: u32, position: usize) -> u64 {
        let (data, hash) = (self.case.data, self.hash(rank, block, position));
        let least = if is_signed(data) { 1 << (8 * data.size() - 1) } else { 0 };
        let bits = match (self.case.op, self.place(rank, block, position)) {
            (OpKind::Max, None) => least,
            (OpKind::Min, None) => !least,
            // Even factors would soon wrap the product to 0.
            (OpKind::Prod, _) => hash | 1,
            _ => hash,
        };
        truncate(data, bits)
    }

    fn integer_result(&self, block: u32, position: usize) -> u64 {
        let value = |bits| widen(self.case.data, bits);
        let inputs = (0..self.ranks).map(|rank| value(self.integer(rank, block, position)));
        let scale = |(input, rank)| i128::wrapping_mul(input, value(self.scalar(rank)));
        let result = match self.case.op {
            OpKind::Sum => inputs.sum(),
            OpKind::Prod => inputs.fold(1, i128::wrapping_mul),
            OpKind::Max => inputs.fold(i128::MIN, i128::max),
            OpKind::Min => inputs.fold(i128::MAX, i128::min),
            OpKind::Avg => value(inputs.sum::<i128>() as u64) / i128::from(self.ranks),
            OpKind::PreMulSum => inputs.zip(0..).map(scale).fold(0, i128::wrapping_add),
            other => unreachable!("{other} is not handled here"),
        };
        result as u64
    }

    fn float(&self, rank: u32, block: u32, position: usize) -> f64 {
        // The type holds every integer up to this.
        let limit = 1u64 << precision(self.case.data).unwrap_or(0);
        let hash = self.hash(rank, block, position);
        let sign = if hash >> 63 == 0 { 1.0 } else { -1.0 };
        let up_to = |most: u64| (hash % most + 1) as f64;
        let term = up_to(limit / u64::from(self.live));
        match (self.case.op, self.place(rank, block, position)) {
            (OpKind::Sum | OpKind::PreMulSum | OpKind::Avg, None) => 0.0,
            (OpKind::Sum, _) => sign * term,
            (OpKind::PreMulSum, _) => sign * term / float_scalar(rank),
            // Positive, so that the bound is relative; scaled, so that the quotient is normal.
            (OpKind::Avg, _) => term * f64::from(1 << self.ranks.ilog2().min(4)),
            (OpKind::Prod, None) => 1.0,
            (OpKind::Prod, Some(0)) => sign * up_to(limit - 1),
            (OpKind::Prod, _) => sign * if hash & 1 == 0 { 0.5 } else { 2.0 },
            (OpKind::Max, None) => -2.0 * limit as f64,
            (OpKind::Min, None) => 2.0 * limit as f64,
            (OpKind::Max | OpKind::Min, _) => sign * up_to(limit),
            (other, _) => unreachable!("{other} is not handled here"),
        }
    }

    fn float_result(&self, block: u32, position: usize) -> f64 {
        let inputs = (0..self.ranks).map(|rank| self.float(rank, block, position));
        match self.case.op {
            OpKind::Sum => inputs.sum(),
            OpKind::Prod => inputs.product(),
            OpKind::Max => inputs.fold(f64::MIN, f64::max),
            OpKind::Min => inputs.fold(f64::MAX, f64::min),
            OpKind::Avg => inputs.sum::<f64>() / f64::from(self.ranks),
            OpKind::PreMulSum => inputs.zip(0..).map(|(x, rank)| x * float_scalar(rank)).sum(),
            other => unreachable!("{other} is not handled here"),
        }
    }
}

impl Expected {
    /// A period in which every element is wrong.
    pub(super) fn poison(&self) -> Vec<u8> {
        self.bytes.iter().map(|byte| !byte).collect()
    }

    /// The wrong elements in `found`, which starts where a period does.
    pub(super) fn count_wrong(&self, found: &[u8]) -> u64 {
        let size = self.data.size();
        let is_wrong = |&(position, element): &(usize, &[u8])| match &self.bound {
            None => *element != self.bytes[position * size..][..size],
            Some((exact, error)) => {
                let distance = (decode(self.data, element) - exact[position]).abs();
                distance.is_nan() || distance > error * exact[position]
            }
        };
        let suspects = found.chunks(PERIOD * size).filter(|period| !self.bytes.starts_with(period));
        suspects.map(|period| period.chunks(size).enumerate().filter(is_wrong).count() as u64).sum()
    }
}

/// SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

fn float_scalar(rank: u32) -> f64 {
    [2.0, -1.0, 0.5][rank as usize % 3]
}

/// The significant bits of a float; `None` for an integer.
fn precision(data: DataType) -> Option<u32> {
    match data {
        DataType::Float8E5M2 => Some(3),
        DataType::Float8E4M3 => Some(4),
        DataType::Bfloat16 => Some(8),
        DataType::Float16 => Some(11),
        DataType::Float32 => Some(24),
        DataType::Float64 => Some(53),
        _ => None,
    }
}

fn is_signed(data: DataType) -> bool {
    matches!(data, DataType::Int8 | DataType::Int32 | DataType::Int64)
}

fn truncate(data: DataType, bits: u64) -> u64 {
    bits & u64::MAX >> (64 - 8 * data.size())
}

/// The integer in the low bits.
fn widen(data: DataType, bits: u64) -> i128 {
    let spare = 64 - 8 * data.size();
    match is_signed(data) {
        true => ((bits << spare).cast_signed() >> spare).into(),
        false => truncate(data, bits).into(),
    }
}

fn encode(float: DataType, value: f64) -> u64 {
    match float {
        DataType::Float8E5M2 => F8E5M2::from_f32(value as f32).to_bits().into(),
        DataType::Float8E4M3 => F8E4M3::from_f32(value as f32).to_bits().into(),
        DataType::Bfloat16 => Bf16::from_f32(value as f32).to_bits().into(),
        DataType::Float16 => F16::from_f32(value as f32).to_bits().into(),
        DataType::Float32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn decode(float: DataType, element: &[u8]) -> f64 {
    let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match float {
        DataType::Float8E5M2 => F8E5M2::from_bits(bits as u8).to_f32().into(),
        DataType::Float8E4M3 => F8E4M3::from_bits(bits as u8).to_f32().into(),
        DataType::Bfloat16 => Bf16::from_bits(bits as u16).to_f32().into(),
        DataType::Float16 => F16::from_bits(bits as u16).to_f32().into(),
        DataType::Float32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

#[cfg(test)]
mod tests;
