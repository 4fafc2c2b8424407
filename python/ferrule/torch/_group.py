"""torch's operations, each as a plan of Ferrule's calls."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor

from ferrule.torch._member import Member
from ferrule.torch._plan import BYTES, Plan, expect, reduction
from ferrule.torch._work import Finished

Tensors = Sequence[Tensor]
_Item = TypeVar("_Item")


class ProcessGroupFerrule(Member):
    """A process group of host ranks. `init_process_group` and `new_group` make them."""

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Finished:
        plan = Plan()
        for tensor in tensors:
            data, (count, arithmetic) = plan.update(tensor), reduction(tensor, opts)
            plan.calls.append(("AllReduce", data, data, count, 0, arithmetic))
        return self._launch(plan, list(tensors), opts)

    def barrier(self, opts: Any = None) -> Finished:
        plan = Plan()
        data = _word(plan, 0)[1]
        plan.calls.append(("AllReduce", data, data, 1, 0, ("uint8", "max", 0)))
        return self._launch(plan, [], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Finished:
        plan, tensor, root = Plan(), _only(tensors), self._root(opts)
        data = plan.read(tensor) if root == self._rank else plan.write(tensor)
        plan.calls.append(("Broadcast", data, data, tensor.nbytes, root, BYTES))
        return self._launch(plan, [tensor], opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        plan, tensor, root = Plan(), _only(tensors), self._root(opts)
        data = plan.update(tensor) if root == self._rank else plan.read(tensor)
        count, arithmetic = reduction(tensor, opts)
        plan.calls.append(("Reduce", data, data, count, root, arithmetic))
        return self._launch(plan, [tensor], opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Finished:
        plan = Plan()
        self._gather_to_all(plan, _only(outputs), _only(inputs))
        return self._launch(plan, list(outputs[0]), opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Finished:
        """`outputs[rank][i]` gets that rank's `inputs[i]`."""
        plan = Plan()
        self._one_for_each_rank("output list", outputs)
        if any(len(row) != len(inputs) for row in outputs):
            raise ValueError(f"each output list must have {len(inputs)} tensors, as the inputs do")
        for index, tensor in enumerate(inputs):
            self._gather_to_all(plan, [row[index] for row in outputs], tensor)
        return self._launch(plan, list(itertools.chain(*outputs)), opts)

    def _gather_to_all(self, plan: Plan, outputs: Tensors, tensor: Tensor) -> None:
        self._one_for_each_rank("output", outputs)
        expect("this rank's output", outputs[self._rank], tensor)
        source = plan.read(tensor)
        if _are_even("outputs", outputs):
            target = plan.write_joined(outputs)
            plan.calls.append(("AllGather", source, target, tensor.nbytes, 0, BYTES))
            return
        for root, output in enumerate(outputs):
            plan.calls.append(("Broadcast", source, plan.write(output), output.nbytes, root, BYTES))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Finished:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        plan = Plan()
        for output, tensor in zip(outputs, inputs, strict=True):
            expect("the output", output, tensor, self._size)
            source, target = plan.read(tensor), plan.write(output)
            plan.calls.append(("AllGather", source, target, tensor.nbytes, 0, BYTES))
        return self._launch(plan, list(outputs), opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> Finished:
        plan, output, parts = Plan(), _only(outputs), _only(inputs)
        self._one_for_each_rank("input", parts)
        expect("the output", output, parts[self._rank])
        target = plan.write(output)
        if _are_even("inputs", parts):
            source, (count, arithmetic) = plan.read_joined(parts), reduction(output, opts)
            plan.calls.append(("ReduceScatter", source, target, count, 0, arithmetic))
        else:
            for root, part in enumerate(parts):
                source, (count, arithmetic) = plan.read(part), reduction(part, opts)
                plan.calls.append(("Reduce", source, target, count, root, arithmetic))
        return self._launch(plan, [output], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        plan = Plan()
        for output, tensor in zip(outputs, inputs, strict=True):
            expect("the input", tensor, output, self._size)
            source, target = plan.read(tensor), plan.write(output)
            count, arithmetic = reduction(output, opts)
            plan.calls.append(("ReduceScatter", source, target, count, 0, arithmetic))
        return self._launch(plan, list(outputs), opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Finished:
        plan, tensor, root = Plan(), _only(inputs), self._root(opts)
        parts = self._parts_at(root, "output", outputs, tensor)
        source, target = plan.read(tensor), plan.write_joined(parts) if parts else 0
        plan.calls.append(("Gather", source, target, tensor.nbytes, root, BYTES))
        return self._launch(plan, list(parts), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Finished:
        plan, root, target = Plan(), self._root(opts), 0
        if root == self._rank:
            expect("the output", output, tensor, self._size)
            target = plan.write(output)
        plan.calls.append(("Gather", plan.read(tensor), target, tensor.nbytes, root, BYTES))
        return self._launch(plan, [output], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Finished:
        plan, output, root = Plan(), _only(outputs), self._root(opts)
        parts = self._parts_at(root, "input", inputs, output)
        source, target = plan.read_joined(parts) if parts else 0, plan.write(output)
        plan.calls.append(("Scatter", source, target, output.nbytes, root, BYTES))
        return self._launch(plan, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Finished:
        plan = Plan()
        self._one_for_each_rank("output", outputs)
        self._one_for_each_rank("input", inputs)
        _are_even("tensors", [*outputs, *inputs])
        expect("this rank's output", outputs[self._rank], inputs[self._rank])
        for peer, (output, tensor) in enumerate(zip(outputs, inputs, strict=True)):
            plan.calls.append(("Send", plan.read(tensor), 0, tensor.nbytes, peer, BYTES))
            plan.calls.append(("Recv", 0, plan.write(output), output.nbytes, peer, BYTES))
        return self._launch(plan, list(outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Finished:
        plan = Plan()
        _are_even("tensors", [output, tensor])
        source, target = plan.read(tensor), plan.write(output)
        sent = self._split("input", tensor, input_splits)
        received = self._split("output", output, output_splits)
        if len(output_splits) == len(input_splits) == 0:
            expect("the output", output, tensor)
            plan.calls.append(("AlltoAll", source, target, sent[0], 0, BYTES))
            return self._launch(plan, [output], opts)
        if source < target + output.nbytes and target < source + tensor.nbytes:
            source = plan.read(tensor.detach().clone())
        for peer in range(self._size):
            plan.calls.append(("Send", source, 0, sent[peer], peer, BYTES))
            plan.calls.append(("Recv", 0, target, received[peer], peer, BYTES))
            source, target = source + sent[peer], target + received[peer]
        return self._launch(plan, [output], opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Finished:
        plan, tensor, other = Plan(), _only(tensors), int(peer > self._rank)
        plan.calls.append(("Send", _word(plan, tag)[1], 0, 8, other, BYTES))
        plan.calls.append(("Send", plan.read(tensor), 0, tensor.nbytes, other, BYTES))
        return self._start(self._lanes_with(peer)[0], plan, [tensor])

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Finished:
        plan, tensor, other = Plan(), _only(tensors), int(peer > self._rank)
        sent_tag, address = _word(plan, 0)
        plan.calls.append(("Recv", 0, address, 8, other, BYTES))
        plan.calls.append(("Recv", 0, plan.write(tensor), tensor.nbytes, other, BYTES))

        def check() -> None:
            if sent_tag.value != tag:
                raise dist.DistBackendError(
                    f"rank {peer} sent tag {sent_tag.value} where tag {tag} was wanted: with the"
                    " ferrule back end, a rank's messages are received in the order sent"
                )

        plan.check = check
        return self._start(self._lanes_with(peer)[1], plan, [tensor])

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise NotImplementedError("the ferrule back end cannot receive from any rank: give `src`")

    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> NoReturn:
        raise NotImplementedError("use barrier(): with the ferrule back end it names late ranks")

    # The names by which older versions of torch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _root(self, opts: Any) -> int:
        root: int = 0 if opts is None else opts.rootRank
        if not 0 <= root < self._size:
            raise ValueError(f"root {root} is out of range: ranks go from 0 to {self._size - 1}")
        return root

    def _one_for_each_rank(self, what: str, items: Sequence[object]) -> None:
        if len(items) != self._size:
            raise ValueError(f"{self._size} ranks need one {what} each, not {len(items)} in all")

    def _parts_at(self, root: int, what: str, lists: Sequence[Tensors], model: Tensor) -> Tensors:
        """The root's tensor for each rank, checked; on other ranks, none."""
        if root != self._rank:
            return []
        parts = _only(lists)
        self._one_for_each_rank(what, parts)
        for part in parts:
            expect(f"each {what}", part, model)
        return parts

    def _split(self, what: str, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """The bytes in each rank's share of the tensor's rows."""
        rows = len(tensor)
        # They may come as an array or a tensor.
        splits = [int(split) for split in splits] or [rows // self._size] * self._size
        self._one_for_each_rank(f"{what} split", splits)
        if sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"the {what}'s {rows} rows cannot be split as {splits}")
        row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
        return [split * row_bytes for split in splits]


def _only(items: Sequence[_Item]) -> _Item:
    if isinstance(items, Tensor) or len(items) != 1:
        raise ValueError("the ferrule back end takes a list of one: one tensor a rank")
    return items[0]


def _are_even(what: str, tensors: Tensors) -> bool:
    """Whether the tensors are of one size. They must be of one type."""
    if len(types := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise TypeError(f"the {what} must be of one type, not {' and '.join(sorted(types))}")
    return len({tensor.numel() for tensor in tensors}) == 1


def _word(plan: Plan, value: int) -> tuple[ctypes.c_int64, int]:
    """Eight bytes that live as long as the plan, and their address."""
    word = ctypes.c_int64(value)
    plan.held.append(word)
    return word, ctypes.addressof(word)
