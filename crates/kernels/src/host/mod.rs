//! Fused reduce-and-copy on the CPU, with the widest vectors that it has.
//!
//! A result's bits depend only on the values and their order: never on the vectors in use, the
//! alignment or an element's position. `docs/algorithms.md` defines them.

mod arithmetic;
mod cache;
pub mod convert;
mod copy;
mod format;
mod kernel;
#[cfg(test)]
mod tests;
mod vectors;

pub use cache::{Intent, prefetch};
pub use copy::{Refill, copy_bytes};
use ferrule_base::{DataType, OpKind};
use kernel::Kernel;
use std::ops::Range;
use std::ptr::NonNull;
pub use vectors::Level;

/// One sweep over memory: the sources are reduced from left to right, into every sink.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    /// At least one, at any alignment.
    pub sources: &'a [*const u8],
    /// At any alignment.
    pub sinks: &'a [*mut u8],
    /// The length of each source and sink: a whole number of elements.
    pub bytes: usize,
    /// The source that the operator's pre-step, if it has one, applies to.
    pub pre: Option<usize>,
    /// Whether the operator's post-step, if it has one, applies to the result.
    pub post: bool,
    /// The sink to write past the caches. Those stores are fenced before the pass returns.
    pub stream: Option<usize>,
    /// Whether some source is unlikely to be in any cache. Reading ahead slows one that is.
    pub is_cold: bool,
    /// The source and sink of a copy to make on the way. Each part is copied once that part of the
    /// pass is done, so where the sink is one of the pass's sources it is next to free.
    pub refill: Option<(NonNull<u8>, *mut u8)>,
}

impl<'a> Pass<'a> {
    /// A pass within the caches, with no pre- or post-step.
    #[inline(always)]
    pub fn new(sources: &'a [*const u8], sinks: &'a [*mut u8], bytes: usize) -> Self {
        Self {
            sources,
            sinks,
            bytes,
            pre: None,
            post: false,
            stream: None,
            is_cold: false,
            refill: None,
        }
    }

    /// Makes that `part` of the copy that [`Self::refill`] asks for. As unsafe as any kernel.
    #[inline(always)]
    unsafe fn refill(&self, part: Range<usize>) {
        if let Some((from, to)) = self.refill {
            // SAFETY: as the caller promises.
            unsafe {
                to.add(part.start)
                    .copy_from_nonoverlapping(from.as_ptr().add(part.start), part.len())
            };
        }
    }
}

/// What an operator does besides combining two values. None has both steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// Nothing.
    None,
    /// Each input is multiplied by the factor with these bits, and rounded to its type. The factor
    /// of a 16- or 8-bit float is a float32; any other has the elements' type.
    Pre(u64),
    /// The complete sum is divided by this number of ranks.
    Post(u32),
}

impl Scaling {
    /// The scaling of `op` on `data`, with arguments as for [`Reducer::new`].
    #[inline]
    pub fn new(data: DataType, op: OpKind, scalar_bits: u64, ranks: u32) -> Self {
        match op {
            OpKind::PreMulSum => Self::Pre(format::widen_bits(data, scalar_bits)),
            OpKind::Avg if data.is_float() => Self::Pre(format::reciprocal_bits(data, ranks)),
            OpKind::Avg => Self::Post(ranks),
            _ => Self::None,
        }
    }

    /// The scaling of `op` on `data`, with arguments as for [`Reducer::deterministic`].
    #[inline]
    pub fn deterministic(data: DataType, op: OpKind, scalar_bits: u64, ranks: u32) -> Self {
        match op {
            OpKind::Avg => Self::Post(ranks),
            _ => Self::new(data, op, scalar_bits, ranks),
        }
    }
}

/// An operator on a type, ready to run.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    /// For passes to which `scaling` does not apply.
    plain: Kernel,
    /// For those to which it does.
    scaled: Kernel,
    scaling: Scaling,
}

impl Reducer {
    /// For calls that only move bytes: its passes have one source.
    pub const COPY: Self = Self { plain: copy::copy, scaled: copy::copy, scaling: Scaling::None };

    /// `op` on `data` among `ranks` ranks. The low bits of `scalar_bits` hold
    /// [`OpKind::PreMulSum`]'s scalar, of type `data`; other operators ignore them.
    #[inline]
    pub fn new(data: DataType, op: OpKind, scalar_bits: u64, ranks: u32) -> Self {
        Self::at(Level::best(), data, op, Scaling::new(data, op, scalar_bits, ranks))
    }

    /// As [`Self::new`], for schedules that reduce all ranks' inputs in one pass: an average of
    /// floats is then their sum, divided before its one rounding.
    #[inline]
    pub fn deterministic(data: DataType, op: OpKind, scalar_bits: u64, ranks: u32) -> Self {
        Self::at(Level::best(), data, op, Scaling::deterministic(data, op, scalar_bits, ranks))
    }

    /// `level` is one that this CPU has.
    fn at(level: Level, data: DataType, op: OpKind, scaling: Scaling) -> Self {
        assert!(scaling != Scaling::Post(0), "an average needs at least one rank");
        let (plain, scaled) = kernel::select(level, data, op, scaling);
        Self { plain, scaled, scaling }
    }

    /// Whether [`Pass::pre`] changes its source.
    #[inline]
    pub fn has_pre(&self) -> bool {
        matches!(self.scaling, Scaling::Pre(_))
    }

    /// Whether [`Pass::post`] changes the result.
    #[inline]
    pub fn has_post(&self) -> bool {
        matches!(self.scaling, Scaling::Post(_))
    }

    /// Runs `pass`. With one source and no pre- or post-step it copies the bytes unchanged, and
    /// does not write to a sink that is that source.
    ///
    /// # Safety
    ///
    /// Each source is readable and each sink writable for `pass.bytes` bytes, and no other thread
    /// writes to either meanwhile. A sink overlaps a source exactly or not at all.
    #[inline(always)]
    pub unsafe fn run(&self, pass: &Pass) {
        let (kernel, argument) = match self.scaling {
            Scaling::Pre(factor) if pass.pre.is_some() => (self.scaled, factor),
            Scaling::Post(ranks) if pass.post => (self.scaled, ranks.into()),
            // SAFETY: the caller vouches for the memory.
            _ if pass.sources.len() == 1 => return unsafe { copy::copy(pass, 0) },
            _ => (self.plain, 0),
        };
        // SAFETY: the caller vouches for the memory, and the kernel's level is one this CPU has.
        unsafe { kernel(pass, argument) }
    }
}
