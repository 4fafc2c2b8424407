//! The one loop behind every reduction.
//!
//! It takes a *group* of elements at a time through all the sources and sinks. A group fills a few
//! registers, so memory is swept once whatever their number, and a sink may be a source.

use super::arithmetic::{DividedSum, Greatest, Least, Number, Operator, Product, ScaledSum, Sum};
use super::cache::{CACHE_LINE, read_ahead};
use super::format::{Bfloat16, E4M3, E5M2, Float16, Format};
#[cfg(target_arch = "x86_64")]
use super::vectors::{Avx2, Avx512};
use super::vectors::{Baseline, Level, Vectors, fence, write};
use super::{Pass, Scaling};
use ferrule_base::{DataType, OpKind};

/// Runs a pass, given the factor of its pre-step or the divisor of its post-step. It is as unsafe
/// as [`super::Reducer::run`], and needs a CPU with its level.
pub(super) type Kernel = unsafe fn(&Pass, u64);

/// Elements in a whole group: at least a cache line of any type.
const GROUP: usize = 64;

/// The kernels of an operator: without its scaling, and with it.
pub(super) fn select(
    level: Level,
    data: DataType,
    op: OpKind,
    scaling: Scaling,
) -> (Kernel, Kernel) {
    match level {
        Level::Baseline => for_level::<Baseline>(data, op, scaling),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => for_level::<Avx2>(data, op, scaling),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => for_level::<Avx512>(data, op, scaling),
    }
}

fn for_level<V: Vectors>(data: DataType, op: OpKind, scaling: Scaling) -> (Kernel, Kernel) {
    match data {
        DataType::Int8 => for_format::<V, i8, u8>(op, scaling),
        DataType::Uint8 => for_format::<V, u8, u8>(op, scaling),
        DataType::Int32 => for_format::<V, i32, u32>(op, scaling),
        DataType::Uint32 => for_format::<V, u32, u32>(op, scaling),
        DataType::Int64 => for_format::<V, i64, u64>(op, scaling),
        DataType::Uint64 => for_format::<V, u64, u64>(op, scaling),
        DataType::Float16 => for_format::<V, Float16, Float16>(op, scaling),
        DataType::Float32 => for_format::<V, f32, f32>(op, scaling),
        DataType::Float64 => for_format::<V, f64, f64>(op, scaling),
        DataType::Bfloat16 => for_format::<V, Bfloat16, Bfloat16>(op, scaling),
        DataType::Float8E4M3 => for_format::<V, E4M3, E4M3>(op, scaling),
        DataType::Float8E5M2 => for_format::<V, E5M2, E5M2>(op, scaling),
        other => unreachable!("{other} is not handled here"),
    }
}

/// `Wrapping` adds and multiplies as `F` does, so that signed integers need no kernels for those.
#[inline]
fn for_format<V: Vectors, F: Format, Wrapping: Format>(
    op: OpKind,
    scaling: Scaling,
) -> (Kernel, Kernel) {
    let plain = match op {
        OpKind::Sum | OpKind::Avg | OpKind::PreMulSum => V::reduce::<Wrapping, Sum>,
        OpKind::Prod => V::reduce::<Wrapping, Product>,
        OpKind::Max => V::reduce::<F, Greatest>,
        OpKind::Min => V::reduce::<F, Least>,
        other => unreachable!("{other} is not handled here"),
    };
    let scaled = match scaling {
        Scaling::None => plain,
        Scaling::Pre(_) => V::reduce::<Wrapping, ScaledSum>,
        Scaling::Post(_) => V::reduce::<F, DividedSum>,
    };
    (plain, scaled)
}

/// The sink to stream to, and the bytes before its first cache line. Elements that straddle cache
/// lines, and passes too short for a group, are not streamed.
#[inline(always)]
fn streaming(pass: &Pass, element: usize) -> (Option<usize>, usize) {
    let Some(sink) = pass.stream.and_then(|sink| pass.sinks.get(sink)) else { return (None, 0) };
    let head = sink.addr().wrapping_neg() % CACHE_LINE;
    let fits = head.is_multiple_of(element) && head + GROUP * element <= pass.bytes;
    if fits { (pass.stream, head) } else { (None, 0) }
}

/// Evaluates `$body` with `$pass` bound anew. For two sources into one sink or two, that is a copy
/// whose pointers can stay in registers, and which leaves no loops over them.
macro_rules! shaped {
    ($O:ty, $pass:ident => $body:expr) => {
        match ($pass.sources, $pass.sinks) {
            (&[first, second], &[sink]) if <$O>::IS_COMMON => {
                let $pass = &Pass { sources: &[first, second], sinks: &[sink], ..*$pass };
                $body
            }
            (&[first, second], &[sink, other]) if <$O>::IS_COMMON => {
                let $pass = &Pass { sources: &[first, second], sinks: &[sink, other], ..*$pass };
                $body
            }
            _ => $body,
        }
    };
}

/// A [`Kernel`], once compiled with `V`'s instructions.
#[inline(always)]
pub(super) unsafe fn reduce<V: Vectors, F: Format, O: Operator>(pass: &Pass, argument: u64) {
    let element = size_of::<F::Bits>();
    if pass.bytes < GROUP * element {
        // SAFETY: the range is the pass.
        return unsafe { reduce_edge::<F, O>(pass, argument, 0, pass.bytes) };
    }
    let (stream, head) = streaming(pass, element);
    // SAFETY: the ranges make up the pass, and groups that stream start on cache lines.
    unsafe {
        let at = shaped!(O, pass => reduce_groups::<V, F, O>(pass, argument, head, stream));
        if at < pass.bytes {
            reduce_edge::<F, O>(pass, argument, at, pass.bytes);
        }
        if stream.is_some() {
            reduce_edge::<F, O>(pass, argument, 0, head);
            fence();
        }
    }
}

/// Reduces all whole groups from `at`, and returns where they stop.
#[inline(always)]
unsafe fn reduce_groups<V: Vectors, F: Format, O: Operator>(
    pass: &Pass,
    argument: u64,
    mut at: usize,
    stream: Option<usize>,
) -> usize {
    while at + GROUP * size_of::<F::Bits>() <= pass.bytes {
        let mut group = [F::Bits::default(); GROUP];
        if pass.is_cold {
            for source in pass.sources {
                read_ahead(source.wrapping_add(at), size_of_val(&group));
            }
        }
        // SAFETY: the group ends within the pass, and the caller has aligned what streams.
        unsafe {
            reduce_group::<V, F, O, GROUP>(pass, argument, at, &mut group);
            for (index, sink) in pass.sinks.iter().enumerate() {
                write::<V, _>(&raw const group, sink.add(at), stream == Some(index));
            }
            if let Some((from, to)) = pass.refill {
                write::<V, [F::Bits; GROUP]>(from.as_ptr().add(at).cast(), to.add(at), false);
            }
        }
        at += size_of_val(&group);
    }
    at
}

/// Reduces the bytes from `at` to `end`, too few for wide vectors to matter.
#[inline(never)]
unsafe fn reduce_edge<F: Format, O: Operator>(pass: &Pass, argument: u64, at: usize, end: usize) {
    // SAFETY: the caller vouches for the range.
    shaped!(O, pass => unsafe {
        let at = reduce_short::<F, O, 16>(pass, argument, at, end);
        let at = reduce_short::<F, O, 4>(pass, argument, at, end);
        reduce_short::<F, O, 1>(pass, argument, at, end);
    });
    // SAFETY: likewise.
    unsafe { pass.refill(at..end) }
}

/// Reduces as many groups of `N` as lie between `at` and `end`, and returns where they stop.
#[inline(always)]
unsafe fn reduce_short<F: Format, O: Operator, const N: usize>(
    pass: &Pass,
    argument: u64,
    mut at: usize,
    end: usize,
) -> usize {
    while at + N * size_of::<F::Bits>() <= end {
        let mut group = [F::Bits::default(); N];
        // SAFETY: the group ends within the range that the caller vouches for.
        unsafe {
            reduce_group::<Baseline, F, O, N>(pass, argument, at, &mut group);
            for sink in pass.sinks {
                sink.add(at).cast::<[F::Bits; N]>().write_unaligned(group);
            }
        }
        at += size_of_val(&group);
    }
    at
}

/// Reduces the `N` elements that start `at` bytes into each source.
#[inline(always)]
unsafe fn reduce_group<V: Vectors, F: Format, O: Operator, const N: usize>(
    pass: &Pass,
    argument: u64,
    at: usize,
    result: &mut [F::Bits; N],
) {
    let mut total = [F::Wide::default(); N];
    // SAFETY: the caller vouches for the elements and for `V`.
    unsafe {
        load_source::<V, F, O, N>(pass, argument, 0, at, &mut total);
        for source in 1..pass.sources.len() {
            let mut next = [F::Wide::default(); N];
            load_source::<V, F, O, N>(pass, argument, source, at, &mut next);
            for lane in 0..N {
                total[lane] = O::combine(total[lane], next[lane]);
            }
        }
        if O::POST {
            for value in &mut total {
                *value = value.divide(argument as u32);
            }
        }
        F::pack::<V, N>(&total, result);
    }
}

#[inline(always)]
unsafe fn load_source<V: Vectors, F: Format, O: Operator, const N: usize>(
    pass: &Pass,
    argument: u64,
    source: usize,
    at: usize,
    wide: &mut [F::Wide; N],
) {
    // SAFETY: the caller vouches for the elements and for `V`; `rounded` holds `N` of them.
    unsafe {
        F::load::<V, N>(pass.sources[source].add(at), wide);
        if O::PRE && pass.pre == Some(source) {
            for value in &mut *wide {
                *value = value.product(F::Wide::from_low_bits(argument));
            }
            // A rank must use the very value that it would send, or ranks' results would differ.
            if size_of::<F::Bits>() < size_of::<F::Wide>() {
                let mut rounded = [F::Bits::default(); N];
                F::pack::<V, N>(wide, &mut rounded);
                F::load::<V, N>(rounded.as_ptr().cast(), wide);
            }
        }
    }
}
