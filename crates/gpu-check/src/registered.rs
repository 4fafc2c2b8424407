//! Checks of buffers that peers read in place.

use crate::crew::{Crew, Kit, until};
use crate::faults::{attempt, fails, is_held, recover};
use crate::model::Case;
use crate::results::{Exchange, odd_count};
use crate::streams::{capture, replay};
use anyhow::{Context, Result};
use ferrule::raw::{Handle, Kind, Tuning};
use ferrule_base::{Algorithm, Collective, DataType, ErrorKind, OpKind};
use ferrule_cuda::Buffer;

/// Registrations, which end when this is dropped.
pub(crate) struct Registered(Vec<(Handle, u64)>);

impl Drop for Registered {
    fn drop(&mut self) {
        // It fails only once the communicator has gone, and the registration with it.
        self.0.iter().for_each(|(handle, number)| drop(handle.deregister(*number)));
    }
}

/// Registers each rank's `buffers`, and waits until `readers` peers have mapped each.
pub(crate) fn register(
    crew: &Crew,
    readers: usize,
    buffers: impl Fn(&Kit) -> Vec<&Buffer>,
) -> Result<Registered> {
    let mut all = Registered(Vec::new());
    for (kit, handle) in crew.members() {
        for buffer in buffers(kit) {
            let number = handle.register(buffer.address() as usize, buffer.bytes())?;
            all.0.push((handle.clone(), number));
        }
    }
    // By calls, since a peer that has gone on to its next kernel may map nothing until that ends.
    until("peers have mapped the buffers", || {
        let is_read = |(handle, number): &(Handle, u64)| {
            handle.readers(*number).is_ok_and(|found| found >= readers)
        };
        let (late, mut all_late) = (u32::from(!all.0.iter().all(is_read)).to_le_bytes(), [0; 4]);
        crew.kits.iter().try_for_each(|kit| kit.scalar.write(0, &late, &kit.stream))?;
        crew.barrier()?;
        crew.kits[0].scalar.read(0, &mut all_late, &crew.kits[0].stream)?;
        Ok(all_late == [0; 4])
    })?;
    Ok(all)
}

fn both(kit: &Kit) -> Vec<&Buffer> {
    vec![&kit.input, &kit.output]
}

pub(crate) fn all(sound: &Crew, readers: usize) -> Result<()> {
    let crew = &sound.with(&[("NCCL_PROTO", "Simple")])?;
    let registered = register(crew, readers, both)?;
    every_call(crew, 0).context("with all buffers registered")?;
    drop(registered);
    sound.barrier()?;

    let some = register(crew, readers, |kit| match kit.rank % 3 {
        0 => vec![&kit.output],
        1 => vec![],
        _ => vec![&kit.input],
    })?;
    every_call(crew, 1).context("with some buffers registered")?;
    drop(some);
    sound.barrier()?;

    graphs(crew, sound, readers)?;
    recall(crew, sound, readers).context("a lender that aborts")
}

fn every_call(crew: &Crew, mut seed: u64) -> Result<()> {
    let algorithms = [Algorithm::Ring, Algorithm::Tree, Algorithm::OneShot, Algorithm::TwoShot];
    for collective in Collective::ALL.into_iter().filter(|each| *each != Collective::SendRecv) {
        for algorithm in
            algorithms.into_iter().filter(|each| ferrule_graph::exists(collective, *each))
        {
            seed += 1;
            let case = Case {
                op: if seed.is_multiple_of(3) { OpKind::PreMulSum } else { OpKind::Sum },
                root: seed as u32 % crew.size,
                in_place: seed.is_multiple_of(2),
                ..Case::new(collective, 0, seed)
            };
            let case = Case { count: odd_count(&case, crew, crew.bytes) / 4 * 4, ..case };
            let (inputs, name) = (case.prepare(crew)?, algorithm.name());
            let tuning = Tuning::default().algorithms(collective, &format!("{name}_Simple"))?;
            crew.submit(|kit| {
                let mut request = case.request(kit, crew.size);
                request.tuning = tuning;
                vec![request]
            })?;
            case.verify(crew, &inputs).context(name)?;
        }
    }
    let exchange = Exchange { messages: 1, seed };
    exchange.prepare(crew)?;
    crew.submit(|kit| exchange.requests(crew, kit))?;
    exchange.verify(crew)
}

/// A graph outlives the registration of its buffers, and meets that of others.
fn graphs(crew: &Crew, sound: &Crew, readers: usize) -> Result<()> {
    let mut registered = register(crew, readers, both)?;
    let case = Case::new(Collective::AllGather, crew.bytes / 4 / crew.size as usize, 0);
    let graphs = capture(crew, || crew.submit(|kit| vec![case.request(kit, crew.size)]))?;
    for (seed, when) in
        (1..).zip(["registered", "being deregistered", "deregistered", "registered again"])
    {
        let case = Case { seed, ..case };
        let inputs = case.prepare(crew)?;
        replay(&graphs)?;
        if seed == 2 {
            drop(std::mem::replace(&mut registered, Registered(Vec::new())));
        }
        case.verify(crew, &inputs).with_context(|| format!("a replay, its buffers {when}"))?;
        sound.barrier()?;
        if seed == 3 {
            // The other way round, so that each buffer would get the other's row.
            registered = register(crew, readers, |kit| vec![&kit.output, &kit.input])?;
        }
    }
    drop(registered);
    sound.barrier()
}

/// Rank 0 lends its buffer to a broadcast, aborts, and uses it for something else. Its peers, who
/// come late, must not take that for the broadcast.
fn recall(crew: &Crew, sound: &Crew, readers: usize) -> Result<()> {
    let _registered =
        register(crew, readers, |kit| Vec::from_iter((kit.rank == 0).then_some(&kit.input)))?;
    if readers + 1 < crew.size as usize {
        // Some would get a copy, and rightly finish.
        crew.destroy();
        return Ok(());
    }
    // The peers' kernels keep them from closing a legacy handle while rank 0 aborts. It is warned
    // not to free that memory, and never learns when it may.
    if std::env::var_os("NCCL_LEGACY_CUDA_REGISTER").is_some() {
        std::mem::forget(crew.kits.clone());
    }
    let tuning = Tuning::default().algorithms(Collective::Broadcast, "OneShot_Simple")?;
    let broadcast = |kit: &Kit| {
        let (kind, buffer) = (Kind::Collective(Collective::Broadcast), kit.input.address());
        let mut request = kit.request(kind, buffer, buffer, 1024, DataType::Uint8);
        request.tuning = tuning;
        request
    };
    crew.submit(|kit| Vec::from_iter((kit.rank == 0).then(|| broadcast(kit))))?;
    for (kit, handle) in crew.members().filter(|(kit, _)| kit.rank == 0) {
        is_held(kit)?;
        handle.abort();
        kit.input.fill(0, 1024, 0xee, &kit.stream)?;
    }
    sound.barrier()?;
    let launched = attempt(crew, |kit| Vec::from_iter((kit.rank > 0).then(|| broadcast(kit))));
    for (kit, handle) in crew.members().filter(|(kit, _)| kit.rank > 0) {
        fails(handle, ErrorKind::Remote, &["rank"])?;
        if launched {
            is_held(kit)?;
        }
    }
    recover(crew, sound)
}
