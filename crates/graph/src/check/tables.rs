//! What can be told from one rank's schedule alone: that an executor may trust its tables.

use super::{Call, Fault, FaultKind};
use ferrule_base::Rank;
use ferrule_base::step::{Operand, Place, Schedule, Step};

fn require(holds: bool, otherwise: &'static str) -> Result<(), FaultKind> {
    if holds { Ok(()) } else { Err(FaultKind::Malformed(otherwise)) }
}

pub(super) fn check(
    call: Call,
    rank: Rank,
    schedule: &Schedule,
    first: &Schedule,
) -> Result<(), Fault> {
    check_header(call, rank, schedule, first).map_err(|kind| Fault { rank, step: None, kind })?;
    let mut users = Users {
        incoming: vec![None; schedule.peers.len()],
        outgoing: vec![None; schedule.peers.len()],
        scratch: vec![None; schedule.scratch as usize],
    };
    for (number, lane) in schedule.lanes.iter().enumerate() {
        for (index, step) in (lane.first_step..).zip(schedule.steps_of(*lane)) {
            check_step(call, rank, schedule, step)
                .and_then(|()| users.claim(schedule, step, User { lane: number, step: index }))
                .map_err(|kind| Fault { rank, step: Some(index), kind })?;
        }
    }
    Ok(())
}

fn check_header(
    call: Call,
    rank: Rank,
    schedule: &Schedule,
    first: &Schedule,
) -> Result<(), FaultKind> {
    let Schedule { blocks, max_span, scratch, .. } = *schedule;
    let per_rank = call.collective.input_is_per_rank() || call.collective.output_is_per_rank();
    require(blocks > 0 && max_span > 0, "it has no blocks, or no span")?;
    require(!per_rank || blocks == call.ranks, "it does not have one block for each rank")?;
    require((blocks, max_span) == (first.blocks, first.max_span), "it cuts unlike rank 0")?;
    require(u64::from(scratch) <= 2 * u64::from(max_span), "it needs too much scratch")?;

    let mut peers = schedule.peers.clone();
    peers.sort();
    require(peers.is_sorted_by(|a, b| a < b), "it lists a peer twice")?;
    let is_network = |peer: &Rank| *peer == Rank::COLLNET && call.collective.reduces();
    require(
        peers.iter().all(|peer| peer.0 < call.ranks && *peer != rank || is_network(peer)),
        "a peer is no other rank",
    )?;

    let mut next = 0;
    for lane in &schedule.lanes {
        require(lane.steps > 0, "a lane has no steps")?;
        require(u64::from(lane.first_step) == next, "its lanes do not follow one another")?;
        next += u64::from(lane.steps);
    }
    require(next == schedule.steps.len() as u64, "its lanes do not hold exactly its steps")
}

fn check_step(call: Call, rank: Rank, schedule: &Schedule, step: &Step) -> Result<(), FaultKind> {
    let pieces = u64::from(step.span) * u64::from(step.repeat);
    let operands = u64::from(step.sources) + u64::from(step.sinks);
    let fits = |first: u32, count: u64, table: usize| u64::from(first) + count <= table as u64;
    require(step.sources > 0 && step.sinks > 0 && pieces > 0, "it does nothing")?;
    require(step.span <= schedule.max_span, "its span is wider than the schedule allows")?;
    require(fits(step.first_operand, operands, schedule.operands.len()), "it lacks operands")?;
    require(fits(step.first_block, pieces, schedule.order.len()), "it lacks blocks")?;

    let (sources, sinks) = schedule.operands_of(step);
    for operand in sources.iter().chain(sinks) {
        let valid = match operand.place {
            Place::Input | Place::Output => operand.index == 0,
            Place::Scratch => fits(operand.index, pieces, schedule.scratch as usize),
            Place::Peer => fits(operand.index, 1, schedule.peers.len()),
        };
        require(valid, "an operand is out of range")?;
    }
    let count = |operands: &[Operand], place| operands.iter().filter(|o| o.place == place).count();
    let (inputs, writes_output) = (count(sources, Place::Input), count(sinks, Place::Output) > 0);
    let uses_output = writes_output || count(sources, Place::Output) > 0;
    require(count(sinks, Place::Input) == 0, "it writes to the input")?;
    require(!step.pre || inputs == 1, "its pre-step does not have one input to apply to")?;
    let reduces = step.sources > 1 || step.pre || step.post;
    require(call.collective.reduces() || !reduces, "it reduces in a call that has no operator")?;

    // Executors may take a step's pieces in any order, or all at once.
    for sink in sinks.iter().filter(|sink| sink.place == Place::Scratch) {
        let mut others = sources.iter().chain(sinks).filter(|other| other.place == Place::Scratch);
        let apart = others.all(|other| !(1..step.span).contains(&other.index.abs_diff(sink.index)));
        require(apart, "its ranges of scratch overlap in part")?;
    }
    if step.lend {
        let in_source = step.sources == 1 && (inputs == 1 || uses_output) && !step.post;
        require(step.span == 1 && (writes_output || in_source), "it has nothing to lend")?;
    }
    for &block in &schedule.order[step.first_block as usize..][..pieces as usize] {
        if block >= schedule.blocks
            || (inputs > 0 && !call.has_input(rank, block))
            || (uses_output && !call.has_output(rank, block))
        {
            return Err(FaultKind::NoSuchBlock { block });
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct User {
    lane: usize,
    step: u32,
}

/// The last user of each thing that only one lane may use.
struct Users {
    incoming: Vec<Option<User>>,
    outgoing: Vec<Option<User>>,
    scratch: Vec<Option<User>>,
}

impl Users {
    fn claim(&mut self, schedule: &Schedule, step: &Step, user: User) -> Result<(), FaultKind> {
        let take = |slot: &mut Option<User>| match slot.replace(user) {
            Some(last) if last.lane != user.lane => Err(FaultKind::SharedByLanes),
            last => Ok(last),
        };
        let (sources, sinks) = schedule.operands_of(step);
        for (operands, connections) in [(sources, &mut self.incoming), (sinks, &mut self.outgoing)]
        {
            for operand in operands {
                let index = operand.index as usize;
                match operand.place {
                    Place::Peer => {
                        let again =
                            take(&mut connections[index])?.is_some_and(|l| l.step == user.step);
                        require(!again, "it names a connection twice")?;
                    }
                    Place::Scratch => {
                        for chunk in
                            &mut self.scratch[index..][..(step.span * step.repeat) as usize]
                        {
                            take(chunk)?;
                        }
                    }
                    Place::Input | Place::Output => {}
                }
            }
        }
        Ok(())
    }
}
