//! What a call should give: every rank's input, and the host's own loops run over them in order.

use ferrule_base::{Collective, DataType, OpKind};
use ferrule_kernels::host::{Pass, Reducer, convert};

/// One collective, as all ranks make it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub collective: Collective,
    pub data: DataType,
    pub op: OpKind,
    pub count: usize,
    pub root: u32,
    pub in_place: bool,
    /// Bytes by which the input and the output miss alignment.
    pub skew: (usize, usize),
    pub scalar_on_device: bool,
    pub deterministic: bool,
    pub seed: u64,
}

/// SplitMix64's output function.
pub(crate) fn mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub(crate) fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let first = mix(seed) >> 1;
    let mut noise = Vec::with_capacity(bytes + 8);
    (first..)
        .take(bytes.div_ceil(8))
        .for_each(|word| noise.extend_from_slice(&mix(word).to_le_bytes()));
    noise.truncate(bytes);
    noise
}

/// The bits of `value` as an element.
fn element(data: DataType, value: f32) -> u64 {
    match data {
        DataType::Float16 => convert::f32_to_f16(value).into(),
        DataType::Bfloat16 => convert::f32_to_bf16(value).into(),
        DataType::Float8E4M3 => convert::f32_to_e4m3(value).into(),
        DataType::Float8E5M2 => convert::f32_to_e5m2(value).into(),
        DataType::Float32 => value.to_bits().into(),
        DataType::Float64 => f64::from(value).to_bits(),
        _ => value as u64,
    }
}

impl Case {
    /// An aligned float32 sum, out of place.
    pub(crate) fn new(collective: Collective, count: usize, seed: u64) -> Self {
        let (data, op, root, skew) = (DataType::Float32, OpKind::Sum, 0, (0, 0));
        let (in_place, scalar_on_device, deterministic) = (false, false, false);
        Self {
            collective,
            data,
            op,
            count,
            root,
            in_place,
            skew,
            scalar_on_device,
            deterministic,
            seed,
        }
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.count * self.data.size()
    }

    /// The lengths of the input and of the output.
    pub(crate) fn lengths(&self, ranks: u32) -> (usize, usize) {
        let length = |per_rank| self.block_bytes() * if per_rank { ranks as usize } else { 1 };
        (length(self.collective.input_is_per_rank()), length(self.collective.output_is_per_rank()))
    }

    /// `rank`'s scalar for PreMulSum.
    pub(crate) fn scalar(&self, rank: u32) -> u64 {
        element(self.data, [1.25, 3.0, 2.5][rank as usize % 3])
    }

    /// Random bits: NaNs, infinities and subnormals included. Unless the order of the sum is
    /// fixed, only two ranks bring any one float, so that every order gives the same bits.
    pub(crate) fn input(&self, rank: u32, ranks: u32) -> Vec<u8> {
        let mut input = noise(self.seed << 8 | u64::from(rank), self.lengths(ranks).0);
        if self.deterministic || !self.data.is_float() || !self.collective.reduces() {
            return input;
        }
        let neutral = match self.op {
            OpKind::Max | OpKind::Min => None,
            op => {
                Some(element(self.data, if op == OpKind::Prod { 1.0 } else { 0.0 }).to_le_bytes())
            }
        };
        for (index, value) in (0..).zip(input.chunks_exact_mut(self.data.size())) {
            let pair = mix(self.seed ^ index);
            let brings = [pair as u32, (pair >> 32) as u32].iter().any(|one| one % ranks == rank);
            match neutral {
                Some(neutral) if !brings => value.copy_from_slice(&neutral[..value.len()]),
                // An infinity saturates at the first rounding, wherever that comes.
                _ if self.data == DataType::Float8E5M2 && value[0] & 0x7f == 0x7c => value[0] = 1,
                _ => {}
            }
        }
        input
    }

    /// What `rank` should get, if anything.
    pub(crate) fn expected(
        &self,
        rank: u32,
        inputs: &[Vec<u8>],
        reduced: &[u8],
    ) -> Option<Vec<u8>> {
        use Collective::*;
        let own = |whole: &[u8]| {
            whole[rank as usize * self.block_bytes()..][..self.block_bytes()].to_vec()
        };
        Some(match self.collective {
            Reduce | Gather if rank != self.root => return None,
            Broadcast => inputs[self.root as usize].clone(),
            Scatter => own(&inputs[self.root as usize]),
            AllGather | Gather => inputs.concat(),
            AllToAll => inputs.iter().flat_map(|input| own(input)).collect(),
            AllReduce | Reduce => reduced.to_vec(),
            ReduceScatter => own(reduced),
            other => unreachable!("no case is of {other}"),
        })
    }

    /// All of `inputs` reduced; nothing for a call that only moves data.
    pub(crate) fn reduced(&self, inputs: &[Vec<u8>]) -> Vec<u8> {
        if !self.collective.reduces() {
            return Vec::new();
        }
        let make = if self.deterministic { Reducer::deterministic } else { Reducer::new };
        let run = |rank: u32, sources: &[Vec<u8>], pre, post| {
            let mut result = vec![0; sources[0].len()];
            let sources: Vec<_> = sources.iter().map(|source| source.as_ptr()).collect();
            let (sinks, bytes) = (&[result.as_mut_ptr()], result.len());
            let reducer = make(self.data, self.op, self.scalar(rank), inputs.len() as u32);
            // SAFETY: the buffers are distinct, and equally long.
            unsafe { reducer.run(&Pass { pre, post, ..Pass::new(&sources, sinks, bytes) }) };
            result
        };
        let scaled =
            (0..).zip(inputs.chunks(1)).map(|(rank, input)| run(rank, input, Some(0), false));
        run(0, &scaled.collect::<Vec<_>>(), None, true)
    }
}
