//! A warp's way to memory: every lane's address is checked, translated and counted.

use super::weak::View;
use super::{Launch, System};
use crate::error::{Result, bail, ensure};
use crate::isa::types::{Reach, Space, window};
use crate::isa::{ALL, LANES, Mask, Row, lanes_of};
use crate::memory::{Cell, GARBAGE, Place, Span};
use std::sync::atomic::{Ordering, fence};

pub(crate) struct Access {
    pub space: Space,
    /// A lane moves `count` elements of `element` bytes.
    pub element: usize,
    pub count: usize,
    /// Volatile, relaxed or stronger.
    pub strong: bool,
    pub acquire: Option<Reach>,
    pub release: Option<Reach>,
}

impl Access {
    pub(crate) fn bytes(&self) -> usize {
        self.element * self.count
    }
}

pub(crate) struct BlockMemory {
    pub index: usize,
    /// The static variables, then the dynamic array.
    shared: [Vec<u64>; 2],
    pub(super) view: View,
}

fn garbage(bytes: usize) -> Vec<u64> {
    vec![u64::from_ne_bytes([GARBAGE; 8]); bytes.div_ceil(8)]
}

impl BlockMemory {
    pub(super) fn new(launch: &Launch, index: usize, view: View) -> Self {
        let shared = [launch.kernel().shared_bytes, launch.dynamic_shared_bytes].map(garbage);
        BlockMemory { index, shared, view }
    }
}

pub(crate) struct WarpMemory {
    pub index: usize,
    local: Vec<u64>,
    /// Digests of the latest strong loads. To see one again is to be spinning.
    polls: [u64; 32],
    next_poll: usize,
}

impl WarpMemory {
    pub(super) fn new(launch: &Launch, index: usize) -> Self {
        let local = garbage(launch.kernel().needs.local_bytes * LANES);
        WarpMemory { index, local, polls: [0; 32], next_poll: 0 }
    }

    pub(crate) fn local(&mut self, lane: usize) -> &mut [u8] {
        let words = self.local.len() / LANES;
        bytemuck::cast_slice_mut(&mut self.local[lane * words..][..words])
    }
}

pub(crate) struct Bus<'a> {
    pub launch: &'a Launch,
    pub block: &'a mut BlockMemory,
    pub warp: &'a mut WarpMemory,
    pub system: &'a mut System,
    /// The running threads wait for something: let others run.
    pub stalled: bool,
    /// The warp has written something, or seen something new.
    pub progressed: bool,
}

impl Bus<'_> {
    pub(crate) fn thread(&self, lane: usize) -> usize {
        self.warp.index * LANES + lane
    }

    /// Reads downwards while [`store`](Self::store) writes upwards, so whoever sees the end of a
    /// line that a warp of another process wrote sees all of it.
    pub(crate) fn load<const N: usize>(
        &mut self,
        access: &Access,
        addresses: &Row,
        active: Mask,
        pc: u32,
        values: &mut [Row; N],
    ) -> Result {
        let mut pending = active;
        while pending != 0 {
            let (span, lanes) = self.locate(access, addresses, &mut pending, false)?;
            let cell = |lane: usize, index: usize, bytes: usize| {
                // SAFETY: `locate` found these lanes aligned and inside the span.
                unsafe { span.cell(addresses[lane] + (index * bytes) as u64, lane, bytes) }
            };
            let mut read = |lane: usize, bytes: usize| {
                (0..N)
                    .rev()
                    .for_each(|index| values[index][lane] = cell(lane, index, bytes).load());
            };
            let descending = lanes_of(lanes.reverse_bits()).map(|lane| LANES - 1 - lane);
            match (&mut self.system.weak, access.element) {
                (Some(weak), bytes) if span.place != Place::Private => {
                    let is_fresh = access.acquire.is_some();
                    let dice =
                        access.strong.then(|| if is_fresh { 0 } else { weak.random.u64(..) });
                    for (lane, index) in descending.flat_map(|l| (0..N).rev().map(move |i| (l, i)))
                    {
                        values[index][lane] =
                            weak.load(&self.block.view, cell(lane, index, bytes), dice);
                    }
                }
                (_, bytes) if lanes == ALL && span.lane_stride == 0 && is_uniform(addresses) => {
                    read(0, bytes);
                    values.iter_mut().for_each(|row| *row = [row[0]; LANES]);
                }
                (_, 8) => descending.for_each(|lane| read(lane, 8)),
                (_, 4) => descending.for_each(|lane| read(lane, 4)),
                (_, bytes) => descending.for_each(|lane| read(lane, bytes)),
            }
        }
        if access.strong {
            self.note_poll(pc, addresses, active, values);
        }
        self.acquire(access.acquire);
        Ok(())
    }

    pub(crate) fn store(
        &mut self,
        access: &Access,
        addresses: &Row,
        mut pending: Mask,
        values: &[&Row],
    ) -> Result {
        self.release(access.release);
        while pending != 0 {
            let (span, lanes) = self.locate(access, addresses, &mut pending, true)?;
            let each = |bytes: usize, write: &mut dyn FnMut(Cell, u64)| {
                store_lanes(&span, addresses, lanes, values, bytes, write);
            };
            match (&mut self.system.weak, access.element) {
                _ if span.place == Place::Peer && self.system.broken_p2p => {}
                (Some(_), bytes) if span.place != Place::Private => {
                    each(bytes, &mut |cell, value| {
                        self.block.view.store(cell, value, access.strong)
                    });
                }
                (_, 8) => store_lanes(&span, addresses, lanes, values, 8, Cell::store),
                (_, 4) => store_lanes(&span, addresses, lanes, values, 4, Cell::store),
                (_, bytes) => each(bytes, &mut Cell::store),
            }
            self.progressed |= span.place != Place::Private;
        }
        Ok(())
    }

    /// Atomically replaces each lane's value by `update(lane, value)`, and gives the old values.
    pub(crate) fn update(
        &mut self,
        access: &Access,
        addresses: &Row,
        active: Mask,
        pc: u32,
        update: &dyn Fn(usize, u64) -> u64,
    ) -> Result<Row> {
        self.release(access.release);
        let (mut pending, mut old, mut changed) = (active, [[0; LANES]], false);
        while pending != 0 {
            let (span, lanes) = self.locate(access, addresses, &mut pending, true)?;
            ensure!(span.lane_stride == 0, INVALID_ADDRESS_SPACE, "atomic on local memory");
            for lane in lanes_of(lanes) {
                // SAFETY: `locate` found these lanes aligned and inside the span.
                let cell = unsafe { span.cell(addresses[lane], lane, access.element) };
                if let Some(weak) = &mut self.system.weak {
                    weak.expose(&mut self.block.view, cell);
                }
                old[0][lane] = cell.update(|value| update(lane, value));
                changed |= update(lane, old[0][lane]) != old[0][lane];
            }
        }
        match changed {
            true => self.progressed = true,
            false => self.note_poll(pc, addresses, active, &old),
        }
        self.acquire(access.acquire);
        Ok(old[0])
    }

    pub(crate) fn release(&mut self, reach: Option<Reach>) {
        let Some(reach) = reach else { return };
        self.system.counters.releases += 1;
        if let Some(weak) = &mut self.system.weak {
            weak.release(&mut self.block.view, reach);
        }
        fence(Ordering::SeqCst);
    }

    pub(crate) fn acquire(&mut self, reach: Option<Reach>) {
        if let (Some(reach), Some(weak)) = (reach, &mut self.system.weak) {
            weak.acquire(&mut self.block.view, reach);
        }
    }

    fn note_poll(&mut self, pc: u32, addresses: &Row, active: Mask, values: &[Row]) {
        let mix = |digest: u64, word: u64| {
            (digest.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let of_lane =
            |lane: usize| values.iter().fold(addresses[lane], |d, row: &Row| mix(d, row[lane]));
        let digest = lanes_of(active).map(of_lane).fold(u64::from(pc) + 1, mix);
        let warp = &mut *self.warp;
        if warp.polls.contains(&digest) {
            self.stalled = true;
            self.system.counters.spins += 1;
        } else {
            warp.polls[warp.next_poll] = digest;
            warp.next_poll = (warp.next_poll + 1) % warp.polls.len();
            self.progressed = true;
        }
    }

    /// Takes from `pending` its first lane, and all others whose addresses are in the same span.
    fn locate(
        &mut self,
        access: &Access,
        addresses: &Row,
        pending: &mut Mask,
        writes: bool,
    ) -> Result<(Span, Mask)> {
        let (first, bytes) = (pending.trailing_zeros() as usize, access.bytes() as u64);
        let (address, thread) = (addresses[first], self.thread(first));
        let span = self.span(access, address, writes).map_err(|error| {
            let verb = if writes { "writes" } else { "reads" };
            error.within(format_args!("thread {thread} {verb} {bytes} bytes at {address:#x}"))
        })?;
        // Not zero if the address is misaligned, below the span or too near its end.
        let (start, last) = (span.start, span.start + span.bytes - bytes);
        let stray =
            |at: u64| (at.wrapping_sub(start) | last.wrapping_sub(at)) >> 63 | (at & (bytes - 1));
        let lanes = if *pending == ALL && addresses.iter().fold(0, |any, &at| any | stray(at)) == 0
        {
            ALL
        } else {
            let inside = lanes_of(*pending).filter(|&lane| stray(addresses[lane]) == 0);
            inside.fold(0, |lanes, lane| lanes | 1 << lane)
        };
        *pending &= !lanes;
        self.system.counters.count_access(span.place, writes, bytes, addresses, lanes);
        Ok((span, lanes))
    }

    fn span(&mut self, access: &Access, address: u64, writes: bool) -> Result<Span> {
        let bytes = access.bytes() as u64;
        ensure!(address & (bytes - 1) == 0, MISALIGNED_ADDRESS, "misaligned");
        let (launch, kernel) = (self.launch, self.launch.kernel());
        let private = |start, bytes: usize, host: *mut u64, lane_stride| Span {
            start,
            bytes: bytes as u64,
            host: host.cast(),
            lane_stride,
            place: Place::Private,
        };
        let (name, span) = match (window::of(address), access.space) {
            (0, Space::Generic | Space::Global | Space::Const) => {
                return self.system.memory.span(launch.accessor, address, bytes, writes);
            }
            (window::SHARED, Space::Generic | Space::Shared)
                if address < window::DYNAMIC_SHARED =>
            {
                let host = self.block.shared[0].as_mut_ptr();
                ("shared memory", private(window::SHARED, kernel.shared_bytes, host, 0))
            }
            (window::SHARED, Space::Generic | Space::Shared) => {
                let (host, bytes) =
                    (self.block.shared[1].as_mut_ptr(), launch.dynamic_shared_bytes);
                ("dynamic shared memory", private(window::DYNAMIC_SHARED, bytes, host, 0))
            }
            (window::LOCAL, Space::Generic | Space::Local | Space::Param) => {
                let (host, bytes) = (self.warp.local.as_mut_ptr(), kernel.needs.local_bytes);
                ("local memory", private(window::LOCAL, bytes, host, bytes))
            }
            (window::PARAM, Space::Generic | Space::Param) if !writes => {
                let host = launch.arguments.as_ptr().cast_mut();
                ("parameters", private(window::PARAM, kernel.parameter_bytes(), host, 0))
            }
            (_, space) => bail!(ILLEGAL_ADDRESS, "no such address in the {space:?} state space"),
        };
        let fits = address - span.start + bytes <= span.bytes;
        ensure!(fits, ILLEGAL_ADDRESS, "overrun of the {} bytes of {name}", span.bytes);
        Ok(span)
    }
}

fn is_uniform(addresses: &Row) -> bool {
    addresses[1] == addresses[0]
        && addresses.iter().fold(0, |any, at| any | (at ^ addresses[0])) == 0
}

#[inline(always)]
fn store_lanes(
    span: &Span,
    addresses: &Row,
    lanes: Mask,
    values: &[&Row],
    bytes: usize,
    mut write: impl FnMut(Cell, u64),
) {
    for lane in lanes_of(lanes) {
        for (index, row) in values.iter().enumerate() {
            // SAFETY: the span and its lanes come from `locate`.
            let cell = unsafe { span.cell(addresses[lane] + (index * bytes) as u64, lane, bytes) };
            write(cell, row[lane]);
        }
    }
}
