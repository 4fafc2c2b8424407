//! Calls that run at the same time, each taking its turn on the ports that they share.

use super::Obstacle;
use super::lane::{Lane, Task, Workspace};
use super::planner::{Part, Planner, Program};
use super::ports::{Fault, IN, OUT, Port, Ports};
use crate::Result;
use crate::call::{Call, Route};
use crate::journal::{Spans, Wait};
use ferrule_base::{Channel, Collective, Fingerprint};
use ferrule_transport::Link;
use std::collections::VecDeque;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Stage {
    /// Those that have not ended, in the order of their calls.
    lanes: Vec<Lane>,
    /// For each direction of each port, the sends or receives behind the one in `lanes`. A group
    /// may hold thousands, and polling them all would take quadratic time.
    queues: Vec<VecDeque<Lane>>,
    /// The ports that the calls use. The stage is over when its lanes are, and these are settled.
    ports: Vec<u32>,
    workspace: Workspace,
    spans: Spans,
}

impl Stage {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty() && self.ports.is_empty()
    }

    /// Starts `call`. `recorded` is its number, if the express way has recorded it already.
    pub(super) fn add(
        &mut self,
        call: &Call,
        recorded: Option<u64>,
        planner: &mut Planner,
        ports: &mut Ports,
    ) {
        let plan = planner.plan(call, ports);
        let (mut queue, mut is_behind, mut sequence) = (None, false, 0);
        if let Route::Send(_) | Route::Receive(_) = call.route {
            let number = planner.programs[plan.first.program as usize].ports[0].0 as usize;
            let way = if matches!(call.route, Route::Send(_)) { OUT } else { IN };
            let port = &mut ports.all[number];
            sequence = port.transfers[way];
            port.transfers[way] += 1;
            (queue, is_behind) = (Some(2 * number + way), port.passed[way] < port.promised[way]);
        }
        let (journal, method) = (&ports.journal, plan.method);
        match call.route {
            Route::Collective => {
                sequence = recorded.unwrap_or_else(|| journal.record_collective(call, method));
            }
            _ => journal.record_transfer(call, sequence, method),
        }
        journal.narrate(call, sequence, method, &mut self.spans);
        let fingerprint = Fingerprint::new(&call.signature, sequence);

        let is_in_place = call.is_in_place();
        let reads_output = is_in_place
            && (call.signature.reduction.is_some()
                || call.signature.collective == Collective::AllToAll);
        // A rank with no input reads as much from its slots.
        let read = call.input.bytes.max(call.signature.bytes as usize);
        let is_cold = read + call.output.bytes >= planner.least_cold;
        let task = Task {
            fingerprint,
            stamp: if call.route == Route::Collective {
                method.stamp(fingerprint)
            } else {
                fingerprint
            },
            input: call.input.address,
            output: call.output.address,
            // SAFETY: the scalar is one of the call's buffers, which are valid while it runs.
            reducer: unsafe { planner.starting_reducer(call, &plan) },
            protocol: plan.choice.protocol,
            is_in_place,
            // Schedules do not provide for an all-to-all in place, but copying makes it safe.
            lends: !(is_in_place && call.signature.collective == Collective::AllToAll),
            queue,
            streams: is_cold && !reads_output,
            is_cold,
        };
        self.add_part(&task, &plan.first, planner, ports);
        for channel in 1..plan.choice.channels {
            let part = planner.part(call, &plan.choice, Channel(channel), ports);
            self.add_part(&task, &part, planner, ports);
        }
        if let Some(queue) = queue.filter(|_| is_behind) {
            self.queues.resize_with(self.queues.len().max(queue + 1), VecDeque::new);
            self.queues[queue].extend(self.lanes.pop());
        }
    }

    /// Has the only lane carry on from where the express way left it.
    pub(super) fn skip_to(&mut self, position: (u32, u32)) {
        self.lanes[0].skip_to(position);
    }

    /// Has the stage last until the ports that the express way used for `call` are settled.
    pub(super) fn await_unsettled(
        &mut self,
        program: &Program,
        call: Fingerprint,
        ports: &mut Ports,
    ) {
        for &(number, _) in &program.ports {
            let port = &mut ports.all[number as usize];
            if port.link.flush() != Ok(true) {
                port.user = Some(call);
                self.ports.push(number);
            }
        }
    }

    #[inline]
    fn add_part(&mut self, task: &Task, part: &Part, planner: &Planner, ports: &mut Ports) {
        let program = &planner.programs[part.program as usize];
        let first_turn = self.workspace.turns.len();
        for &(number, slices) in &program.ports {
            let port = &mut ports.all[number as usize];
            if port.user.replace(task.fingerprint).is_none() {
                self.ports.push(number);
            }
            self.workspace.turns.push(port.promised);
            port.promised =
                [IN, OUT].map(|way| port.promised[way] + slices[way] * part.geometry.rounds);
        }
        let scratch =
            self.workspace.take_scratch(u64::from(program.schedule.scratch) * part.geometry.chunk);
        for &steps in &program.schedule.lanes {
            self.lanes.push(Lane::new(*task, *part, steps, first_turn, scratch));
        }
    }

    /// Runs each lane until it has to wait, and says whether anything moved.
    #[inline]
    pub(super) fn poll(&mut self, planner: &Planner, ports: &mut Ports) -> Result<bool> {
        let (mut moved, mut any_ended) = (false, false);
        for lane in &mut self.lanes {
            moved |= lane.advance(&planner.programs, ports, &mut self.workspace)?;
            while lane.has_ended()
                && let Some(next) =
                    lane.queue().and_then(|queue| self.queues.get_mut(queue)?.pop_front())
            {
                *lane = next;
                lane.advance(&planner.programs, ports, &mut self.workspace)?;
            }
            any_ended |= lane.has_ended();
        }
        if any_ended {
            self.lanes.retain(|lane| !lane.has_ended());
        }
        if !self.lanes.is_empty() {
            self.ports.iter().try_for_each(|&number| tend(ports, number, Link::push))?;
            return Ok(moved);
        }
        let mut is_settled = true;
        for &number in &self.ports {
            is_settled &= tend(ports, number, Link::flush)?;
        }
        if is_settled {
            for number in self.ports.drain(..) {
                let port = &mut ports.all[number as usize];
                // They differ only after a lane that started part of the way in.
                (port.user, port.passed) = (None, port.promised);
            }
            self.workspace.clear();
            self.spans.end();
            moved = true;
        }
        Ok(moved)
    }

    pub(super) fn obstacles(
        &mut self,
        planner: &Planner,
        ports: &mut Ports,
    ) -> Result<Vec<Obstacle>> {
        let (mut blocked, mut found) = (Vec::new(), Vec::new());
        for lane in &self.lanes {
            lane.obstacles(&planner.programs, ports, &self.workspace, &mut found)?;
            let steps = lane.progress(&planner.programs);
            blocked.extend(found.drain(..).map(|(number, call)| (number, call, steps)));
        }
        for &number in &self.ports {
            if !tend(ports, number, Link::flush)? {
                let user = ports.all[number as usize].user;
                blocked.extend(user.map(|call| (number, call, (0, None))));
            }
        }
        let obstacle = |(number, call, steps): (u32, _, _)| {
            let Port { peer, channel, ref link, .. } = ports.all[number as usize];
            let wait =
                Wait { peer, channel, call, is_numbered: true, steps, waited: Duration::ZERO };
            Obstacle { wait, lag: link.lag() }
        };
        Ok(blocked.into_iter().map(obstacle).collect())
    }
}

#[inline]
fn tend<T>(
    ports: &mut Ports,
    number: u32,
    chore: impl Fn(&mut Link) -> ferrule_transport::Result<T>,
) -> Result<T> {
    chore(&mut ports.all[number as usize].link).map_err(|error| {
        ports.blame(number, ports.all[number as usize].user.unwrap_or_default(), Fault::Link(error))
    })
}
