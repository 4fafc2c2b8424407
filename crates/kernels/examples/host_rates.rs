//! Times the host's passes on one core, each beside the C library's `memcpy` of the same bytes.

use ferrule_base::{DataType, OpKind};
use ferrule_kernels::host::{Level, Pass, Reducer};
use std::hint::black_box;
use std::time::Instant;

const SIZES: [usize; 4] = [8, 1 << 10, 64 << 10, 64 << 20];
/// From one buffer to the next: no multiple of a page, so that they do not share cache sets.
const STRIDE: usize = SIZES[3] + 576;

/// The least nanoseconds that each of two tasks took, in alternating batches.
fn race(bytes: usize, mut first: impl FnMut(), mut second: impl FnMut()) -> (f64, f64) {
    fn batch(calls: usize, task: &mut impl FnMut()) -> f64 {
        let start = Instant::now();
        (0..calls).for_each(|_| task());
        start.elapsed().as_secs_f64() * 1e9 / calls as f64
    }
    let (calls, batches) =
        (((256 << 10) / bytes).clamp(1, 500), ((64 << 20) / bytes).clamp(3, 500));
    (0..batches).fold((f64::MAX, f64::MAX), |(a, b), _| {
        (a.min(batch(calls, &mut first)), b.min(batch(calls, &mut second)))
    })
}

fn main() {
    use {DataType::*, OpKind::*};
    let mut memory = vec![0x3c_u8; 4 * STRIDE + 64];
    let aligned = memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(64));
    let [a, b, c, d] = [0, 1, 2, 3].map(|buffer| aligned.wrapping_add(buffer * STRIDE));

    println!("{:?}: nanoseconds a pass (and over memcpy's) at {SIZES:?} bytes", Level::best());
    let shapes = [(1, 1), (1, 2), (2, 1), (2, 2)];
    let float32 =
        shapes.into_iter().flat_map(|shape| [false, true].map(|s| (Float32, Sum, shape, s)));
    let others = [Bfloat16, Float16, Float8E4M3, Float64, Int8, Int32].map(|data| (data, Sum));
    let others = others.into_iter().chain([(Float32, Max), (Float32, Avg), (Bfloat16, Avg)]);
    for (data, op, (sources, sinks), stream) in
        float32.chain(others.map(|(data, op)| (data, op, (2, 1), false)))
    {
        let reducer = Reducer::new(data, op, 0, 2);
        print!("{data:10} {op} {sources}->{sinks} {:6}", if stream { "stream" } else { "" });
        let (from, to) = ([a.cast_const(), b], [c, d]);
        for bytes in SIZES {
            let pass = Pass {
                pre: Some(0),
                post: true,
                stream: stream.then_some(0),
                is_cold: bytes > 1 << 20,
                ..Pass::new(&from[..sources], &to[..sinks], bytes)
            };
            // SAFETY: the four buffers are distinct, and as long as the largest size.
            let (ours, memcpy) = unsafe {
                let run = || black_box(&reducer).run(black_box(&pass));
                race(bytes, run, || c.copy_from_nonoverlapping(a, black_box(bytes)))
            };
            print!(" {ours:11.1} ({:5.2})", ours / memcpy);
        }
        println!();
    }
}
