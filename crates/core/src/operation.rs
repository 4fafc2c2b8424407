//! Calls over slices, described but not yet run.

use crate::raw::{Kind, Request};
use crate::{Element, Error, Op, Result};
use ferrule_base::Collective::*;
use ferrule_base::{Collective, Rank};
use std::marker::PhantomData;

/// A call with its buffers, for [`Communicator::run`](crate::Communicator::run) or a
/// [`Group`](crate::Group). Lengths are checked there.
///
/// Where a buffer has one block for each rank, they lie in rank order. A buffer that only the root
/// uses may be empty on the other ranks.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Operation<'a> {
    /// Its `count` is not yet known, nor in place, where this rank's block lies.
    request: Request,
    lengths: Lengths,
    buffers: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy, Debug)]
enum Lengths {
    Apart { input: usize, output: usize },
    InPlace(usize),
}

impl<'a> Operation<'a> {
    /// Reduces all ranks' inputs into every rank's output.
    pub fn all_reduce<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>) -> Self {
        Self::apart(Kind::Collective(AllReduce), input, output).with_op(op)
    }

    /// [`Self::all_reduce`], with the result in place of the input.
    pub fn all_reduce_in_place<T: Element>(data: &'a mut [T], op: Op<T>) -> Self {
        Self::in_place(AllReduce, data).with_op(op)
    }

    /// Copies the root's input to every rank's output.
    pub fn broadcast<T: Element>(input: &'a [T], output: &'a mut [T], root: u32) -> Self {
        Self::apart(Kind::Collective(Broadcast), input, output).with_peer(root)
    }

    /// Copies the root's `data` to every other rank's.
    pub fn broadcast_in_place<T: Element>(data: &'a mut [T], root: u32) -> Self {
        Self::in_place(Broadcast, data).with_peer(root)
    }

    /// Reduces all ranks' inputs into the root's output.
    pub fn reduce<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>, root: u32) -> Self {
        Self::apart(Kind::Collective(Reduce), input, output).with_op(op).with_peer(root)
    }

    /// [`Self::reduce`], with the result in place of the root's input.
    pub fn reduce_in_place<T: Element>(data: &'a mut [T], op: Op<T>, root: u32) -> Self {
        Self::in_place(Reduce, data).with_op(op).with_peer(root)
    }

    /// Copies each rank's input to its block of every rank's output.
    pub fn all_gather<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::apart(Kind::Collective(AllGather), input, output)
    }

    /// [`Self::all_gather`], where each rank's input is its own block of `data`.
    pub fn all_gather_in_place<T: Element>(data: &'a mut [T]) -> Self {
        Self::in_place(AllGather, data)
    }

    /// Reduces each rank's block of all inputs into that rank's output.
    pub fn reduce_scatter<T: Element>(input: &'a [T], output: &'a mut [T], op: Op<T>) -> Self {
        Self::apart(Kind::Collective(ReduceScatter), input, output).with_op(op)
    }

    /// [`Self::reduce_scatter`], where each rank's output is its own block of `data`.
    pub fn reduce_scatter_in_place<T: Element>(data: &'a mut [T], op: Op<T>) -> Self {
        Self::in_place(ReduceScatter, data).with_op(op)
    }

    /// Copies block `j` of rank `i`'s input to block `i` of rank `j`'s output.
    pub fn all_to_all<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::apart(Kind::Collective(AllToAll), input, output)
    }

    /// [`Self::all_to_all`], with the result in place of the input.
    pub fn all_to_all_in_place<T: Element>(data: &'a mut [T]) -> Self {
        Self::in_place(AllToAll, data)
    }

    /// Copies each rank's input to its block of the root's output.
    pub fn gather<T: Element>(input: &'a [T], output: &'a mut [T], root: u32) -> Self {
        Self::apart(Kind::Collective(Gather), input, output).with_peer(root)
    }

    /// [`Self::gather`], where the root's input is its own block of `data`. On the other ranks,
    /// `data` is just the input.
    pub fn gather_in_place<T: Element>(data: &'a mut [T], root: u32) -> Self {
        Self::in_place(Gather, data).with_peer(root)
    }

    /// Copies each rank's block of the root's input to that rank's output.
    pub fn scatter<T: Element>(input: &'a [T], output: &'a mut [T], root: u32) -> Self {
        Self::apart(Kind::Collective(Scatter), input, output).with_peer(root)
    }

    /// [`Self::scatter`], where the root's output is its own block of `data`. On the other ranks,
    /// `data` is just the output.
    pub fn scatter_in_place<T: Element>(data: &'a mut [T], root: u32) -> Self {
        Self::in_place(Scatter, data).with_peer(root)
    }

    /// Sends `data` to `peer`. It may wait for the receive: ranks that send to each other do so in
    /// a [`Group`](crate::Group).
    pub fn send<T: Element>(data: &'a [T], peer: u32) -> Self {
        Self::apart(Kind::Send, data, &mut []).with_peer(peer)
    }

    /// Fills `data` from `peer`'s next send to this rank, which has as many bytes.
    pub fn receive<T: Element>(data: &'a mut [T], peer: u32) -> Self {
        Self::apart(Kind::Receive, &[], data).with_peer(peer)
    }

    fn apart<T: Element>(kind: Kind, input: &'a [T], output: &'a mut [T]) -> Self {
        let lengths = Lengths::Apart { input: input.len(), output: output.len() };
        let request =
            Request::new(kind, input.as_ptr().cast(), output.as_mut_ptr().cast(), 0, T::DATA_TYPE);
        Self { request, lengths, buffers: PhantomData }
    }

    fn in_place<T: Element>(collective: Collective, data: &'a mut [T]) -> Self {
        let (lengths, start) = (Lengths::InPlace(data.len()), data.as_mut_ptr().cast::<u8>());
        let request = Request::new(Kind::Collective(collective), start, start, 0, T::DATA_TYPE);
        Self { request, lengths, buffers: PhantomData }
    }

    fn with_op<T: Element>(mut self, op: Op<T>) -> Self {
        self.request.operator = op.erase();
        self
    }

    fn with_peer(mut self, peer: u32) -> Self {
        self.request.peer = peer.into();
        self
    }

    /// The request as `rank` of `size` makes it, which stays within the buffers.
    #[inline]
    pub(crate) fn request(self, rank: Rank, size: u32) -> Result<Request> {
        let mut request = self.request;
        let (inputs, outputs) = request.shape(rank, size);
        let (input, output) = match self.lengths {
            Lengths::Apart { input, output } => (input, output),
            Lengths::InPlace(len) => {
                let count = len / inputs.max(outputs);
                let own_block = rank.index() * count * request.data_type.size();
                match (inputs, outputs) {
                    (1, 2..) => {
                        request.input = request.input.wrapping_add(own_block);
                        (count, len)
                    }
                    (2.., 1) => {
                        request.output = request.output.wrapping_add(own_block);
                        (len, count)
                    }
                    _ => (len, len),
                }
            }
        };
        request.count = input.checked_div(inputs).unwrap_or_else(|| output / outputs);
        for (name, len, blocks) in [("input", input, inputs), ("output", output, outputs)] {
            if blocks > 0 && Some(len) != request.count.checked_mul(blocks) {
                return Err(Error::argument(format_args!(
                    "{}: the {name}'s length is {len}, but must be {blocks} x {}",
                    request.kind, request.count
                )));
            }
        }
        Ok(request)
    }
}
