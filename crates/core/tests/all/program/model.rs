//! The meaning of a script: its calls, one after another, on plain vectors.

use super::number::{load, store};
use super::script::{Call, Script};
use ferrule::raw::Collective::*;

impl Script {
    /// Judges the arenas as a run has left them: every byte, outside the buffers too.
    pub(crate) fn check(&self, found: &[Vec<u8>]) -> Result<(), String> {
        let mut model = self.arenas.clone();
        let mut writes = Vec::new();
        for (number, call) in self.groups.iter().flatten().enumerate() {
            let members = &self.communicators[call.communicator];
            let name = move || format!("call {number} (count {}, {:?})", call.count, call.step);
            let outputs =
                call.outputs(members, &model, found).map_err(|e| format!("{}: {e}", name()))?;
            for ((output, &rank), places) in outputs.iter().zip(members).zip(&call.places) {
                let range = places.output..places.output + output.len();
                model[rank][range.clone()].copy_from_slice(output);
                writes.push((rank, range, name));
            }
        }
        let Some(rank) = (0..model.len()).find(|&rank| model[rank] != found[rank]) else {
            return Ok(());
        };
        let (model, found) = (&model[rank], &found[rank]);
        let at = model.iter().zip(found).position(|(model, found)| model != found).unwrap();
        let place = match writes.iter().rfind(|write| write.0 == rank && write.1.contains(&at)) {
            Some((_, range, name)) => {
                format!("byte {} of the output of {}", at - range.start, name())
            }
            None => format!("byte {at}, which no call writes"),
        };
        Err(format!("rank {rank} has {:#x} for {:#x} at {place}", found[at], model[at]))
    }
}

impl Call {
    /// Each member's output; empty where it has none.
    fn outputs(
        &self,
        members: &[usize],
        memory: &[Vec<u8>],
        found: &[Vec<u8>],
    ) -> Result<Vec<Vec<u8>>, String> {
        let (size, bytes, root) = (members.len(), self.count * self.step.data.size(), self.root);
        let block = |member: usize, block: usize| {
            &memory[members[member]][self.places[member].input + block * bytes..][..bytes]
        };
        let from_all = |index| Vec::from_iter((0..size).map(|member| block(member, index)));
        let reduced = |index, witness: usize| {
            self.reduce(&from_all(index), &found[members[witness]][self.places[witness].output..])
        };
        let output = |member: usize| match self.step.collective {
            Reduce | Gather if member != root => Ok(Vec::new()),
            SendRecv if member != self.receiver => Ok(Vec::new()),
            Broadcast | SendRecv => Ok(block(root, 0).to_vec()),
            Scatter => Ok(block(root, member).to_vec()),
            AllGather | Gather => Ok(from_all(0).concat()),
            AllToAll => Ok(from_all(member).concat()),
            AllReduce | Reduce => reduced(0, member),
            ReduceScatter => reduced(member, member),
            other => unreachable!("{other} is not handled here"),
        };
        match self.step.collective {
            // Whatever bits the first rank got, all must have them.
            AllReduce => Ok(vec![output(0)?; size]),
            _ => (0..size).map(output).collect(),
        }
    }

    /// The reduction of `blocks`. Where the order is free to matter, it is what was `found`, if that
    /// is possible.
    fn reduce(&self, blocks: &[&[u8]], found: &[u8]) -> Result<Vec<u8>, String> {
        let (data, reduction) = (self.step.data, &self.reduction);
        let (mut output, mut inputs) = (vec![0; blocks[0].len()], Vec::new());
        for index in 0..self.count {
            let at = index * data.size();
            inputs.clear();
            inputs.extend(blocks.iter().map(|block| load(data, &block[at..])));
            let bits = match load(data, &found[at..]) {
                _ if !reduction.may_vary() => reduction.of(&inputs),
                found if reduction.allows(&inputs, found) => found,
                found => {
                    let model = reduction.of(&inputs);
                    return Err(format!(
                        "element {index} of {inputs:x?} is {found:#x}, not near {model:#x}"
                    ));
                }
            };
            store(data, bits, &mut output[at..]);
        }
        Ok(output)
    }
}
