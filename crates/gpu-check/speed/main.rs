//! Times all-reduce on GPUs through the C API of each library named, by turns, and checks the
//! results. One thread drives all ranks, each on a stream of its own.

mod library;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use ferrule_cuda::{Buffer, Context, Driver, Event, Graph, Stream};
use library::Library;
use std::path::PathBuf;

/// Elements after which an input repeats: a prime, so that no misplaced chunk looks right.
const PERIOD: usize = 262_139;

#[derive(Parser)]
struct Args {
    /// Each a libnccl.so.2
    #[arg(required = true)]
    libraries: Vec<PathBuf>,
    /// Ranks, dealt out over the GPUs
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=16))]
    ranks: u32,
    /// The largest size; the others are 1 KiB times the powers of 8 below it
    #[arg(long, default_value_t = 256 << 20, value_parser = clap::value_parser!(u64).range(1024..))]
    bytes: u64,
    /// Timed runs of each, of which the median counts
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
    /// Calls in a run of the smallest size
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    calls: u32,
}

struct Rank {
    context: Context,
    stream: Stream,
    event: Event,
    input: Buffer,
    output: Buffer,
}

/// Scattered integers, small enough for any order of summing to be exact.
fn element(rank: usize, index: usize) -> f32 {
    (((rank * PERIOD + index) as u32).wrapping_mul(0x9e37_79b1) >> 12) as f32
}

fn repeated(bytes: usize, value: impl Fn(usize) -> f32) -> Vec<u8> {
    let period = Vec::from_iter((0..PERIOD).flat_map(|index| value(index).to_le_bytes()));
    let mut all = period.repeat(bytes.div_ceil(period.len()));
    all.truncate(bytes);
    all
}

impl Rank {
    fn new(driver: Driver, rank: u32, bytes: usize) -> Result<Self> {
        let context = driver.device(rank % driver.device_count()?)?.primary_context()?;
        let (stream, event) = (Stream::new(&context)?, Event::new(&context)?);
        let (input, output) =
            (Buffer::mappable(&context, bytes)?, Buffer::mappable(&context, bytes)?);
        input.write(0, &repeated(bytes, |index| element(rank as usize, index)), &stream)?;
        stream.synchronize()?;
        Ok(Self { context, stream, event, input, output })
    }
}

/// Queues `work` on the ranks' streams, between two points on the first of each GPU's.
fn forked(gpus: &[Vec<&Rank>], work: impl Fn() -> Result<()>) -> Result<()> {
    let after = |earlier: &Rank, later: &Rank| {
        earlier.event.record(earlier.stream.handle())?;
        earlier.event.hold(later.stream.handle())
    };
    let pairs = || gpus.iter().flat_map(|gpu| gpu[1..].iter().map(|other| (gpu[0], *other)));
    pairs().try_for_each(|(first, other)| after(first, other))?;
    work()?;
    Ok(pairs().try_for_each(|(first, other)| after(other, first))?)
}

fn capture(gpus: &[Vec<&Rank>], work: impl Fn() -> Result<()>) -> Result<Vec<Graph>> {
    gpus.iter().try_for_each(|gpu| Graph::begin(&gpu[0].stream))?;
    forked(gpus, work)?;
    Ok(gpus.iter().map(|gpu| Graph::end(&gpu[0].stream)).collect::<Result<_, _>>()?)
}

fn replay(gpus: &[Vec<&Rank>], graphs: &[Graph]) -> Result<()> {
    for (gpu, graph) in gpus.iter().zip(graphs) {
        // SAFETY: the graph uses the ranks' buffers and a communicator, which outlive it.
        unsafe { graph.launch(gpu[0].stream.handle()) }?;
    }
    Ok(())
}

/// The microseconds for which `work` keeps the first rank's stream busy.
fn time(ranks: &[Rank], work: impl Fn() -> Result<()>) -> Result<f64> {
    let Rank { context, stream, .. } = &ranks[0];
    let (start, end) = (Event::timed(context)?, Event::timed(context)?);
    start.record(stream.handle())?;
    work()?;
    end.record(stream.handle())?;
    ranks.iter().try_for_each(|rank| rank.stream.synchronize())?;
    Ok(end.since(&start)?.as_secs_f64() * 1e6)
}

/// Poisons the outputs, does `work`, and compares them with `sum`.
fn check(ranks: &[Rank], sum: &[u8], work: impl Fn() -> Result<()>) -> Result<()> {
    for Rank { output, stream, .. } in ranks {
        output.fill(0, sum.len(), 0xff, stream)?;
        stream.synchronize()?;
    }
    time(ranks, work)?;
    let mut found = vec![0; sum.len()];
    for (number, Rank { output, stream, .. }) in ranks.iter().enumerate() {
        output.read(0, &mut found, stream)?;
        ensure!(found == sum, "rank {number} has a wrong sum of {} bytes", sum.len());
    }
    Ok(())
}

/// Microseconds a call: to copy every input to its output; then, for each library, in a graph and not.
fn measure(args: &Args, ranks: &[Rank], libraries: &[Library], sum: &[u8]) -> Result<Vec<f64>> {
    let bytes = sum.len();
    let calls = ((256 << 20) / bytes / ranks.len()).max(3).min(args.calls as usize);
    let mut gpus: Vec<Vec<&Rank>> = Vec::new();
    for rank in ranks {
        match gpus.iter_mut().find(|gpu| gpu[0].context == rank.context) {
            Some(gpu) => gpu.push(rank),
            None => gpus.push(vec![rank]),
        }
    }
    let gpus = &gpus[..];
    let copy = || {
        let copies = (0..calls).flat_map(|_| &gpus[0]);
        let on = &ranks[0].stream;
        Ok(copies.into_iter().try_for_each(|rank| rank.output.copy_from(&rank.input, bytes, on))?)
    };
    let mut runs: Vec<Box<dyn Fn() -> Result<()>>> = vec![Box::new(copy)];
    for library in libraries {
        let all = move || (0..calls).try_for_each(|_| library.all_reduce(ranks, bytes));
        time(ranks, all)?;
        let graphs = capture(gpus, all)?;
        check(ranks, sum, || replay(gpus, &graphs)).with_context(|| library.name.clone())?;
        runs.push(Box::new(move || replay(gpus, &graphs)));
        runs.push(Box::new(move || forked(gpus, all)));
    }
    let mut times = vec![Vec::new(); runs.len()];
    for _ in 0..args.turns {
        for (run, times) in runs.iter().zip(&mut times) {
            times.push(time(ranks, run)? / calls as f64);
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    Ok(times.iter().map(|times| times[times.len() / 2]).collect())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let path = std::env::var_os("FERRULE_CUDA_DRIVER").map(PathBuf::from);
    let driver = Driver::load(path.as_deref())?.context("there is no NVIDIA driver or GPU")?;
    let largest = args.bytes as usize / 4 * 4;
    let ranks = (0..args.ranks).map(|rank| Rank::new(driver, rank, largest));
    let ranks = ranks.collect::<Result<Vec<_>>>()?;
    let open = |path: &PathBuf| {
        Library::open(path, &ranks).with_context(|| format!("cannot use {}", path.display()))
    };
    let libraries = args.libraries.iter().map(open).collect::<Result<Vec<_>>>()?;
    let sum = repeated(largest, |index| (0..ranks.len()).map(|rank| element(rank, index)).sum());

    let names = libraries
        .iter()
        .map(|library| format!("{:>20}  {:>9}", library.name.clone() + ", graph", "no graph"));
    println!("speed: {:>2} ranks, us{}", ranks.len(), String::from_iter(names));
    let smaller = std::iter::successors(Some(1024), |size| Some(size * 8));
    for bytes in smaller.take_while(|size| *size < largest).chain([largest]) {
        let times = measure(&args, &ranks, &libraries, &sum[..bytes])?;
        let cells = times[1..].chunks(2).map(|pair| format!("{:>20.2}  {:>9.2}", pair[0], pair[1]));
        println!("speed: {:>8} KiB{}", bytes >> 10, String::from_iter(cells));
        if bytes == largest {
            let (rate, limit) = (bytes as f64 / times[1] / 1e3, bytes as f64 / times[0] / 1e3);
            let (name, share) = (&libraries[0].name, 100.0 * rate / limit);
            println!(
                "speed: {name} reached {rate:.0} GB/s, {share:.0}% of the copy limit of {limit:.0}"
            );
        }
    }
    Ok(())
}
