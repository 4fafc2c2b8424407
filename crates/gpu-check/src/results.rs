//! Checks of what calls compute.

use crate::calls::compare;
use crate::crew::{Crew, Kit};
use crate::model::{Case, mix, noise};
use anyhow::{Context, Result};
use ferrule::raw::{Kind, Request};
use ferrule_base::{Algorithm, Collective, DataType, OpKind, Protocol};

/// The count at which a case's larger buffer is `bytes` long, less a little to make it odd.
pub(crate) fn odd_count(case: &Case, crew: &Crew, bytes: usize) -> usize {
    let (input, output) = Case { count: 1, ..*case }.lengths(crew.size);
    (bytes / input.max(output)).saturating_sub(2) | 1
}

pub(crate) fn all_reduce(crew: &Crew) -> Result<()> {
    let mut seed = 0;
    for data in [DataType::Float32, DataType::Bfloat16] {
        let (size, most) = (data.size(), crew.bytes / data.size());
        for count in [1, 7, 1031, most / 3 + 1, most] {
            for (in_place, skew) in [(false, (0, 0)), (true, (0, 0)), (false, (size, 3 * size))] {
                seed += 1;
                Case { data, in_place, skew, ..Case::new(Collective::AllReduce, count, seed) }
                    .run(crew)?;
            }
        }
    }
    // Enough slices on one connection for LL's flags to wrap.
    (0..70).try_for_each(|seed| Case::new(Collective::AllReduce, 5, seed).run(crew))
}

pub(crate) fn express(crew: &Crew) -> Result<()> {
    // The deterministic mode lets every rank bring any value, so a wrong order would show.
    let forced = [("NCCL_ALGO", "OneShot"), ("NCCL_PROTO", "LL"), ("FERRULE_DETERMINISTIC", "1")];
    // With three, the smallest calls leave channels empty.
    for channels in ["1", "3"] {
        let limits = [("NCCL_MIN_NCHANNELS", channels), ("NCCL_MAX_NCHANNELS", channels)];
        let crew = &crew.with(&[&forced[..], &limits].concat())?;
        let types = [DataType::Float32, DataType::Float16, DataType::Bfloat16];
        let all = types.into_iter().flat_map(|data| [1, 9, 128, 777].map(|count| (data, count)));
        for (seed, (data, count)) in (0..).zip(all) {
            let (in_place, skew) = (seed % 3 == 1, usize::from(seed % 3 == 2) * data.size());
            let case = Case::new(Collective::AllReduce, count, seed);
            Case { data, in_place, skew: (skew, 3 * skew), deterministic: true, ..case }
                .run(crew)?;
        }
        crew.destroy();
    }
    Ok(())
}

pub(crate) fn methods(crew: &Crew) -> Result<()> {
    let mut seed = 0;
    for (algorithm, protocol) in Algorithm::ALL
        .into_iter()
        .filter(|one| !one.is_collnet())
        .flat_map(|one| Protocol::ALL.map(|other| (one, other)))
    {
        let crew =
            &crew.with(&[("NCCL_ALGO", algorithm.name()), ("NCCL_PROTO", protocol.name())])?;
        let exists = |each: &Collective| {
            *each != Collective::SendRecv && ferrule_graph::exists(*each, algorithm)
        };
        for collective in Collective::ALL.into_iter().filter(exists) {
            // Large and aligned, then small and anything but.
            for (bytes, data) in [(crew.bytes, DataType::Float32), (1000, DataType::Bfloat16)] {
                seed += 1;
                let dice = mix(seed);
                let case = Case {
                    data,
                    op: [OpKind::Sum, OpKind::PreMulSum][dice as usize & 1],
                    root: (dice >> 8) as u32 % crew.size,
                    in_place: dice & 2 != 0,
                    ..Case::new(collective, 0, seed)
                };
                let count = odd_count(&case, crew, bytes);
                let case = match data {
                    DataType::Float32 => Case { count: count / 4 * 4, ..case },
                    _ => Case { count, skew: (2, 4), ..case },
                };
                case.run(crew).with_context(|| format!("{algorithm} with {protocol}"))?;
            }
        }
        crew.destroy();
    }
    Ok(())
}

pub(crate) fn types(crew: &Crew) -> Result<()> {
    let mut seed = 0;
    // Simple and LL128 sweep long chunks in tiles, and LL always a pack to a thread.
    let forced = [("Simple", "0"), ("LL128", "0"), ("LL", "0"), ("Simple", "1")];
    for (protocol, deterministic) in forced {
        let crew = &crew.with(&[
            ("NCCL_PROTO", protocol),
            ("FERRULE_DETERMINISTIC", deterministic),
            ("NCCL_MAX_NCHANNELS", "1"),
        ])?;
        for (data, op) in
            DataType::ALL.into_iter().flat_map(|data| OpKind::ALL.map(|op| (data, op)))
        {
            seed += 1;
            let case = Case {
                data,
                op,
                scalar_on_device: protocol == "LL",
                deterministic: deterministic == "1",
                ..Case::new(Collective::AllReduce, 0, seed)
            };
            let long = odd_count(&case, crew, (crew.bytes / 4).min(256 << 10));
            let count = match protocol {
                "LL" => odd_count(&case, crew, 600),
                // Its tiles take only whole packs.
                "LL128" => long / 16 * 16,
                _ => long,
            };
            Case { count, ..case }.run(crew)?;
        }
        crew.destroy();
    }
    Ok(())
}

/// A group in which every rank sends every rank, itself included, some messages.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub messages: u32,
    pub seed: u64,
}

impl Exchange {
    /// Room for one message in either buffer.
    fn room(self, crew: &Crew) -> usize {
        crew.bytes / (crew.size * self.messages) as usize
    }

    /// A message's offset at its sender, its offset at its receiver, and its length: any from 0 up.
    fn message(self, crew: &Crew, from: u32, to: u32, number: u32) -> (usize, usize, usize) {
        let dice = mix(u64::from((from * crew.size + to) * self.messages + number)) as usize;
        let place = |peer: u32| (peer * self.messages + number) as usize * self.room(crew);
        (
            place(to),
            place(from),
            [self.room(crew), dice / 8 % self.room(crew), dice / 8 % 3][dice % 3],
        )
    }

    fn all(self, crew: &Crew) -> impl Iterator<Item = (u32, u32)> {
        let peers = 0..crew.size;
        peers.flat_map(move |peer| (0..self.messages).map(move |number| (peer, number)))
    }

    fn input(self, crew: &Crew, rank: u32) -> Vec<u8> {
        noise(self.seed << 8 | u64::from(rank), crew.bytes)
    }

    pub(crate) fn prepare(self, crew: &Crew) -> Result<()> {
        for kit in crew.kits.iter() {
            kit.output.fill(0, crew.bytes, 0, &kit.stream)?;
            kit.input.write(0, &self.input(crew, kit.rank), &kit.stream)?;
        }
        Ok(())
    }

    pub(crate) fn requests(self, crew: &Crew, kit: &Kit) -> Vec<Request> {
        let request = |kind, peer: u32, input: u64, output: u64, bytes| {
            let mut request = kit.request(kind, input, output, bytes, DataType::Uint8);
            request.peer = peer.into();
            request
        };
        let sends = self.all(crew).map(|(peer, number)| {
            let (offset, _, bytes) = self.message(crew, kit.rank, peer, number);
            request(Kind::Send, peer, kit.input.address() + offset as u64, 0, bytes)
        });
        let receives = self.all(crew).map(|(peer, number)| {
            let (_, offset, bytes) = self.message(crew, peer, kit.rank, number);
            request(Kind::Receive, peer, 0, kit.output.address() + offset as u64, bytes)
        });
        sends.chain(receives).collect()
    }

    pub(crate) fn verify(self, crew: &Crew) -> Result<()> {
        crew.wait()?;
        let inputs: Vec<_> = (0..crew.size).map(|rank| self.input(crew, rank)).collect();
        for kit in crew.kits.iter() {
            let mut image = vec![0; crew.bytes];
            for (peer, number) in self.all(crew) {
                let (from, to, bytes) = self.message(crew, peer, kit.rank, number);
                image[to..][..bytes].copy_from_slice(&inputs[peer as usize][from..][..bytes]);
            }
            compare(kit, &kit.output, 0, &image)
                .with_context(|| format!("what rank {} received", kit.rank))?;
        }
        Ok(())
    }
}

pub(crate) fn transfers(crew: &Crew) -> Result<()> {
    // Twenty to each peer are more than a kernel's parameter holds.
    for (seed, messages) in (0..).zip([1, 2, 20, 20]) {
        let exchange = Exchange { messages, seed };
        exchange.prepare(crew)?;
        for kit in crew.kits.iter() {
            kit.scalar.write(0, &(kit.rank + 1).to_le_bytes(), &kit.stream)?;
        }
        // With a collective that ranks place differently among their sends and receives.
        crew.submit(|kit| {
            let mut requests = exchange.requests(crew, kit);
            let place = if kit.rank % 2 == 0 { 0 } else { requests.len() };
            requests.insert(place, kit.all_reduce(&kit.scalar, &kit.scalar, 1));
            requests
        })?;
        exchange.verify(crew).with_context(|| format!("{messages} messages to each peer"))?;
        let sum = (1..=crew.size).sum::<u32>().to_le_bytes();
        crew.kits.iter().try_for_each(|kit| compare(kit, &kit.scalar, 0, &sum))?;
    }
    Ok(())
}
