//! What an instruction sees as it runs: the registers of 32 threads, and their way to memory.

use crate::gpu::Bus;
use crate::ptx::Frame;

pub(crate) const LANES: usize = 32;
/// One register, in every lane.
pub(crate) type Row = [u64; LANES];
/// One bit for each lane.
pub(crate) type Mask = u32;
pub(crate) const ALL: Mask = Mask::MAX;

/// The register, and the predicate, that writes to `_` go to.
pub(super) const SINK: u32 = 0;
pub(super) const CARRY: u32 = 1;
const NEVER: u32 = 2;
/// What comes before the first function's registers.
pub(crate) const RESERVED: Frame = Frame { registers: 1, predicates: 3, local_bytes: 0 };

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Register(u32),
    Constant(u32),
}

/// A predicate as it is read.
#[derive(Clone, Copy)]
pub(crate) struct Flag {
    pub(super) predicate: u32,
    pub(super) invert: Mask,
}

impl Flag {
    pub(super) const fn constant(value: bool) -> Flag {
        Flag { predicate: NEVER, invert: if value { ALL } else { 0 } }
    }
}

pub(crate) struct Registers {
    rows: Vec<Row>,
    predicates: Vec<Mask>,
}

impl Registers {
    pub(crate) fn new(needs: Frame) -> Registers {
        Registers {
            rows: vec![[0; LANES]; needs.registers as usize],
            predicates: vec![0; needs.predicates as usize],
        }
    }

    pub(crate) fn set(&mut self, register: u32, lanes: Mask, values: &Row) {
        let row = &mut self.rows[register as usize];
        if lanes == ALL {
            *row = *values;
        } else {
            lanes_of(lanes).for_each(|lane| row[lane] = values[lane]);
        }
    }

    #[inline]
    pub(crate) fn set_predicate(&mut self, predicate: u32, lanes: Mask, values: Mask) {
        let bits = &mut self.predicates[predicate as usize];
        *bits = (*bits & !lanes) | (values & lanes);
    }

    #[inline(always)]
    pub(super) fn row<'a>(&'a self, constants: &'a [Row], source: Source) -> &'a Row {
        match source {
            Source::Register(index) => &self.rows[index as usize],
            Source::Constant(index) => &constants[index as usize],
        }
    }
}

pub(crate) struct Lanes<'a> {
    pub registers: &'a mut Registers,
    pub constants: &'a [Row],
    /// The lanes that run this instruction, and its address.
    pub active: Mask,
    pub pc: u32,
    pub bus: Bus<'a>,
}

pub(crate) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl Lanes<'_> {
    #[inline(always)]
    pub(crate) fn row(&self, source: Source) -> &Row {
        self.registers.row(self.constants, source)
    }

    #[inline(always)]
    pub(crate) fn flag(&self, flag: Flag) -> Mask {
        self.registers.predicates[flag.predicate as usize] ^ flag.invert
    }

    /// Writes the active lanes of a register.
    #[inline(always)]
    pub(super) fn set(&mut self, register: u32, values: &Row) {
        self.registers.set(register, self.active, values);
    }

    #[inline(always)]
    pub(super) fn set_predicate(&mut self, predicate: u32, values: Mask) {
        self.registers.set_predicate(predicate, self.active, values);
    }

    /// `f` of each active lane. The loop over a whole warp is the one that vectorises.
    #[inline(always)]
    pub(super) fn each(&self, mut f: impl FnMut(usize) -> u64) -> Row {
        let mut values = [0; LANES];
        if self.active == ALL {
            for (lane, value) in values.iter_mut().enumerate() {
                *value = f(lane);
            }
        } else {
            lanes_of(self.active).for_each(|lane| values[lane] = f(lane));
        }
        values
    }

    /// The active lanes of which `f` holds.
    #[inline(always)]
    pub(super) fn which(&self, f: impl Fn(usize) -> bool) -> Mask {
        if self.active == ALL {
            (0..LANES).fold(0, |mask, lane| mask | Mask::from(f(lane)) << lane)
        } else {
            lanes_of(self.active).fold(0, |mask, lane| mask | Mask::from(f(lane)) << lane)
        }
    }
}
