//! One rank: it fills, calls, times and checks as the launcher orders.

use super::memory::{Gpu, Memory, PIECE_BYTES};
use super::pattern::{PERIOD, Pattern};
use super::placement;
use super::wire::{self, Answer, Errand, Failure, Joined, Measurement, Order, Ready, Setup, Trial};
use anyhow::{Context, Result, anyhow, bail};
use ferrule::raw::{self, Collective, Handle, Kind, Request, Scalar, Status};
use ferrule::{Communicator, Config, DataType, Device, ErrorKind, UniqueId};
use ferrule_cuda::{Driver, Event};
use serde::Serialize;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Takes orders on standard input until it closes.
pub(super) fn serve() -> Result<()> {
    // SAFETY: the call takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = BufReader::new(&socket);
    let mut next = || wire::receive::<Order>(&mut orders).context("--as-rank is for the launcher");
    let Some(Order::Prepare(setup)) = next()? else { return Ok(()) };
    // The launcher may have died before we asked to die with it.
    if setup.parent != parent_id() {
        return Ok(());
    }
    let (rank, ready) = Rank::new(setup).unwrap_or_else(|error| fail(&socket, error));
    answer(&socket, Ok(ready));
    let Some(Order::MakeId) = next()? else { return Ok(()) };
    answer(&socket, (rank.rank == 0).then(|| rank.make_id()).transpose());
    let Some(Order::Join(id)) = next()? else { return Ok(()) };
    let (mut worker, joined) = Worker::join(rank, id).unwrap_or_else(|error| fail(&socket, error));
    answer(&socket, Ok(joined));
    while let Some(order) = next()? {
        match order {
            Order::Measure(trial) => answer(&socket, worker.measure(&trial)),
            Order::Copy(bytes) => answer(&socket, worker.copy(bytes)),
            Order::Pass(errand) => answer(&socket, worker.pass(errand)),
            Order::Split => answer(&socket, worker.split()),
            Order::Prepare(_) | Order::MakeId | Order::Join(_) => {
                bail!("an order came out of turn")
            }
        }
    }
    Ok(())
}

/// The seconds since `start`. An answer wakes the launcher, which must not take a core from ranks
/// that are still being timed; and a barrier would take more, since it connects them.
fn stop_and_stand_back(start: Instant) -> f64 {
    let seconds = start.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_millis(30));
    seconds
}

fn answer(socket: &UnixStream, result: Result<impl Serialize>) {
    // Without a launcher to hear it, the next read ends us.
    let _ = wire::send(socket, &Answer::Ok(result.unwrap_or_else(|error| fail(socket, error))));
}

/// Reports, then waits to be killed: leaving would look like a second failure, and freeing memory
/// would wait for a stuck kernel.
fn fail(socket: &UnixStream, error: anyhow::Error) -> ! {
    let kind = error.downcast_ref().map(ferrule::Error::kind);
    let failure = Failure {
        message: format!("{error:#}"),
        is_bad_input: kind == Some(ErrorKind::InvalidUsage),
        is_remote: kind == Some(ErrorKind::Remote),
    };
    let _ = wire::send(socket, &Answer::<()>::Err(failure));
    let _ = io::copy(&mut &*socket, &mut io::sink());
    std::process::exit(1)
}

/// A rank that has yet to join.
struct Rank {
    rank: u32,
    size: u32,
    config: Config,
    gpu: Option<Rc<Gpu>>,
    /// The input, the output, and the barrier's byte.
    buffers: [Memory; 3],
}

struct Worker {
    rank: u32,
    size: u32,
    handle: Handle,
    /// Before the buffers, so that it is destroyed first.
    world: Communicator,
    _half: Option<Communicator>,
    gpu: Option<Rc<Gpu>>,
    input: Memory,
    /// Also the one buffer of calls in place.
    output: Memory,
    barrier: Memory,
}

/// A buffer, and where a call's first block lies in it.
type Place<'a> = (&'a Memory, usize);

impl Rank {
    fn new(setup: Setup) -> Result<(Self, Ready)> {
        let Setup { rank, size, capacity, cpus, .. } = setup;
        // First, so that memory is taken from the nearest node.
        let cpus = if placement::pin(&cpus) { cpus } else { Vec::new() };
        let settings = raw::load_settings()?;
        let host = placement::host_name(&settings);
        let mut ready = Ready { rank, host, pid: std::process::id(), cpus, gpu: None };
        let mut gpu = None;
        if let Some(ordinal) = setup.gpu {
            let path = settings.cuda_driver;
            let driver = Driver::load(path.as_deref().map(Path::new))?.context("found no GPU")?;
            let device = driver.device(ordinal)?;
            let (context, about) = (device.primary_context()?, device.properties()?);
            context.make_current()?;
            gpu = Some(Rc::new(Gpu::new(context)?));
            ready.gpu = Some(wire::Gpu { device: ordinal, busid: about.bus_id, name: about.name });
        }

        let config = Config::default().device(setup.gpu.map_or(Device::Host, Device::Cuda));
        let allocate = || match setup.mem_alloc {
            true => Memory::from_library(capacity, &config, gpu.clone()),
            false => Memory::new(capacity, gpu.clone()),
        };
        let buffers = [allocate()?, allocate()?, Memory::new(1, gpu.clone())?];
        Ok((Self { rank, size, config, gpu, buffers }, ready))
    }

    /// Its ranks meet at this process, whatever `NCCL_COMM_ID` says.
    fn make_id(&self) -> Result<(Vec<u8>, f64)> {
        let start = Instant::now();
        let id = self.config.clone().setting("NCCL_COMM_ID", "").unique_id()?;
        Ok((id.to_bytes().into(), start.elapsed().as_secs_f64()))
    }
}

impl Worker {
    fn join(rank: Rank, id: Vec<u8>) -> Result<(Self, Joined)> {
        let Rank { rank, size, config, gpu, buffers: [input, output, barrier] } = rank;
        let id = id.try_into().map_err(|_| anyhow!("the unique id is cut short"))?;
        let start = Instant::now();
        let world = Communicator::with_config(&UniqueId::from_bytes(&id)?, rank, size, &config)?;
        let (seconds, handle) = (stop_and_stand_back(start), world.as_raw());
        let raw::Hardware { host, network_megabits, ring_bandwidth, .. } = handle.hardware()?;
        let joined = Joined { seconds, host, network_megabits, ring_bandwidth };
        Ok((Self { rank, size, handle, world, _half: None, gpu, input, output, barrier }, joined))
    }

    /// The seconds of one copy, at best, while the other ranks make theirs. Only host ranks do it.
    fn copy(&self, bytes: usize) -> Result<f64> {
        let (from, to) = (self.input.at(0, bytes), self.output.at(0, bytes));
        let copies = ((8 << 20) / bytes.max(1)).clamp(1, 1000) as u32;
        let mut best = f64::INFINITY;
        for _ in 0..4 {
            self.barrier()?;
            let start = Instant::now();
            for _ in 0..copies {
                // SAFETY: `Memory::at` has checked both, and they are apart.
                unsafe { std::hint::black_box(to).copy_from_nonoverlapping(from, bytes) };
            }
            best = best.min(start.elapsed().as_secs_f64() / f64::from(copies));
        }
        self.barrier().map(|()| best)
    }

    fn pass(&self, Errand { to, from, bytes, calls }: Errand) -> Result<f64> {
        let (input, output) = (self.input.at(0, bytes), self.output.at(0, bytes));
        let requests = |to, from, bytes| {
            let request = |(kind, peer): (Kind, Option<u32>)| {
                let mut request = Request::new(kind, input, output, bytes, DataType::Uint8);
                request.peer = peer?.into();
                Some(self.on_stream(request))
            };
            Vec::from_iter(
                [(Kind::Send, to), (Kind::Receive, from)].into_iter().filter_map(request),
            )
        };
        // A send can return before its data has arrived, and a receiver can leave the barrier after
        // that. So a sender's clock runs until it has a receipt.
        let (transfers, receipts) = (requests(to, from, bytes), requests(from, to, 1));
        // Making the connections is no part of the time.
        self.call(&requests(to, from, 1))?;
        self.call(&receipts)?;
        self.barrier()?;
        let time = self.time(|| {
            (0..calls).try_for_each(|_| self.call(&transfers))?;
            self.call(&receipts)
        })?;
        self.barrier().map(|()| time.as_secs_f64())
    }

    /// Timed from the order, as init is. The half is kept, since ending it would take a core from
    /// a rank that is still being timed.
    fn split(&mut self) -> Result<f64> {
        let start = Instant::now();
        self._half = self.world.split(Some(self.rank % 2), 0)?;
        Ok(stop_and_stand_back(start))
    }

    fn measure(&self, trial: &Trial) -> Result<Measurement> {
        let Trial { case, seed, .. } = *trial;
        let (input, output) = match (trial.in_place, case.offsets_in_place(self.rank)) {
            (true, (input, output)) => ((&self.output, input), (&self.output, output)),
            (false, _) => ((&self.input, 0), (&self.output, 0)),
        };
        let pattern = |round: u32| Pattern::new(case, self.size, seed << 32 | u64::from(round));
        let calls = self.requests(&pattern(0), input, output);
        let run = |times: u32| (0..times).try_for_each(|_| self.call(&calls));

        self.prepare(&pattern(0), input, output)?;
        let mut wrong = 0;
        for round in 0..trial.checks {
            if round > 0 {
                self.prepare(&pattern(round), input, output)?;
            }
            run(1)?;
            self.wait()?;
            wrong += self.count_wrong(&pattern(round), output)?;
        }
        self.barrier()?;
        run(trial.warmups)?;
        self.barrier()?;
        let seconds = self.time(|| run(trial.calls))?.as_secs_f64();
        // An answer wakes the launcher, which must not take a core from a rank that is being timed.
        self.barrier()?;
        Ok(Measurement { seconds, wrong, gpu_bytes: self.handle.properties()?.gpu_bytes })
    }

    /// The collective, or a send to the next rank with a receive from the one before.
    fn requests(&self, pattern: &Pattern, input: Place, output: Place) -> Vec<Request> {
        let (case, rank, size) = (pattern.case, self.rank, self.size);
        let address = |(memory, offset): Place, blocks: u32| {
            memory.at(offset, blocks as usize * case.block_bytes())
        };
        let input = address(input, case.input_blocks(rank, size));
        let output = address(output, case.output_blocks(rank, size));
        let request = |kind, peer: u32| {
            let mut request = Request::new(kind, input, output, case.count, case.data);
            request.operator.kind = case.op;
            request.operator.scalar = Scalar::Bits(pattern.scalar(rank));
            request.peer = peer.into();
            self.on_stream(request)
        };
        match case.collective {
            Collective::SendRecv => vec![
                request(Kind::Send, (rank + 1) % size),
                request(Kind::Receive, (rank + size - 1) % size),
            ],
            collective => vec![request(Kind::Collective(collective), case.root)],
        }
    }

    fn on_stream(&self, mut request: Request) -> Request {
        request.stream.handle = self.gpu.as_ref().map_or(0, |gpu| gpu.stream.handle().raw());
        request
    }

    #[inline]
    fn call(&self, requests: &[Request]) -> Result<()> {
        // SAFETY: `Memory::at` has checked the buffers, which are left alone until `wait` returns.
        let submit = |request| unsafe { self.handle.submit(request) }.map(|_: Status| ());
        if let [request] = requests {
            return Ok(submit(request)?);
        }
        raw::group_start();
        let added = requests.iter().try_for_each(submit);
        raw::group_end()?;
        Ok(added?)
    }

    /// A kernel that has failed holds its stream, so synchronising could wait for ever.
    fn wait(&self) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        while !gpu.stream.is_idle()? {
            self.handle.status()?;
            std::thread::yield_now();
        }
        Ok(self.handle.status().map(drop)?)
    }

    fn barrier(&self) -> Result<()> {
        let (kind, byte) = (Kind::Collective(Collective::AllReduce), self.barrier.at(0, 1));
        self.call(&[self.on_stream(Request::new(kind, byte, byte, 1, DataType::Uint8))])?;
        self.wait()
    }

    fn time(&self, calls: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let Some(gpu) = &self.gpu else {
            let start = Instant::now();
            return calls().map(|()| start.elapsed());
        };
        let (start, end) = (Event::timed(&gpu.context)?, Event::timed(&gpu.context)?);
        start.record(gpu.stream.handle())?;
        calls()?;
        end.record(gpu.stream.handle())?;
        self.wait()?;
        Ok(end.since(&start)?)
    }

    /// Poisons the output, then writes the input, which in place covers some of the poison.
    fn prepare(&self, pattern: &Pattern, input: Place, output: Place) -> Result<()> {
        let (case, rank) = (pattern.case, self.rank);
        let fill = |place: Place, block, period: Vec<u8>| {
            let tiles =
                period.repeat(case.block_bytes().min(piece(pattern)).div_ceil(period.len()));
            pieces(pattern, place, block).try_for_each(|(at, n)| place.0.write(at, &tiles[..n]))
        };
        if case.count > 0 {
            for block in 0..case.output_blocks(rank, self.size) {
                fill(output, block, pattern.expected(rank, block).poison())?;
            }
            for block in 0..case.input_blocks(rank, self.size) {
                fill(input, block, pattern.input(rank, block))?;
            }
        }
        Ok(())
    }

    fn count_wrong(&self, pattern: &Pattern, output: Place) -> Result<u64> {
        let (mut wrong, mut found) = (0, vec![0; pattern.case.block_bytes().min(piece(pattern))]);
        for block in 0..pattern.case.output_blocks(self.rank, self.size) {
            let expected = pattern.expected(self.rank, block);
            for (offset, bytes) in pieces(pattern, output, block) {
                output.0.read(offset, &mut found[..bytes])?;
                wrong += expected.count_wrong(&found[..bytes]);
            }
        }
        Ok(wrong)
    }
}

/// The bytes to move at a time: a whole number of the pattern's periods.
fn piece(pattern: &Pattern) -> usize {
    PIECE_BYTES - PIECE_BYTES % (PERIOD * pattern.case.data.size())
}

/// The offset and length of each piece of a block.
fn pieces(pattern: &Pattern, place: Place, block: u32) -> impl Iterator<Item = (usize, usize)> {
    let (bytes, piece) = (pattern.case.block_bytes(), piece(pattern));
    let start = place.1 + block as usize * bytes;
    (0..bytes).step_by(piece).map(move |done| (start + done, piece.min(bytes - done)))
}
