//! Making one collective on the GPUs, and comparing all that it wrote with the model.

use crate::crew::{Crew, Kit, MARGIN};
use crate::model::Case;
use anyhow::{Context, Result, bail};
use ferrule::raw::{Kind, Operator, Request, Scalar};
use ferrule_cuda::Buffer;

const POISON: u8 = 0xa5;
/// Where an aligned buffer starts, so that there is poison before it too.
const START: usize = MARGIN / 2;

impl Case {
    pub(crate) fn run(&self, crew: &Crew) -> Result<()> {
        let inputs = self.prepare(crew)?;
        crew.submit(|kit| vec![self.request(kit, crew.size)])?;
        self.verify(crew, &inputs)
    }

    /// The buffer that holds the input; and the input's and the output's offsets.
    fn places<'a>(&self, kit: &'a Kit, ranks: u32) -> (&'a Buffer, usize, usize) {
        if !self.in_place {
            return (&kit.input, START + self.skew.0, START + self.skew.1);
        }
        let ((input, output), start) = (self.lengths(ranks), START + self.skew.1);
        let place = |own, other| start + if own < other { kit.rank as usize * own } else { 0 };
        (&kit.output, place(input, output), place(output, input))
    }

    fn span(&self, ranks: u32) -> usize {
        let (input, output) = self.lengths(ranks);
        input.max(output) + MARGIN
    }

    /// Poisons the outputs and writes the inputs. Gives every rank's input.
    pub(crate) fn prepare(&self, crew: &Crew) -> Result<Vec<Vec<u8>>> {
        let inputs: Vec<_> = (0..crew.size).map(|rank| self.input(rank, crew.size)).collect();
        for kit in crew.kits.iter() {
            let (buffer, offset, _) = self.places(kit, crew.size);
            kit.output.fill(0, self.span(crew.size), POISON, &kit.stream)?;
            buffer.write(offset, &inputs[kit.rank as usize], &kit.stream)?;
            if self.scalar_on_device {
                kit.scalar.write(0, &self.scalar(kit.rank).to_le_bytes(), &kit.stream)?;
            }
        }
        Ok(inputs)
    }

    pub(crate) fn request(&self, kit: &Kit, ranks: u32) -> Request {
        let (buffer, input, output) = self.places(kit, ranks);
        let (input, output) =
            (buffer.address() + input as u64, kit.output.address() + output as u64);
        let mut request =
            kit.request(Kind::Collective(self.collective), input, output, self.count, self.data);
        let scalar = match self.scalar_on_device {
            true => Scalar::At(kit.scalar.address() as usize),
            false => Scalar::Bits(self.scalar(kit.rank)),
        };
        (request.operator, request.peer) = (Operator { kind: self.op, scalar }, self.root.into());
        request
    }

    /// Checks the result, and that nothing else in either buffer has changed.
    pub(crate) fn verify(&self, crew: &Crew, inputs: &[Vec<u8>]) -> Result<()> {
        crew.wait().with_context(|| format!("{self:?}"))?;
        let reduced = self.reduced(inputs);
        for kit in crew.kits.iter() {
            let ((_, input_at, output_at), input) =
                (self.places(kit, crew.size), &inputs[kit.rank as usize]);
            let place = || format!("rank {} of {} in {self:?}", kit.rank, crew.size);
            let mut image = vec![POISON; self.span(crew.size)];
            if self.in_place {
                image[input_at..][..input.len()].copy_from_slice(input);
            } else {
                compare(kit, &kit.input, input_at, input)
                    .with_context(|| format!("the input of {}", place()))?;
            }
            if let Some(result) = self.expected(kit.rank, inputs, &reduced) {
                image[output_at..][..result.len()].copy_from_slice(&result);
            }
            compare(kit, &kit.output, 0, &image)
                .with_context(|| format!("the output, at {output_at}, of {}", place()))?;
        }
        Ok(())
    }
}

/// Fails unless `buffer` holds `expected` at `offset`.
pub(crate) fn compare(kit: &Kit, buffer: &Buffer, offset: usize, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; expected.len()];
    buffer.read(offset, &mut found, &kit.stream)?;
    if found == expected {
        return Ok(());
    }
    let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
    let first = wrong.next().unwrap_or_default();
    let near = first / 8 * 8..found.len().min(first / 8 * 8 + 8);
    let (found, expected) = (&found[near.clone()], &expected[near.clone()]);
    bail!(
        "{} bytes are wrong; at {} it has {found:02x?} for {expected:02x?}",
        1 + wrong.count(),
        near.start
    )
}
